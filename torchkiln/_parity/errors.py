"""Element-by-element errors, a block at a time so that a huge output needs little memory."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

BLOCK_ELEMENTS = 1 << 16

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Tolerance:
    """An element may be off by `atol + rtol * |eager|`."""

    rtol: float = 0.0
    atol: float = 0.0

    @staticmethod
    def given(rtol: float | None, atol: float | None) -> "Tolerance | None":
        return None if rtol is None and atol is None else Tolerance(rtol or 0.0, atol or 0.0)


@dataclass(frozen=True)
class ErrorBlock:
    """A rectangle of the output seen as a matrix, with its corner at (`row`, `column`)."""

    row: int
    column: int
    got: NDArray[Any]
    expected: NDArray[Any]
    finite: Flags  # on both sides
    magnitude: Floats  # of the expected value; this and `error` are 0 where not finite
    error: Floats
    allowed: Floats
    mismatched: Flags


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """A complex tensor as pairs along a new last axis, and any other as it is."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def matrix_shape(tensor: torch.Tensor) -> tuple[int, int]:
    return (math.prod(tensor.shape[:-1]), tensor.shape[-1]) if tensor.ndim else (1, 1)


def blocks(got: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> Iterator[ErrorBlock]:
    rows, columns = matrix_shape(expected)
    if not rows * columns:
        return
    got, expected = got.detach().reshape(rows, columns), expected.detach().reshape(rows, columns)
    height = max(1, BLOCK_ELEMENTS // columns)
    for row in range(0, rows, height):
        for column in range(0, columns, BLOCK_ELEMENTS):
            window = slice(row, row + height), slice(column, column + BLOCK_ELEMENTS)
            yield _compare(row, column, _widen(got[window]), _widen(expected[window]), tolerance)


def _as_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _widen(tensor: torch.Tensor) -> NDArray[Any]:
    return _as_numpy(tensor).astype(np.float64 if tensor.is_floating_point() else np.int64)


@np.errstate(all="ignore")
def _compare(
    row: int, column: int, got: NDArray[Any], expected: NDArray[Any], tolerance: Tolerance
) -> ErrorBlock:
    finite = np.isfinite(got) & np.isfinite(expected)
    magnitude = np.abs(expected, dtype=np.float64)
    if got.dtype == np.int64:
        # Subtracting first keeps the low bits that float64 would drop; unsigned, it cannot overflow.
        error = (np.maximum(got, expected) - np.minimum(got, expected)).view(np.uint64).astype(np.float64)
    else:
        error = np.minimum(np.abs(got - expected), sys.float_info.max)
    everywhere_finite = finite.all()
    if not everywhere_finite:
        error[~finite] = magnitude[~finite] = 0
    allowed = np.minimum(tolerance.atol + tolerance.rtol * magnitude, sys.float_info.max)
    mismatched = error > allowed
    if not everywhere_finite:
        mismatched |= ~finite & (got != expected) & ~(np.isnan(got) & np.isnan(expected))
    return ErrorBlock(row, column, got, expected, finite, magnitude, error, allowed, mismatched)


def typical_magnitude(tensor: torch.Tensor) -> float:
    """The median of the finite, non-zero magnitudes, or 0 if there is none."""
    values = _as_numpy(tensor).reshape(-1)
    magnitudes = np.abs(values, dtype=np.promote_types(values.dtype, np.float32))
    zeros = magnitudes.size - np.count_nonzero(magnitudes)
    counted = np.count_nonzero(np.isfinite(magnitudes)) - zeros
    if not counted:
        return 0.0
    middle = zeros + (counted - 1) // 2
    magnitudes.partition(middle)
    return float(magnitudes[middle])


@np.errstate(all="ignore")
def relative_error(block: ErrorBlock, typical: float) -> Floats:
    """Errors over `|expected| + typical`, so that neither zeros nor outliers distort them."""
    scale = block.magnitude + typical if typical else np.where(block.magnitude > 0, block.magnitude, 1.0)
    relative: Floats = np.minimum(block.error / scale, sys.float_info.max)
    return relative


class ErrorStats:
    """The largest and the root mean square of the errors added so far, safe from overflow."""

    def __init__(self) -> None:
        self.largest = 0.0
        self._squares = 0.0  # in units of `largest`
        self._count = 0

    def add(self, errors: Floats) -> None:
        self._count += errors.size
        largest = max(self.largest, float(errors.max()))
        if largest:
            self._squares *= (self.largest / largest) ** 2
            self._squares += float(np.square(errors / largest).sum())
            self.largest = largest

    @property
    def rms(self) -> float:
        return self.largest * math.sqrt(min(1.0, self._squares / self._count)) if self._count else 0.0
