"""Find the integers that rounding can change, such as the argmax of two nearly equal scores."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from torchkiln._parity.errors import typical_magnitude
from torchkiln._parity.judge import RELATIVE_TOLERANCE
from torchkiln._torch import pytree
from torchkiln.frontend.program.control import bodies_of
from torchkiln.frontend.program.evaluation import decisions, run_control, run_node, walk_graph
from torchkiln.frontend.program.program import Program

NOISE_SEEDS = 4
_STEP_FUNCTIONS = {"ceil", "floor", "floor_divide", "item", "round", "sign", "trunc"}


def perturbed_results(program: Program, tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """The graph's results with noise the size of the tolerance on the floats behind each decision.

    Each noise comes with its negation, so one of the two flips a tie that is much closer than the noise.
    """
    operands = [tensor.detach() for tensor in (*(weight.read() for weight in program.weights), *tensors)]
    max_decisions = 2 * len(decisions(program.graph, operands)) + 10
    for seed in range(NOISE_SEEDS):
        for sign in (1, -1):
            # A flipped tie can make an index invalid, and noise can keep a loop from ending.
            with contextlib.suppress(RuntimeError, IndexError):
                yield _run_perturbed(
                    program, operands, torch.Generator().manual_seed(seed), sign, max_decisions
                )


def _run_perturbed(
    program: Program,
    operands: Sequence[torch.Tensor],
    generator: torch.Generator,
    sign: int,
    max_decisions: int,
) -> list[torch.Tensor]:
    made = itertools.count()

    def decide(condition: Any) -> bool:
        if next(made) > max_decisions:
            raise RuntimeError("the loop does not end")
        return bool(condition)

    def run(node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
        if bodies_of(node):
            return run_control(node, values, run, decide)
        given = {source: values[source] for source in node.all_input_nodes}
        if _is_discontinuous(node):
            given |= {
                source: _perturb(values[source], generator, sign) for source in filter(is_computed, given)
            }
        return run_node(node, given)

    results = {
        node: value for node, value in walk_graph(program.graph, operands, run) if node in program.results
    }
    return [results[node] for node in program.results]


def _perturb(value: Any, generator: torch.Generator, sign: int) -> Any:
    if not isinstance(value, torch.Tensor) or value.dtype not in RELATIVE_TOLERANCE:
        return value
    noise = sign * (2 * torch.rand(value.shape, generator=generator) - 1)
    perturbed = value + noise * RELATIVE_TOLERANCE[value.dtype] * (value.abs() + typical_magnitude(value))
    # Whole numbers (a ReLU's zeros, a count) and infinities were not rounded, so a tie of them is real.
    return torch.where(value == value.round(), value, perturbed.to(value.dtype))


def _is_discontinuous(node: fx.Node) -> bool:
    values = [value for value in pytree.tree_leaves(node.meta.get("val")) if isinstance(value, torch.Tensor)]
    name = getattr(node.target, "__name__", "").partition(".")[0]
    return name in _STEP_FUNCTIONS or any(not value.is_floating_point() for value in values)


def is_computed(node: fx.Node) -> bool:
    """False for an input or weight, and for a view of one: both sides see the same bits there."""
    while getattr(node.target, "is_view", False):
        node = node.all_input_nodes[0]
    is_in_body = node.op == "placeholder" and "origin" not in node.meta
    return node.op == "call_function" or is_in_body
