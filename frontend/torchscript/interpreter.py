"""Walks a ScriptModule's inlined graph, calling each operation, so that a tracer records them.

Branches and loops are followed here, in `_branch` and `_loop`: on constants and static sizes they unroll,
on a dynamic size they leave a guard, and on data they are refused.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_unbacked_symbols
from torch.utils import _pytree as pytree

from torchkiln._errors import TorchKilnError
from torchkiln.frontend.origins import attributed_to
from torchkiln.frontend.program import Origin, Weight
from torchkiln.frontend.structure import Layout
from torchkiln.frontend.torchscript import numbers, operations
from torchkiln.frontend.torchscript.sources import Sources
from torchkiln.frontend.tracing import Traceable, depends_on_data

MAX_UNROLLED_STEPS = 100_000


def traceable_script(module: Any, layout: Layout) -> Traceable:
    graph = module.inlined_graph
    constants = {
        node.output().unique(): node.output().toIValue() for node in graph.findAllNodes("prim::Constant")
    }
    weights = [*_attribute_weights(module._c, "")]
    for key, value in constants.items():
        if numbers.is_number(value):
            constants[key] = numbers.Number.of(value)
        else:
            weights += _tensors_in(f"constant_{key}", partial(lambda value: value, value))
    sources = Sources(module)

    def call(tensors: Sequence[torch.Tensor], leaves: Sequence[Any]) -> Any:
        given = layout.call(leaves)
        by_name = dict(zip(layout.positional, given.args, strict=False), **given.kwargs)
        arguments = [_argument(declared, by_name) for declared in module.forward.schema.arguments[1:]]
        traced = {weight.name: tensor for weight, tensor in zip(weights, tensors, strict=True)}
        return _Interpreter(traced, constants, sources).run(graph, [_Object(module._c, ""), *arguments])

    return Traceable(call, tuple(weights))


def _argument(declared: Any, given: dict[str, Any]) -> Any:
    value = given.get(declared.name, declared.default_value)
    if "float" in str(declared.type) and type(value) is int:
        return float(value)
    return list(value) if declared.type.kind() == "ListType" else value


def _attribute_weights(module: Any, prefix: str) -> Iterator[Weight]:
    children = dict(torch._C.ModuleDict(module).items())
    iterators = torch._C._jit_debug_module_iterators(module)  # type: ignore[attr-defined]
    for name, _ in iterators["named_attributes"]:
        if name not in children:
            yield from _tensors_in(prefix + name, partial(module.getattr, name))
    for name, child in children.items():
        yield from _attribute_weights(child, f"{prefix}{name}.")


def _tensors_in(name: str, read: Any) -> Iterator[Weight]:
    for index, (path, leaf) in enumerate(pytree.tree_leaves_with_path(read())):
        if isinstance(leaf, torch.Tensor):
            yield Weight(name + pytree.keystr(path), partial(lambda i: pytree.tree_leaves(read())[i], index))


class _Object:
    """A module, or an instance of a scripted class, with the attributes read or set during this call."""

    def __init__(self, module: Any, prefix: str) -> None:
        self.module, self.prefix = module, prefix
        self.attributes: dict[str, Any] = {}


class _Interpreter:
    def __init__(self, weights: dict[str, torch.Tensor], constants: dict[int, Any], sources: Sources) -> None:
        self._weights, self._constants, self._sources = weights, constants, sources
        self._values: dict[int, Any] = {}
        self._assigned: dict[str, torch.Tensor] = {}
        self._steps = itertools.count()
        self._containers: list[tuple[Any, Any, Any]] = []  # Attributes as they were read, with their node.
        self._special = {
            "prim::Constant": self._constant,
            "prim::GetAttr": self._get_attribute,
            "prim::SetAttr": self._set_attribute,
            "prim::CreateObject": lambda node, _: [_Object(None, "")],
            "prim::If": self._branch,
            "prim::Loop": self._loop,
        }

    def run(self, graph: Any, arguments: Sequence[Any]) -> Any:
        (result,) = self._block(graph, arguments)
        result = pytree.tree_map(numbers.as_tensor, result)
        for node, container, (leaves, spec) in self._containers:
            now, now_spec = pytree.tree_flatten(container)
            if now_spec != spec or any(a is not b for a, b in zip(now, leaves, strict=True)):
                raise _refusal(self._sources.origin(node), "reads a list or dict that the call then changes")
        if self._assigned:
            # Assignment rebinds a name, so whatever was read before must keep its value.
            result, assigned = pytree.tree_map_only(torch.Tensor, torch.clone, (result, self._assigned))
            for name, value in assigned.items():
                self._weights[name].copy_(value)
        return result

    def _block(self, block: Any, arguments: Sequence[Any]) -> list[Any]:
        self._values.update(zip((value.unique() for value in block.inputs()), arguments, strict=True))
        for node in block.nodes():
            inputs = [self._values[value.unique()] for value in node.inputs()]
            results = self._special.get(node.kind(), self._operation)(node, inputs)
            self._values.update(zip((value.unique() for value in node.outputs()), results, strict=True))
        return [self._values[value.unique()] for value in block.outputs()]

    def _operation(self, node: Any, inputs: list[Any]) -> Sequence[Any]:
        if rule := operations.STRUCTURAL.get(node.kind()):
            return rule(node, inputs)
        origin = self._sources.origin(node)
        try:
            with attributed_to(origin):
                result = operations.call(node, inputs)
        except GuardOnDataDependentSymNode as error:
            raise depends_on_data(origin) from error
        except operations.Unsupported as error:
            raise _refusal(origin, "is not supported") from error
        count = node.outputsSize()
        return [result] if count == 1 else result if count else []

    def _constant(self, node: Any, _: list[Any]) -> list[Any]:
        key = node.output().unique()
        return [self._with_weights(f"constant_{key}", self._constants[key])]

    def _with_weights(self, name: str, value: Any) -> Any:
        return pytree.tree_map_with_path(
            lambda path, leaf: self._weights.get(name + pytree.keystr(path), leaf), value
        )

    def _get_attribute(self, node: Any, inputs: list[Any]) -> list[Any]:
        owner, name = inputs[0], node.s("name")
        if name not in owner.attributes:
            value = owner.module.getattr(name)
            if isinstance(value, torch._C.ScriptModule):
                owner.attributes[name] = _Object(value, f"{owner.prefix}{name}.")
            elif isinstance(value, torch._C.ScriptObject):
                raise _refusal(
                    self._sources.origin(node), f"reads '{name}', a quantised layer or custom class"
                )
            else:
                value = owner.attributes[name] = self._with_weights(owner.prefix + name, value)
                if isinstance(value, list | dict):
                    self._containers.append((node, value, pytree.tree_flatten(value)))
        return [owner.attributes[name]]

    def _set_attribute(self, node: Any, inputs: list[Any]) -> list[Any]:
        owner, name, value = inputs[0], node.s("name"), numbers.as_tensor(inputs[1])
        if owner.module is not None:
            old = self._weights.get(owner.prefix + name)
            if (
                old is None
                or not torch.is_tensor(value)
                or (old.dtype, old.shape) != (value.dtype, value.shape)
            ):
                raise _refusal(
                    self._sources.origin(node), f"sets '{name}' to other than a tensor like its old one"
                )
            if value is not old:
                self._assigned[owner.prefix + name] = value
        owner.attributes[name] = value
        return []

    def _decided(self, node: Any, condition: Any) -> bool:
        if free_unbacked_symbols(condition):
            raise depends_on_data(self._sources.origin(node))
        return bool(condition)

    def _branch(self, node: Any, inputs: list[Any]) -> list[Any]:
        then, otherwise = node.blocks()
        return self._block(then if self._decided(node, inputs[0]) else otherwise, [])

    def _loop(self, node: Any, inputs: list[Any]) -> list[Any]:
        (body,), (count, proceed, *carried) = node.blocks(), inputs
        if free_unbacked_symbols(count):
            raise depends_on_data(self._sources.origin(node))
        for index in range(count):  # A dynamic count is fixed here, which the signature then enforces.
            if not self._decided(node, proceed):
                break
            if next(self._steps) > MAX_UNROLLED_STEPS:
                raise _refusal(self._sources.origin(node), f"unrolls to more than {MAX_UNROLLED_STEPS} steps")
            proceed, *carried = self._block(body, [index, *carried])
        return carried


def _refusal(origin: Origin, what: str) -> TorchKilnError:
    return TorchKilnError(
        f"{origin} {what}.",
        code="unsupported_operation",
        stage="import",
        hint="Rewrite that line with tensor operations, or save the model with torch.export.",
    )
