"""Max and average pooling over the last one, two or three axes."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchkiln.frontend.lowering.builder.scalars import Scalar, where
from torchkiln.frontend.lowering.builder.sizes import require
from torchkiln.frontend.lowering.builder.tensors import Builder, Index, Tensor, flat_position, replaced
from torchkiln.frontend.lowering.steps.dtypes import highest, lowest, widened
from torchkiln.frontend.lowering.steps.graph import Size, Value, plain
from torchkiln.frontend.lowering.steps.operators import per_axis
from torchkiln.frontend.lowering.steps.sizes import floor_divide, larger, smaller

aten = torch.ops.aten

_SMALL_WINDOW = 32


@dataclass(frozen=True)
class _PoolWindow:
    """A window that slides along one axis."""

    size: Size
    stride: Size
    padding: int
    dilation: int

    def place(self, position: Any, tap: Any) -> Any:
        """The position of a tap in the padded input."""
        return position * self.stride + tap * self.dilation

    def taps(self, length: Size) -> Size:
        """The number of taps that can touch the input. A small window keeps a fixed count, for speed."""
        if not isinstance(length, int) and self._is_small:
            return self.size
        return smaller(self.size, floor_divide(length + self.padding + self.dilation - 1, self.dilation))

    def overhang(self, length: Size, positions: Size) -> Size:
        """Padding after the input that is enough for the last window, which in ceiling mode may stick out."""
        needed = plain(self.place(positions - 1, self.taps(length) - 1) + 1 - length - self.padding)
        if not isinstance(needed, int) and self._is_small:
            return self.padding + self.stride - 1
        return larger(needed, 0)

    @property
    def _is_small(self) -> bool:
        return not isinstance(self.size, int) or self.size <= _SMALL_WINDOW


def _windows(count: int, size: Any, stride: Any, padding: Any, dilation: Any = 1) -> list[_PoolWindow]:
    lists = [per_axis(numbers, count) for numbers in (size, stride or size, padding or 0, dilation or 1)]
    return [_PoolWindow(*numbers) for numbers in zip(*lists, strict=True)]


def _padded(
    b: Builder, out: Value, x: Tensor, windows: list[_PoolWindow], number: float
) -> Callable[..., Scalar]:
    """A function that reads one tap of one window."""
    lead = x.rank - len(windows)
    after = [window.overhang(x.shape[n], out.shape[n]) for n, window in enumerate(windows, lead)]
    before = [window.padding for window in windows]
    padded = b.pad(b.cast(x, widened(x.dtype)), [0] * lead + before, [0] * lead + after, number)
    return lambda index, taps: b.load(
        padded, index[:lead] + list(map(_PoolWindow.place, windows, index[lead:], taps))
    )


def _with_indices(
    b: Builder,
    x: Tensor,
    best: Tensor,
    extents: Sequence[Size],
    tap: Callable[[Index, Index], tuple[Any, ...]],
) -> tuple[Tensor, Tensor]:
    """Adds the index of each maximum. Eager keeps the first of equal numbers, but the last NaN.

    `tap` gives an element, its position on each pooled axis and whether that is inside the window.
    """

    def rank(index: Index, taps: Index) -> Scalar:
        element, places, inside = tap(index, taps)
        flat = flat_position(places, [b.scalar(length) for length in x.shape[-len(extents) :]])
        chosen = inside & (element.eq(b.load(best, index)) | element.is_nan())
        return where(chosen, where(element.is_nan(), -flat, flat), highest(torch.int64))

    ranks = b.reduce(best.shape, torch.int64, extents, rank, Scalar.minimum, highest(torch.int64))
    return best, b.tabulate(best.shape, torch.int64, lambda index: abs(b.load(ranks, index)))


def _max_pool(count: int, indices: bool = False) -> Callable[..., Any]:
    def rule(
        b: Builder, out: Value, x: Tensor, size: Any, stride: Any, padding: Any, dilation: Any, _: bool
    ) -> Any:
        windows = _windows(count, size, stride, padding, dilation)
        read = _padded(b, out, x, windows, lowest(x.dtype))
        extents = list(map(_PoolWindow.taps, windows, x.shape[-count:]))
        best = b.reduce(out.shape, widened(x.dtype), extents, read, Scalar.maximum, lowest(x.dtype))

        def tap(index: Index, taps: Index) -> tuple[Scalar, list[Scalar], Scalar]:
            axes = zip(windows, index[-count:], taps, strict=True)
            places = [
                b.scalar(window.place(position, tap) - window.padding) for window, position, tap in axes
            ]
            inside = [
                (p >= 0) & (p < b.scalar(length)) for p, length in zip(places, x.shape[-count:], strict=True)
            ]
            return read(index, taps), places, functools.reduce(operator.and_, inside)

        return _with_indices(b, x, best, extents, tap) if indices else best

    return rule


def _average_pool(count: int) -> Callable[..., Tensor]:
    def rule(
        b: Builder,
        out: Value,
        x: Tensor,
        size: Any,
        stride: Any,
        padding: Any,
        ceiling: bool,
        count_padding: bool,
        divisor: Size | None = None,
    ) -> Tensor:
        windows = _windows(count, size, stride, padding)
        extents = list(map(_PoolWindow.taps, windows, x.shape[-count:]))
        total = b.reduce(out.shape, widened(x.dtype), extents, _padded(b, out, x, windows, 0))
        if not divisor and not ceiling and (count_padding or not any(window.padding for window in windows)):
            divisor = math.prod(window.size for window in windows)

        def covered(window: _PoolWindow, position: Any, length: Size) -> Scalar:
            start, margin = (
                b.scalar(position * window.stride - window.padding),
                window.padding * count_padding,
            )
            return (start + b.scalar(window.size)).minimum(b.scalar(length + margin)) - start.maximum(-margin)

        def mean(index: Index) -> Scalar:
            sides = map(covered, windows, index[-count:], x.shape[-count:])
            return b.load(total, index) / b.scalar(
                divisor or functools.reduce(operator.mul, sides), total.dtype
            )

        return b.tabulate(out.shape, out.dtype, mean)

    return rule


def _longest_window(length: Size, parts: Size) -> Size:
    return smaller(floor_divide(length, larger(parts, 1)) + 2, length)


class _AdaptiveWindows:
    """Windows of uneven length that together cover the input."""

    def __init__(self, b: Builder, out: Value, x: Tensor, count: int) -> None:
        self._b, self._x, self._count = b, x, count
        self._axes = list(zip(x.shape[-count:], out.shape[-count:], strict=True))
        self.extents = [_longest_window(*axis) for axis in self._axes]

    def spans(self, index: Index) -> list[tuple[Scalar, Scalar]]:
        """Where the window starts and ends on each axis."""
        scalar = self._b.scalar
        return [
            (scalar(i * length) / scalar(parts), scalar((i + 1) * length + parts - 1) / scalar(parts))
            for i, (length, parts) in zip(index[-self._count :], self._axes, strict=True)
        ]

    def tap(self, index: Index, taps: Index) -> tuple[Scalar, list[Scalar], Scalar]:
        spans = self.spans(index)
        wanted = [(start + self._b.scalar(tap), end) for (start, end), tap in zip(spans, taps, strict=True)]
        places = [place.minimum(end - 1) for place, end in wanted]
        inside = functools.reduce(operator.and_, [place < end for place, end in wanted])
        element = self._b.load(self._x, index[: -self._count] + places).to(widened(self._x.dtype))
        return element, places, inside


def _adaptive_sums(b: Builder, out: Value, x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The sums of the windows along one axis, and their lengths."""
    parts, length = out.shape[axis], x.shape[axis]

    def end(position: Any, rounding: Size) -> Scalar:
        return b.scalar(position * length + rounding) / b.scalar(parts)

    starts = b.tabulate([parts], torch.int64, lambda i: end(i[0], 0))
    lengths = b.tabulate([parts], torch.int64, lambda i: end(i[0] + 1, parts - 1) - b.load(starts, i))

    def term(index: Index, tap: Index) -> Scalar:
        start, count = (b.load(table, [index[axis]]) for table in (starts, lengths))
        element = b.load(x, replaced(index, axis, start + b.scalar(tap[0]).minimum(count - 1)))
        return where(b.scalar(tap[0]) < count, element.to(widened(x.dtype)), 0)

    shape = replaced(x.shape, axis, parts)
    return b.reduce(shape, widened(x.dtype), [_longest_window(length, parts)], term), lengths


