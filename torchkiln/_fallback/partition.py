"""Splits a program into stages that compile and operations that run in PyTorch, in the graph's order."""

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import fx

from torchkiln._errors import Code, TorchKilnError
from torchkiln._fallback.eager import EagerOperation, ResultStore, Values, is_single, parts_of, reader_of
from torchkiln._fallback.sizes import Declared, Known, Sizes, newly_shown
from torchkiln._fallback.stage import Stage, extract_stage, is_number, symbols_used
from torchkiln._torch.ops import HigherOrderOperator, OpOverload
from torchkiln.frontend.lowering.pipeline import Lowered, lower
from torchkiln.frontend.lowering.steps.dtypes import DTYPES
from torchkiln.frontend.lowering.steps.refusal import Refusal, can_fall_back
from torchkiln.frontend.program import control
from torchkiln.frontend.program.program import Program, Weight, origin_of

aten = torch.ops.aten

_SIZE_READERS = (aten.sym_size, aten.sym_numel, aten.sym_stride, aten.sym_storage_offset)
_NO_RULE = "there is no rule for it"


@dataclass(frozen=True, eq=False)
class PartitionedGraph:
    """A graph in parts. `placeholders` leaves out the weights.

    After each part, its entry in `dead` lists the values that nothing reads again.
    """

    placeholders: tuple[fx.Node, ...]
    operands: Declared
    results: Callable[[Values, Sizes], Any]
    parts: tuple["Stage | EagerOperation | PythonControlFlow", ...]
    dead: tuple[tuple[fx.Node, ...], ...]

    def every_part(self) -> Iterator[Stage | EagerOperation]:
        for part in self.parts:
            if isinstance(part, PythonControlFlow):
                yield from (inner for body in part.bodies for inner in body.every_part())
            else:
                yield part


@dataclass(frozen=True, eq=False)
class PythonControlFlow:
    """A branch or loop that Python steers, because its bodies are in parts too."""

    node: fx.Node
    bodies: tuple[PartitionedGraph, ...]
    arguments: Callable[[Values, Sizes], Any]
    results: ResultStore


@dataclass(frozen=True)
class Partition(Lowered):
    """A program that is lowered stage by stage. Its MLIR is the stages' modules, one after another."""

    program: Program
    main: PartitionedGraph
    stages: Mapping[Stage, Lowered]


def eager_operations(lowered: Lowered) -> list[EagerOperation]:
    parts = lowered.main.every_part() if isinstance(lowered, Partition) else ()
    return [part for part in parts if isinstance(part, EagerOperation)]


def lower_with_fallback(program: Program) -> Lowered:
    """A `Partition`, unless the whole program compiles."""
    try:
        return lower(program)
    except Refusal as refusal:
        whole = refusal
    _check_results_are_dense(program)
    weights = dict(zip(program.placeholders, program.weights, strict=False))
    eager: dict[fx.Node, str] = {}
    lowerings = _Lowerings()
    _mark(eager, whole.reasons)
    while True:
        if misread := {node: why for node, why in eager.items() if not can_fall_back(node)}:
            raise Refusal(misread, whole.steps)
        if not (refused := _unpassable(program.graph, eager)):
            main = _block(program.graph, eager, weights, {})
            stages, refused = lowerings.lower_all([p for p in main.every_part() if isinstance(p, Stage)])
            if not refused:
                break
        if not _mark(eager, refused):
            raise whole
    names = {node.name for node in control.every_node(program.graph)}
    return Partition(
        mlir=joined([each.mlir for each in stages.values()]),
        torch_mlir=joined([each.torch_mlir for each in stages.values()]),
        routes={
            name: route for each in stages.values() for name, route in each.routes.items() if name in names
        },
        steps=replace(whole.steps, seed=None, refusals=eager),
        program=program,
        main=main,
        stages=stages,
    )


def _check_results_are_dense(program: Program) -> None:
    for node in program.results:
        if node.meta["val"].layout != torch.strided or node.meta["val"].is_nested:
            raise TorchKilnError(
                f"The model returns {_why_unpassable(node)} from {origin_of(node)}.",
                code=Code.UNSUPPORTED_MODEL,
                hint="Return a dense tensor, as to_dense() or to_padded_tensor() gives.",
            )


def joined(modules: Sequence[str]) -> str:
    """With the marker at which `mlir-opt --split-input-file` splits."""
    return "\n// -----\n".join(modules) or "// Every operation runs in PyTorch.\n"


class _Lowerings:
    """Lowers stages, and keeps each for the next round, in which most are the same."""

    def __init__(self) -> None:
        self._done: dict[Any, Lowered] = {}

    def lower_all(self, stages: Sequence[Stage]) -> tuple[dict[Stage, Lowered], dict[fx.Node, str]]:
        """Also gives the nodes that prove not to compile once they are cut off from the rest."""
        lowered, refused = {}, {}
        for stage in stages:
            key = tuple(stage.originals.values()), stage.outputs, stage.defines
            try:
                lowered[stage] = self._done[key] = self._done.get(key) or lower(stage.program)
            except Refusal as refusal:
                for node, why in refusal.reasons.items():
                    # A body's nodes are not copied. What the stage adds at its edge counts as its last node.
                    is_inner = node.graph is not stage.program.graph
                    refused[node if is_inner else stage.originals.get(node, key[0][-1])] = why
        return lowered, refused


