"""Sorting and selection in place, in O(n log n) at worst.

They follow the algorithms of libstdc++, which eager uses, so equal keys end up in eager's order.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torchkiln.frontend.lowering.builder.routine import Routine
from torchkiln.frontend.lowering.builder.scalars import Scalar, bit_length, where
from torchkiln.frontend.lowering.steps.graph import Size

_SHORT_TO_SORT, _SHORT_TO_SELECT = 16, 3
_BLOCK = 64  # keys, which are passed over together if none belongs in a heap
_DEEPEST = 128  # twice the bits of any length


@dataclass(frozen=True)
class SortItem:
    """An integer key, and the place in its row that it came from."""

    key: Scalar
    place: Scalar


class SortBuffer:
    """Scratch space for sorting one row. `before` orders by key, and may then order equal keys."""

    def __init__(
        self, r: Routine, length: Size, dtype: torch.dtype, before: Callable[[SortItem, SortItem], Scalar]
    ) -> None:
        self._r, self.before = r, before
        self._keys, self._places = r.scratch([length], dtype), r.scratch([length], torch.int64)
        self._lows, self._highs = (r.scratch([length + 2], torch.int64) for _ in range(2))
        self._pending = r.scratch([_DEEPEST + 1, 3], torch.int64)

    def __getitem__(self, position: Any) -> SortItem:
        return SortItem(self._keys[position], self._places[position])

    def __setitem__(self, position: Any, item: SortItem) -> None:
        self._keys[position], self._places[position] = item.key, item.place

    def swap(self, first: Any, second: Any) -> None:
        self[first], self[second] = self[second], self[first]

    def sort_least(self, start: Scalar, middle: Scalar, stop: Scalar) -> None:
        """Put the least items of [start, stop) in [start, middle), in order."""
        self._heap_least(start, middle, stop)
        with self._r.for_(start + 1, middle, backwards=True) as last:
            self._pop(start, last, last)

    def select(self, rank: Scalar, length: Scalar) -> None:
        """Put at `rank` what sorting would, with nothing greater before it: quickselect, then a heap."""
        r = self._r
        start, stop, depth = r.variable(0), r.variable(length), r.variable(_depth_limit(length))
        with r.while_(lambda: (stop - start > _SHORT_TO_SELECT) & (depth > 0)):
            cut = self._partition(start.now, stop.now)
            start.set(where(cut <= rank, cut, start))
            stop.set(where(cut <= rank, stop, cut))
            depth.set(depth - 1)
        with r.if_(stop - start > _SHORT_TO_SELECT):
            self._heap_least(start.now, rank + 1, stop.now)
            self.swap(start, rank)
            stop.set(start)
        self._insertion_sort(start.now, stop.now)

    def sort(self, length: Scalar) -> None:
        """Quicksort down to short runs, with heapsort where that goes badly, then insertion."""
        r, pending = self._r, self._pending
        count = r.variable(1)
        pending[0, 0], pending[0, 1], pending[0, 2] = 0, length, _depth_limit(length)
        with r.while_(lambda: count > 0):
            count.set(count - 1)
            start, stop, depth = (r.variable(pending[count, n]) for n in range(3))
            with r.while_(lambda: (stop - start > _SHORT_TO_SORT) & (depth > 0)):
                depth.set(depth - 1)
                cut = self._partition(start.now, stop.now)
                pending[count, 0], pending[count, 1], pending[count, 2] = cut, stop, depth
                count.set(count + 1)
                stop.set(cut)
            with r.if_(stop - start > _SHORT_TO_SORT):
                self.sort_least(start.now, stop.now, stop.now)
        self._insertion_sort(length.like(0), length)

    def _partition(self, start: Scalar, stop: Scalar) -> Scalar:
        """Partitions about the median of three, which goes to `start`. Returns the upper part's start."""
        before = self.before
        a, b, c = start + 1, start + (stop - start) / 2, stop - 1
        ab, bc, ac = before(self[a], self[b]), before(self[b], self[c]), before(self[a], self[c])
        self.swap(start, where(ab, where(bc, b, where(ac, c, a)), where(ac, a, where(bc, c, b))))
        return self.exchange(start + 1, stop, self[start])[0]

    def exchange(self, start: Scalar, stop: Scalar, pivot: SortItem) -> tuple[Scalar, Scalar]:
        """Hoare's partition. Gives the positions where its scans, from below and from above, met or crossed.

        It first lists where each scan would stop, so that no branch depends on a key.
        """
        r, lows, highs = self._r, self._lows, self._highs
        low, high = r.variable(1), r.variable(1)
        with r.for_(start, stop) as position:
            item = self[position]
            lows[low] = highs[high] = position
            low.set(low + (~self.before(item, pivot)).to(torch.int64))
            high.set(high + (~self.before(pivot, item)).to(torch.int64))
        lows[0] = highs[0] = start - 1
        lows[low] = highs[high] = stop
        low.set(1)
        with r.while_(lambda: lows[low] < highs[high - low]):
            self.swap(lows[low], highs[high - low])
            low.set(low + 1)
        return lows[low].minimum(highs[high - low + 1]), highs[high - low].maximum(lows[low - 1])

    def _insertion_sort(self, start: Scalar, stop: Scalar) -> None:
        r = self._r
        with r.for_(start + 1, stop) as position:
            item, hole = self[position], r.variable(position)
            with r.while_(lambda: (hole > start) & self.before(item, self[(hole - 1).maximum(start)])):
                self[hole] = self[hole - 1]
                hole.set(hole - 1)
            self[hole] = item

    def _heap_least(self, start: Scalar, middle: Scalar, stop: Scalar) -> None:
        """Make [start, middle) a heap of the least items, with the greatest of them on top."""
        r = self._r
        with r.for_(0, (middle - start) / 2, backwards=True) as parent:
            self._sift(start, parent, middle - start, self[start + parent])
        with r.for_(0, (stop - middle + _BLOCK - 1) / _BLOCK) as block:
            first = middle + block * _BLOCK
            last, least = (first + _BLOCK).minimum(stop), r.variable(self[first].key)
            with r.for_(first, last) as position:
                least.set(least.minimum(self[position].key))
            with (
                r.if_(least <= self[start].key),
                r.for_(first, last) as position,
                r.if_(self.before(self[position], self[start])),
            ):
                self._pop(start, middle, position)

    def _pop(self, start: Scalar, stop: Scalar, position: Scalar) -> None:
        """Exchange the top of the heap for the item at `position`."""
        item = self[position]
        self[position] = self[start]
        self._sift(start, start.like(0), stop - start, item)

    def _sift(self, start: Scalar, top: Scalar, length: Scalar, item: SortItem) -> None:
        """The hole at `top` sinks to a leaf, and `item` rises from there."""
        r = self._r
        hole = r.variable(top)
        with r.while_(lambda: hole * 2 + 1 < length):
            left = hole * 2 + 1
            right = (left + 1).minimum(length - 1)
            child = where(self.before(self[start + right], self[start + left]), left, right)
            self[start + hole] = self[start + child]
            hole.set(child)
        with r.while_(lambda: (hole > top) & self.before(self[start + (hole - 1) / 2], item)):
            self[start + hole] = self[start + (hole - 1) / 2]
            hole.set((hole - 1) / 2)
        self[start + hole] = item


def _depth_limit(length: Scalar) -> Scalar:
    """How many partitions deep to go before turning to a heap."""
    return (bit_length(length) - 1) * 2
