"""The supported dtypes, and their limits."""

import math
from typing import Any

import torch

from torchkiln._dtypes import BY_NAME

DTYPES = {getattr(torch, name): dtype.mlir for name, dtype in BY_NAME.items()}


def is_mask(index: Any) -> bool:
    """Whether a tensor that is used as an index selects by truth value, and not by position."""
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def widened(dtype: torch.dtype) -> torch.dtype:
    """The type that PyTorch computes in: float32 for the half types."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def lowest(dtype: torch.dtype) -> float:
    return -math.inf if dtype.is_floating_point else 0 if dtype == torch.bool else torch.iinfo(dtype).min


def highest(dtype: torch.dtype) -> float:
    return math.inf if dtype.is_floating_point else 1 if dtype == torch.bool else torch.iinfo(dtype).max
