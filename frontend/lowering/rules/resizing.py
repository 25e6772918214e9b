"""Interpolation, one axis at a time."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchkiln.frontend.lowering.builder.math import cases
from torchkiln.frontend.lowering.builder.scalars import Scalar, where
from torchkiln.frontend.lowering.builder.tensors import Builder, Index, Tensor, replaced
from torchkiln.frontend.lowering.steps.dtypes import widened
from torchkiln.frontend.lowering.steps.errors import Unsupported
from torchkiln.frontend.lowering.steps.graph import Size, Value
from torchkiln.frontend.lowering.steps.operators import NEAREST_CHANNELS_LAST
from torchkiln.frontend.lowering.steps.sizes import floor_divide, larger, smaller

aten = torch.ops.aten

_SMALL_IMAGE = 128  # height plus width


def _real_type(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def _ratio(b: Builder, length: Size, new_length: Size, scale: float | None, dtype: torch.dtype) -> Scalar:
    """Source pixels for each new one. A given scale counts, not the ratio of the rounded sizes."""
    return b.scalar(1 / scale, dtype) if scale else b.scalar(length, dtype) / b.scalar(new_length, dtype)


def _in_cheap_order(
    x: Tensor, out: Value, scales: Sequence[float | None], shrinks: bool = False
) -> list[tuple[int, float | None]]:
    """Each axis and its scale. The last axis is gathered, so its turn comes when the image is smallest."""

    def turn(axis: int) -> int:
        old, new, scale = x.shape[axis], out.shape[axis], scales[axis - 2]
        ratio = scale or (new / old if isinstance(new, int) and isinstance(old, int) and old else None)
        return 1 if axis == x.rank - 1 else 0 if (shrinks if ratio is None else ratio < 1) else 2

    return [(axis, scales[axis - 2]) for axis in sorted(range(x.rank - 1, 1, -1), key=turn)]


def _nearest_axis(
    b: Builder,
    x: Tensor,
    axis: int,
    new_length: Size,
    scale: float | None,
    exact: bool,
    is_channels_last: Any,
) -> Tensor:
    length, shape = x.shape[axis], replaced(x.shape, axis, new_length)
    # Repeating each pixel is affine. Other factors are not, because their reciprocals round.
    for factor in (1, 2, 4, 8):
        if new_length == length * factor and scale in (None, factor):
            split = [*x.shape[: axis + 1], factor, *x.shape[axis + 1 :]]
            repeated = b.tabulate(
                split, x.dtype, lambda index: b.load(x, index[: axis + 1] + index[axis + 2 :])
            )
            return b.reshape(repeated, shape)

    def pixel(index: Index) -> Scalar:
        position, old, new = map(b.scalar, (index[0], length, new_length))

        def source(real: torch.dtype, generic: bool) -> Scalar:
            place, ratio = position.to(real), _ratio(b, length, new_length, scale, real)
            if exact and generic:
                place = (place + 0.5).apply("math.fma", ratio, -0.5).maximum(0) + 0.5
            else:
                place = (place + 0.5 if exact else place) * ratio
            return place.to(torch.float32).to(torch.int64)

        special = source(torch.float32, generic=False)
        if not exact:
            special = cases((new.eq(old), position), (new.eq(old * 2), position / 2), otherwise=special)
        chosen = where(b.scalar(is_channels_last, torch.bool), special, source(_real_type(x), generic=True))
        return chosen.minimum(old - 1)

    pixels = b.tabulate([new_length], torch.int64, pixel)
    return b.tabulate(shape, x.dtype, lambda i: b.load(x, replaced(i, axis, b.load(pixels, [i[axis]]))))


def _nearest(exact: bool, channels_last: bool = False) -> Callable[..., Tensor]:
    """Eager has a generic kernel, and a channels-last one that small images take too.

    The second works in float32, and ignores the scale of an axis whose size is kept or doubled.
    """

    def rule(b: Builder, out: Value, x: Tensor, _: Any, *scales: float | None) -> Tensor:
        is_channels_last = channels_last or (x.rank == 4 and sum(out.shape[2:]) <= _SMALL_IMAGE)
        for axis, scale in _in_cheap_order(x, out, scales):
            x = _nearest_axis(b, x, axis, out.shape[axis], scale, exact, is_channels_last)
        return x

    return rule


@dataclass(frozen=True)
class Filter:
    """An interpolation kernel. `weight(distance)` is zero from `radius` on."""

    radius: int
    weight: Callable[[Scalar], Scalar]

    @property
    def offsets(self) -> range:
        """The pixels that count, from the one at or before a point."""
        return range(1 - self.radius, 1 + self.radius)


def _cubic(a: float) -> Filter:
    """Keys' kernel."""

    def weight(t: Scalar) -> Scalar:
        near, far = (t * (a + 2) - (a + 3)) * t * t + 1, ((t * a - 5 * a) * t + 8 * a) * t - 4 * a
        return where(t < 1, near, where(t < 2, far, 0))

    return Filter(2, weight)


def _lanczos(t: Scalar) -> Scalar:
    angle = t * math.pi
    windowed = angle.apply("math.sin") * (angle / 3).apply("math.sin") * 3 / (angle * angle)
    return where(t < 1e-9, 1, where(t < 3, windowed, 0))


LINEAR = Filter(1, lambda distance: (1 - distance).maximum(0))
CUBIC = _cubic(-0.75)


def _step(b: Builder, x: Tensor, axis: int, new_length: Size, scale: float | None, corners: bool) -> Scalar:
    length, real = x.shape[axis], widened(x.dtype)
    if not corners:
        return _ratio(b, length, new_length, scale, real)
    gaps = b.scalar(new_length - 1, real)
    return where(gaps > 0, b.scalar(length - 1, real) / gaps, 0)


