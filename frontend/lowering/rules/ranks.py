"""Sorting, and elements chosen by rank: top-k, k-th value, median and mode, whose ties fall as in eager."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from torchkiln.frontend.lowering.builder.routine import Routine
from torchkiln.frontend.lowering.builder.scalars import Scalar, where
from torchkiln.frontend.lowering.builder.sizes import require
from torchkiln.frontend.lowering.builder.tensors import Builder, Tensor
from torchkiln.frontend.lowering.rules.algorithms.keys import key_type, sort_key
from torchkiln.frontend.lowering.rules.algorithms.radix import RadixSort
from torchkiln.frontend.lowering.rules.algorithms.sorting import SortBuffer, SortItem
from torchkiln.frontend.lowering.rules.lines import around_axis, line_at, line_count
from torchkiln.frontend.lowering.steps.dtypes import highest
from torchkiln.frontend.lowering.steps.graph import Size, Value

aten = torch.ops.aten

Order = Callable[[SortItem, SortItem], Scalar]

_CYCLES = 8
_HEAP_RATIO = 64  # eager keeps a heap when it wants no more than one element in this many


def _by_key(first: SortItem, second: SortItem) -> Scalar:
    return first.key < second.key


def _is_nan(item: SortItem, x: Tensor) -> Scalar:
    return item.key.eq(highest(item.key.dtype)) & x.dtype.is_floating_point


class _RowSelector:
    """Picks `count` items from each row along an axis."""

    def __init__(self, b: Builder, x: Tensor, axis: int, count: Size, before: Order = _by_key) -> None:
        self._x = around_axis(b, x, axis)
        outer, length, inner = self._x.shape
        require(b, count - 1, length, "index {0} is out of range for size {1}")
        self.r = r = Routine(b)
        self.length = b.scalar(length)
        self.row = SortBuffer(r, length, key_type(x.dtype), before)
        self._results = [r.result([outer, count, inner], kind) for kind in (x.dtype, torch.int64)]

    @contextmanager
    def each_row(self, descending: bool = False) -> Iterator[Callable[[Any, SortItem], None]]:
        """Fills `row`, and gives a function that puts an item at a position of the results."""
        r, b = self.r, self.r.b
        with r.tasks(line_count(self._x), _CYCLES) as number:
            outer, inner = line_at(b, self._x, number)
            with r.for_(0, self.length) as place:
                self.row[place] = SortItem(
                    sort_key(b.load(self._x, [outer, place, inner]), descending), place
                )

            def pick(position: Any, item: SortItem) -> None:
                parts = b.load(self._x, [outer, item.place, inner]), item.place
                for result, part in zip(self._results, parts, strict=True):
                    result[outer, position, inner] = part

            yield pick

    def results(self, out: Value) -> list[Tensor]:
        return [self.r.b.reshape(result.tensor, out.shape) for result in self._results]


def sort(
    b: Builder, out: Value, x: Tensor, dim: int, descending: bool, stable: bool | None = None
) -> list[Tensor]:
    """It is always stable."""
    r, lines = Routine(b), around_axis(b, x, dim)
    values, places = (r.result(lines.shape, dtype) for dtype in (x.dtype, torch.int64))
    sorter = RadixSort(r, lines.shape[1], key_type(x.dtype))
    with r.tasks(line_count(lines), _CYCLES) as number:
        outer, inner = line_at(b, lines, number)
        order = sorter.order(lambda place: sort_key(b.load(lines, [outer, place, inner]), descending))
        with r.for_(0, lines.shape[1]) as position:
            places[outer, position, inner] = place = order(position)
            values[outer, position, inner] = b.load(lines, [outer, place, inner])
    return [b.reshape(result.tensor, x.shape) for result in (values, places)]


def _top_k(
    b: Builder, out: Value, x: Tensor, k: Size, axis: int, largest: bool, ordered: bool
) -> list[Tensor]:
    selector = _RowSelector(b, x, axis, k if x.rank else 1)
    r, row, length, count = selector.r, selector.row, selector.length, b.scalar(k if x.rank else 1)
    with selector.each_row(descending=largest) as pick:
        few = count * _HEAP_RATIO <= length
        with r.if_(few & (count > 0)):
            row.sort_least(count.like(0), count, length)
        with r.if_(~few & (count > 0)):
            row.select(count - 1, length)
            if ordered:
                row.sort(count - 1)
        with r.for_(0, count) as position:
            pick(position, row[position])
    return selector.results(out)


def _kth_value(b: Builder, out: Value, x: Tensor, k: Size, axis: int, _: bool) -> list[Tensor]:
    """The k-th least value, by Hoare's selection with the pivots that eager takes."""
    require(b, 0, k, "k is {1}, but must be positive")
    require(b, k - 1, x.shape[axis] if x.rank else 1, "index {0} is out of range for size {1}")
    selector = _RowSelector(b, x, axis, 1)
    r, row, rank = selector.r, selector.row, b.scalar(k - 1)

    def order(first: Scalar, second: Scalar) -> None:
        with r.if_(_by_key(row[second], row[first])):
            row.swap(first, second)

    with selector.each_row() as pick:
        left, right = r.variable(0), r.variable(selector.length - 1)
        with r.while_(lambda: right - left > 1):
            row.swap(left + (right - left) / 2, left + 1)
            for pair in ((left + 1, right), (left, right), (left + 1, left)):
                order(*pair)
            low, high = row.exchange(left + 2, right.now, row[left])
            met = low.eq(high).to(torch.int64)
            low, high = low + met, high - met
            row.swap(left, high)
            left.set(where(high <= rank, low, left))
            right.set(where(high >= rank, high - 1, right))
        with r.if_(right > left):
            order(left, right)
        pick(0, row[rank])
    return selector.results(out)


