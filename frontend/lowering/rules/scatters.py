"""Writes at positions that a tensor gives. They run in order, so that repeated positions act as in eager."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from torchkiln.frontend.lowering.builder.scalars import Scalar
from torchkiln.frontend.lowering.builder.sizes import require
from torchkiln.frontend.lowering.builder.tensors import Builder, Index, Tensor, replaced
from torchkiln.frontend.lowering.rules.gathers import at_least_1d, broadcastable, checked, select
from torchkiln.frontend.lowering.steps.graph import Size, Value

aten = torch.ops.aten

Combine = Callable[[Scalar, Scalar], Scalar]

_COMBINE: dict[str | None, Combine] = {
    None: lambda _, new: new,
    **dict.fromkeys(("add", "sum"), operator.add),
    **dict.fromkeys(("multiply", "prod"), operator.mul),
    "amax": Scalar.maximum,
    "amin": Scalar.minimum,
}


def _update(
    b: Builder,
    x: Tensor,
    extents: list[Size],
    target: Callable[[Index], Index],
    values: Any,
    combine: Combine,
) -> Tensor:
    """For each index within `extents`, combine the element of `values` there into `x` at `target(index)`."""

    def body(index: Index, result: Tensor) -> list[Tensor]:
        place = target(index)
        return [b.store(result, place, combine(b.load(result, place), b.broadcast(values, index, x.dtype)))]

    result: Tensor = b.loop(extents, [x], body)[0]
    return result


def _index_put(
    b: Builder, out: Value, x: Tensor, indices: list[Tensor | None], values: Tensor, add: bool
) -> Tensor:
    selection = select(b, x, indices)
    values = b.reshape(values, values.shape[max(values.rank - len(selection.shape), 0) :])
    values = broadcastable(b, values, selection.shape)
    return _update(b, x, selection.shape, selection.source, values, _COMBINE["add" if add else None])


def _scatter(
    b: Builder,
    out: Value,
    x: Tensor,
    axis: int,
    positions: Tensor,
    values: Any,
    reduce: str | None = None,
    **_: Any,
) -> Tensor:
    if positions.empty:
        return x
    x = at_least_1d(b, x)
    safe = checked(b, at_least_1d(b, positions), x.shape[axis])
    values = at_least_1d(b, values) if isinstance(values, Tensor) else values
    limits = [replaced(x.shape, axis, safe.shape[axis]), values.shape if isinstance(values, Tensor) else ()]
    for shape in limits:
        for extent, size in zip(safe.shape, shape, strict=False):
            require(b, extent - 1, size, "a scatter reaches index {0} of size {1}")
    result = _update(
        b, x, list(safe.shape), lambda i: replaced(i, axis, b.load(safe, i)), values, _COMBINE[reduce]
    )
    return b.reshape(result, out.shape)


RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.index_put, aten._unsafe_index_put), _index_put),
    **dict.fromkeys((aten.scatter, aten.scatter_reduce), _scatter),
    aten.scatter_add: functools.partial(_scatter, reduce="add"),
}
