"""Turns an ExportedProgram into a Program's graph: flat, functional, with only tensors at its edge."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram

from torchkiln.frontend import exported
from torchkiln.frontend.binding import Leaf
from torchkiln.frontend.functional import functionalised_by_pytorch, remove_mutations
from torchkiln.frontend.origins import recorded_origin
from torchkiln.frontend.program import Weight
from torchkiln.frontend.signature import TensorSpec
from torchkiln.frontend.sizes import Axis, SizeRules

aten = torch.ops.aten
higher_order = torch.ops.higher_order

_IDENTITIES = (aten.detach_.default, aten.requires_grad_.default)
_NO_EFFECT = (aten._assert_tensor_metadata.default, torch._C._set_grad_enabled)
_NUMBER_TYPES = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}


@dataclass(frozen=True)
class Normalised:
    graph: fx.Graph
    subgraphs: Mapping[str, fx.GraphModule]
    weights: tuple[Weight, ...]
    inputs: tuple[TensorSpec, ...]
    state: tuple[Weight, ...]
    mutated: tuple[int, ...]
    leaves: tuple[Leaf, ...]
    sizes: SizeRules


def normalise(
    program: ExportedProgram, weights: Mapping[int, Weight], names: Sequence[str], prefix: str = ""
) -> Normalised:
    """`weights` gives the weights by placeholder index, and `names` names the remaining tensor inputs."""
    scope = exported.guard_scope(program, weights)
    copy = _Copy(program, prefix)
    changed = None if copy.needs_retracing else remove_mutations(copy.graph)
    if changed is None:
        functional = functionalised_by_pytorch(program)
        copy, changed = _Copy(functional, prefix), {}
        weights = _realigned(weights, program, functional)
    graph, operands = copy.graph, copy.placeholders
    changed = {**changed, **{operands[index]: value for index, value in copy.changed.items()}}

    inputs = [
        n for i, n in enumerate(operands) if i not in weights and isinstance(n.meta["val"], torch.Tensor)
    ]
    state = {operands[i]: weight for i, weight in weights.items() if operands[i] in changed}
    tensors = [*inputs, *state]
    mutated = tuple(index for index, node in enumerate(tensors) if node in changed)
    leaves = _set_results(
        graph, {changed[node]: index for index, node in enumerate(inputs) if node in changed}
    )
    output = graph.output_node()
    output.args = ((*output.args[0], *(changed[tensors[index]] for index in mutated)),)  # type: ignore[misc]

    axes = _axes(inputs, names)
    ranges = {
        size: (float(span.lower), float(span.upper)) for size, span in program.range_constraints.items()
    }
    sizes = SizeRules(axes, ranges, _take_conditions(graph, axes), tuple(program._guards_code), scope)
    _remove_dead_nodes(graph, keep=tensors)
    constant = {operands[i]: w for i, w in weights.items() if operands[i].users and operands[i] not in state}
    for node in reversed([*constant, *tensors]):
        if (first := next(iter(graph.nodes))) is not node:
            first.prepend(node)
    for node, name in zip(inputs, names, strict=True):
        if node.name != name:
            node._rename(name)
        node.target = node.name
    specs = tuple(_spec(name, node.meta["val"]) for name, node in zip(names, inputs, strict=True))
    return Normalised(
        graph, copy.subgraphs, tuple(constant.values()), specs, tuple(state.values()), mutated, leaves, sizes
    )


class _Copy:
    """The program's graph with origins, without gradient scopes, and with the model's results alone."""

    def __init__(self, program: ExportedProgram, prefix: str) -> None:
        self.graph = fx.Graph()
        self.subgraphs: dict[str, fx.GraphModule] = {}
        self.needs_retracing = False
        self._prefix = prefix
        originals = program.graph.find_nodes(op="placeholder")
        self.placeholders = [self._add(node, {}) for node in originals]
        operands = [new if _varies(new) else new.meta["val"] for new in self.placeholders]
        results = self._inline(program.graph_module, operands)
        returned, changed = exported.result_roles(program)
        self.changed = {operand: results[result] for result, operand in changed.items()}
        self.graph.output(tuple(results[index] for index in returned))

    def _add(self, node: fx.Node, values: Mapping[fx.Node, Any]) -> fx.Node:
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        new = self.graph.create_node(node.op, node.target, args, kwargs, node.name)
        new.meta = {"val": node.meta.get("val"), "origin": recorded_origin(node, self._prefix)}
        if "unbacked_bindings" in node.meta:
            new.meta["unbacked_bindings"] = node.meta["unbacked_bindings"]
        return new

    def _inline(self, module: fx.GraphModule, operands: Sequence[Any]) -> Any:
        values: dict[fx.Node, Any] = dict(
            zip(module.graph.find_nodes(op="placeholder"), operands, strict=True)
        )
        for node in module.graph.nodes:
            if node.op == "output":
                return fx.map_arg(node.args[0], values.__getitem__)
            if node.op != "placeholder" and node.target not in _NO_EFFECT:
                values[node] = self._value(module, node, values)
        raise AssertionError("a graph ends with its output")

    def _value(self, module: fx.GraphModule, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
        args: Any = fx.map_arg(node.args, values.__getitem__)
        if node.op == "get_attr":
            body = operator.attrgetter(str(node.target))(module)
            for inner in body.graph.nodes:
                inner.meta["origin"] = recorded_origin(inner, self._prefix)
            new = self._add(node, values)
            new.target = new.name
            self.subgraphs[new.name] = body
            return new
        if node.target is higher_order.wrap_with_set_grad_enabled:
            return self._inline(self.subgraphs.pop(args[1].name), args[2:])
        if node.target is higher_order.wrap_with_autocast:
            # Only tracing again turns an enabled autocast into casts.
            self.needs_retracing |= args[0] == "cpu" and bool(args[2])
            return self._inline(self.subgraphs.pop(args[4].name), args[5:])
        if node.target is operator.getitem and isinstance(args[0], list | tuple):
            return args[0][args[1]]
        if node.target in _IDENTITIES:
            return args[0]
        return self._add(node, values)


def _varies(node: fx.Node) -> bool:
    return isinstance(node.meta["val"], (torch.Tensor, *_NUMBER_TYPES))


def _realigned(
    weights: Mapping[int, Weight], old: ExportedProgram, new: ExportedProgram
) -> dict[int, Weight]:
    """Tracing again may add constants, and so move the placeholders."""

    def keys(program: ExportedProgram) -> list[str | int]:
        specs = program.graph_signature.input_specs
        return [spec.target or index - len(specs) for index, spec in enumerate(specs)]

    known = {key: weights[index] for index, key in enumerate(keys(old)) if index in weights}
    return exported.weights_of(new) | {
        index: known[key] for index, key in enumerate(keys(new)) if key in known
    }


def _set_results(graph: fx.Graph, changed_inputs: Mapping[fx.Node, int]) -> tuple[Leaf, ...]:
    output = graph.output_node()
    results: dict[fx.Node, int] = {}
    leaves = []
    for value in output.args[0]:  # type: ignore[union-attr]
        if isinstance(value, fx.Node) and not _varies(value):
            value = value.meta["val"]
        if not isinstance(value, fx.Node):
            leaves.append(Leaf(constant=value))
            continue
        dtype = _NUMBER_TYPES.get(type(value.meta["val"]))
        if dtype is not None:
            with graph.inserting_before(output):
                number, value = (
                    value,
                    graph.call_function(aten.scalar_tensor.default, (value,), {"dtype": dtype}),
                )
            with torch._guards.detect_fake_mode([node.meta.get("val") for node in graph.nodes]):  # type: ignore[union-attr]
                value.meta = {"val": torch.empty((), dtype=dtype), "origin": number.meta["origin"]}
        leaves.append(
            Leaf(results.setdefault(value, len(results)), dtype is not None, changed_inputs.get(value))
        )
    output.args = (tuple(results),)
    return tuple(leaves)


def _remove_dead_nodes(graph: fx.Graph, keep: Sequence[fx.Node]) -> None:
    for node in reversed(graph.nodes):
        is_check = node.op == "call_function" and "assert" in str(node.target)
        # An unknown operation stays, to be refused by name: it may act through a side effect.
        is_foreign = getattr(node.target, "namespace", "aten") not in ("aten", "prims")
        if not node.users and node.op != "output" and not is_check and not is_foreign and node not in keep:
            graph.erase_node(node)


def _size(size: int | torch.SymInt) -> int | sympy.Expr:
    expression = size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)
    return int(expression) if expression.is_number else expression


def _spec(name: str, value: torch.Tensor) -> TensorSpec:
    sizes = (_size(size) for size in value.shape)
    return TensorSpec(name, value.dtype, tuple(s if isinstance(s, int) else str(s) for s in sizes))


def _axes(inputs: Sequence[fx.Node], names: Sequence[str]) -> tuple[Axis, ...]:
    return tuple(
        Axis(name, position, index, size)
        for position, (name, node) in enumerate(zip(names, inputs, strict=True))
        for index, size in enumerate(map(_size, node.meta["val"].shape))
        if not isinstance(size, int)
    )


def _take_conditions(graph: fx.Graph, axes: Sequence[Axis]) -> tuple[sympy.Basic, ...]:
    """What the graph asserts or assumes about the inputs' sizes alone, to be checked before it runs."""
    symbols = set().union(*(axis.size.free_symbols for axis in axes))
    conditions = []
    for node in list(graph.nodes):
        if node.target is aten._assert_scalar.default:
            asserted = node.args[0].meta["val"] if isinstance(node.args[0], fx.Node) else node.args[0]
            condition = (
                asserted.node.expr if isinstance(asserted, torch.SymBool) else sympy.sympify(bool(asserted))
            )
            if condition.free_symbols <= symbols:
                conditions.append(condition)
                graph.erase_node(node)
        elif getattr(node.target, "overloadpacket", None) is aten.squeeze:
            # The graph kept this axis, and eager would drop it at size 1.
            shape = node.args[0].meta["val"].shape
            chosen = node.args[1] if len(node.args) > 1 else range(len(shape))
            sizes = [_size(shape[dim]) for dim in ([chosen] if isinstance(chosen, int) else chosen) if shape]
            conditions += [
                sympy.Ne(s, 1) for s in sizes if not isinstance(s, int) and s.free_symbols <= symbols
            ]
    return tuple(conditions)
