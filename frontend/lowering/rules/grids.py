"""`grid_sample`: interpolation at coordinates that a tensor gives."""

import functools
import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torchkiln.frontend.lowering.builder.scalars import Scalar, where
from torchkiln.frontend.lowering.builder.tensors import Builder, Index, Tensor
from torchkiln.frontend.lowering.rules.resizing import CUBIC, LINEAR
from torchkiln.frontend.lowering.steps.dtypes import widened
from torchkiln.frontend.lowering.steps.graph import Value

aten = torch.ops.aten

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


@dataclass(frozen=True)
class _GridAxis:
    length: Scalar
    mode: int
    padding: int
    corners: bool

    def taps(self, coordinate: Scalar) -> list[tuple[Scalar, Scalar]]:
        """The pixels around a coordinate in [-1, 1], which may lie outside the axis, and their weights."""
        half = (coordinate + 1) * 0.5
        place = half * (self.length - 1) if self.corners else half * self.length - 0.5
        if self.mode != _BICUBIC:
            place = self._padded(place)
        if self.mode == _NEAREST:
            return [(place.apply("math.roundeven"), place.like(1))]
        kernel, base = CUBIC if self.mode == _BICUBIC else LINEAR, place.apply("math.floor")
        pixels = [base + offset for offset in kernel.offsets]
        return [
            (self._padded(pixel) if self.mode == _BICUBIC else pixel, kernel.weight(abs(place - pixel)))
            for pixel in pixels
        ]

    def _padded(self, place: Scalar) -> Scalar:
        if self.padding == _REFLECTION:
            low, span = (0, self.length - 1) if self.corners else (-0.5, self.length)
            rest = abs(place - low) % (span * 2)
            place = where(span > 0, rest.minimum(span * 2 - rest) + low, 0)
        return place if self.padding == _ZEROS else place.minimum(self.length - 1).maximum(0)


def _sample(
    b: Builder, out: Value, x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool
) -> Tensor:
    real = widened(x.dtype)

    def element(index: Index) -> Scalar:
        sample, channel, *point = index
        axes = [_GridAxis(b.scalar(length, real), mode, padding, corners) for length in x.shape[2:]]
        # The grid lists coordinates from the last axis back.
        coordinates = [b.load(grid, [sample, *point, n]).to(real) for n in reversed(range(len(axes)))]

        def term(taps: tuple[tuple[Scalar, Scalar], ...]) -> Scalar:
            bounds = [
                (pixel >= 0) & (pixel < axis.length) for (pixel, _), axis in zip(taps, axes, strict=True)
            ]
            inside = functools.reduce(operator.and_, bounds)
            source = [sample, channel, *(where(inside, pixel, 0) for pixel, _ in taps)]
            found = where(inside, b.load(x, source).to(real), 0)
            return functools.reduce(operator.mul, [weight for _, weight in taps], found)

        return functools.reduce(
            operator.add, map(term, itertools.product(*map(_GridAxis.taps, axes, coordinates)))
        )

    return b.tabulate(out.shape, out.dtype, element)


RULES: dict[Any, Callable[..., Any]] = dict.fromkeys(
    (aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d), _sample
)
