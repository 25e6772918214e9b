"""Nested arguments and results: their leaves, the names of those leaves, and containers that we lack."""

import dataclasses
import importlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torchkiln._dtypes import dtype_name
from torchkiln._errors import bad_input, in_words
from torchkiln._torch import flatten_dict_with_keys, pytree
from torchkiln.frontend.calling.record import Record

RECORD_TYPE = "torchkiln.Record"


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
    return field_names(spec.context, spec.num_children)


def describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of {dtype_name(value.dtype)} with shape {list(value.shape)}"
    return in_words(value)


def _children(value: Any, keys: list[Any], spec: pytree.TreeSpec) -> Sequence[Any] | None:
    if isinstance(value, Mapping):
        return [value[key] for key in keys] if set(value) == set(keys) else None
    if isinstance(value, list | tuple):
        return value if len(value) == len(keys) and not issubclass(_container(spec), Mapping) else None
    if type(value) is spec.type:
        children, context = pytree.SUPPORTED_NODES[spec.type].flatten_fn(value)
        return children if context == spec.context else None
    if keys == ["key_cache", "value_cache"] and hasattr(value, "layers"):
        filled = [layer for layer in value.layers if layer.keys is not None]
        return [[layer.keys for layer in filled], [layer.values for layer in filled]]
    if spec.type is Record and all(hasattr(value, str(key)) for key in keys):
        return [getattr(value, key) for key in keys]
    return None


def _container(spec: pytree.TreeSpec) -> type:
    return spec.type if isinstance(spec.type, type) else tuple


def _extract(value: Any, spec: pytree.TreeSpec, name: str) -> Iterator[Any]:
    if spec.is_leaf():
        yield value
        return
    keys = _keys(spec)
    children = _children(value, keys, spec)
    if children is None:
        wanted = f"of {len(keys)}" if keys == list(range(len(keys))) else f"with keys {keys}"
        raise bad_input(
            f"Expected '{name}' to be a {_container(spec).__name__} {wanted}, got {describe(value)}."
        )
    for key, child, child_spec in zip(keys, children, spec.children(), strict=True):
        yield from _extract(child, child_spec, f"{name}[{key!r}]")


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

    def leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        given = dict(zip(self.positional, args, strict=False), **kwargs)
        if len(given) != len(args) + len(kwargs) or given.keys() != self.arguments.keys():
            came = [
                *self.positional[: len(args)],
                *["one more"] * (len(args) - len(self.positional)),
                *kwargs,
            ]
            raise bad_input(
                f"Expected {len(self.arguments)} input(s) ({', '.join(self.arguments)}), "
                f"got {len(came)} ({', '.join(came)})."
            )
        return [leaf for name, spec in self.arguments.items() for leaf in _extract(given[name], spec, name)]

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
