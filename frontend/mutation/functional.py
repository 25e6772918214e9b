"""Makes a graph functional without tracing it again, which would take seconds.

An in-place operation becomes its out-of-place variant. Its result is written back through the views that led
to its target, and any other view of that memory is taken afresh when it is next read. Where that cannot be
done, the caller turns to PyTorch's own functionalisation.
"""

import contextlib
import copy
import warnings
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from torchkiln._torch.graphs import with_module
from torchkiln._torch.ops import OpOverload, composed_as, native_composite, op_name, schema_of
from torchkiln.frontend.mutation.aliasing import Aliases, Effects, result_sources, with_written_operands
from torchkiln.frontend.mutation.scattering import scatter_writes
from torchkiln.frontend.program import control, views
from torchkiln.frontend.program.recurrence import NETWORKS
from torchkiln.frontend.program.views import arguments_by_name

aten = torch.ops.aten


class UntrackedWrite(Exception):
    """The effect of the write at `node` cannot be tracked. The graph is left unusable."""

    def __init__(self, node: fx.Node) -> None:
        super().__init__(node.name)
        self.node = node


def updates_running_statistics(node: fx.Node) -> bool:
    """Batch and instance norm change their buffers in training mode, and their schemas do not say so."""
    if not isinstance(node.target, OpOverload) or "_norm" not in op_name(node.target):
        return False
    given = arguments_by_name(node)
    return given.get("running_mean") is not None and bool(
        given.get("training") or given.get("use_input_stats")
    )


def remove_mutations(graph: fx.Graph) -> Mapping[fx.Node, fx.Node]:
    """Gives the last value of each changed placeholder, or raises `Unsure`. It leaves dead nodes behind."""
    nodes = list(control.every_node(graph))
    for node in nodes:
        if updates_running_statistics(node) and "functional" not in str(node.target):
            raise UntrackedWrite(node)
    first = next(filter(views.mutates, nodes), None)
    if first is None:
        return {}
    if any(
        "as_strided" in str(node.target) for node in nodes
    ):  # An out-of-place variant may choose other strides.
        raise UntrackedWrite(first)
    try:
        for each in (graph, *(body.graph for node in nodes for body in control.bodies_of(node))):
            scatter_writes(each)
        return _Functionaliser(graph).changed()
    except views.UnknownAliasing:
        raise UntrackedWrite(first) from None


def functionalised_by_pytorch(program: ExportedProgram) -> ExportedProgram:
    graph = copy.deepcopy(program.graph)
    for node, original in zip(graph.nodes, program.graph.nodes, strict=True):
        node.name = original.name  # Copying renames `input`, which the signature refers to.
        # An idle dropout returns its input. PyTorch takes it for a copy, and loses a later write to it.
        if node.target in (aten.dropout.default, aten.feature_dropout.default) and not all(node.args[1:]):
            node.target, node.args = aten.alias.default, node.args[:1]
    with contextlib.suppress(views.UnknownAliasing):
        scatter_writes(graph)
    with warnings.catch_warnings(), composed_as(NETWORKS):
        warnings.simplefilter("ignore")
        module = fx.GraphModule(program.graph_module, graph)
        updated = with_module(program, module)
        # Whole, instance norm would hide that it changes its running statistics.
        parts = native_composite(aten.instance_norm.default)
        functional: ExportedProgram = updated.run_decompositions({aten.instance_norm.default: parts})
    return functional


