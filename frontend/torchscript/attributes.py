"""The attributes of a ScriptModule and its parts, as one traced call reads and sets them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from torchkiln._torch import pytree
from torchkiln._torch.modules import NativeModule, NativeObject, native_attribute_names, native_children
from torchkiln._torch.quantisation import script_class_path
from torchkiln.frontend.program.program import Weight
from torchkiln.frontend.torchscript.values import ScriptInstance, UnsupportedScript
from torchkiln.frontend.torchscript.wrapped_numbers import as_tensor
from torchkiln.frontend.tracing.packed_weights import (
    is_quantiser_parameter,
    number_in,
    unpacked,
)


def attribute_weights(module: Any, prefix: str) -> Iterator[Weight]:
    children = native_children(module)
    for name in native_attribute_names(module):
        if name not in children:
            yield from tensors_in(prefix + name, partial(module.getattr, name))
    for name, child in children.items():
        yield from attribute_weights(child, f"{prefix}{name}.")


def tensors_in(name: str, read: Any) -> Iterator[Weight]:
    for index, (path, leaf) in enumerate(pytree.tree_leaves_with_path(read())):
        if isinstance(leaf, torch.Tensor):
            yield Weight(name + pytree.keystr(path), partial(lambda i: pytree.tree_leaves(read())[i], index))


@dataclass(eq=False)
class _ModuleHandle:
    """A submodule. `read` caches its children and containers, so each is one object for the whole call."""

    script: Any
    prefix: str
    read: dict[str, Any] = field(default_factory=dict)


class ModuleAttributes:
    """Reads and sets attributes. `tensors` has each weight by its path, or what was assigned to it."""

    def __init__(self, script: Any, weights: dict[str, torch.Tensor]) -> None:
        self.root = _ModuleHandle(script, "")
        self.tensors, self._weights = dict(weights), weights
        self._containers: list[tuple[Any, Any, Any]] = []  # as they were read, with their node

    def with_weights(self, name: str, value: Any) -> Any:
        return pytree.tree_map_with_path(
            lambda path, leaf: self._weights.get(name + pytree.keystr(path), leaf), value
        )

    def get(self, node: Any, owner: _ModuleHandle | ScriptInstance) -> Any:
        name = node.s("name")
        if isinstance(owner, ScriptInstance):
            return owner.attributes[name]
        path = owner.prefix + name
        if is_quantiser_parameter(script_class_path(owner.script), name, self.tensors.get(path)):
            return number_in(owner.script.getattr(name))
        if path in self.tensors:
            return self.tensors[path]
        if name not in owner.read:
            value = owner.script.getattr(name)
            if isinstance(value, NativeModule):
                owner.read[name] = _ModuleHandle(value, f"{path}.")
            elif isinstance(value, NativeObject):
                owner.read[name] = unpacked(value)
                if owner.read[name] is None:
                    raise UnsupportedScript(
                        f"reads '{name}', an object of the class {script_class_path(value)}"
                    )
            else:
                value = owner.read[name] = self.with_weights(path, value)
                if isinstance(value, list | dict):
                    self._containers.append((node, value, pytree.tree_flatten(value)))
        return owner.read[name]

    def set(self, name: str, owner: _ModuleHandle | ScriptInstance, value: Any) -> tuple[()]:
        value = as_tensor(value)
        if isinstance(owner, ScriptInstance):
            owner.attributes[name] = value
            return ()
        old = self._weights.get(owner.prefix + name)
        if old is None or not torch.is_tensor(value) or (old.dtype, old.shape) != (value.dtype, value.shape):
            raise UnsupportedScript(f"sets '{name}' to other than a tensor like its old one")
        self.tensors[owner.prefix + name] = value
        return ()

    def changed_container(self) -> Any:
        """The node that read a list or dict which is no longer as it was, if any."""
        for node, container, (leaves, spec) in self._containers:
            now, now_spec = pytree.tree_flatten(container)
            if now_spec != spec or any(a is not b for a, b in zip(now, leaves, strict=True)):
                return node
        return None

    def write_back(self, result: Any) -> Any:
        """Copies each assigned tensor into its weight. What was read before keeps its old value."""
        assigned = {name: new for name, new in self.tensors.items() if new is not self._weights[name]}
        if assigned:
            result, assigned = pytree.tree_map_only(torch.Tensor, torch.clone, (result, assigned))
        for name, value in assigned.items():
            self._weights[name].copy_(value)
        return result
