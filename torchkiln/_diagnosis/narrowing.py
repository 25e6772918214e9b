"""Shrinks a failing stretch of the graph to its culprit, and finds the part of the compiler to blame."""

import bisect
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import fx

from torchkiln._diagnosis.observing import Tensors
from torchkiln._diagnosis.pieces import Piece, cut, operands
from torchkiln._diagnosis.reference import Reference
from torchkiln._diagnosis.report import Blame
from torchkiln._parity.judge import Tolerance
from torchkiln.backend import compiler
from torchkiln.backend.options import CompileOptions

# How often a stretch that does not fail alone is widened, since a fault may need its neighbours' layout.
WIDENINGS = 3


@dataclass(frozen=True)
class Narrower:
    reference: Reference
    options: CompileOptions
    threads: int
    tolerance: Tolerance | None
    runs: dict[tuple[tuple[fx.Node, ...], CompileOptions], Tensors] = field(default_factory=dict)

    def piece(self, nodes: Sequence[fx.Node]) -> Piece:
        """Its results are the nodes that feed none of the others, so that the rest can fuse as they did."""
        used = {operand for node in nodes for operand in operands(node)}
        return cut(self.reference.program, self.reference.eager, nodes, [n for n in nodes if n not in used])

    def run(self, nodes: Sequence[fx.Node], options: CompileOptions | None = None) -> Tensors:
        key = tuple(nodes), options or self.options
        if key not in self.runs:
            self.runs[key] = self.piece(nodes).run(key[1], self.threads)
        return self.runs[key]

    def fails(self, nodes: Sequence[fx.Node], options: CompileOptions | None = None) -> bool:
        return any(
            self.reference.added(self.reference.cone([node], nodes), value, self.tolerance).diverges
            for node, value in self.run(nodes, options).items()
        )

    def smallest(self, span: Sequence[fx.Node]) -> list[fx.Node]:
        """The fewest nodes at or before `span` that fail together, if any. The last is the culprit."""
        nodes = list(span)
        before = self.reference.cone(nodes[-1:], self.reference.nodes)
        for widening in range(WIDENINGS + 1):
            if self.fails(nodes):
                break
            if widening == WIDENINGS or len(nodes) == len(before):
                return []
            nodes = self.reference.cone(nodes[-1:], {*nodes, *before[-4 * len(nodes) :]})
        end = _first(len(nodes) - 1, lambda index: self.fails(nodes[: index + 1]))
        nodes = nodes[: end + 1]
        feeding = self.reference.cone(nodes[-1:], nodes)
        if feeding != nodes and self.fails(feeding):
            nodes = feeding
        kept = _first(len(nodes) - 1, lambda index: self.fails(nodes[-index - 1 :]))
        return nodes[-kept - 1 :]


def _first(count: int, holds: Callable[[int], bool]) -> int:
    """The least index below `count` from which on `holds` is true, or else `count`."""
    return bisect.bisect_left(range(count), True, key=holds)


def blame(fails: Callable[[CompileOptions], bool], options: CompileOptions) -> tuple[Blame, str | None]:
    """Of the optimisations whose absence cures the fault, the last is named: the others only set it off."""
    if options.pipeline == "reference" or fails(dataclasses.replace(options, pipeline="reference")):
        return "import", None
    for step in reversed(compiler.OPTIMISATIONS):
        if not fails(dataclasses.replace(options, disabled=frozenset({step}))):
            return "optimisation", step
    return "optimisation", None