class _Functionaliser:
    """Rewrites a graph node by node, tracking the current value of each original node."""

    def __init__(self, graph: fx.Graph) -> None:
        nodes = list(graph.nodes)
        self._graph, self._bases = graph, {node: base for node in nodes if (base := views.base_of(node))}
        self._written: dict[fx.Node, int] = {}  # How often each root, a node that is no view, was written.
        self._values: dict[fx.Node, tuple[int, fx.Node | None]] = {}  # As of that count. None: not known.
        self._same_as: dict[fx.Node, fx.Node] = {}  # An in-place operation returns its target.
        self._last_write = self._visiting = nodes[0]
        self._aliases = Aliases(lambda node: self._root(self._same_as.get(node, node)))
        self._listed: set[Hashable] = set()
        self._result_sources: list[set[Hashable]] = []
        for node in nodes:
            self._visit(node)

    def changed(self) -> dict[fx.Node, fx.Node]:
        with self._graph.inserting_before(self._graph.output_node()):
            return {node: self.read(node) for node in self._written if node.op == "placeholder"}

    def _visit(self, node: fx.Node) -> None:
        self._visiting, original = node, node.args
        if node.target is control.listed:
            self._listed.update(*map(self._aliases.sources, original))
        if node.op == "output":
            self._result_sources = [*map(self._aliases.sources, original[0])]  # type: ignore[arg-type]
        with self._graph.inserting_before(node):
            node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), self.read)
        if not views.mutates(node):
            self._set_value(node, node)
            if control.bodies_of(node):
                self._visit_control(node, *original[1:])
        elif not original or not isinstance(target := original[0], fx.Node):
            raise UntrackedWrite(node)
        else:
            self._same_as[node] = self._same_as.get(target, target)
            with self._graph.inserting_before(node.next):
                self._write(self._same_as[node], self._out_of_place(node))

    def _visit_control(self, node: fx.Node, head: Any, operands: Any) -> None:
        """An operand that a body writes to becomes one more result, which is then written to it here."""
        carried = head if node.target is control.loop else ()
        bodies, given = control.bodies_of(node), [*carried, *operands]
        inner = [_Functionaliser(body.graph) for body in bodies]
        effects = [
            Effects.of(body, memory.changed(), memory._listed, memory._result_sources)
            for body, memory in zip(bodies, inner, strict=True)
        ]
        written = sorted({place for effect in effects for place in effect.changed})
        if written:
            self._visiting = next(memory._last_write for memory in inner if memory._written)
        shared = any(self._aliases.overlap(given[n], given[:n] + given[n + 1 :]) for n in written)
        if (
            shared
            or (carried and not effects[1].repeats_safely(len(carried)))
            or (carried and effects[0].changed)
        ):
            raise UntrackedWrite(self._visiting)
        outer = [self._aliases.sources(value) for value in given]
        self._aliases.merge(node, result_sources(effects[bool(carried) :], outer, len(carried)))
        with self._graph.inserting_before(node.next):
            for place, value in with_written_operands(node, effects, written).items():
                self._write(self._same_as.get(given[place], given[place]), value)
        self._listed.update(*(outer[place] for effect in effects for place in effect.listed))

    def read(self, node: fx.Node) -> fx.Node:
        node = self._same_as.get(node, node)
        count, value = self._values[node]
        if count != self._written.get(self._root(node), 0):
            base = self.read(self._bases[node])
            value = views.add_like(self._graph, node, node.target, base, *node.args[1:], **node.kwargs)
            self._set_value(node, value)
        if value is None:
            raise UntrackedWrite(self._last_write)
        return value

    def _base(self, node: fx.Node) -> fx.Node | None:
        base = self._bases.get(node)
        return base and self._same_as.get(base, base)

    def _root(self, node: fx.Node) -> fx.Node:
        while base := self._base(node):
            node = base
        return node

    def _set_value(self, node: fx.Node, value: fx.Node | None) -> None:
        self._values[node] = self._written.get(self._root(node), 0), value

    def _write(self, node: fx.Node, value: fx.Node | None) -> None:
        values, self._last_write = {node: value}, self._visiting
        while base := self._base(node):
            value = value and views.written_back(self._graph, node, self.read(base), value)
            node = base
            values[node] = value
        if not self._listed.isdisjoint(self._aliases.sources(node)):
            raise UntrackedWrite(self._last_write)
        unknown = dict.fromkeys(self._aliases.others(node))  # These may or may not have changed with it.
        for root in (node, *unknown):
            self._written[root] = self._written.get(root, 0) + 1
        values |= unknown
        for view, current in values.items():
            self._set_value(view, current)

    def _out_of_place(self, node: fx.Node) -> fx.Node:
        assert isinstance(node.target, OpOverload)
        variant, before = _out_of_place_variant(node.target), node.meta.get("val")
        if variant is None or not isinstance(before, torch.Tensor):
            raise UntrackedWrite(node)
        node.target = variant
        if variant is aten.copy.default or (after := views.fake_result(node)).dtype == before.dtype:
            return node
        cast = views.add_like(self._graph, node, aten._to_copy.default, node, dtype=before.dtype)
        node.meta["val"] = after
        return cast


def _out_of_place_variant(op: OpOverload) -> OpOverload | None:
    if op.namespace != "aten" or torch.Tag.inplace_view in op.tags:
        return None
    name = op_name(op)
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(aten, name, None)
    for overload in packet.overloads() if packet else ():
        variant: OpOverload = getattr(packet, overload)
        if (
            not schema_of(variant).is_mutable
            and _takes_tensor(variant)
            and _parameters(variant) == _parameters(op)
        ):
            return variant
    return None


def _parameters(op: OpOverload) -> list[tuple[Any, ...]]:
    """All but the first, which the two variants may name differently."""
    return [(a.name, str(a.type), a.kwarg_only, a.default_value) for a in schema_of(op).arguments[1:]]


def _takes_tensor(op: OpOverload) -> bool:
    return [str(argument.type) for argument in schema_of(op).arguments[:1]] == ["Tensor"]
