"""Selections, updates and orderings, in terms of `gather`, `scatter` and `sort`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchkiln._torch.ops import assert_async
from torchkiln.frontend.lowering.decompositions.precision import in_float32
from torchkiln.frontend.lowering.steps.dtypes import highest, is_mask, lowest

aten = torch.ops.aten


def _masked_put(x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool) -> Any:
    """`x[mask] = value` needs no data-dependent size when every selected place gets the same value."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    axis, mask = given[0]
    if len(given) > 1 or not is_mask(mask):
        return NotImplemented
    trailing = x.dim() - axis - mask.dim()
    if math.prod(values.shape[: max(values.dim() - trailing, 0)]) != 1:
        return NotImplemented
    return torch.where(
        mask.bool().reshape(*mask.shape, *[1] * trailing), x + values if accumulate else values, x
    )


def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    assert_async(mask.sum() <= source.numel(), "the mask selects more elements than the source has")
    # Position 0 is a spare, which is read before the mask's first element, even from an empty source.
    padded = torch.constant_pad_nd(source.flatten(), [1, 0])
    taken = mask.flatten().cumsum(0).clamp(max=source.numel())
    return torch.where(mask, padded.index_select(0, taken).reshape(x.shape), x)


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
    # The lookup fails on a class that is out of range.
    valid = torch.arange(classes).index_select(0, x.flatten()).reshape(x.shape)
    return (valid.unsqueeze(-1) == torch.arange(classes)).long()


def _overall(median: Callable[..., Any]) -> Callable[[Tensor], Tensor]:
    def decomposition(x: Tensor) -> Tensor:
        if isinstance(x.numel(), int) and x.numel() == 0:
            return x.new_full((), math.nan if x.is_floating_point() else lowest(x.dtype) * (x.itemsize >= 4))
        return median(x.flatten(), 0)[0]  # type: ignore[no-any-return]

    return decomposition


@in_float32
def _renormalise_rows(table: Tensor, ids: Tensor, limit: float, power: float) -> Tensor:
    """`Embedding(max_norm=...)`: the rows in use shrink to the limit."""
    rows = table[ids.flatten()]
    norms = torch.linalg.vector_norm(rows, power, 1, True)
    return table.index_put(
        (ids.flatten(),), torch.where(norms > limit, rows * (limit / (norms + 1e-7)), rows)
    )


def _index_fill(x: Tensor, axis: int, positions: Tensor, value: Any) -> Any:
    rows = x if x.dim() else x[None]
    value = value.to(x.dtype) if isinstance(value, Tensor) else x.new_full((), value)
    return aten.index_put(rows, [None] * (axis % rows.dim()) + [positions.flatten()], value).reshape(x.shape)


def _unpool(x: Tensor, positions: Tensor, sizes: list[Any], *_: Any) -> Any:
    """Max unpooling. PyTorch's decomposition lets an index out of range write to the next channel."""
    first = x.dim() - len(sizes)
    planes = x.new_zeros(*x.shape[:first], math.prod(sizes))
    return planes.scatter(-1, positions.flatten(first), x.flatten(first)).unflatten(-1, sizes)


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
    aten.median.default: _overall(aten.median.dim),
    aten.nanmedian.default: _overall(aten.nanmedian.dim),
    aten.embedding_renorm: _renormalise_rows,
    aten.index_fill: _index_fill,
    **dict.fromkeys((aten.max_unpool2d, aten.max_unpool3d), _unpool),
}
