"""Each node's value in PyTorch, and the error of a compiled value against it."""

import functools
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from torchkiln._diagnosis.report import Distance, Error, Side
from torchkiln._errors import TorchKilnError
from torchkiln._parity.errors import ErrorStats, blocks
from torchkiln._parity.judge import Tolerance, judge_output
from torchkiln._parity.subgraph import ancestors, producer
from torchkiln._parity.unspecified import TieFollower
from torchkiln.frontend.program.control import bodies_of
from torchkiln.frontend.program.evaluation import run_node, walk
from torchkiln.frontend.program.program import Program
from torchkiln.frontend.program.structure import Call

Exact = Callable[[], torch.Tensor | None]


class EagerValues:
    """The captured graph, run by PyTorch. `nodes` are the operations that give a tensor, in order."""

    def __init__(self, program: Program, call: Call, ties: TieFollower) -> None:
        inputs = program.signature.flatten(call.args, call.kwargs)
        self.tensors = [t.detach().clone() for t in (*inputs, *(weight.read() for weight in program.state))]
        self.program = ties.program_for(self.tensors)
        self.eager: dict[fx.Node, Any] = dict(walk(self.program, self.tensors))
        self.nodes = [
            n for n, value in self.eager.items() if n.op == "call_function" and torch.is_tensor(value)
        ]

    @functools.cached_property
    def float64(self) -> dict[fx.Node, torch.Tensor]:
        """Each float node with the whole model in float64, up to any operation that cannot be."""
        exact = {}
        try:
            for node, value in walk(self.program, self.tensors, float64=True):
                if node.op == "call_function" and torch.is_tensor(value) and value.is_floating_point():
                    exact[node] = value
        except TorchKilnError:
            pass
        return exact

    def ancestors(self, ends: Collection[fx.Node], within: Collection[fx.Node]) -> list[fx.Node]:
        return ancestors(self.nodes, ends, within)

    def replay(
        self,
        nodes: Sequence[fx.Node],
        given: Mapping[fx.Node, torch.Tensor] | None = None,
        *,
        float64: bool = False,
    ) -> torch.Tensor:
        """The last of `nodes`, computed from the values in `given`, or else eager's, for all the others."""
        values = ChainMap({}, dict(given or {}), self.eager)
        for node in nodes:
            for step in dict.fromkeys((producer(node), node)):
                values[step] = run_node(step, values, float64=float64)
        result: torch.Tensor = values[nodes[-1]]
        return result

    def exact(
        self, nodes: Sequence[fx.Node], given: Mapping[fx.Node, torch.Tensor] | None = None
    ) -> torch.Tensor | None:
        if any(bodies_of(producer(node)) for node in nodes):  # In float64 a loop might never end.
            return None
        try:
            return self.replay(nodes, given, float64=True)
        except TorchKilnError:
            return None

    def accumulated(self, node: fx.Node, value: torch.Tensor, tolerance: Tolerance | None) -> Error:
        return error_of(value, self.eager[node], tolerance, lambda: self.float64.get(node))

    def local_error(
        self, nodes: Sequence[fx.Node], value: torch.Tensor, tolerance: Tolerance | None
    ) -> Error:
        """The error of the last of `nodes`, which were fed eager's own values."""
        return error_of(value, self.eager[nodes[-1]], tolerance, lambda: self.exact(nodes))

    def wrong_kernels(
        self, stored: Mapping[fx.Node, torch.Tensor], tolerance: Tolerance | None
    ) -> Iterator[tuple[list[fx.Node], Error]]:
        """Each kernel whose result is wrong for its inputs: its nodes and its error.

        PyTorch is given the compiled code's own inputs, so inherited error is the same on both sides.
        """
        inside_kernels = [node for node in self.nodes if node not in stored]
        for node in (node for node in self.nodes if node in stored):
            span = self.ancestors([node], inside_kernels)
            error = error_of(
                stored[node],
                self.replay(span, stored),
                tolerance,
                functools.partial(self.exact, span, stored),
            )
            if error.diverges:
                yield span, error


def error_of(compiled: torch.Tensor, eager: torch.Tensor, tolerance: Tolerance | None, exact: Exact) -> Error:
    judged = judge_output("", compiled, eager, tolerance, exact, summarise=False)
    return Error(
        max_abs_error=judged.max_abs_error,
        max_rel_error=judged.max_rel_error,
        mismatched=judged.mismatched,
        diverges=judged.verdict == "fail",
    )


def distance(value: torch.Tensor, exact: torch.Tensor | None) -> Distance | None:
    if exact is None or exact.shape != value.shape or not value.is_floating_point():
        return None
    stats = ErrorStats()
    for block in blocks(value, exact, Tolerance()):
        stats.add(block.error)
    return Distance(rms=stats.rms, max=stats.largest)


def nearer(
    compiled: torch.Tensor, eager: torch.Tensor, exact: torch.Tensor | None
) -> tuple[Distance | None, Distance | None, Side | None]:
    """Each side's distance from float64, and the nearer. A misplaced NaN or infinity decides first."""
    ours, theirs = distance(compiled, exact), distance(eager, exact)
    if exact is None or ours is None or theirs is None:
        return ours, theirs, None
    finite = exact.isfinite()
    left, right = (
        (int((side.isfinite() != finite).sum()), d.rms) for side, d in ((compiled, ours), (eager, theirs))
    )
    return ours, theirs, "equal" if left == right else "compiled" if left < right else "eager"
