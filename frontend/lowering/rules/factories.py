"""Operations that make a tensor from numbers alone."""

from collections.abc import Callable
from typing import Any

import torch

from torchkiln.frontend.lowering.builder.scalars import Scalar, where
from torchkiln.frontend.lowering.builder.tensors import Builder, Index, Tensor
from torchkiln.frontend.lowering.steps.dtypes import widened
from torchkiln.frontend.lowering.steps.graph import Value

aten, prims = torch.ops.aten, torch.ops.prims


def _filled(number: float) -> Callable[..., Tensor]:
    return lambda b, out, *_, **__: b.full(out.shape, out.dtype, number)


def _filled_with_last(b: Builder, out: Value, *args: Any, **_: Any) -> Tensor:
    number = args[-1]
    if isinstance(number, Tensor):
        return b.tabulate(out.shape, out.dtype, lambda _: b.load(number, []))
    return b.full(out.shape, out.dtype, number)


def _range(b: Builder, out: Value, start: Any, step: Any) -> Tensor:
    wide = torch.float64 if out.dtype.is_floating_point else torch.int64
    return b.tabulate(
        out.shape,
        out.dtype,
        lambda index: b.scalar(start, wide) + b.scalar(index[0], wide) * b.scalar(step, wide),
    )


def identity(b: Builder, out: Value, *_: Any) -> Tensor:
    return b.tabulate(out.shape, out.dtype, lambda index: b.scalar(index[-2]).eq(b.scalar(index[-1])))


# Any contents are right for an uninitialised tensor, and zeros keep runs repeatable.
_UNINITIALISED = (aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided)


def _linspace(b: Builder, out: Value, start: Any, end: Any, count: Any) -> Tensor:
    """As in eager, the ends take the result's type first, and each half counts from its own end."""
    real = widened(out.dtype) if out.dtype.is_floating_point else torch.float64

    def element(index: Index) -> Scalar:
        first, last = (b.broadcast(number, [], out.dtype).to(real) for number in (start, end))
        place, gaps = b.scalar(index[0]), b.scalar(count - 1)
        step = (last - first) / gaps.to(real)
        rising = step.apply("math.fma", place.to(real), first)
        falling = step.apply("math.fma", (place - gaps).to(real), last)
        return where(gaps.eq(0), first, where(place * 2 < gaps, rising, falling))

    return b.tabulate(out.shape, out.dtype, element)


RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, *_UNINITIALISED), _filled(0)),
    **dict.fromkeys((aten.empty_permuted, prims.empty_strided), _filled(0)),
    **dict.fromkeys((aten.ones, aten.ones_like, aten.new_ones), _filled(1)),
    **dict.fromkeys((aten.full, aten.full_like, aten.new_full, aten.scalar_tensor), _filled_with_last),
    **dict.fromkeys((aten.fill, prims.fill), _filled_with_last),
    aten.arange.default: lambda b, out, end: _range(b, out, 0, 1),
    aten.arange.start: lambda b, out, start, end: _range(b, out, start, 1),
    aten.arange.start_step: lambda b, out, start, end, step: _range(b, out, start, step),
    prims.iota: lambda b, out, length, start, step, **_: _range(b, out, start, step),
    aten.eye: identity,
    aten.linspace: _linspace,
}
