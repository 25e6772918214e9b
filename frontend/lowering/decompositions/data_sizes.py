"""Operations whose results have a size that depends on the data, in terms of `item` and `nonzero_static`.

These go before every other decomposition, and decline where the size is known.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchkiln._torch.ops import assert_async
from torchkiln._torch.shapes import assume
from torchkiln.frontend.lowering.steps.dtypes import is_mask

aten = torch.ops.aten

Indices = list[Tensor | None]


def _size_from(count: Tensor) -> Any:
    size = count.item()
    assume(size >= 0)
    return size


def _nonzero(x: Tensor) -> Tensor:
    x = x.bool()
    return torch.nonzero_static(x, size=_size_from(x.sum()))


def _positions(x: Tensor) -> list[Tensor]:
    found = _nonzero(x if x.dim() else x.unsqueeze(0))
    return [found.select(1, axis) for axis in range(found.shape[1])]


def _without_masks(x: Tensor, indices: Indices) -> Indices:
    """A mask stands for the positions that it selects, on as many axes as it has."""
    plain: Indices = []
    for index in indices:
        if index is None or not is_mask(index):
            plain.append(index)
            continue
        for size, wanted in zip(index.shape, x.shape[len(plain) :], strict=False):
            assume(size == wanted)
        plain += _positions(index)
    return plain


def _index(x: Tensor, indices: Indices) -> Any:
    if not any(map(is_mask, indices)):
        return NotImplemented
    if indices[0] is not None and indices[0].dim() == 0:
        x = x.unsqueeze(0)
    return aten.index(x, _without_masks(x, indices))


def _index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> Any:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if not any(is_mask(index) for _, index in given):
        return NotImplemented
    axis, first = given[0]
    leading = values.shape[: max(values.dim() - (x.dim() - axis - first.dim()), 0)]
    if len(given) == 1 and all(isinstance(size, int) and size == 1 for size in leading):
        return NotImplemented  # every selected place gets the same value, which `where` does
    plain = _without_masks(x, indices)
    selected = aten.index(x, plain).shape
    values = values.reshape(values.shape[max(values.dim() - len(selected), 0) :])
    for size, wanted in zip(reversed(values.shape), reversed(selected), strict=False):
        if not (isinstance(size, int) and size == 1):
            assume(size == wanted)
    return aten.index_put(x, plain, values, accumulate)


def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten().index_select(0, _positions(mask.flatten())[0])


def _runs(ordered: Tensor) -> list[Tensor]:
    """The first of each run of equal rows, each row's run, and each run's length."""
    count, places = ordered.shape[0], torch.arange(ordered.shape[0])
    differs = ordered != aten.slice(
        aten.constant_pad_nd(ordered, [0, 0] * (ordered.dim() - 1) + [1, 0]), 0, 0, count
    )
    starts = (places == 0) | (differs.flatten(1).any(1) if ordered.dim() > 1 else differs)
    (first,) = _positions(starts)
    ends = torch.cat([first, first.new_full([1], count)]).index_select(0, torch.arange(first.shape[0]) + 1)
    return [ordered.index_select(0, first), starts.cumsum(0) - 1, ends - first]


def _sorted_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    if rows.dim() == 1:
        return rows.sort(stable=True)
    order = torch.arange(rows.shape[0])
    for column in reversed(rows.flatten(1).unbind(1)):
        order = order.index_select(0, column.index_select(0, order).sort(stable=True)[1])
    return rows.index_select(0, order), order


def _unique(x: Tensor, axis: int | None, inverse: bool, counts: bool, *, sort: bool) -> list[Any]:
    rows = x.flatten() if axis is None else x.movedim(axis, 0)
    rows, order = _sorted_rows(rows) if sort else (rows, None)
    values, run, lengths = _runs(rows)
    if order is not None and (inverse or axis is not None):
        run = run.scatter(0, order, run)
    if axis is not None:
        return [values.movedim(0, axis), run, lengths]
    unasked = run.new_zeros(0)
    return [values, run.reshape(x.shape) if inverse else unasked, lengths if counts else unasked]


def _repeated_positions(repeats: Tensor, output_size: Any) -> Tensor:
    assert_async((repeats >= 0).all(), "repeats can not be negative")
    total = _size_from(repeats.clamp(min=0).sum())
    if output_size is not None:
        assume(total == output_size)
    size = total if output_size is None else output_size
    # A place's position is the number of runs that have ended by then.
    ends = repeats.cumsum(0).clamp(0, size)
    ended = ends.new_zeros(size + 1).scatter_add(0, ends, torch.ones_like(ends)).cumsum(0)
    return ended.index_select(0, torch.arange(size)).to(repeats.dtype)


def _repeat_interleave(x: Tensor, repeats: Tensor, axis: int | None, output_size: Any) -> Tensor:
    x, axis = (x.flatten(), 0) if axis is None else (x, axis)
    return x.index_select(axis, _repeated_positions(repeats.reshape(-1).expand(x.shape[axis]), output_size))


def _classes(x: Tensor, least: Any) -> Any:
    return _size_from(torch.cat([x.flatten().long() + 1, torch.full([1], least)]).amax())


def _bincount(x: Tensor, weights: Tensor | None, least: Any) -> Tensor:
    if weights is None:
        weights = torch.ones_like(x, dtype=torch.int64)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(_classes(x, least)).scatter_add(0, x.long(), weights)


def _one_hot(x: Tensor, classes: Any) -> Any:
    if not isinstance(classes, int) or classes != -1:
        return NotImplemented
    assert_async((x >= 0).all(), "one_hot needs classes that are not negative")
    return (x.unsqueeze(-1) == torch.arange(_classes(x, 0))).long()


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.nonzero.default: _nonzero,
    aten.argwhere.default: _nonzero,
    **dict.fromkeys((aten.nonzero_numpy.default, aten.where.default), _positions),
    aten.index.Tensor: _index,
    aten.index_put.default: _index_put,
    aten.masked_select.default: _masked_select,
    aten._unique.default: lambda x, _, inverse: _unique(x, None, inverse, False, sort=True)[:2],
    aten._unique2.default: lambda x, _, inverse, counts: _unique(x, None, inverse, counts, sort=True),
    aten.unique_dim.default: lambda x, axis, _, inverse, counts: _unique(x, axis, inverse, counts, sort=True),
    aten.unique_consecutive.default: lambda x, inverse, counts, axis: _unique(
        x, axis, inverse, counts, sort=False
    ),
    aten.unique_dim_consecutive.default: lambda x, *options: _unique(x, *options, sort=False),
    aten.repeat_interleave.Tensor: _repeated_positions,
    aten.repeat_interleave.self_Tensor: _repeat_interleave,
    aten.bincount.default: _bincount,
    aten.one_hot.default: _one_hot,
}
