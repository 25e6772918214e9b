"""Lists whose length or index is known only at run time, held as `StackedItems`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchkiln._torch.ops import assert_async
from torchkiln._torch.shapes import assume
from torchkiln.frontend.program.symbols import from_data, symbols_in
from torchkiln.frontend.torchscript.values import NUMBER_TYPES, StackedItems, UnsupportedScript, kind_of
from torchkiln.frontend.torchscript.wrapped_numbers import as_tensor
from torchkiln.frontend.tracing.marking import Marker

# These never look at the items, so Python's own do.
_IGNORE_ITEMS = frozenset(("append", "extend", "add", "add_", "copy", "list", "clear"))


def has_stacked(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, StackedItems) for item in value)


def length(items: Sequence[Any]) -> Any:
    return sum(item.count if isinstance(item, StackedItems) else 1 for item in items)


def gathered(items: Sequence[Any], axis: int | None = None) -> StackedItems:
    """All the items, of which there is at least one: stacked, or joined along `axis`."""
    parts = [_along(item if isinstance(item, StackedItems) else _one_row(item), axis) for item in items]
    if len(parts) == 1 and isinstance(items[0], StackedItems):
        return parts[0]
    joined = torch.cat([part.joined for part in parts], axis or 0)
    lengths = None if axis is None else torch.cat([part.lengths for part in parts])  # type: ignore[misc]
    return StackedItems(joined, parts[0].kind, axis, lengths)


def copied(items: Sequence[Any], axis: int | None = None) -> StackedItems:
    """`gathered`, with a mark that the items may not change later: a list aliases them, and this does not."""
    rows = gathered(items, axis)
    held = [item.joined if isinstance(item, StackedItems) else item for item in items]
    Marker().mark("listed", *filter(torch.is_tensor, [*held, rows.joined]))
    return rows


def _one_row(item: Any) -> StackedItems:
    if kind := kind_of(item):
        return StackedItems(torch.scalar_tensor(item, dtype=NUMBER_TYPES[kind]).unsqueeze(0), kind)
    if not torch.is_tensor(item := as_tensor(item)):
        raise UnsupportedScript("needs a list of run-time length whose items are neither tensors nor numbers")
    return StackedItems(item.unsqueeze(0))


def _along(rows: StackedItems, axis: int | None) -> StackedItems:
    if rows.axis == axis:
        return rows
    joined = rows.joined
    if rows.axis is not None and rows.lengths is not None:
        each = joined.shape[rows.axis] // torch.sym_max(rows.count, 1)
        assert_async((rows.lengths == each).all(), "the tensors in a list differ in size")
        joined = joined.unflatten(rows.axis, (rows.count, each)).movedim(rows.axis, 0)
    if axis is None:
        return StackedItems(joined)
    lengths = torch.full([rows.count], joined.shape[axis + 1], dtype=torch.int64)
    return StackedItems(joined.movedim(0, axis).flatten(axis, axis + 1), torch.Tensor, axis, lengths)


def _axis_of(items: Sequence[Any]) -> int | None:
    return next(
        (item.axis for item in items if isinstance(item, StackedItems) and item.axis is not None), None
    )


def item_at(items: Sequence[Any], index: Any) -> Any:
    if isinstance(index, int) and -len(items) <= index < len(items):
        passed = items[index:] if index < 0 else items[: index + 1]
        if not has_stacked(passed):
            return items[index]
    is_whole = len(items) == 1 and isinstance(items[0], StackedItems)
    rows = items[0] if is_whole else copied(items, _axis_of(items))
    if rows.axis is None or rows.lengths is None:
        row = rows.joined.select(0, index)
        return row if rows.kind is torch.Tensor else row.item()
    size, end = rows.lengths.select(0, index).item(), rows.lengths.cumsum(0).select(0, index).item()
    return torch.ops.aten.narrow(rows.joined, rows.axis, end - size, size)


def expanded(value: Any) -> Any:
    """The list with one entry for each item. This fixes a dynamic length, and fails on one from data."""
    return [item_at(value, index) for index in range(length(value))] if has_stacked(value) else value


def unpacked(items: Sequence[Any], count: int) -> Sequence[Any]:
    if not has_stacked(items):
        return items
    assume(length(items) == count)
    return [item_at(items, index) for index in range(count)]


def _require_items(items: Sequence[Any], name: str) -> None:
    Marker().mark("require", length(items) > 0, f"{name} expects a list that is not empty")


def _stack(items: Sequence[Any], axis: int) -> torch.Tensor:
    _require_items(items, "stack")
    return gathered(items).joined.movedim(0, axis).clone(memory_format=torch.contiguous_format)


def _concatenate(items: Sequence[Any], axis: int) -> torch.Tensor:
    _require_items(items, "cat")
    rows = next(item for item in items if isinstance(item, StackedItems))
    return gathered(items, axis % (rows.joined.dim() - (rows.axis is None))).joined.clone()


def _tensor(items: Sequence[Any], dtype: Any, *_: Any) -> torch.Tensor:
    rows = gathered(items)
    inferred = torch.get_default_dtype() if rows.kind is float else rows.joined.dtype
    return torch.ops.aten._to_copy(rows.joined, dtype=inferred if dtype is None else dtype)  # type: ignore[no-any-return]


def _slice(items: Sequence[Any], start: Any, stop: Any, step: Any) -> list[Any]:
    rows = copied(items)
    if step < 0:
        if (start, stop) != (None, None):
            raise UnsupportedScript("slices a list of run-time length backwards between bounds")
        return [StackedItems(rows.joined.flip(0)[::-step], rows.kind)]
    return [StackedItems(torch.ops.aten.slice(rows.joined, 0, start, stop, step), rows.kind)]


def _reverse(items: list[Any]) -> None:
    items[:] = _slice(items, None, None, -1)


def _set_item(items: list[Any], index: Any, item: Any) -> list[Any]:
    rows = copied(items)
    items[:] = [StackedItems(rows.joined.select_scatter(copied([item]).joined[0], 0, index), rows.kind)]
    return items


def _split(x: torch.Tensor, size: int, axis: int) -> list[StackedItems]:
    starts = torch.arange(torch.sym_max((x.shape[axis] + size - 1) // size, 1)) * size
    return [StackedItems(x, torch.Tensor, axis % x.dim(), (x.shape[axis] - starts).clamp(max=size))]


def _reduced(name: str) -> Callable[[Sequence[Any]], Any]:
    return lambda items: getattr(gathered(items).joined, name)().item()


_ON_STACKED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("cat", "concat", "concatenate"), _concatenate),
    **dict.fromkeys(("tensor", "as_tensor"), _tensor),
    **{name: _reduced(name) for name in ("sum", "any", "all")},
    "len": length,
    "stack": _stack,
    "__getitem__": item_at,
    "_set_item": _set_item,
    "slice": _slice,
    "reverse": _reverse,
    "__contains__": lambda items, wanted: (gathered(items).joined == wanted).any().item(),
}


def rule_for(name: str, inputs: Sequence[Any]) -> Callable[..., Any] | None:
    """The function for an operation that makes or reads a list of run-time length, or None."""
    first = inputs[0] if inputs else None
    if has_stacked(first):
        return _ON_STACKED.get(name)
    if name == "__getitem__" and isinstance(first, list) and any(map(from_data, symbols_in(inputs[1]))):
        return item_at
    if name == "unbind" and torch.is_tensor(first) and symbols_in(first.shape[inputs[1]]):
        return lambda x, axis: [StackedItems(x.movedim(axis, 0))]
    if name == "split" and torch.is_tensor(first) and isinstance(inputs[1], int):
        return _split if symbols_in(first.shape[inputs[2]]) else None
    if name == "tolist" and torch.is_tensor(first) and first.dim() == 1 and symbols_in(first):
        kind = bool if first.dtype == torch.bool else float if first.is_floating_point() else int
        return lambda x, *_: [StackedItems(x.to(NUMBER_TYPES[kind], copy=True), kind)]
    return None


def with_lists_expanded(name: str, inputs: list[Any]) -> list[Any]:
    if name in _IGNORE_ITEMS or (name == "insert" and isinstance(inputs[1], int) and inputs[1] == 0):
        return inputs
    for items in filter(has_stacked, inputs):
        items[:] = expanded(items)
    return inputs
