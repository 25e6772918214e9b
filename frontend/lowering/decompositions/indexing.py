"""Selections, updates and orderings, in terms of `gather`, `scatter` and `sort`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchkiln.frontend.lowering.scalars import highest, lowest

aten = torch.ops.aten


def _masked_put(x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool) -> Any:
    """`x[mask] = value` needs no data-dependent size when every selected place gets the same value."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    axis, mask = given[0]
    if len(given) > 1 or mask.dtype not in (torch.bool, torch.uint8):
        return NotImplemented
    trailing = x.dim() - axis - mask.dim()
    if math.prod(values.shape[: max(values.dim() - trailing, 0)]) != 1:
        return NotImplemented
    return torch.where(
        mask.bool().reshape(*mask.shape, *[1] * trailing), x + values if accumulate else values, x
    )


def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    if x.numel() == 0:
        return x
    taken = (mask.flatten().cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.flatten().index_select(0, taken).reshape(x.shape), x)


def _scatter_reduce(
    x: Tensor, axis: int, positions: Tensor, source: Tensor, reduce: str, include_self: bool
) -> Any:
    if include_self and reduce != "mean":
        return NotImplemented
    if not include_self:
        neutral = {"prod": 1, "amax": lowest(x.dtype), "amin": highest(x.dtype)}.get(reduce, 0)
        x = x.scatter(axis, positions, neutral)
    if reduce != "mean":
        return x.scatter_reduce(axis, positions, source, reduce)
    counts = (
        torch.full_like(x, include_self).scatter_add(axis, positions, torch.ones_like(source)).clamp(min=1)
    )
    rounding = None if x.is_floating_point() else "floor"
    return x.scatter_add(axis, positions, source).div(counts, rounding_mode=rounding)


def _spread(positions: Tensor, axis: int, source: Tensor) -> Tensor:
    """Positions along one axis, repeated over the other axes of `source`."""
    shape = [positions.numel() if n == axis % source.dim() else 1 for n in range(source.dim())]
    return positions.long().reshape(shape).expand(source.shape)


def _index_add(x: Tensor, axis: int, positions: Tensor, source: Tensor, alpha: Any) -> Tensor:
    return x.scatter_add(axis, _spread(positions, axis, source), source if alpha == 1 else source * alpha)


def _index_reduce(
    x: Tensor, axis: int, positions: Tensor, source: Tensor, reduce: str, include_self: bool
) -> Tensor:
    return x.scatter_reduce(axis, _spread(positions, axis, source), source, reduce, include_self=include_self)


def _put(x: Tensor, positions: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    return x.flatten().index_put((positions.flatten(),), source.flatten(), accumulate).reshape(x.shape)


def _one_hot(x: Tensor, classes: int) -> Tensor:
    valid = (
        torch.arange(classes).index_select(0, x.flatten()).reshape(x.shape)
    )  # fails on a class out of range
    return (valid.unsqueeze(-1) == torch.arange(classes)).long()


def _top(x: Tensor, count: Any, axis: int, largest: bool, _: bool) -> list[Tensor]:
    ordered = x.sort(dim=axis, descending=largest, stable=True)
    return [part.narrow(axis, 0, count) if x.dim() else part for part in ordered]


def _ranked(x: Tensor, axis: int, rank: Tensor, keep: bool) -> list[Tensor]:
    """The value at `rank` of each sorted row, and where it came from."""
    ordered = x.sort(dim=axis, stable=True)
    picked = [part.gather(axis, rank) for part in ordered]
    return picked if keep else [part.squeeze(axis) for part in picked]


def _kth_value(x: Tensor, k: int, axis: int, keep: bool) -> list[Tensor]:
    return _ranked(x, axis, torch.full_like(x.sum(axis, True), k - 1, dtype=torch.int64), keep)


def _median(x: Tensor, axis: int, keep: bool) -> list[Tensor]:
    """The lower middle value, or the first NaN."""
    numbers = (~x.isnan()).sum(axis, True)
    length = x.shape[axis] if x.dim() else 1
    return _ranked(x, axis, torch.where(numbers < length, numbers, (length - 1) // 2), keep)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.index_put: _masked_put,
    aten.masked_scatter: _masked_scatter,
    aten.scatter_reduce: _scatter_reduce,
    aten.index_add.default: _index_add,
    aten.index_reduce: _index_reduce,
    aten.index_copy.default: lambda x, axis, positions, source: x.scatter(
        axis, _spread(positions, axis, source), source
    ),
    aten.take.default: lambda x, positions: aten.index(x.flatten(), [positions]),
    aten.put: _put,
    aten.one_hot: _one_hot,
    aten.topk: _top,
    aten.kthvalue.default: _kth_value,
    aten.median.dim: _median,
    aten.median.default: lambda x: _median(x.flatten(), 0, False)[0],
}
