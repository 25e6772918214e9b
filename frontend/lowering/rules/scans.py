"""Operations that walk along one axis in order: running totals, running extremes and sorting."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from torchkiln.frontend.lowering.builder.scalars import Scalar, bit_length, where
from torchkiln.frontend.lowering.builder.tensors import Builder, Index, Tensor, replaced
from torchkiln.frontend.lowering.rules.algorithms.sorting import sorts_before
from torchkiln.frontend.lowering.rules.gathers import at_least_1d
from torchkiln.frontend.lowering.steps.dtypes import highest, lowest
from torchkiln.frontend.lowering.steps.graph import Value

aten = torch.ops.aten

State = list[Scalar]


def _scan(
    b: Builder,
    x: Tensor,
    axis: int,
    start: State,
    advance: Callable[[State, Scalar, Scalar], State],
    dtypes: list[torch.dtype],
) -> list[Tensor]:
    """A tensor for each part of the state that `advance(state, element, position)` leaves."""
    rows = at_least_1d(b, x)

    def row(index: Index, *results: Tensor) -> list[Any]:
        def step(position: Index, *carried: Any) -> list[Any]:
            place = replaced(index, axis, position[0])
            state = advance(list(carried[: len(start)]), b.load(rows, place), position[0])
            return [
                *state,
                *map(lambda result, part: b.store(result, place, part), carried[len(start) :], state),
            ]

        return b.loop([rows.shape[axis]], [*start, *results], step)[len(start) :]

    results = b.loop(replaced(rows.shape, axis, 1), [b.full(rows.shape, dtype, 0) for dtype in dtypes], row)
    return [b.reshape(result, x.shape) for result in results]


def _running(combine: Callable[[Scalar, Scalar], Scalar], start: float) -> Callable[..., list[Tensor]]:
    def rule(b: Builder, out: Value, x: Tensor, axis: int) -> list[Tensor]:
        wide = torch.float64 if out.dtype.is_floating_point else out.dtype

        def advance(state: State, element: Scalar, _: Scalar) -> State:
            return [combine(state[0], element.to(out.dtype).to(wide))]

        return _scan(b, x, axis, [b.scalar(start, wide)], advance, [out.dtype])

    return rule


def log_add_exp(x: Scalar, y: Scalar) -> Scalar:
    large, small = x.maximum(y), x.minimum(y)
    return large + where(large.eq(small), 0, small - large).apply("math.exp").apply("math.log1p")


def _running_extreme(largest: bool) -> Callable[..., list[Tensor]]:
    def advance(state: State, element: Scalar, position: Scalar) -> State:
        best, place = state
        wins = element.is_nan() | (element >= best if largest else element <= best)
        return [where(wins, element, best), where(wins, position, place)]

    def rule(b: Builder, out: Value, x: Tensor, axis: int) -> list[Tensor]:
        start = [b.scalar((lowest if largest else highest)(x.dtype), x.dtype), b.scalar(0)]
        return _scan(b, x, axis, start, advance, [x.dtype, torch.int64])

    return rule


def sort(
    b: Builder, out: Value, x: Tensor, dim: int, descending: bool, stable: bool | None = None
) -> list[Tensor]:
    """A stable bottom-up merge sort of positions, to and fro between the halves of a scratch tensor."""
    rows = at_least_1d(b, x)
    length = b.scalar(rows.shape[dim])
    passes = bit_length((length - 1).maximum(0))

    def before(first: Scalar, second: Scalar) -> Scalar:
        return sorts_before(second, first) if descending else sorts_before(first, second)

    def merge(index: Index, order: Tensor) -> list[Tensor]:
        level, *row = index
        width, source = length.like(1).apply("arith.shli", level), level % 2

        def step(position: Index, left: Scalar, order: Tensor) -> list[Any]:
            start = position[0] - position[0] % (width * 2)
            middle, end = (start + width).minimum(length), (start + width * 2).minimum(length)
            left = where(position[0].eq(start), start, left)
            right = middle + position[0] - left
            first, second = (
                b.load(order, [source, *replaced(row, dim, at.minimum(length - 1))]) for at in (left, right)
            )
            overtakes = before(
                b.load(rows, replaced(row, dim, second)), b.load(rows, replaced(row, dim, first))
            )
            from_right = (left >= middle) | ((right < end) & overtakes)
            place = [1 - source, *replaced(row, dim, position[0])]
            return [
                where(from_right, left, left + 1),
                b.store(order, place, where(from_right, second, first)),
            ]

        return b.loop([rows.shape[dim]], [length, order], step)[1:]

    unsorted = b.tabulate([2, *rows.shape], torch.int64, lambda index: b.scalar(index[1:][dim]))
    (halves,) = b.loop([passes, *replaced(rows.shape, dim, 1)], [unsorted], merge)
    order = b.tabulate(rows.shape, torch.int64, lambda index: b.load(halves, [passes % 2, *index]))
    values = b.tabulate(
        rows.shape, x.dtype, lambda index: b.load(rows, replaced(index, dim, b.load(order, index)))
    )
    return [b.reshape(values, x.shape), b.reshape(order, x.shape)]


RULES: dict[Any, Callable[..., Any]] = {
    aten.cumsum.default: _running(operator.add, 0),
    aten.cumprod.default: _running(operator.mul, 1),
    aten.logcumsumexp.default: _running(log_add_exp, lowest(torch.float64)),
    aten.cummax.default: _running_extreme(largest=True),
    aten.cummin.default: _running_extreme(largest=False),
    **dict.fromkeys((aten.sort.default, aten.sort.stable), sort),
}
