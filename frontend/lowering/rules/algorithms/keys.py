"""Integer keys, which order numbers of any type as sorting does."""

import torch

from torchkiln.frontend.lowering.builder.scalars import Scalar, where
from torchkiln.frontend.lowering.steps.dtypes import highest, widened


def key_type(dtype: torch.dtype) -> torch.dtype:
    return torch.int64 if dtype.itemsize == 8 else torch.int32


def sort_key(number: Scalar, descending: bool = False) -> Scalar:
    """The two zeros get one key, and every NaN gets that of the greatest number."""
    kind = key_type(number.dtype)
    if number.is_float:
        number = number.to(widened(number.dtype))
        size = number.bits() & highest(kind)
        number = where(number.is_nan(), highest(kind), where(number.bits() < 0, -size, size))
    return ~number.to(kind) if descending else number.to(kind)
