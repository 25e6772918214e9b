"""Reads at positions that a tensor gives. Every position is checked, and none is read out of bounds."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchkiln.frontend.lowering.builder.scalars import Scalar, bit_length, check, where
from torchkiln.frontend.lowering.builder.sizes import require_equal
from torchkiln.frontend.lowering.builder.tensors import Builder, Index, Tensor, replaced
from torchkiln.frontend.lowering.rules.pointwise import common_type
from torchkiln.frontend.lowering.steps.dtypes import is_mask
from torchkiln.frontend.lowering.steps.errors import Unsupported
from torchkiln.frontend.lowering.steps.graph import Size, Value
from torchkiln.frontend.lowering.steps.sizes import larger, same_size

aten = torch.ops.aten


def checked_position(given: Scalar, size: Scalar, name: str = "index") -> Scalar:
    """Checks a position against `size`. Returns it, or 0 if the check fails."""
    given = given.to(torch.int64)
    valid = (given >= 0) & (given < size)
    check(valid, name + " {0} is out of range for size {1}", given, size)
    return where(valid, given, 0)


def clamped(position: Scalar, size: Scalar) -> Scalar:
    """The position, or the last one if it is out of range on either side."""
    return position.to(torch.int64).apply("arith.minui", size - 1)


def check_positions(b: Builder, positions: Tensor, size: Size, uses: Size, *, from_end: bool = False) -> None:
    """Checks positions, which are used so many times in all, against an axis of `size`."""
    if is_mask(positions):
        raise Unsupported("the number of elements that a mask selects depends on the data")
    if size == 0 and isinstance(uses, int) and uses:
        raise Unsupported("it indexes an axis with no elements")
    if size == 0 or not isinstance(size, int):
        check(b.scalar(uses).eq(0) | (b.scalar(size) > 0), "an index is out of range for size 0")
    may_be_unused = not same_size(uses, math.prod(positions.shape))

    def element(index: Index) -> Scalar:
        given, limit = b.load(positions, index).to(torch.int64), b.scalar(size)
        valid = (given >= (-limit if from_end else 0)) & (given < limit)
        valid = valid | b.scalar(uses).eq(0) if may_be_unused else valid
        check(valid, "index {0} is out of range for size {1}", given, limit)
        return valid

    b.tabulate(positions.shape, torch.bool, element)


def checked(b: Builder, positions: Tensor, size: Size, *, from_end: bool = False) -> Tensor:
    """Positions that are safe to use on an axis of `size`. Negative ones are errors unless `from_end`."""
    check_positions(b, b.before_broadcast(positions), size, math.prod(positions.shape), from_end=from_end)
    shape, positions = positions.shape, b.before_broadcast(positions)

    def element(index: Index) -> Scalar:
        given, limit = b.load(positions, index).to(torch.int64), b.scalar(size)
        return clamped(where(given < 0, given + limit, given) if from_end else given, limit)

    safe = b.tabulate(positions.shape, torch.int64, element)
    return safe if safe.shape == shape else b.expand(safe, shape, torch.int64)


def at_least_1d(b: Builder, x: Tensor) -> Tensor:
    return x if x.rank else b.reshape(x, [1])


def broadcastable(b: Builder, x: Tensor, shape: Sequence[Size]) -> Tensor:
    """`x` with each size either 1 or that of `shape`. Export does not tie the sizes of a write's operands."""
    wanted = [
        1 if size == 1 else new for size, new in zip(x.shape, shape[len(shape) - x.rank :], strict=True)
    ]
    unsure = [axis for axis in range(x.rank) if not same_size(x.shape[axis], wanted[axis])]
    for axis in unsure:
        size, new = b.scalar(x.shape[axis]), b.scalar(wanted[axis])
        check(size.eq(new) | size.eq(1), "size {0} cannot be broadcast to size {1}", size, new)

    def element(index: Index) -> Scalar:
        last = [b.scalar(size - 1) for size in x.shape]
        return b.load(x, [b.scalar(i).minimum(last[n]) if n in unsure else i for n, i in enumerate(index)])

    return b.tabulate(wanted, x.dtype, element) if unsure else x


def _common_size(sizes: Sequence[Size]) -> Size:
    others = [size for size in sizes if size != 1] or [1]
    return next((size for size in others if isinstance(size, int)), functools.reduce(larger, others))


@dataclass(frozen=True)
class Selection:
    """What `x[indices]` selects: its shape, and for each index into it the index into `x`.

    `positions` has the safe positions for each axis of `x` that is indexed. The others are the `kept` axes.
    """

    shape: list[Size]
    positions: dict[int, Tensor]
    kept: list[int]
    source: Callable[[Index], Index]


