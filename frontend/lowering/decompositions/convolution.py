"""Bring every convolution to one ordinary form, and adaptive pooling to a plain one where it is even."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchkiln._torch.shapes import statically_known_true
from torchkiln.frontend.lowering.decompositions.precision import in_float32
from torchkiln.frontend.lowering.steps.operators import per_axis

aten = torch.ops.aten


def _convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, *rest: Any
) -> Any:
    transposed, extra, groups = rest[:3]
    count = weight.dim() - 2
    lists = [per_axis(numbers, count) for numbers in (stride, padding, dilation, extra if transposed else 0)]
    if transposed:
        return _transposed(x, weight, bias, *lists, groups)
    if lists == [stride, padding, dilation, extra] and len(rest) == 3:
        return NotImplemented
    return aten.convolution(x, weight, bias, *lists[:3], False, lists[3], groups)


def _ordinary(x: Tensor, weight: Tensor, bias: Tensor | None, *args: Any) -> Tensor:
    stride, padding, dilation, groups = args
    if x.dim() < weight.dim():
        return _ordinary(x.unsqueeze(0), weight, bias, *args).squeeze(0)
    result: Tensor = _convolution(x, weight, bias, stride, padding, dilation, False, 0, groups)
    return result


@dataclass(frozen=True)
class _StridePhase:
    """The outputs at one offset within one axis's stride: an ordinary convolution with some of the taps."""

    taps: range
    dilation: int
    before: int
    after: int

    @classmethod
    def of(cls, offset: int, growth: int, size: int, stride: int, padding: int, gap: int) -> "_StridePhase":
        """It has `growth` more outputs than there are inputs."""
        common = math.gcd(stride, gap)
        first = next((tap for tap in range(size) if (offset + padding - tap * gap) % stride == 0), size)
        taps = range(first, size, stride // common)
        nearest = (offset + padding - first * gap) // stride  # what the first tap reads for output 0
        return cls(taps, gap // common, (len(taps) - 1) * (gap // common) - nearest, growth + nearest)


@in_float32
def _transposed(x: Tensor, weight: Tensor, bias: Tensor | None, *args: Any) -> Tensor:
    """Interleave one small convolution for each phase, so that no work is spent on inserted zeros.

    Where the last axis's phases have equally many taps, they are more channels of one convolution.
    """
    strides, paddings, gaps, extras, groups = args
    lengths, sizes, count = x.shape[2:], weight.shape[2:], len(strides)
    # An axis of one element has no stride to speak of, and this one gives each phase a single tap.
    strides = given_strides = [
        size if isinstance(n, int) and n == 1 else stride
        for n, size, stride in zip(lengths, sizes, strides, strict=True)
    ]
    surpluses = [
        gap * (size - 1) + extra + 1 - stride - 2 * pad
        for size, stride, pad, gap, extra in zip(sizes, strides, paddings, gaps, extras, strict=True)
    ]
    wanted = [n * stride + surplus for n, stride, surplus in zip(lengths, strides, surpluses, strict=True)]
    filters = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    channels, skipped = filters.shape[0], [0] * count
    merged = strides[-1] if groups == gaps[-1] == 1 and sizes[-1] % strides[-1] == 0 else 1
    if merged > 1:
        filters = filters.unflatten(-1, (-1, merged)).movedim(-1, 0).flatten(0, 1)
        skipped[-1], offset = paddings[-1] % merged, paddings[-1] // merged
        surpluses[-1] = math.ceil((surpluses[-1] + skipped[-1]) / merged)
        strides, paddings = [*strides[:-1], 1], [*paddings[:-1], offset]
    growths = [math.ceil(surplus / stride) for surplus, stride in zip(surpluses, strides, strict=True)]
    axes = zip(growths, filters.shape[2:], strides, paddings, gaps, strict=True)
    phases = [[_StridePhase.of(offset, *axis) for offset in range(axis[2])] for axis in axes]
    outputs = [length + growth for length, growth in zip(lengths, growths, strict=True)]
    parts = _phase_convolutions(x, filters, phases, outputs, groups)
    # Channels come last in memory, so this order leaves the merged phases interleaved already.
    rows = torch.cat(parts, -1).reshape(x.shape[0], merged, channels, *outputs[:-1], *strides, outputs[-1])
    places = [*range(3, 2 + count), 2 + 2 * count]
    order = [0, 2, *(axis for n, place in enumerate(places) for axis in (place, 2 + count + n)), 1]
    whole = [output * stride for output, stride in zip(outputs, given_strides, strict=True)]
    result = rows.permute(order).reshape(x.shape[0], channels, *whole)
    for axis, (start, length) in enumerate(zip(skipped, wanted, strict=True), 2):
        result = result.narrow(axis, start, length)
    return result if bias is None else result + bias.reshape([-1] + [1] * count)


def _phase_convolutions(
    x: Tensor, filters: Tensor, phases: list[list[_StridePhase]], outputs: list[Any], groups: int
) -> list[Tensor]:
    """One for each choice of a phase on every axis. All read the same padded input."""
    befores = [max(0, *(phase.before for phase in axis)) for axis in phases]
    afters = [max(0, *(phase.after for phase in axis)) for axis in phases]
    padded = aten.constant_pad_nd(
        x, [n for pair in zip(befores[::-1], afters[::-1], strict=True) for n in pair]
    )

    def convolve(chosen: tuple[_StridePhase, ...]) -> Tensor:
        if not all(phase.taps for phase in chosen):
            return x.new_zeros([x.shape[0], filters.shape[0], *outputs])
        taps, window = filters, padded
        for axis, (phase, before) in enumerate(zip(chosen, befores, strict=True), 2):
            taps = aten.slice(taps, axis, phase.taps.start, phase.taps.stop, phase.taps.step)
            window = window.narrow(axis, before - phase.before, x.shape[axis] + phase.before + phase.after)
        flipped, dilation = taps.flip(list(range(2, x.dim()))), [phase.dilation for phase in chosen]
        return _ordinary(window, flipped, None, 1, 0, dilation, groups)

    return list(map(convolve, itertools.product(*phases)))


def _adaptive_average(count: int) -> Callable[..., Any]:
    def decomposition(x: Tensor, parts: list[int]) -> Any:
        parts, lengths = per_axis(parts, count), x.shape[-count:]
        if all(statically_known_true(part == 1) for part in parts):
            return x.mean(list(range(-count, 0)), True)
        if all(
            isinstance(n, int) and isinstance(p, int) and p and n % p == 0
            for n, p in zip(lengths, parts, strict=True)
        ):
            return getattr(aten, f"avg_pool{count}d")(
                x, [n // part for n, part in zip(lengths, parts, strict=True)]
            )
        return NotImplemented

    return decomposition


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.convolution, aten._convolution.default), _convolution),
    **dict.fromkeys((aten.conv1d.default, aten.conv2d.default, aten.conv3d.default), _ordinary),
    **{getattr(aten, f"adaptive_avg_pool{n}d"): _adaptive_average(n) for n in (1, 2, 3)},
    **{getattr(aten, f"_adaptive_avg_pool{n}d"): _adaptive_average(n) for n in (2, 3)},
}
