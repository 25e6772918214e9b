"""Nested arguments and results: their leaves, the names of those leaves, and containers that we lack."""

import dataclasses
import functools
import importlib
import itertools
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torchkiln._torch import flatten_dict_with_keys, pytree
from torchkiln.frontend.calling import trees
from torchkiln.frontend.calling.contract import Tree
from torchkiln.frontend.calling.record import Record

RECORD_TYPE = "torchkiln.Record"
_KINDS: dict[Any, Any] = {
    tuple: "tuple",
    list: "list",
    dict: "dict",
    OrderedDict: "dict",
    defaultdict: "dict",
}


@dataclass(frozen=True)
class Call:
    """The arguments of one call."""

    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)


def register_record() -> None:
    if Record not in pytree.SUPPORTED_NODES:
        pytree.register_pytree_node(
            Record,
            lambda record: (list(record.values()), list(record)),
            lambda values, keys: Record(zip(keys, values, strict=True)),
            serialized_type_name=RECORD_TYPE,
            flatten_with_keys_fn=flatten_dict_with_keys,
        )


def flatten(tree: Any) -> tuple[list[Any], pytree.TreeSpec]:
    """Like pytree's, but it also opens dataclasses and the key-value caches of `transformers`."""
    while True:
        values, spec = pytree.tree_flatten(tree)
        if not any(_register(kind) for kind in {type(value) for value in values}):
            return values, spec


def _register(kind: type) -> bool:
    if dataclasses.is_dataclass(kind):
        torch.export.register_dataclass(kind, serialized_type_name=f"{kind.__module__}.{kind.__qualname__}")
    elif issubclass(kind, UserDict):  # such as what a tokenizer gives
        pytree.register_pytree_node(
            kind,
            lambda mapping: (list(mapping.values()), list(mapping)),
            lambda values, keys: kind(dict(zip(keys, values, strict=True))),
            serialized_type_name=f"{kind.__module__}.{kind.__qualname__}",
            flatten_with_keys_fn=flatten_dict_with_keys,
        )
    elif (kind.__module__, kind.__name__) == ("transformers.cache_utils", "DynamicCache"):
        importlib.import_module(
            "transformers.integrations.executorch"
        ).register_dynamic_cache_export_support()
    elif (kind.__module__, kind.__name__) == ("transformers.cache_utils", "EncoderDecoderCache"):
        parts = ["self_attention_cache", "cross_attention_cache"]
        pytree.register_pytree_node(
            kind,
            lambda cache: ([getattr(cache, part) for part in parts], parts),
            lambda caches, _: kind(*caches),
            serialized_type_name=f"{kind.__module__}.{kind.__name__}",
            flatten_with_keys_fn=lambda cache: (
                [(pytree.GetAttrKey(p), getattr(cache, p)) for p in parts],
                parts,
            ),
        )
    return kind in pytree.SUPPORTED_NODES


def field_names(context: Any, count: int) -> list[Any]:
    """The keys of a container's children. Dataclasses and caches put theirs first in a longer context."""
    if isinstance(context, type) and hasattr(context, "_fields"):
        return list(context._fields)
    if isinstance(context, list):
        for keys in (context, *context[:1]):
            if isinstance(keys, list) and len(keys) == count and not any(isinstance(k, list) for k in keys):
                return keys
    return list(range(count))


def _keys(spec: pytree.TreeSpec) -> list[Any]:
    return field_names(spec.context[1] if spec.type is defaultdict else spec.context, spec.num_children)


def tree_of(spec: pytree.TreeSpec, leaves: Iterator[Tree]) -> Tree:
    if spec.is_leaf():
        return next(leaves)
    children = tuple(tree_of(child, leaves) for child in spec.children())
    keys, kind = _keys(spec), _KINDS.get(spec.type, "record")
    source = spec.context if isinstance(spec.context, type) else spec.type
    if kind == "record" and isinstance(source, type) and issubclass(source, tuple):
        fields = list(getattr(source, "__match_args__", ()))  # PyTorch's own result types have no `_fields`.
        kind, keys = ("namedtuple", fields) if len(fields) == len(children) else ("tuple", keys)

    def children_of(value: Any) -> Sequence[Any] | None:
        found, context = pytree.SUPPORTED_NODES[spec.type].flatten_fn(value)
        return found if context == spec.context else None

    return Tree(
        kind=kind,
        value=source.__name__ if kind in ("record", "namedtuple") else None,
        keys=tuple(map(trees.stored_key, keys)),
        children=children,
        opener=(spec.type, children_of) if kind == "record" else None,
    )


def _leaf_names(spec: pytree.TreeSpec, name: str) -> Iterator[str]:
    if spec.is_leaf():
        yield name
    for key, child in zip(_keys(spec), spec.children(), strict=True):
        yield from _leaf_names(child, f"{name}_{key}")


def _as_records(spec: pytree.TreeSpec, values: Iterator[Any]) -> Any:
    if spec.is_leaf():
        return next(values)
    return Record(
        (k, _as_records(child, values)) for k, child in zip(_keys(spec), spec.children(), strict=True)
    )


@dataclass(frozen=True)
class CallStructure:
    """The structure of a call: each argument's, in the order of their leaves.

    `positional` holds the names that arguments take when given by position; the example gave the first
    `by_position` that way.
    """

    arguments: Mapping[str, pytree.TreeSpec]
    positional: tuple[str, ...]
    by_position: int

    @property
    def leaf_names(self) -> list[str]:
        return [leaf for name, spec in self.arguments.items() for leaf in _leaf_names(spec, name)]

    @property
    def is_plain(self) -> bool:
        """Whether a call by position is already its own list of leaves."""
        in_order = tuple(self.arguments) == self.positional[: len(self.arguments)]
        return in_order and all(spec.is_leaf() for spec in self.arguments.values())

    def argument_trees(self, leaves: Iterator[Tree]) -> dict[str, Tree]:
        return {name: tree_of(spec, leaves) for name, spec in self.arguments.items()}

    @functools.cached_property
    def _any_leaves(self) -> dict[str, Tree]:
        return self.argument_trees(itertools.repeat(Tree(kind="input")))

    def leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        return trees.flatten(self._any_leaves, self.positional, args, kwargs)

    def call(self, leaves: Sequence[Any]) -> Call:
        rest = iter(leaves)
        values = [
            spec.unflatten([next(rest) for _ in range(spec.num_leaves)]) for spec in self.arguments.values()
        ]
        named = list(zip(self.arguments, values, strict=True))
        return Call(tuple(values[: self.by_position]), dict(named[self.by_position :]))

    def records(self, leaves: Sequence[Any]) -> dict[str, Any]:
        """The arguments by name, with every container a `Record`, which any path can index."""
        rest = iter(leaves)
        return {name: _as_records(spec, rest) for name, spec in self.arguments.items()}
