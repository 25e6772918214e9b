"""Copies a program's graph, with each lowered layer in place of the exact one."""

import operator
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from torchkiln._precision import operations as ops
from torchkiln._precision.narrowing import MAX_POOLS, InputScales, LayerChoice, narrowed, quantised_input
from torchkiln._torch.graphs import rename_node
from torchkiln._torch.ops import disable_autocast, op_name
from torchkiln._torch.shapes import detect_fake_mode
from torchkiln.frontend.program import control, narrow
from torchkiln.frontend.program.dead_nodes import remove_dead_nodes
from torchkiln.frontend.program.program import Program, Weight, origin_of
from torchkiln.frontend.program.views import name_of


def with_narrow_layers(program: Program, choices: Sequence[LayerChoice]) -> Program:
    """A layer's result keeps its node's name. What calibration measured becomes more weights."""
    rewriter = _Rewriter(program, choices)
    graph = fx.Graph()
    rewriter.copy(program.graph, graph)
    remove_dead_nodes(graph, [node for node in graph.nodes if node.op == "placeholder"])
    return replace(program, graph=graph, weights=(*program.weights, *rewriter.weights))


class _Rewriter:
    """The `Emitter` that writes a graph."""

    def __init__(self, program: Program, choices: Sequence[LayerChoice]) -> None:
        self.weights: list[Weight] = []
        self._lowered = {each.layer.result: each for each in choices if each.precision != "exact"}
        self._checked = _first_static_layers(program, choices)
        in_float = {self._lowered[node].layer.x for node in self._checked}
        self._kept_in_int8 = {x: each for x, each in _kept_in_int8(choices).items() if x not in in_float}
        self._last_weight = program.placeholders[len(program.weights) - 1]
        self._fake_mode: Any = detect_fake_mode([self._last_weight.meta["val"]])
        self._newest_weight: fx.Node | None = None
        self._copies: dict[fx.Node, fx.Node] = {}
        self._levels: dict[fx.Node, fx.Node] = {}
        self._made: dict[Hashable, Any] = {}
        self._fakes: dict[Hashable, Any] = {}

    def copy(self, source: fx.Graph, graph: fx.Graph) -> None:
        for node in source.nodes:
            bodies = tuple(control.Body.within(graph) for _ in control.bodies_of(node))
            for old, new in zip(control.bodies_of(node), bodies, strict=True):
                self.copy(old.graph, new.graph)
            self._graph, self._node = graph, node
            if choice := self._lowered.get(node):
                self._node = choice.layer.node
                if node in self._checked:
                    message = f"the input of the int8 layer {choice.layer.name} holds NaN or infinity"
                    self._add(narrow.REQUIRE_FINITE, (self.value(choice.layer.x), message), None)
                self._copies[node] = narrowed(self, choice, self._levels.get(choice.layer.x))
                rename_node(self._copies[node], node.name)
            else:
                self._copies[node] = graph.node_copy(node, self.value)
            if bodies:
                self._copies[node].update_arg(0, bodies)  # type: ignore[arg-type]
            if reader := self._kept_in_int8.get(node):
                self._keep_in_int8(node, reader)

    def _keep_in_int8(self, node: fx.Node, reader: LayerChoice) -> None:
        """Every reader takes the levels, so the kernel that makes the value stores nothing else."""
        levels = self._levels[node] = self._pooled_levels(node, reader)
        scales, dtype = InputScales.of(reader), node.meta["val"].dtype
        steps = self.constant(f"{scales.name}:steps", scales.steps)
        self._copies[node] = self.call(
            ops.dequantise_input, levels, steps, scales.zero, dtype, like=node, dtype=dtype
        )

    def _pooled_levels(self, node: fx.Node, reader: LayerChoice) -> fx.Node:
        """Quantising keeps the order of values, so it can come before a max pooling."""
        pooled = node.all_input_nodes[0]
        if name_of(node) not in MAX_POOLS or len(pooled.users) > 1:
            levels: fx.Node = quantised_input(self, reader, node)
            return levels
        window = fx.map_arg(node.args[1:], self.value)
        return self.call(
            node.target, self._pooled_levels(pooled, reader), *window, like=node, dtype=torch.uint8
        )

    def value(self, node: fx.Node) -> fx.Node:
        return self._copies[node]

    def constant(self, name: str, tensor: torch.Tensor) -> fx.Node:
        key = tensor.dtype, tensor.shape, tensor.numpy().tobytes()
        if key not in self._made:
            with self._graph.inserting_after(self._newest_weight or self.value(self._last_weight)):
                node = self._newest_weight = self._graph.placeholder(f"calibrated_{len(self.weights)}")
            node.meta["val"] = self._fake(tensor.shape, tensor.dtype)
            self.weights.append(Weight(name, lambda: tensor))
            self._made[key] = node
        made: fx.Node = self._made[key]
        return made

    def on_weights(self, op: Any, *args: Any) -> Any:
        fakes: Any = fx.map_arg(args, lambda node: node.meta["val"])
        key = op, repr(fakes)
        if key not in self._fakes:
            with self._fake_mode, disable_autocast():
                self._fakes[key] = op(*fakes)
        value = self._fakes[key]
        node = self._add(op, args, value)
        if isinstance(value, torch.Tensor):
            return node
        return [self._add(operator.getitem, (node, index), each) for index, each in enumerate(value)]

    def call(self, op: Any, *args: Any, like: fx.Node, dtype: torch.dtype) -> fx.Node:
        return self._add(op, args, self._fake(like.meta["val"].shape, dtype))

    def _fake(self, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        with self._fake_mode:
            return torch.empty(shape, dtype=dtype, device="cpu")

    def _add(self, op: Any, args: tuple[Any, ...], value: Any) -> fx.Node:
        """Equal calls give one node, so that layers with one input quantise it once."""
        key = op, repr(args)
        if key not in self._made:
            name = f"{self._node.name}_{'part' if op is operator.getitem else op_name(op)}"
            self._made[key] = self._graph.create_node("call_function", op, args, name=name)
            self._made[key].meta = {"val": value, "origin": origin_of(self._node)}
        made: fx.Node = self._made[key]
        return made


def _first_static_layers(program: Program, choices: Sequence[LayerChoice]) -> set[fx.Node]:
    """The results of the static layers that follow no other. NaN would be lost there in silence."""
    static = {choice.layer.result: choice.layer.x for choice in choices if choice.is_static}
    following: set[fx.Node] = set()
    for node in program.graph.nodes:
        if any(each in static or each in following for each in node.all_input_nodes):
            following.add(node)
    return {result for result, x in static.items() if x not in static and x not in following}


def _kept_in_int8(choices: Sequence[LayerChoice]) -> dict[fx.Node, LayerChoice]:
    """The values whose layers are all int8 convolutions with one range, and the first of those layers."""
    readers: dict[fx.Node, list[LayerChoice]] = {}
    for choice in choices:
        readers.setdefault(choice.layer.x, []).append(choice)
    return {
        x: first
        for x, (first, *others) in readers.items()
        if all(
            each.is_static and each.layer.geometry and each.input == first.input for each in (first, *others)
        )
        and not any(user.op == "output" for user in x.users)
    }