def select(b: Builder, x: Tensor, indices: list[Tensor | None]) -> Selection:
    """Resolves advanced indices. Their broadcast axes replace the indexed ones if adjacent, or lead."""
    given = {
        n: checked(b, each, x.shape[n], from_end=True) for n, each in enumerate(indices) if each is not None
    }
    rank = max(each.rank for each in given.values())
    shapes = [[1] * (rank - each.rank) + list(each.shape) for each in given.values()]
    common = [_common_size(sizes) for sizes in zip(*shapes, strict=True)]
    given = {axis: broadcastable(b, each, common) for axis, each in given.items()}
    first = min(given) if max(given) - min(given) + 1 == len(given) else 0
    others = [size for axis, size in enumerate(x.shape) if axis not in given]

    def source(index: Index) -> Index:
        shared, rest = index[first : first + rank], index[:first] + index[first + rank :]
        return [
            b.broadcast(given[n], shared, torch.int64) if n in given else rest.pop(0) for n in range(x.rank)
        ]

    kept = [*range(first), *range(first + rank, len(others) + rank)]
    return Selection(others[:first] + common + others[first:], given, kept, source)


def _index(b: Builder, out: Value, x: Tensor, indices: list[Tensor | None]) -> Tensor:
    selection = select(b, x, indices)
    return b.tabulate(out.shape, x.dtype, lambda index: b.load(x, selection.source(index)))


def _embedding(b: Builder, out: Value, table: Tensor, ids: Tensor, *_: Any) -> Tensor:
    rows = checked(b, ids, table.shape[0])
    return b.tabulate(
        out.shape, out.dtype, lambda index: b.load(table, [b.load(rows, index[:-1]), index[-1]])
    )


def _index_select(b: Builder, out: Value, x: Tensor, axis: int, positions: Tensor) -> Tensor:
    x = at_least_1d(b, x)
    safe = checked(b, at_least_1d(b, positions), x.shape[axis])
    shape = replaced(x.shape, axis, safe.shape[0])
    return b.reshape(
        b.tabulate(shape, x.dtype, lambda i: b.load(x, replaced(i, axis, b.load(safe, [i[axis]])))), out.shape
    )


def _gather(b: Builder, out: Value, x: Tensor, axis: int, positions: Tensor, sparse_grad: bool) -> Tensor:
    if out.empty:
        return b.empty(out.shape, out.dtype)
    x = at_least_1d(b, x)
    safe = checked(b, at_least_1d(b, positions), x.shape[axis])
    return b.reshape(
        b.tabulate(safe.shape, x.dtype, lambda i: b.load(x, replaced(i, axis, b.load(safe, i)))), out.shape
    )


def _search_sorted(
    b: Builder,
    out: Value,
    edges: Tensor,
    wanted: Any,
    right: bool,
    side: Any = None,
    sorter: Any = None,
    **_: Any,
) -> Tensor:
    if sorter is not None:
        edges = _gather(b, edges, edges, -1, sorter, False)
    if edges.empty:
        return b.full(out.shape, out.dtype, 0)
    for rows, queries in zip(edges.shape[:-1], out.shape, strict=False):
        require_equal(b, rows, queries, "searchsorted got {0} sorted rows for {1} rows of values")
    dtype, length = common_type(edges, wanted), b.scalar(edges.shape[-1])
    halvings = bit_length(length)

    def search(index: Index) -> Scalar:
        number = b.broadcast(wanted, index, dtype)

        def halve(_: Index, low: Scalar, high: Scalar) -> list[Scalar]:
            middle = (low + high).apply("arith.shrui", 1)
            edge = b.load(edges, [*index[: edges.rank - 1], middle.minimum(length - 1)]).to(dtype)
            before = (edge > number) if right or side == "right" else (edge >= number)
            return [where(~before & (low < high), middle + 1, low), where(before, middle, high)]

        place: Scalar = b.loop([halvings], [length.like(0), length], halve)[0]
        return place

    return b.tabulate(out.shape, out.dtype, search)


RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.index.Tensor, aten._unsafe_index), _index),
    aten.embedding: _embedding,
    aten.index_select.default: _index_select,
    aten.gather.default: _gather,
    aten.searchsorted: _search_sorted,
    aten.bucketize: lambda b, out, wanted, edges, **options: _search_sorted(b, out, edges, wanted, **options),
}
