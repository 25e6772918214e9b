"""Reductions over some or all axes."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from torchkiln.frontend.lowering.builder.scalars import Scalar, where
from torchkiln.frontend.lowering.builder.tensors import Builder, Index, Tensor, flat_position
from torchkiln.frontend.lowering.steps.dtypes import highest, lowest, widened
from torchkiln.frontend.lowering.steps.graph import Value
from torchkiln.frontend.lowering.steps.operators import Axes, reduced_axes

aten, prims = torch.ops.aten, torch.ops.prims

Combine = Callable[[Scalar, Scalar], Scalar]


def _reduce(
    b: Builder,
    x: Tensor,
    axes: list[int],
    dtype: torch.dtype,
    element: Callable[[Scalar, Index, Index], Scalar],
    combine: Combine,
    start: float,
) -> Tensor:
    """Reduces over `axes`, which the result lacks."""
    kept = [axis for axis in range(x.rank) if axis not in axes]

    def read(outer: Index, inner: Index) -> Scalar:
        placed = dict(zip(kept + axes, outer + inner, strict=True))
        return element(b.load(x, [placed[axis] for axis in range(x.rank)]), outer, inner)

    return b.reduce(
        [x.shape[axis] for axis in kept], dtype, [x.shape[axis] for axis in axes], read, combine, start
    )


def _accumulate(combine: Combine, start: float) -> Callable[..., Tensor]:
    """A sum or product. Elements are cast to the result's type, then accumulated in the wide one."""

    def rule(b: Builder, out: Value, x: Tensor, axes: Axes = None, *_: Any, **__: Any) -> Tensor:
        total = _reduce(
            b, x, reduced_axes(x, axes), widened(out.dtype), lambda e, *_: e.to(out.dtype), combine, start
        )
        return b.reshape(total, out.shape)

    return rule


def _logical(combine: Combine, start: bool) -> Callable[..., Tensor]:
    def rule(b: Builder, out: Value, x: Tensor, axes: Axes = None, *_: Any) -> Tensor:
        axes = [] if axes == [] else reduced_axes(x, axes)
        return b.reshape(
            _reduce(b, x, axes, torch.bool, lambda element, *_: element, combine, start), out.shape
        )

    return rule


def _extreme(b: Builder, x: Tensor, axes: list[int], largest: bool) -> Tensor:
    combine, start = (Scalar.maximum, lowest(x.dtype)) if largest else (Scalar.minimum, highest(x.dtype))
    return _reduce(b, x, axes, widened(x.dtype), lambda element, *_: element, combine, start)


def _first_place(b: Builder, x: Tensor, axes: list[int], extreme: Tensor) -> Tensor:
    """The first flat position, within the reduced axes, that holds the extreme. NaN beats every number."""

    def place(element: Scalar, outer: Index, inner: Index) -> Scalar:
        flat = flat_position(inner, [x.shape[axis] for axis in axes])
        element = element.to(extreme.dtype)
        return where(
            element.eq(b.load(extreme, outer)) | element.is_nan(), b.scalar(flat), highest(torch.int64)
        )

    return _reduce(b, x, axes, torch.int64, place, Scalar.minimum, highest(torch.int64))


def _extremes(largest: bool, *, values: bool = False, indices: bool = False) -> Callable[..., list[Tensor]]:
    def rule(b: Builder, out: Value, x: Tensor, axes: Axes = None, *_: Any, **__: Any) -> list[Tensor]:
        axes = reduced_axes(x, axes)
        extreme = _extreme(b, x, axes, largest)
        results = ([extreme] if values else []) + ([_first_place(b, x, axes, extreme)] if indices else [])
        return [b.reshape(result, out.shape) for result in results]

    return rule


RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.sum, prims.sum), _accumulate(operator.add, 0)),
    **dict.fromkeys((aten.prod, prims.prod), _accumulate(operator.mul, 1)),
    **dict.fromkeys((aten.amax, aten.max.default, prims.amax), _extremes(True, values=True)),
    **dict.fromkeys((aten.amin, aten.min.default, prims.amin), _extremes(False, values=True)),
    aten.argmax: _extremes(True, indices=True),
    aten.argmin: _extremes(False, indices=True),
    aten.max.dim: _extremes(True, values=True, indices=True),
    aten.min.dim: _extremes(False, values=True, indices=True),
    aten.any: _logical(operator.or_, False),
    aten.all: _logical(operator.and_, True),
}
