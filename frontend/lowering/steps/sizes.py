"""Arithmetic on sizes, each an int or a sympy expression."""

from typing import Any

import sympy
import torch

from torchkiln._torch.shapes import functions
from torchkiln.frontend.lowering.steps.graph import Size, plain


def number_type(number: Any) -> torch.dtype:
    """The dtype that holds a Python number or an expression."""
    if (
        isinstance(number, bool)
        or getattr(number, "is_Relational", False)
        or getattr(number, "is_Boolean", False)
    ):
        return torch.bool
    return torch.int64 if isinstance(number, int) or getattr(number, "is_integer", False) else torch.float64


def floor_divide(dividend: Size, divisor: Size) -> Size:
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor
    return plain(functions.FloorDiv(sympy.sympify(dividend), sympy.sympify(divisor)))


def larger(first: Size, second: Size) -> Size:
    if isinstance(first, int) and isinstance(second, int):
        return max(first, second)
    return plain(functions.Max(first, second))


def smaller(first: Size, second: Size) -> Size:
    if isinstance(first, int) and isinstance(second, int):
        return min(first, second)
    return plain(functions.Min(first, second))


def same_size(first: Size, second: Size) -> bool:
    """Whether the two are provably equal."""
    if isinstance(first, int) and isinstance(second, int):
        return first == second
    return bool(first == second or sympy.expand(first - second) == 0)


def from_end(position: Size, size: Size) -> Size:
    """Resolves a position that may be negative, and then counts from the end."""
    if isinstance(position, int):
        return position + size if position < 0 else position
    if position.is_nonnegative:
        return position
    return position + size * smaller(larger(-position, 0), 1)


def slice_start(start: Size | None, size: Size) -> Size:
    """A slice's bound, resolved and clamped to the axis."""
    return smaller(larger(from_end(start or 0, size), 0), size)
