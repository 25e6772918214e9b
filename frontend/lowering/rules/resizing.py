"""Interpolation, one axis at a time."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from torchkiln.frontend.lowering.builder import Builder, Index, Tensor, replaced
from torchkiln.frontend.lowering.scalars import Scalar, where, widened
from torchkiln.frontend.lowering.steps import Size, Unsupported, Value

aten = torch.ops.aten


def _real_type(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def _ratio(b: Builder, length: Size, new_length: Size, scale: float | None, dtype: torch.dtype) -> Scalar:
    """Source pixels for each new one. A given scale counts, not the ratio of the rounded sizes."""
    return b.scalar(1 / scale, dtype) if scale else b.scalar(length, dtype) / b.scalar(new_length, dtype)


def _nearest_axis(
    b: Builder, x: Tensor, axis: int, new_length: Size, scale: float | None, offset: float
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

    def element(index: Index) -> Scalar:
        real = _real_type(x)
        source = (b.scalar(index[axis], real) + offset) * _ratio(b, length, new_length, scale, real)
        return b.load(x, replaced(index, axis, source.to(torch.int64).minimum(b.scalar(length - 1))))

    return b.tabulate(shape, x.dtype, element)


def _nearest(offset: float) -> Callable[..., Tensor]:
    def rule(b: Builder, out: Value, x: Tensor, _: Any, *scales: float | None) -> Tensor:
        # Eager's kernel for small images, and no other, ignores the scale of an axis that is kept or doubled.
        small = offset == 0 and x.rank == 4 and out.static and sum(out.shape[2:]) <= 128
        for axis, scale in enumerate(scales, 2):
            ignored = small and out.shape[axis] in (x.shape[axis], 2 * x.shape[axis])
            x = _nearest_axis(b, x, axis, out.shape[axis], None if ignored else scale, offset)
        return x

    return rule


def _linear_weights(fraction: Scalar) -> dict[int, Scalar]:
    return {0: 1 - fraction, 1: fraction}


def _cubic_weights(fraction: Scalar) -> dict[int, Scalar]:
    """Keys' kernel with a = -0.75."""

    def near(t: Scalar) -> Scalar:
        return (t * 1.25 - 2.25) * t * t + 1

    def far(t: Scalar) -> Scalar:
        return ((t * -0.75 + 3.75) * t - 6) * t + 3

    return {-1: far(fraction + 1), 0: near(fraction), 1: near(1 - fraction), 2: far(2 - fraction)}


def _blend_axis(
    b: Builder, x: Tensor, axis: int, new_length: Size, scale: float | None, corners: bool, cubic: bool
) -> Tensor:
    length, real = x.shape[axis], widened(x.dtype)
    if new_length == length and not cubic:
        return x

    def element(index: Index) -> Scalar:
        position, last = b.scalar(index[axis], real), b.scalar(length - 1)
        if corners:
            source = position * (last.to(real) / b.scalar(new_length - 1, real).maximum(1))
        else:
            source = (position + 0.5) * _ratio(b, length, new_length, scale, real) - 0.5
        if not cubic:
            source = where(b.scalar(new_length).eq(b.scalar(length)), position, source.maximum(0))
        base = source.apply("math.floor").to(torch.int64).minimum(last)
        fraction = (source - base.to(real)).maximum(0).minimum(1)
        terms = [
            b.load(x, replaced(index, axis, (base + tap).minimum(last).maximum(0))).to(real) * weight
            for tap, weight in (_cubic_weights if cubic else _linear_weights)(fraction).items()
        ]
        return functools.reduce(operator.add, terms)

    return b.tabulate(replaced(x.shape, axis, new_length), real, element)


def _blend(cubic: bool) -> Callable[..., Tensor]:
    def rule(b: Builder, out: Value, x: Tensor, _: Any, corners: bool, *scales: float | None) -> Tensor:
        if not x.dtype.is_floating_point:
            raise Unsupported("only floats are interpolated")
        for axis, scale in reversed(list(enumerate(scales, 2))):
            x = _blend_axis(b, x, axis, out.shape[axis], scale, corners, cubic)
        return x

    return rule


def _with_listed_scales(rule: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda b, out, x, *args: rule(b, out, x, *args[:-1], *(args[-1] or [None] * (x.rank - 2)))


_BY_OPERATOR: dict[Any, Callable[..., Tensor]] = {
    **{getattr(aten, f"upsample_nearest{n}d"): _nearest(0) for n in (1, 2, 3)},
    **{getattr(aten, f"_upsample_nearest_exact{n}d"): _nearest(0.5) for n in (1, 2, 3)},
    aten.upsample_linear1d: _blend(cubic=False),
    aten.upsample_bilinear2d: _blend(cubic=False),
    aten.upsample_trilinear3d: _blend(cubic=False),
    aten.upsample_bicubic2d: _blend(cubic=True),
}
RULES: dict[Any, Callable[..., Any]] = {
    **{op.default: rule for op, rule in _BY_OPERATOR.items()},
    **{op.vec: _with_listed_scales(rule) for op, rule in _BY_OPERATOR.items()},
}
