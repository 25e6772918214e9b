"""Integer keys, which order numbers of any type as sorting does."""

import math

import torch

from torchkiln.frontend.lowering.builder.scalars import INTEGER_OF_WIDTH, Scalar, where
from torchkiln.frontend.lowering.steps.dtypes import highest


def key_type(dtype: torch.dtype) -> torch.dtype:
    return torch.int64 if dtype.itemsize == 8 else torch.int32


def sort_key(number: Scalar, descending: bool = False) -> Scalar:
    """The two zeros get one key, and every NaN gets that of the greatest number."""
    kind = key_type(number.dtype)
    if number.is_float:
        whole = INTEGER_OF_WIDTH[number.dtype.itemsize]
        bits, infinity = (x.bits_as(whole).to(kind) for x in (number, number.like(math.inf)))
        size = bits & highest(whole)
        number = where(size > infinity, highest(kind), where(bits < 0, -size, size))
    return ~number.to(kind) if descending else number.to(kind)