def _interpolate(
    b: Builder, x: Tensor, axis: int, new_length: Size, scale: float | None, corners: bool, kernel: Filter
) -> Tensor:
    length, real = x.shape[axis], widened(x.dtype)
    if new_length == length and kernel is LINEAR:
        return x

    def pixel_and_weight(index: Index) -> tuple[Scalar, Scalar]:
        tap, position, last = (
            b.scalar(index[0] + kernel.offsets[0]),
            b.scalar(index[1], real),
            b.scalar(length - 1),
        )
        step = _step(b, x, axis, new_length, scale, corners)
        source = position * step if corners else (position + 0.5) * step - 0.5
        if kernel is LINEAR:
            source = where(b.scalar(new_length).eq(b.scalar(length)), position, source.maximum(0))
        base = source.apply("math.floor").to(torch.int64).minimum(last)
        fraction = (source - base.to(real)).maximum(0).minimum(1)
        return (base + tap).minimum(last).maximum(0), kernel.weight(abs(fraction - tap.to(real)))

    taps = len(kernel.offsets)
    pixels = b.tabulate([taps, new_length], torch.int64, lambda index: pixel_and_weight(index)[0])
    weights = b.tabulate([taps, new_length], real, lambda index: pixel_and_weight(index)[1])

    def element(index: Index) -> Scalar:
        terms = [
            b.load(x, replaced(index, axis, b.load(pixels, [tap, index[axis]]))).to(real)
            * b.load(weights, [tap, index[axis]])
            for tap in range(taps)
        ]
        return functools.reduce(operator.add, terms)

    return b.tabulate(replaced(x.shape, axis, new_length), real, element)


def _antialias(
    b: Builder, x: Tensor, axis: int, new_length: Size, scale: float | None, corners: bool, kernel: Filter
) -> Tensor:
    """Resizes one axis with a kernel that stretches to cover every source pixel, and is normalised."""
    length, real = x.shape[axis], widened(x.dtype)
    if new_length == length:
        return x
    widest = floor_divide(length, larger(new_length - 1, 1)) + 1
    taps = smaller(2 * kernel.radius * widest + 1, length)

    def window(tap: Any, position: Any) -> tuple[Scalar, Scalar]:
        """The source pixel of one tap, and its weight."""
        step = _step(b, x, axis, new_length, scale, corners)
        centre, stretch = (b.scalar(position, real) + 0.5) * step, step.maximum(1)
        place = (centre - stretch * kernel.radius + 0.5).to(torch.int64).maximum(0) + b.scalar(tap)
        weight = kernel.weight(abs(place.to(real) - centre + 0.5) / stretch)
        unchanged = b.scalar(new_length).eq(b.scalar(length))  # as a dynamic size may turn out to be
        place = where(unchanged, b.scalar(position + tap), place)
        weight = where(unchanged, b.scalar(tap).eq(0).to(real), weight)
        return place.minimum(b.scalar(length - 1)), where(place < b.scalar(length), weight, 0)

    places = b.tabulate([taps, new_length], torch.int64, lambda index: window(*index)[0])
    weights = b.tabulate([taps, new_length], real, lambda index: window(*index)[1])
    totals = b.reduce([new_length], real, [taps], lambda index, tap: b.load(weights, tap + index))
    shares = b.tabulate(weights.shape, real, lambda index: b.load(weights, index) / b.load(totals, index[1:]))

    def term(index: Index, tap: Index) -> Scalar:
        weight, share, place = (b.load(table, [*tap, index[axis]]) for table in (weights, shares, places))
        return where(weight.eq(0), 0, b.load(x, replaced(index, axis, place)).to(real) * share)

    return b.reduce(replaced(x.shape, axis, new_length), real, [taps], term)


def _blend(resize_axis: Callable[..., Tensor], kernel: Filter) -> Callable[..., Tensor]:
    def rule(b: Builder, out: Value, x: Tensor, _: Any, corners: bool, *scales: float | None) -> Tensor:
        if not x.dtype.is_floating_point:
            raise Unsupported("only floats are interpolated")
        for axis, scale in _in_cheap_order(x, out, scales, shrinks=resize_axis is _antialias):
            x = resize_axis(b, x, axis, out.shape[axis], scale, corners, kernel)
        return x

    return rule


def _with_listed_scales(rule: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda b, out, x, *args: rule(b, out, x, *args[:-1], *(args[-1] or [None] * (x.rank - 2)))


_BY_OPERATOR: dict[Any, Callable[..., Tensor]] = {
    **{getattr(aten, f"upsample_nearest{n}d"): _nearest(exact=False) for n in (1, 2, 3)},
    **{getattr(aten, f"_upsample_nearest_exact{n}d"): _nearest(exact=True) for n in (1, 2, 3)},
    aten.upsample_linear1d: _blend(_interpolate, LINEAR),
    aten.upsample_bilinear2d: _blend(_interpolate, LINEAR),
    aten.upsample_trilinear3d: _blend(_interpolate, LINEAR),
    aten.upsample_bicubic2d: _blend(_interpolate, CUBIC),
    aten._upsample_bilinear2d_aa: _blend(_antialias, LINEAR),
    aten._upsample_bicubic2d_aa: _blend(_antialias, _cubic(-0.5)),
    aten._upsample_lanczos2d_aa: _blend(_antialias, Filter(3, _lanczos)),
}
RULES: dict[Any, Callable[..., Any]] = {
    **{op.default: rule for op, rule in _BY_OPERATOR.items()},
    NEAREST_CHANNELS_LAST: lambda b, out, x, exact, scales: _nearest(exact, True)(b, out, x, None, *scales),
    **{op.vec: _with_listed_scales(rule) for op, rule in _BY_OPERATOR.items()},
}
