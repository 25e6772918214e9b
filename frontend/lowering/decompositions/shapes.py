"""Views, in terms of `permute`, `slice` and `reshape`. PyTorch's own decompositions use strides."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _transpose(x: Tensor, first: int, second: int) -> Tensor:
    axes = list(range(x.dim()))
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return x.permute(axes)


def _after(position: Any) -> Any:
    """The end of a slice that holds one position."""
    return None if position == -1 else position + 1


def _select(x: Tensor, axis: int, position: Any) -> Any:
    return aten.slice(x, axis, position, _after(position)).squeeze(axis)


def _select_scatter(x: Tensor, source: Tensor, axis: int, position: Any) -> Any:
    return aten.slice_scatter(x, source.unsqueeze(axis % x.dim()), axis, position, _after(position))


def _split_with_sizes(x: Tensor, sizes: list[Any], axis: int) -> list[Tensor]:
    parts, start = [], 0
    for size in sizes:
        parts.append(aten.slice(x, axis, start, start + size))
        start = start + size
    return parts


def _split(x: Tensor, size: Any, axis: int) -> list[Tensor]:
    count = max(int((x.shape[axis] + size - 1) // size), 1) if size else 1
    return _split_with_sizes(x, [size] * (count - 1) + [x.shape[axis] - size * (count - 1)], axis)


def _stack(tensors: list[Tensor], axis: int) -> Tensor:
    return torch.cat([x.unsqueeze(axis) for x in tensors], axis)


def _roll(x: Tensor, shifts: list[Any], axes: list[int]) -> Tensor:
    if not axes:
        return _roll(x.flatten(), shifts, [0]).reshape(x.shape)
    for shift, axis in zip(shifts, axes, strict=True):
        length = x.shape[axis]
        start = (length - shift) % length if length else 0
        x = torch.cat([aten.slice(x, axis, start), aten.slice(x, axis, 0, start)], axis)
    return x


def _circular_pad(x: Tensor, pairs: list[int]) -> Tensor:
    for place, (before, after) in enumerate(zip(pairs[::2], pairs[1::2], strict=True)):
        axis = -1 - place
        x = aten.slice(x, axis, max(-before, 0), x.shape[axis] - max(-after, 0))
        x = torch.cat(
            [aten.slice(x, axis, x.shape[axis] - max(before, 0)), x, aten.slice(x, axis, 0, max(after, 0))],
            axis,
        )
    return x


def _pad(x: Tensor, pairs: list[int], mode: str, number: float | None) -> Any:
    return _circular_pad(x, pairs) if mode == "circular" else NotImplemented


def _diagonal_scatter(x: Tensor, source: Tensor, offset: int, first: int, second: int) -> Tensor:
    x = x.movedim((first, second), (-2, -1))
    along = torch.arange(source.shape[-1])
    indices = [None] * (x.dim() - 2) + [along + max(-offset, 0), along + max(offset, 0)]
    return aten.index_put(x, indices, source).movedim((-2, -1), (first, second))  # type: ignore[no-any-return]


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.transpose.int, aten.transpose_copy.int), _transpose),
    **dict.fromkeys((aten.t, aten.t_copy), lambda x: _transpose(x, 0, -1)),
    **dict.fromkeys((aten.select.int, aten.select_copy.int), _select),
    **dict.fromkeys((aten.split.Tensor, aten.split_copy.Tensor, aten.unsafe_split.Tensor), _split),
    **dict.fromkeys(
        (aten.split_with_sizes, aten.split_with_sizes_copy, aten.unsafe_split_with_sizes), _split_with_sizes
    ),
    **dict.fromkeys(
        (aten.unbind.int, aten.unbind_copy.int), lambda x, n: [x.select(n, i) for i in range(x.shape[n])]
    ),
    aten.select_scatter: _select_scatter,
    aten.diagonal_scatter: _diagonal_scatter,
    aten.stack: _stack,
    aten.roll: _roll,
    aten.pad: _pad,
    aten._pad_circular: _circular_pad,
}
