"""Takes a call's arguments apart, and puts its result together."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from torchkiln._errors import bad_input, in_words
from torchkiln.frontend.calling.contract import Tree
from torchkiln.frontend.calling.record import Record

_CONSTANT_TYPES = (type(None), bool, int, float, str)


def constant_tree(value: Any) -> Tree:
    value = _plain(value)
    if type(value) in _CONSTANT_TYPES:
        return Tree(kind="constant", value=value)
    return Tree(kind="named", value=str(value))


def stored_key(key: Any) -> Any:
    """A dict's key as a Tree holds it."""
    is_storable = all(type(part) in _CONSTANT_TYPES for part in (key if type(key) is tuple else [key]))
    return key if is_storable else str(key)


def flatten(
    wanted: Mapping[str, Tree], positional: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """What stands in each input's place. The constants are checked, and left out."""
    given = dict(zip(positional, args, strict=False)) | dict(kwargs)
    if len(given) != len(args) + len(kwargs) or given.keys() != wanted.keys():
        came = [*positional[: len(args)], *["one more"] * (len(args) - len(positional)), *kwargs]
        raise bad_input(
            f"Expected {len(wanted)} input(s) ({', '.join(wanted)}), got {len(came)} ({', '.join(came)})."
        )
    return [leaf for name, tree in wanted.items() for leaf in _leaves(given[name], tree, name)]


def _leaves(value: Any, tree: Tree, name: str) -> Iterator[Any]:
    if tree.kind == "input":
        yield value
    elif tree.kind in ("constant", "named"):
        if not _is_constant(value, tree):
            raise bad_input(
                f"Expected '{name}' to be {tree.value!r}, got {in_words(value)}.",
                "An argument that is not a tensor is built into the code. Compile the model again for the "
                "new value, or make the argument a tensor.",
            )
    elif (children := _children(value, tree)) is not None:
        for key, child, subtree in zip(tree.keys, children, tree.children, strict=True):
            yield from _leaves(child, subtree, f"{name}[{key!r}]")
    else:
        kind = "dict" if tree.kind == "record" else tree.kind
        wanted = f"of {len(tree.keys)}" if kind in ("tuple", "list") else f"with keys {list(tree.keys)}"
        raise bad_input(f"Expected '{name}' to be a {kind} {wanted}, got {in_words(value)}.")


def _is_constant(value: Any, tree: Tree) -> bool:
    if tree.kind == "named":
        return str(value) == tree.value
    value = _plain(value)
    # By text, so that NaN equals itself and -0.0 differs from 0.0.
    return type(value) is type(tree.value) and repr(value) == repr(tree.value)


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _children(value: Any, tree: Tree) -> Sequence[Any] | None:
    if isinstance(value, Mapping):
        items = {stored_key(key): item for key, item in value.items()}
        return [items[key] for key in tree.keys] if items.keys() == set(tree.keys) else None
    if isinstance(value, list | tuple):
        return value if len(value) == len(tree.keys) and tree.kind != "dict" else None
    if tree.opener and type(value) is tree.opener[0]:
        return tree.opener[1](value)
    if dataclasses.is_dataclass(value):  # A field that was None is no child, and must still be None.
        others = (field.name for field in dataclasses.fields(value) if field.name not in tree.keys)
        if any(getattr(value, name) is not None for name in others):
            return None
    if tree.keys == ("key_cache", "value_cache") and hasattr(value, "layers"):  # A cache of `transformers`.
        filled = [layer for layer in value.layers if layer.keys is not None]
        return [[layer.keys for layer in filled], [layer.values for layer in filled]]
    if tree.kind == "record" and all(hasattr(value, str(key)) for key in tree.keys):
        return [getattr(value, str(key)) for key in tree.keys]
    return None


def rebuild(tree: Tree, results: Sequence[Any], inputs: Sequence[Any]) -> Any:
    match tree.kind:
        case "result":
            return results[tree.index]
        case "number":
            return results[tree.index].item()
        case "input":
            return inputs[tree.index]
        case "constant" | "named":
            return tree.value
    children = [rebuild(child, results, inputs) for child in tree.children]
    match tree.kind:
        case "tuple":
            return tuple(children)
        case "list":
            return children
        case "namedtuple":
            return _namedtuple(tree.value, tree.keys)(*children)
    return (dict if tree.kind == "dict" else Record)(zip(tree.keys, children, strict=True))


@functools.cache
def _namedtuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)
