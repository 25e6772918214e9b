"""Splits any operand into its real and imaginary parts."""

from typing import Any

import torch
from torch import Tensor


def parts_of(x: Any) -> tuple[Any, Any]:
    """Tensors for a tensor, and numbers for a number. A real one has an imaginary part of zero."""
    if isinstance(x, Tensor):
        return (x.real, x.imag) if x.is_complex() else (x, torch.zeros_like(x))
    return (x.real, x.imag) if isinstance(x, complex) else (x, 0)


def as_complex(x: Any, dtype: torch.dtype) -> Tensor:
    """A tensor or number as a tensor of the complex `dtype`."""
    if not isinstance(x, Tensor):
        return torch.full((), x, dtype=dtype)
    return x if x.dtype == dtype else x.to(dtype)
