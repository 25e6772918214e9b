"""`grid_sample`: interpolation at coordinates that a tensor gives."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchkiln.frontend.lowering.builder.scalars import Scalar, where
from torchkiln.frontend.lowering.builder.sizes import require
from torchkiln.frontend.lowering.builder.tensors import Builder, Index, Tensor, flat_position
from torchkiln.frontend.lowering.rules.resizing import CUBIC, LINEAR
from torchkiln.frontend.lowering.steps.dtypes import widened
from torchkiln.frontend.lowering.steps.graph import Value

aten = torch.ops.aten

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_KERNELS = {_BILINEAR: LINEAR, _BICUBIC: CUBIC}


@dataclass(frozen=True)
class _GridAxis:
    length: Scalar
    mode: int
    padding: int
    corners: bool

    def tap(self, coordinate: Scalar, number: Scalar) -> tuple[Scalar, Scalar]:
        """A pixel near a coordinate in [-1, 1], which may lie outside the axis, and its weight."""
        half = (coordinate + 1) * 0.5
        place = half * (self.length - 1) if self.corners else half * self.length - 0.5
        if self.mode != _BICUBIC:
            place = self._padded(place)
        if self.mode == _NEAREST:
            return place.apply("math.roundeven"), place.like(1)
        kernel = _KERNELS[self.mode]
        pixel = place.apply("math.floor") + (number + kernel.offsets[0])
        return self._padded(pixel) if self.mode == _BICUBIC else pixel, kernel.weight(abs(place - pixel))

    def _padded(self, place: Scalar) -> Scalar:
        if self.padding == _REFLECTION:
            low, span = (0, self.length - 1) if self.corners else (-0.5, self.length)
            rest = abs(place - low) % (span * 2)
            place = where(span > 0, rest.minimum(span * 2 - rest) + low, 0)
        return place if self.padding == _ZEROS else place.minimum(self.length - 1).maximum(0)


def _sample(
    b: Builder, out: Value, x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool
) -> Tensor:
    """Works out each point's pixels and weights once, for all channels."""
    real, lengths = widened(x.dtype), x.shape[2:]
    taps = [len(_KERNELS[mode].offsets) if mode in _KERNELS else 1] * len(lengths)

    whole = torch.int32
    require(b, math.prod(lengths), 2**31, "grid_sample got {0} pixels in a channel, but takes fewer than {1}")

    def tables(axis: int) -> tuple[Tensor, Tensor]:
        """Each tap's pixel, or -1 if that is outside, and its weight."""

        def tap(index: Index) -> tuple[Scalar, Scalar]:
            sample, number, *point = index
            # The grid lists coordinates from the last axis back.
            coordinate = b.load(grid, [sample, *point, len(taps) - 1 - axis]).to(real)
            along = _GridAxis(b.scalar(lengths[axis], real), mode, padding, corners)
            pixel, weight = along.tap(coordinate, b.scalar(number, real))
            return where((pixel >= 0) & (pixel < along.length), pixel, -1), weight

        shape = [out.shape[0], taps[axis], *out.shape[2:]]
        return b.tabulate(shape, whole, lambda i: tap(i)[0]), b.tabulate(shape, real, lambda i: tap(i)[1])

    def on_each_axis(own: Sequence[Tensor], index: Index) -> list[Scalar]:
        return [
            b.load(table, [index[0], index[1 + n], *index[1 + len(taps) :]]) for n, table in enumerate(own)
        ]

    def offset(index: Index) -> Scalar:
        safe = [pixel.maximum(0) for pixel in on_each_axis(pixels, index)]
        return b.scalar(flat_position(safe, [b.scalar(length, whole) for length in lengths]), whole)

    pixels, weights = zip(*map(tables, range(len(taps))), strict=True)
    offsets = b.tabulate([out.shape[0], *taps, *out.shape[2:]], whole, offset)
    planes = b.reshape(x, [*x.shape[:2], math.prod(lengths)])

    def term(index: Index, tap: Index) -> Scalar:
        at = [index[0], *tap, *index[2:]]
        found = b.load(planes, [*index[:2], b.load(offsets, at)]).to(real)
        inside = functools.reduce(operator.or_, on_each_axis(pixels, at)) >= 0
        return where(inside, found, 0) * functools.reduce(operator.mul, on_each_axis(weights, at))

    return b.reduce(out.shape, real, taps, term)


RULES: dict[Any, Callable[..., Any]] = dict.fromkeys(
    (aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d), _sample
)
