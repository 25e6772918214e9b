"""Runs a program in PyTorch with one layer lowered, to find the error that each layer adds."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from torchkiln._parity.relative_error import largest_relative_error
from torchkiln._planning.programs import BoundSample
from torchkiln._planning.statistics import running
from torchkiln._precision.narrowing import LayerChoice, narrowed
from torchkiln.frontend.program import control
from torchkiln.frontend.program.evaluation import RunNode, run_control, run_node
from torchkiln.frontend.program.program import Program


class EagerEmitter:
    """The `Emitter` that computes. It works out a missing value from the `known` ones."""

    def __init__(self, known: Mapping[fx.Node, Any], on_weights: dict[Any, Any] | None = None) -> None:
        """`on_weights` keeps those results from one sample to the next, for one layer at one precision."""
        self._known, self._on_weights = known, on_weights

    @classmethod
    def of_weights(cls, program: Program) -> "EagerEmitter":
        weights = zip(program.placeholders, program.weights, strict=False)
        return cls({node: weight.read().detach() for node, weight in weights})

    def value(self, node: fx.Node) -> Any:
        if node in self._known:
            return self._known[node]
        return run_node(node, {each: self.value(each) for each in node.all_input_nodes})

    def constant(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def on_weights(self, op: Any, *args: Any) -> Any:
        if self._on_weights is None:
            return op(*args)
        if op not in self._on_weights:
            self._on_weights[op] = op(*args)
        return self._on_weights[op]

    def call(self, op: Any, *args: Any, like: fx.Node, dtype: torch.dtype) -> Any:
        return op(*args)


def layer_errors(samples: Sequence[BoundSample], choices: Sequence[LayerChoice]) -> list[float]:
    """For each choice, the mean relative error of the outputs. The samples must have one program.

    They go through the graph side by side, so what comes before a layer is computed only once.
    """
    program = samples[0].program
    nodes = [node for node in program.graph.nodes if node.op == "call_function"]
    released: dict[fx.Node, list[fx.Node]] = {node: [] for node in program.graph.nodes}
    for operand, user in {
        each: node for node in program.graph.nodes for each in node.all_input_nodes
    }.items():
        released[user].append(operand)
    outputs = program.results[: len(program.results) - len(program.signature.mutated)]

    def advance(values: dict[fx.Node, Any], nodes: Sequence[fx.Node], run: RunNode) -> dict[fx.Node, Any]:
        for node in nodes:
            values[node] = run(node, values)
            for operand in released[node]:
                del values[operand]
        return values

    def results(sample: BoundSample, values: dict[fx.Node, Any], start: int, run: RunNode) -> list[Any]:
        with running(sample):
            final = advance(dict(values), nodes[start:], run)
        return [final[node] for node in outputs]

    states = [dict(zip(program.placeholders, sample.operands, strict=True)) for sample in samples]
    exact = [results(sample, values, 0, run_node) for sample, values in zip(samples, states, strict=True)]
    starts = {inner: place for place, node in enumerate(nodes) for inner in _within(node)}
    layers = {layer.name: layer for layer in samples[0].layers}
    errors, reached = [], 0
    for choice in choices:
        layer = layers.get(choice.layer.name)
        if layer is None:  # These samples take a version that lacks it.
            errors.append(0.0)
            continue
        start, run = starts[layer.node], _with_lowered(replace(choice, layer=layer))
        assert start >= reached, "the choices are in the order of their layers"
        found = []
        for sample, values, wanted in zip(samples, states, exact, strict=True):
            with running(sample):
                advance(values, nodes[reached:start], run_node)
            found.append(largest_relative_error(results(sample, values, start, run), wanted))
        errors.append(statistics.fmean(found))
        reached = start
    return errors


def _within(node: fx.Node) -> list[fx.Node]:
    return [node, *(inner for body in control.bodies_of(node) for inner in control.every_node(body.graph))]


def _with_lowered(choice: LayerChoice) -> RunNode:
    layer = choice.layer
    on_weights: dict[Any, Any] = {}

    def run(node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
        if node is layer.node:
            return narrowed(EagerEmitter(values, on_weights), choice)
        if node is layer.norm:  # It is folded in.
            return values[layer.node]
        return run_control(node, values, run, bool) if control.bodies_of(node) else run_node(node, values)

    return run
