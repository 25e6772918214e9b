"""Elements chosen by their rank in a row: top-k, k-th value, median and mode. Ties fall as in eager."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from torchkiln.frontend.lowering.builder.routine import Routine
from torchkiln.frontend.lowering.builder.scalars import Scalar, where
from torchkiln.frontend.lowering.builder.sizes import require
from torchkiln.frontend.lowering.builder.tensors import Builder, Tensor
from torchkiln.frontend.lowering.rules.algorithms.sorting import SortBuffer, SortItem, sorts_before
from torchkiln.frontend.lowering.rules.gathers import at_least_1d
from torchkiln.frontend.lowering.steps.dtypes import widened
from torchkiln.frontend.lowering.steps.graph import Size, Value

aten = torch.ops.aten

Order = Callable[[SortItem, SortItem], Scalar]

_HEAP_RATIO = 64  # eager keeps a heap when it wants no more than one element in this many


def _ascending(first: SortItem, second: SortItem) -> Scalar:
    return sorts_before(first.key, second.key)


def _descending(first: SortItem, second: SortItem) -> Scalar:
    return _ascending(second, first)


def _stable(first: SortItem, second: SortItem) -> Scalar:
    return _ascending(first, second) | (first.key.eq(second.key) & (first.place < second.place))


class _RowSelector:
    """Picks `count` items from each row along an axis."""

    def __init__(self, b: Builder, x: Tensor, axis: int, count: Size, before: Order) -> None:
        x = at_least_1d(b, x)
        axis %= x.rank
        self._outer, self._inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
        self._x = b.reshape(x, [self._outer, x.shape[axis], self._inner])
        require(b, count - 1, x.shape[axis], "index {0} is out of range for size {1}")
        self.r = r = Routine(b)
        self.length = b.scalar(x.shape[axis])
        self.row = SortBuffer(r, x.shape[axis], widened(x.dtype), before)
        self._results = [r.zeros([self._outer, count, self._inner], kind) for kind in (x.dtype, torch.int64)]

    @contextmanager
    def each_row(self) -> Iterator[Callable[[Any, SortItem], None]]:
        """Fills `row`, and gives a function that puts an item at a position of the results."""
        r, b = self.r, self.r.b
        with r.kernel(self._outer * self._inner) as number:
            outer, inner = number / b.scalar(self._inner), number % b.scalar(self._inner)
            with r.for_(0, self.length) as place:
                self.row[place] = SortItem(b.load(self._x, [outer, place, inner]), place)

            def pick(position: Any, item: SortItem) -> None:
                for result, part in zip(self._results, (item.key, item.place), strict=True):
                    result[outer, position, inner] = part

            yield pick

    def results(self, out: Value) -> list[Tensor]:
        return [self.r.b.reshape(result.tensor, out.shape) for result in self._results]


def _top_k(
    b: Builder, out: Value, x: Tensor, k: Size, axis: int, largest: bool, ordered: bool
) -> list[Tensor]:
    selector = _RowSelector(b, x, axis, k if x.rank else 1, _descending if largest else _ascending)
    r, row, length, count = selector.r, selector.row, selector.length, b.scalar(k if x.rank else 1)
    with selector.each_row() as pick:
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
    selector = _RowSelector(b, x, axis, 1, _ascending)
    r, row, rank = selector.r, selector.row, b.scalar(k - 1)

    def order(first: Scalar, second: Scalar) -> None:
        with r.if_(_ascending(row[second], row[first])):
            row.swap(first, second)

    with selector.each_row() as pick:
        left, right = r.variable(0), r.variable(selector.length - 1)
        with r.while_(lambda: right - left > 1):
            row.swap(left + (right - left) / 2, left + 1)
            for pair in ((left + 1, right), (left, right), (left + 1, left)):
                order(*pair)
            pivot, low, high = row[left], r.variable(left + 1), r.variable(right)
            with r.while_(lambda: low <= high):
                low.set(low + 1)
                with r.while_(lambda: _ascending(row[low], pivot)):
                    low.set(low + 1)
                high.set(high - 1)
                with r.while_(lambda: _ascending(pivot, row[high])):
                    high.set(high - 1)
                with r.if_(low <= high):
                    row.swap(low, high)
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
        selector = _RowSelector(b, x, axis, 1, _stable)
        r, row, length = selector.r, selector.row, selector.length
        with selector.each_row() as pick:
            numbers, first_nan = r.variable(0), r.variable(0)
            with r.for_(0, length, backwards=True) as place:
                numbers.set(numbers + (~row[place].key.is_nan()).to(torch.int64))
                first_nan.set(where(row[place].key.is_nan(), place, first_nan))
            middle = (numbers - 1).maximum(0) / 2
            selects = numbers.eq(length) | skips_nan
            with r.if_(selects):
                row.select(middle, length)
            pick(0, row[where(selects, middle, first_nan)])
        return selector.results(out)

    return rule


def _mode(b: Builder, out: Value, x: Tensor, axis: int, _: bool) -> list[Tensor]:
    """The least of the commonest values."""
    selector = _RowSelector(b, x, axis, 1, _ascending)
    r, row = selector.r, selector.row
    with selector.each_row() as pick:
        row.sort(selector.length)
        run, longest, best = r.variable(0), r.variable(0), r.variable(0)
        with r.for_(0, selector.length) as position:
            run.set(where(row[position].key.eq(row[(position - 1).maximum(0)].key), run + 1, 1))
            best.set(where(run > longest, position, best))
            longest.set(longest.maximum(run))
        pick(0, row[best])
    return selector.results(out)


def _unless_empty(rule: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
    def guarded(b: Builder, out: Value, *args: Any) -> list[Tensor]:
        if out.empty:
            return [b.empty(out.shape, dtype) for dtype in (out.dtype, torch.int64)]
        return rule(b, out, *args)

    return guarded


RULES: dict[Any, Callable[..., Any]] = {
    aten.topk.default: _unless_empty(_top_k),
    aten.kthvalue.default: _unless_empty(_kth_value),
    aten.median.dim: _unless_empty(_median(skips_nan=False)),
    aten.nanmedian.dim: _unless_empty(_median(skips_nan=True)),
    aten.mode.default: _unless_empty(_mode),
}