def _adaptive_average(count: int) -> Callable[..., Tensor]:
    def rule(b: Builder, out: Value, x: Tensor, _: Any) -> Tensor:
        lengths = {}
        for axis in range(-count, 0):
            x, lengths[axis] = _adaptive_sums(b, out, x, axis)

        def mean(index: Index) -> Scalar:
            area = functools.reduce(operator.mul, [b.load(own, [index[n]]) for n, own in lengths.items()])
            return b.load(x, index) / area.to(x.dtype)

        return b.tabulate(out.shape, out.dtype, mean)

    return rule


def _adaptive_max(count: int) -> Callable[..., tuple[Tensor, Tensor]]:
    def rule(b: Builder, out: Value, x: Tensor, _: Any) -> tuple[Tensor, Tensor]:
        windows = _AdaptiveWindows(b, out, x, count)
        wide, extents = widened(x.dtype), windows.extents
        best = b.reduce(
            out.shape, wide, extents, lambda *at: windows.tap(*at)[0], Scalar.maximum, lowest(wide)
        )
        return _with_indices(b, x, best, extents, windows.tap)

    return rule


def _fractional_max(count: int) -> Callable[..., tuple[Tensor, Tensor]]:
    def rule(b: Builder, out: Value, x: Tensor, size: Any, _: Any, draws: Tensor) -> tuple[Tensor, Tensor]:
        """Each plane has a random number for each axis, which shifts its evenly spread windows."""
        extents, wide = per_axis(size, count), widened(x.dtype)

        def start(axis: int, index: Index) -> Scalar:
            plane = [0, *index[:-count]][-2:]
            draw = b.load(draws, [*plane, 1 - axis if count == 2 else axis]).to(wide)
            room, gaps = (
                b.scalar(x.shape[axis - count] - extents[axis]),
                b.scalar(out.shape[axis - count] - 1),
            )
            step, position = room.to(wide) / gaps.maximum(1).to(wide), b.scalar(index[axis - count])
            spread = ((position.to(wide) + draw) * step).to(torch.int64) - (draw * step).to(torch.int64)
            return where(position.eq(gaps), room, spread.minimum(room).maximum(0))

        def tap(index: Index, taps: Index) -> tuple[Scalar, list[Scalar], Scalar]:
            places = [start(axis, index) + b.scalar(offset) for axis, offset in enumerate(taps)]
            return b.load(x, index[:-count] + places).to(wide), places, b.scalar(True, torch.bool)

        for extent, length in zip(extents, x.shape[-count:], strict=True):
            require(b, extent - 1, length, "a window reaches index {0} of size {1}")
        best = b.reduce(out.shape, wide, extents, lambda *at: tap(*at)[0], Scalar.maximum, lowest(wide))
        return _with_indices(b, x, best, extents, tap)

    return rule


RULES: dict[Any, Callable[..., Any]] = {
    **{getattr(aten, f"max_pool{n}d"): _max_pool(n) for n in (1, 2, 3)},
    **{getattr(aten, f"max_pool{n}d_with_indices"): _max_pool(n, indices=True) for n in (1, 2, 3)},
    **{getattr(aten, f"avg_pool{n}d"): _average_pool(n) for n in (1, 2, 3)},
    **{getattr(aten, f"adaptive_avg_pool{n}d"): _adaptive_average(n) for n in (1, 2, 3)},
    **{getattr(aten, f"_adaptive_avg_pool{n}d"): _adaptive_average(n) for n in (2, 3)},
    **{getattr(aten, f"adaptive_max_pool{n}d"): _adaptive_max(n) for n in (1, 2, 3)},
    **{getattr(aten, f"fractional_max_pool{n}d"): _fractional_max(n) for n in (2, 3)},
}
