"""Writes at positions that a tensor gives. Those to one place are made in order, as in eager."""

import functools
import math
import operator
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from torchkiln.frontend.lowering.builder.routine import Routine
from torchkiln.frontend.lowering.builder.scalars import Scalar
from torchkiln.frontend.lowering.builder.sizes import require
from torchkiln.frontend.lowering.builder.tensors import Builder, Index, Tensor, replaced, unflattened
from torchkiln.frontend.lowering.rules.gathers import (
    at_least_1d,
    broadcastable,
    check_positions,
    clamped,
    select,
)
from torchkiln.frontend.lowering.steps.graph import Size, Value
from torchkiln.frontend.lowering.steps.sizes import floor_divide, larger, same_size, smaller

aten = torch.ops.aten

Combine = Callable[[Scalar, Scalar], Scalar]

_COMBINE: dict[str | None, Combine] = {
    None: lambda _, new: new,
    **dict.fromkeys(("add", "sum"), operator.add),
    **dict.fromkeys(("multiply", "prod"), operator.mul),
    "amax": Scalar.maximum,
    "amin": Scalar.minimum,
}
_CYCLES = 1
_NARROWEST_ROW = 8
_NARROWEST_STRIP, _MOST_STRIPS = 128, 8


def _update(
    b: Builder,
    x: Tensor,
    extents: Sequence[Size],
    kept: Collection[int],
    target: Callable[[Index], Index],
    values: Any,
    combine: Combine,
) -> Tensor:
    """For each index within `extents`, combine the element of `values` there into `x` at `target(index)`.

    Indices that differ on a `kept` axis have different targets. So a task takes one step of such axes that
    lead, and one strip of such an axis that is last.
    """
    if 0 in extents:
        return x
    r, extents = Routine(b), list(extents)
    result, last = r.array(x), len(extents) - 1
    leading = next(axis for axis in range(len(extents) + 1) if axis not in kept or axis == last)
    strips = 1
    if last in kept:
        strips = larger(smaller(floor_divide(extents[last], _NARROWEST_STRIP), _MOST_STRIPS), 1)
    with r.tasks(math.prod(extents[:leading]) * strips, _CYCLES) as task, ExitStack() as loops:
        *index, strip = unflattened(b, task, [*extents[:leading], strips])
        for axis, extent in enumerate(map(b.scalar, extents[leading:]), leading):
            ends = [(strip + n) * extent / b.scalar(strips) for n in (0, 1)] if axis == last else [0, extent]
            index.append(loops.enter_context(r.for_(*ends)))
        place = tuple(target(index))
        result[place] = combine(result[place], b.broadcast(values, index, x.dtype))
    return result.tensor


def _grouped(b: Builder, positions: Tensor, size: Size) -> tuple[Tensor, Tensor]:
    """A counting sort. `order[starts[n] : starts[n + 1]]` are the places where `positions` holds n."""
    r, count = Routine(b), positions.shape[0]
    starts, order = r.zeros([size + 2], torch.int64), r.result([count], torch.int64)
    with r.kernel(1):
        with r.for_(0, count) as place:
            starts[b.load(positions, [place]) + 2] += 1
        with r.for_(2, size + 2) as position:
            starts[position] += starts[position - 1]
        with r.for_(0, count) as place:
            slot = b.load(positions, [place]) + 1
            order[starts[slot]] = place
            starts[slot] += 1
    return starts.tensor, order.tensor


def _update_rows(
    b: Builder, x: Tensor, axis: int, positions: Tensor, values: Any, combine: Combine
) -> Tensor:
    """Each row of `x` collects the rows that are sent to it, so that `values` need never be stored."""
    starts, order = _grouped(b, positions, x.shape[axis])

    def element(index: Index) -> Scalar:
        start, stop = (b.load(starts, [index[axis] + side]) for side in (0, 1))

        def collect(step: Index, total: Scalar) -> list[Scalar]:
            source = replaced(index, axis, b.load(order, [start + step[0]]))
            return [combine(total, b.broadcast(values, source, x.dtype))]

        total: Scalar = b.loop([stop - start], [b.load(x, index)], collect)[0]
        return total

    return b.tabulate(x.shape, x.dtype, element)


def _has_rows(x: Tensor, axis: int) -> bool:
    """Whether what follows the axis fills vectors."""
    return axis < x.rank - 1 and not (isinstance(x.shape[-1], int) and x.shape[-1] < _NARROWEST_ROW)


def _index_put(
    b: Builder, out: Value, x: Tensor, indices: list[Tensor | None], values: Tensor, add: bool
) -> Tensor:
    selection, combine = select(b, x, indices), _COMBINE["add" if add else None]
    values = b.reshape(values, values.shape[max(values.rank - len(selection.shape), 0) :])
    values = broadcastable(b, values, selection.shape)
    (axis, positions), *others = selection.positions.items()
    if add and not others and positions.rank == 1 and _has_rows(x, axis) and 0 not in selection.shape:
        return _update_rows(b, x, axis, positions, values, combine)
    return _update(b, x, selection.shape, selection.kept, selection.source, values, combine)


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
    x, positions, combine = at_least_1d(b, x), at_least_1d(b, positions), _COMBINE[reduce]
    values = at_least_1d(b, values) if isinstance(values, Tensor) else values
    axis, extents = axis % x.rank, positions.shape
    limits = [replaced(x.shape, axis, extents[axis]), values.shape if isinstance(values, Tensor) else ()]
    for shape in limits:
        for extent, size in zip(extents, shape, strict=False):
            require(b, extent - 1, size, "a scatter reaches index {0} of size {1}")
    positions = b.before_broadcast(positions)
    check_positions(b, positions, x.shape[axis], math.prod(extents))

    def position(index: Index) -> Scalar:
        return clamped(b.broadcast(positions, index, torch.int64), b.scalar(x.shape[axis]))

    kept = [n for n in range(x.rank) if n != axis]
    sends_rows = all(same_size(extents[n], x.shape[n]) for n in kept) and all(
        size == 1 for n, size in enumerate(positions.shape, x.rank - positions.rank) if n != axis
    )
    if sends_rows and _has_rows(x, axis) and (reduce or not isinstance(values, Tensor)):
        rows = b.tabulate(
            [extents[axis]], torch.int64, lambda i: position(replaced([0] * x.rank, axis, i[0]))
        )
        result = _update_rows(b, x, axis, rows, values, combine)
    else:
        result = _update(b, x, extents, kept, lambda i: replaced(i, axis, position(i)), values, combine)
    return b.reshape(result, out.shape)


RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.index_put, aten._unsafe_index_put), _index_put),
    **dict.fromkeys((aten.scatter, aten.scatter_reduce), _scatter),
    aten.scatter_add: functools.partial(_scatter, reduce="add"),
}
