"""`grid_sample`: interpolation at coordinates that a tensor gives."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torchkiln.frontend.lowering.builder.scalars import Scalar, where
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

    def pixels_and_weights(index: Index) -> list[tuple[Scalar, Scalar]]:
        sample, point = index[0], index[1 + len(taps) :]
        # The grid lists coordinates from the last axis back.
        return [
            _GridAxis(b.scalar(length, real), mode, padding, corners).tap(
                b.load(grid, [sample, *point, len(taps) - 1 - n]).to(real), b.scalar(index[1 + n], real)
            )
            for n, length in enumerate(lengths)
        ]

    def offset_or_outside(index: Index) -> Scalar:
        pixels = [pixel for pixel, _ in pixels_and_weights(index)]
        bounds = [
            (pixel >= 0) & (pixel < b.scalar(n, real)) for pixel, n in zip(pixels, lengths, strict=True)
        ]
        inside = functools.reduce(operator.and_, bounds)
        whole = [where(inside, pixel, 0).to(torch.int64) for pixel in pixels]
        return where(inside, flat_position(whole, list(map(b.scalar, lengths))), -1)

    def weight(index: Index) -> Scalar:
        return functools.reduce(operator.mul, [weight for _, weight in pixels_and_weights(index)])

    shape = [out.shape[0], *taps, *out.shape[2:]]
    marked, weights = b.tabulate(shape, torch.int64, offset_or_outside), b.tabulate(shape, real, weight)
    offsets = b.tabulate(shape, torch.int64, lambda index: b.load(marked, index).maximum(0))
    inside = b.tabulate(shape, torch.bool, lambda index: b.load(marked, index) >= 0)
    planes = b.reshape(x, [*x.shape[:2], math.prod(lengths)])

    def term(index: Index, tap: Index) -> Scalar:
        at = [index[0], *tap, *index[2:]]
        found = b.load(planes, [*index[:2], b.load(offsets, at)]).to(real)
        return where(b.load(inside, at), found, 0) * b.load(weights, at)

    return b.reduce(out.shape, real, taps, term)


RULES: dict[Any, Callable[..., Any]] = dict.fromkeys(
    (aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d), _sample
)
