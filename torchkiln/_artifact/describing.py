"""Puts a build's way of being called into a Description."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from importlib import metadata
from typing import Any

import torch

from torchkiln._artifact.description import Description, Layout, Tensor, Tree
from torchkiln._artifact.rules import agreeing_small_sizes, rules_of
from torchkiln._build import Build
from torchkiln._dtypes import dtype_name
from torchkiln._torch import pytree
from torchkiln.frontend.program.binding import Leaf
from torchkiln.frontend.program.structure import field_names

_SCALARS = (type(None), bool, int, float, str)
_KINDS: dict[Any, Any] = {
    tuple: "tuple",
    list: "list",
    dict: "dict",
    OrderedDict: "dict",
    defaultdict: "dict",
}


def describe(build: Build) -> Description:
    program, convention = build.program, build.convention
    binder, layout = convention.binder, convention.binder.layout
    values = [node.meta["val"] for node in program.placeholders[len(program.weights) :]]
    examples = [tuple(map(_example_size, value.shape)) for value in values[: len(binder.inputs)]]
    inputs = tuple(
        Tensor(
            name=s.name,
            dtype=dtype_name(s.dtype),
            shape=tuple(n if isinstance(n, int) else None for n in s.shape),
        )
        for s in binder.inputs
    )
    numbers = iter(range(len(inputs)))
    arguments = (
        _constant(binder.constants[index])
        if index in binder.constants
        else Tree(kind="input", index=next(numbers))
        for index in range(len(layout.leaf_names))
    )
    rules = rules_of(binder.sizes, inputs, examples)
    with torch.random.fork_rng(devices=[]):
        is_random = bool(build.lowered.seeds())
        small = agreeing_small_sizes(binder, inputs, rules, examples)
    return Description(
        made_by=f"torchkiln {metadata.version('torchkiln')}",
        arguments={name: _tree(spec, arguments) for name, spec in layout.arguments.items()},
        positional=layout.positional,
        result=_tree(convention.result, map(_result, convention.leaves)),
        inputs=inputs,
        state=tuple(
            Tensor(name=weight.name, dtype=dtype_name(value.dtype), shape=tuple(value.shape))
            for weight, value in zip(program.state, values[len(inputs) :], strict=True)
        ),
        result_dtypes=tuple(dtype_name(node.meta["val"].dtype) for node in program.results),
        mutated=program.signature.mutated,
        is_random=is_random,
        rules=rules,
        layouts=tuple(
            Layout(input=e.position, order=tuple(e.order), offset=e.offset) for e in convention.layouts
        ),
        small_sizes=small,
    )


def _example_size(size: int | torch.SymInt) -> int:
    return int(size.node.hint or 2) if isinstance(size, torch.SymInt) else size


def _tree(spec: pytree.TreeSpec, leaves: Iterator[Tree]) -> Tree:
    if spec.is_leaf():
        return next(leaves)
    children = tuple(_tree(child, leaves) for child in spec.children())
    keys = field_names(spec.context[1] if spec.type is defaultdict else spec.context, len(children))
    kind, source = (
        _KINDS.get(spec.type, "record"),
        spec.context if isinstance(spec.context, type) else spec.type,
    )
    if kind == "record" and isinstance(source, type) and issubclass(source, tuple):
        fields = list(getattr(source, "__match_args__", ()))  # PyTorch's own result types have no `_fields`.
        kind, keys = ("namedtuple", fields) if len(fields) == len(children) else ("tuple", keys)
    return Tree(
        kind=kind,
        value=source.__name__ if kind in ("record", "namedtuple") else None,
        keys=tuple(key if _is_storable(key) else str(key) for key in keys),
        children=children,
    )


def _is_storable(key: Any) -> bool:
    return all(type(part) in _SCALARS for part in (key if type(key) is tuple else [key]))


def _constant(value: Any) -> Tree:
    if isinstance(value, float):
        value = float(value)
    return (
        Tree(kind="constant", value=value)
        if type(value) in _SCALARS
        else Tree(kind="named", value=str(value))
    )


def _result(leaf: Leaf) -> Tree:
    if leaf.input is not None:
        return Tree(kind="input", index=leaf.input)
    if leaf.result is None:
        return _constant(leaf.constant)
    return Tree(kind="number" if leaf.is_number else "result", index=leaf.result)