def _mark(eager: dict[fx.Node, str], refused: Mapping[fx.Node, str]) -> bool:
    """Tells whether any of them is new."""
    count = len(eager)
    for node, why in refused.items():
        if node.op == "call_function":
            eager.setdefault(_producer(node), why or _NO_RULE)
    return len(eager) > count


def _producer(node: fx.Node) -> fx.Node:
    return _producer(node.all_input_nodes[0]) if node.target is operator.getitem else node


def _is_arithmetic(node: fx.Node) -> bool:
    """Whether it only works a number out from sizes and other numbers. Its expression stands in for it."""
    if isinstance(node.target, OpOverload):
        return node.target.overloadpacket in _SIZE_READERS
    is_special = isinstance(node.target, HigherOrderOperator) or node.target in (
        control.renamed,
        operator.getitem,
    )
    return is_number(node) and not is_special


def _runs_in_python(node: fx.Node, eager: Mapping[fx.Node, str]) -> bool:
    inner = (each for body in control.bodies_of(node) for each in control.every_node(body.graph))
    return node in eager or any(each in eager for each in inner)


def _groups(graph: fx.Graph, eager: Mapping[fx.Node, str]) -> list[list[fx.Node]]:
    """Each node that Python runs, and each run of nodes between two. Picks follow what they pick from."""
    nodes = [
        node
        for node in graph.nodes
        if node.op == "call_function" and node.target is not operator.getitem and not _is_arithmetic(node)
    ]
    runs = itertools.groupby(nodes, lambda node: _runs_in_python(node, eager) and node)
    return [[each for node in run for each in (node, *parts_of(node))] for _, run in runs]


def _why_unpassable(node: fx.Node) -> str:
    value = node.meta.get("val")
    if is_number(node) or value is None:
        return ""
    if not isinstance(value, torch.Tensor):
        return f"a {type(value).__name__}"
    if value.layout != torch.strided or value.is_nested:
        return "a nested tensor" if value.is_nested else f"a {value.layout} tensor"
    return "" if value.dtype in DTYPES else f"a tensor of {value.dtype}"


def _unpassable(graph: fx.Graph, eager: Mapping[fx.Node, str]) -> dict[fx.Node, str]:
    """The compiled nodes that would take or give, at their stage's edge, a value that only PyTorch holds."""
    found: dict[fx.Node, str] = {}
    for group in _groups(graph, eager):
        if _runs_in_python(group[0], eager):
            for body in control.bodies_of(group[0]):
                found |= _unpassable(body.graph, eager)
            continue
        inside = set(group)
        for node in group:
            for source in node.all_input_nodes:
                if source not in inside and (what := _why_unpassable(source)):
                    found[node] = f"it takes {what}"
            if _is_read_outside(node, inside) and (what := _why_unpassable(node)):
                found[node] = f"it gives {what}"
    return found


def _is_read_outside(node: fx.Node, inside: set[fx.Node]) -> bool:
    return any(user not in inside and not _is_arithmetic(user) for user in node.users)


def _block(
    graph: fx.Graph, eager: Mapping[fx.Node, str], weights: Mapping[fx.Node, Weight], outer: Known
) -> PartitionedGraph:
    placeholders = [node for node in graph.nodes if node.op == "placeholder" and node not in weights]
    operands = Declared([node.meta.get("val") for node in placeholders], outer)
    known = {**outer, **operands.shown}
    groups = _groups(graph, eager)
    last_read = {
        symbol: place
        for place, group in enumerate([*groups, [graph.output_node()]])
        for node in group
        for symbol in symbols_used(node)
    }
    parts: list[Stage | EagerOperation | PythonControlFlow] = []
    for place, group in enumerate(groups):
        node = group[0]
        if not _runs_in_python(node, eager):
            shown = newly_shown([each.meta.get("val") for each in group if is_single(each)], known)
            defines: list[sympy.Symbol] = [symbol for symbol in shown if last_read[symbol] > place]
            inside = set(group)
            outputs = [n for n in group if torch.is_tensor(n.meta.get("val")) and _is_read_outside(n, inside)]
            parts.append(extract_stage(group, outputs, defines, weights, known))
            known |= shown
            continue
        part: EagerOperation | PythonControlFlow
        if bodies := control.bodies_of(node):
            blocks = tuple(_block(body.graph, eager, {}, known) for body in bodies)
            part = PythonControlFlow(node, blocks, reader_of(node.args[1:]), ResultStore(node, known))
        else:
            part = EagerOperation(node, eager[node], known)
        parts.append(part)
        known |= part.results.shown
    results = reader_of(graph.output_node().args[0])
    return PartitionedGraph(tuple(placeholders), operands, results, tuple(parts), _dead_values(graph, groups))


def _dead_values(graph: fx.Graph, groups: Sequence[Sequence[fx.Node]]) -> tuple[tuple[fx.Node, ...], ...]:
    last_read = {
        source: place
        for place, group in enumerate([*groups, [graph.output_node()]])
        for node in group
        for source in (node, *node.all_input_nodes)
    }
    dead: list[list[fx.Node]] = [[] for _ in range(len(groups) + 1)]
    for node, place in last_read.items():
        dead[place].append(node)
    return tuple(map(tuple, dead[:-1]))