def _median(skips_nan: bool) -> Callable[..., list[Tensor]]:
    """The lower middle value. Unless NaN is skipped, the first NaN wins."""

    def rule(b: Builder, out: Value, x: Tensor, axis: int, _: bool) -> list[Tensor]:
        def before(first: SortItem, second: SortItem) -> Scalar:
            is_tie = first.key.eq(second.key) & ~_is_nan(first, x)
            return _by_key(first, second) | (is_tie & (first.place < second.place))

        selector = _RowSelector(b, x, axis, 1, before)
        r, row, length = selector.r, selector.row, selector.length
        with selector.each_row() as pick:
            numbers, first_nan = r.variable(0), r.variable(length)
            with r.for_(0, length) as place:
                numbers.set(numbers + (~_is_nan(row[place], x)).to(torch.int64))
                first_nan.set(first_nan.minimum(where(_is_nan(row[place], x), place, length)))
            middle = (numbers - 1).maximum(0) / 2
            selects = numbers.eq(length) | skips_nan
            with r.if_(selects):
                row.select(middle, length)
            pick(0, row[where(selects, middle, first_nan)])
        return selector.results(out)

    return rule


def _mode(b: Builder, out: Value, x: Tensor, axis: int, _: bool) -> list[Tensor]:
    """The least of the commonest values."""
    selector = _RowSelector(b, x, axis, 1)
    r, row = selector.r, selector.row
    with selector.each_row() as pick:
        row.sort(selector.length)
        run, longest, best = r.variable(0), r.variable(0), r.variable(0)
        with r.for_(0, selector.length) as position:
            repeats = row[position].key.eq(row[(position - 1).maximum(0)].key) & ~_is_nan(row[position], x)
            run.set(where(repeats, run + 1, 1))
            best.set(where(run > longest, position, best))
            longest.set(longest.maximum(run))
        pick(0, row[best])
    return selector.results(out)


def _unless_empty(rule: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
    def guarded(b: Builder, out: Value, *args: Any, **options: Any) -> list[Tensor]:
        if out.empty:
            return [b.empty(out.shape, dtype) for dtype in (out.dtype, torch.int64)]
        return rule(b, out, *args, **options)

    return guarded


RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.sort.default, aten.sort.stable), _unless_empty(sort)),
    aten.topk.default: _unless_empty(_top_k),
    aten.kthvalue.default: _unless_empty(_kth_value),
    aten.median.dim: _unless_empty(_median(skips_nan=False)),
    aten.nanmedian.dim: _unless_empty(_median(skips_nan=True)),
    aten.mode.default: _unless_empty(_mode),
}
