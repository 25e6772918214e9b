"""Makes a graph functional without tracing it again, which would take seconds.

An in-place operation becomes its out-of-place twin. Its result is written back through the views that led
to its target, and any other view of that memory is taken afresh when it is next read. Where that cannot be
done, the caller turns to PyTorch's own functionalisation.
"""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.export import ExportedProgram

from torchkiln.frontend import views

aten = torch.ops.aten


class _Unsure(Exception):
    pass


def arguments_by_name(node: fx.Node) -> dict[str, Any]:
    assert isinstance(node.target, OpOverload)
    declared = node.target._schema.arguments
    defaults = {
        argument.name: argument.default_value for argument in declared if argument.has_default_value()
    }
    return (
        defaults
        | dict(zip((argument.name for argument in declared), node.args, strict=False))
        | dict(node.kwargs)
    )


def updates_running_statistics(node: fx.Node) -> bool:
    """Batch and instance norm change their buffers in training mode, and their schemas do not say so."""
    if not isinstance(node.target, OpOverload) or "_norm" not in node.target._opname:
        return False
    given = arguments_by_name(node)
    return given.get("running_mean") is not None and bool(
        given.get("training") or given.get("use_input_stats")
    )


def remove_mutations(graph: fx.Graph) -> Mapping[fx.Node, fx.Node] | None:
    """Gives the last value of each changed placeholder, or None (and a spoilt graph) if it cannot be sure.

    It leaves dead nodes behind.
    """
    nodes = list(graph.nodes)
    if any(updates_running_statistics(n) and "functional" not in str(n.target) for n in nodes):
        return None
    if not any(map(_mutates, nodes)):
        return {}
    if any("as_strided" in str(node.target) for node in nodes):  # A twin may choose other strides.
        return None
    try:
        memory = _Memory(graph, {node: base for node in nodes if (base := views.base_of(node))})
        for node in nodes:
            memory.visit(node)
        return {node: memory.read(node) for node in memory.written if node.op == "placeholder"}
    except (_Unsure, views.UnknownAliasing):
        return None


def functionalised_by_pytorch(program: ExportedProgram) -> ExportedProgram:
    graph = copy.deepcopy(program.graph)
    for node, original in zip(graph.nodes, program.graph.nodes, strict=True):
        node.name = original.name  # Copying renames `input`, which the signature refers to.
        # An idle dropout returns its input. PyTorch takes it for a copy, and loses a later write to it.
        if node.target in (aten.dropout.default, aten.feature_dropout.default) and not all(node.args[1:]):
            node.target, node.args = aten.alias.default, node.args[:1]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = fx.GraphModule(program.graph_module, graph)
        updated = program._update(module, program.graph_signature)
        functional: ExportedProgram = updated.run_decompositions({})
    return functional


def _mutates(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


class _Memory:
    """Follows what each node of the original graph holds, as the writes go by."""

    def __init__(self, graph: fx.Graph, bases: dict[fx.Node, fx.Node]) -> None:
        self._graph, self._bases = graph, bases
        self.written: dict[fx.Node, int] = {}  # How often each root, a node that is no view, was written.
        self._held: dict[fx.Node, tuple[int, fx.Node | None]] = {}  # As of that count. None: not known.
        self._same_as: dict[fx.Node, fx.Node] = {}  # An in-place operation returns its target.

    def visit(self, node: fx.Node) -> None:
        target = node.args[0] if _mutates(node) and node.args else None
        with self._graph.inserting_before(node):
            node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), self.read)
        if not _mutates(node):
            self._hold(node, node)
        elif not isinstance(target, fx.Node):
            raise _Unsure
        else:
            self._same_as[node] = self._same_as.get(target, target)
            with self._graph.inserting_before(node.next):
                self._write(self._same_as[node], self._out_of_place(node))

    def read(self, node: fx.Node) -> fx.Node:
        node = self._same_as.get(node, node)
        count, value = self._held[node]
        if count != self.written.get(self._root(node), 0):
            base = self.read(self._bases[node])
            value = views.add_like(self._graph, node, node.target, base, *node.args[1:], **node.kwargs)
            self._hold(node, value)
        if value is None:
            raise _Unsure
        return value

    def _base(self, node: fx.Node) -> fx.Node | None:
        base = self._bases.get(node)
        return base and self._same_as.get(base, base)

    def _root(self, node: fx.Node) -> fx.Node:
        while base := self._base(node):
            node = base
        return node

    def _hold(self, node: fx.Node, value: fx.Node | None) -> None:
        self._held[node] = self.written.get(self._root(node), 0), value

    def _write(self, node: fx.Node, value: fx.Node | None) -> None:
        values = {node: value}
        while base := self._base(node):
            value = value and views.written_back(self._graph, node, self.read(base), value)
            node = base
            values[node] = value
        self.written[node] = self.written.get(node, 0) + 1
        for view, held in values.items():
            self._hold(view, held)

    def _out_of_place(self, node: fx.Node) -> fx.Node:
        assert isinstance(node.target, OpOverload)
        twin, before = _twin(node.target), node.meta.get("val")
        if twin is None or not isinstance(before, torch.Tensor):
            raise _Unsure
        node.target = twin
        if twin is aten.copy.default or (after := views.fake_result(node)).dtype == before.dtype:
            return node
        cast = views.add_like(self._graph, node, aten._to_copy.default, node, dtype=before.dtype)
        node.meta["val"] = after
        return cast


def _twin(op: OpOverload) -> OpOverload | None:
    if op.namespace != "aten" or torch.Tag.inplace_view in op.tags:
        return None
    name = op._opname
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(aten, name, None)
    for overload in packet.overloads() if packet else ():
        twin: OpOverload = getattr(packet, overload)
        if not twin._schema.is_mutable and _takes_tensor(twin) and _parameters(twin) == _parameters(op):
            return twin
    return None


def _parameters(op: OpOverload) -> list[tuple[Any, ...]]:
    """All but the first, which twins may name differently."""
    return [(a.name, str(a.type), a.kwarg_only, a.default_value) for a in op._schema.arguments[1:]]


def _takes_tensor(op: OpOverload) -> bool:
    return [str(argument.type) for argument in op._schema.arguments[:1]] == ["Tensor"]
