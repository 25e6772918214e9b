"""Reads `dynamic_shapes`, in torch.export's form or as lists of axes, into each tensor's dynamic axes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim

from torchkiln._errors import Code, TorchKilnError
from torchkiln._torch import pytree
from torchkiln.frontend.program.structure import CallStructure, field_names

Axes = dict[int, Any]


def dynamic_axes(
    shapes: Any, structure: CallStructure, leaves: Sequence[Any], variadic: str | None = None
) -> list[Axes]:
    """One entry for each tensor among `leaves`. `variadic` is the name of the model's `*args`."""
    names = structure.leaf_names
    entries = dict(zip(names, _by_leaf(shapes, structure, variadic), strict=True))
    return [
        _axes(name, entries[name], leaf)
        for name, leaf in zip(names, leaves, strict=True)
        if torch.is_tensor(leaf)
    ]


def _refuse(message: str) -> TorchKilnError:
    hint = 'Give the dynamic axes of each input by name, as in {"x": [0]}.'
    return TorchKilnError(message, code=Code.BAD_OPTION, hint=hint)


def _by_leaf(shapes: Any, structure: CallStructure, variadic: str | None) -> list[Any]:
    names = structure.leaf_names
    starred = [name for name in structure.arguments if variadic and name.removeprefix("args_").isdigit()]
    if shapes is None:
        return [None] * len(names)
    if isinstance(shapes, list | tuple):
        order = list(structure.arguments)
        if (
            starred
            and len(shapes) == len(order) - len(starred) + 1
            and _is_nested(shapes[order.index(starred[0])])
        ):
            order[order.index(starred[0]) : order.index(starred[-1]) + 1] = [str(variadic)]
        if len(shapes) != len(order):
            raise _refuse(
                f"Expected dynamic_shapes to have {len(order)} entries, one an input, got {len(shapes)}."
            )
        shapes = dict(zip(order, shapes, strict=True))
    if not isinstance(shapes, Mapping):
        raise _refuse(f"Expected dynamic_shapes to be a dict or a tuple, got {type(shapes).__name__}.")
    shapes = dict(shapes)
    if variadic in shapes and variadic not in structure.arguments:
        shapes.update(zip(starred, shapes.pop(variadic) or (), strict=False))
    if len(structure.arguments) == 1 and shapes.keys().isdisjoint((*structure.arguments, *names)):
        ((only, spec),) = structure.arguments.items()
        if shapes.keys() <= set(field_names(spec.context, spec.num_children)):  # such as a tokenizer's keys
            shapes = {only: shapes}
    if unknown := [name for name in shapes if name not in structure.arguments and name not in names]:
        raise _refuse(f"Expected dynamic_shapes to name inputs among {names}, got {unknown}.")
    nested = [e for name, spec in structure.arguments.items() for e in _spread(shapes.get(name), spec, name)]
    return [
        entry if name in structure.arguments else shapes.get(name, entry)
        for name, entry in zip(names, nested, strict=True)
    ]


def _is_nested(entry: Any) -> bool:
    return isinstance(entry, list | tuple) and any(isinstance(e, dict | list | tuple) for e in entry)


def _is_axis_list(entry: Any) -> bool:
    return isinstance(entry, list | tuple) and all(type(axis) is int for axis in entry)


def _spread(entry: Any, spec: pytree.TreeSpec, name: str) -> list[Any]:
    if spec.is_leaf() or entry is None or _is_axis_list(entry):
        return [entry] * spec.num_leaves
    keys = field_names(spec.context, spec.num_children)
    if isinstance(entry, Mapping) and set(entry) <= set(keys):
        entry = [entry.get(key) for key in keys]
    if not isinstance(entry, list | tuple) or len(entry) != len(keys):
        raise _refuse(f"Expected the dynamic_shapes of '{name}' to have an entry for each of {keys}.")
    return [e for part, child in zip(entry, spec.children(), strict=True) for e in _spread(part, child, name)]


def _axes(name: str, entry: Any, tensor: torch.Tensor) -> Axes:
    if entry is None:
        return {}
    if _is_axis_list(entry):
        entry = dict.fromkeys(entry, Dim.AUTO)
    elif isinstance(entry, list | tuple):
        entry = dict(enumerate(entry))
    if not isinstance(entry, Mapping):
        raise _refuse(f"Expected the dynamic_shapes of '{name}' to be a list of axes, got {entry!r}.")
    rank = tensor.dim()
    for axis, dim in entry.items():
        if type(axis) is not int or not -rank <= axis < rank:
            raise _refuse(f"Expected a dynamic axis of '{name}' to be below its rank, {rank}, got {axis!r}.")
        if not isinstance(dim, Dim | type(Dim.AUTO) | int | None):
            raise _refuse(f"Expected axis {axis} of '{name}' to be given a torch.export.Dim, got {dim!r}.")
    return {
        a % rank: dim for a, dim in entry.items() if not isinstance(dim, int | None) and dim != Dim.STATIC
    }
