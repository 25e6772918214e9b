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
    after: Any

    @classmethod
    def of(
        cls, offset: int, length: Any, outputs: Any, size: int, stride: int, padding: int, gap: int
    ) -> "_StridePhase":
        common = math.gcd(stride, gap)
        first = next((tap for tap in range(size) if (offset + padding - tap * gap) % stride == 0), size)
        taps = range(first, size, stride // common)
        nearest = (offset + padding - first * gap) // stride  # what the first tap reads for output 0
        return cls(
            taps, gap // common, (len(taps) - 1) * (gap // common) - nearest, outputs + nearest - length
        )


@in_float32
def _transposed(x: Tensor, weight: Tensor, bias: Tensor | None, *args: Any) -> Tensor:
    """Interleave one small convolution for each phase, so that no work is spent on inserted zeros."""
    strides, paddings, gaps, extras, groups = args
    lengths, sizes, count = x.shape[2:], weight.shape[2:], len(strides)
    axes = list(zip(lengths, sizes, strides, paddings, gaps, extras, strict=True))
    wanted = [
        (n - 1) * stride - 2 * pad + gap * (size - 1) + extra + 1 for n, size, stride, pad, gap, extra in axes
    ]
    outputs = [(length + stride - 1) // stride for length, stride in zip(wanted, strides, strict=True)]
    filters = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    shape = [x.shape[0], filters.shape[0], *outputs]

    def convolve(offsets: tuple[int, ...]) -> Tensor:
        phases = list(map(_StridePhase.of, offsets, lengths, outputs, sizes, strides, paddings, gaps))
        if not all(phase.taps for phase in phases):
            return x.new_zeros(shape)
        taps = filters
        for axis, phase in enumerate(phases, 2):
            taps = aten.slice(taps, axis, phase.taps.start, phase.taps.stop, phase.taps.step)
        padded = aten.constant_pad_nd(
            x, [side for phase in reversed(phases) for side in (phase.before, phase.after)]
        )
        flipped, dilation = taps.flip(list(range(2, 2 + count))), [phase.dilation for phase in phases]
        return _ordinary(padded, flipped, None, 1, 0, dilation, groups)

    stacked = torch.stack([convolve(offsets) for offsets in itertools.product(*map(range, strides))])
    order = [count, count + 1, *(axis for n in range(count) for axis in (count + 2 + n, n))]
    merged = [output * stride for output, stride in zip(outputs, strides, strict=True)]
    result = stacked.reshape(*strides, *shape).permute(order).reshape(*shape[:2], *merged)
    for axis, length in enumerate(wanted, 2):
        result = result.narrow(axis, 0, length)
    return result if bias is None else result + bias.reshape([-1] + [1] * count)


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
