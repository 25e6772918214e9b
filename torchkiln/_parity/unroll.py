"""Unroll branches and loops along the path that one call takes."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from torchkiln.frontend.program import control
from torchkiln.frontend.program.evaluation import run_node
from torchkiln.frontend.program.program import Program

# Past this many nodes, what is left of a loop stays one node.
MAX_UNROLLED_NODES = 400


def unrolled(program: Program, tensors: Sequence[torch.Tensor]) -> Program:
    """The program without control flow. A node in a loop gets its iteration as a suffix: `add_turn_2`."""
    if not any(map(control.bodies_of, program.graph.nodes)):
        return program
    unroller = _Unroller()
    operands = [*(weight.read().detach() for weight in program.weights), *tensors]
    placeholders = [unroller.graph.node_copy(node) for node in program.placeholders]
    unroller.values.update(zip(placeholders, operands, strict=True))
    unroller.graph.output(tuple(unroller.inline(program.graph, placeholders, "")))
    return replace(program, graph=unroller.graph)


class _Unroller:
    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.values: dict[fx.Node, Any] = {}
        self._unrolled = 0

    def inline(self, graph: fx.Graph, operands: Sequence[Any], suffix: str) -> list[Any]:
        copies = dict(zip((node for node in graph.nodes if node.op == "placeholder"), operands, strict=True))
        for node in graph.nodes:
            args: Any = fx.map_arg(node.args, copies.__getitem__)
            if node.op == "output":
                return list(args[0])
            if node.target is control.branch:
                (then, otherwise), condition, given = args
                copies[node] = self.inline(
                    (then if self._value(condition) else otherwise).graph, given, suffix
                )
            elif node.target is control.loop:
                copies[node] = self._loop(node, suffix, *args)
            elif node.target is operator.getitem and isinstance(args[0], list):
                # A tensor gets a node of the name that the real build knows it by.
                result = args[0][args[1]]
                is_tensor = torch.is_tensor(self._value(result))
                copies[node] = (
                    self._add(node, suffix, torch.ops.aten.alias.default, (result,)) if is_tensor else result
                )
            elif node.op == "call_function":
                copies[node] = self._add(
                    node, suffix, node.target, args, fx.map_arg(node.kwargs, copies.__getitem__)
                )
        raise AssertionError("a graph ends with its output")

    def _loop(
        self, node: fx.Node, suffix: str, bodies: Sequence[control.Body], carried: Any, operands: Any
    ) -> Any:
        (test, step), turn = bodies, 0
        while self._unrolled < MAX_UNROLLED_NODES:
            turn += 1
            self._unrolled += len(step.graph.nodes)
            given, named = [*carried, *operands], f"{suffix}_turn_{turn}"
            if not self._value(self.inline(test.graph, given, named)[0]):
                return list(carried)
            carried = self.inline(step.graph, given, named)
        return self._add(node, suffix, control.loop, (bodies, tuple(carried), operands))

    def _add(self, like: fx.Node, suffix: str, target: Any, args: Any, kwargs: Any = None) -> fx.Node:
        node = self.graph.create_node("call_function", target, args, kwargs, like.name + suffix)
        node.meta = dict(like.meta)
        self.values[node] = run_node(node, self.values)
        return node

    def _value(self, item: Any) -> Any:
        return self.values[item] if isinstance(item, fx.Node) else item
