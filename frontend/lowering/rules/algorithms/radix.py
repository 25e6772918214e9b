"""A stable sort of integer keys: by digits, least significant first, or by counting if there are few."""

from collections.abc import Callable

import torch

from torchkiln.frontend.lowering.builder.routine import Routine
from torchkiln.frontend.lowering.builder.scalars import Scalar, bit_length, where
from torchkiln.frontend.lowering.steps.dtypes import highest, lowest
from torchkiln.frontend.lowering.steps.graph import Size

_FEW_FOR_EACH_BYTE = 12  # of a key
_WIDEST_DIGIT = 11  # in bits


class RadixSort:
    """Scratch space for sorting one row."""

    def __init__(self, r: Routine, length: Size, dtype: torch.dtype) -> None:
        self._r, self._length = r, r.b.scalar(length)
        place_type = torch.int32 if isinstance(length, int) and length < 2**31 else torch.int64
        self._keys, self._places = r.scratch([2, length], dtype), r.scratch([2, length], place_type)
        self._counts = r.scratch([1 << _WIDEST_DIGIT], place_type)

    def order(self, key_at: Callable[[Scalar], Scalar]) -> Callable[[Scalar], Scalar]:
        """Sorts, and gives a function from a position to the place that its key came from."""
        r, dtype = self._r, self._keys.dtype
        least, most = r.variable(highest(dtype), dtype), r.variable(lowest(dtype), dtype)
        with r.for_(0, self._length) as place:
            self._keys[0, place] = key = key_at(place)
            self._places[0, place] = place
            least.set(least.minimum(key))
            most.set(most.maximum(key))
        half, is_short = r.variable(0), self._length <= _FEW_FOR_EACH_BYTE * dtype.itemsize
        with r.if_(is_short):
            self._by_counting()
        with r.if_(~is_short):
            half.set(self._by_digits(least.now, bit_length(most - least)))
        return lambda position: self._places[half, position].to(torch.int64)

    def _by_counting(self) -> None:
        r, keys = self._r, self._keys.part(0)
        with r.for_(0, self._length) as place:
            own, rank = keys[place], r.variable(0, torch.int32)
            with r.for_(0, self._length) as other:
                is_earlier = other.to(torch.int32) < place.to(torch.int32)
                rank.set(rank + where(is_earlier, keys[other] <= own, keys[other] < own).to(torch.int32))
            self._places[0, rank] = place

    def _by_digits(self, least: Scalar, bits: Scalar) -> Scalar:
        """Goes to and fro between the halves of the scratch space, and gives the last one."""
        r, counts = self._r, self._counts
        widest = (bit_length(self._length) - 2).maximum(1).minimum(_WIDEST_DIGIT)
        passes = (bits + widest - 1) / widest
        width = (bits + passes - 1) / passes.maximum(1)
        bins = width.like(1).apply("arith.shli", width)
        with r.for_(0, passes) as number:
            source, shift = number & 1, (number * width).to(least.dtype)

            def digit(key: Scalar) -> Scalar:
                return (key - least).apply("arith.shrui", shift).to(torch.int64) & (bins - 1)

            with r.for_(0, bins) as value:
                counts[value] = 0
            with r.for_(0, self._length) as position:
                counts[digit(self._keys[source, position])] += 1
            start = r.variable(0, counts.dtype)
            with r.for_(0, bins) as value:
                count, counts[value] = counts[value], start
                start.set(start + count)
            with r.for_(0, self._length) as position:
                key = self._keys[source, position]
                goal = counts[digit(key)]
                counts[digit(key)] = goal + 1
                self._keys[1 - source, goal] = key
                self._places[1 - source, goal] = self._places[source, position]
        return passes & 1
