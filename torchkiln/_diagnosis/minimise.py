"""Shrink a failing subgraph by bisection, and find the compiler step that causes the failure."""

import bisect
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import fx

from torchkiln._diagnosis.observe import Tensors
from torchkiln._diagnosis.reference import EagerValues
from torchkiln._diagnosis.report import Blame
from torchkiln._parity.judge import Tolerance
from torchkiln._parity.subgraph import Subgraph, extract, operands
from torchkiln.backend import compiler
from torchkiln.backend.options import CompileOptions

# How often a subgraph that passes by itself is enlarged: a fault may need its neighbours' layout.
WIDENINGS = 3


@dataclass(frozen=True)
class Minimiser:
    """Compiles and judges subgraphs, and remembers their results."""

    reference: EagerValues
    options: CompileOptions
    threads: int
    tolerance: Tolerance | None
    runs: dict[tuple[tuple[fx.Node, ...], CompileOptions], Tensors] = field(default_factory=dict)

    def subgraph(self, nodes: Sequence[fx.Node]) -> Subgraph:
        """The subgraph of `nodes`. Only its sinks are results, so that the rest fuse as in the model."""
        used = {operand for node in nodes for operand in operands(node)}
        return extract(
            self.reference.program, self.reference.eager, nodes, [n for n in nodes if n not in used]
        )

    def run(self, nodes: Sequence[fx.Node], options: CompileOptions | None = None) -> Tensors:
        key = tuple(nodes), options or self.options
        if key not in self.runs:
            self.runs[key] = self.subgraph(nodes).run(key[1], self.threads)
        return self.runs[key]

    def fails(self, nodes: Sequence[fx.Node], options: CompileOptions | None = None) -> bool:
        return any(
            self.reference.local_error(
                self.reference.ancestors([node], nodes), value, self.tolerance
            ).diverges
            for node, value in self.run(nodes, options).items()
        )

    def smallest(self, span: Sequence[fx.Node]) -> list[fx.Node]:
        """The fewest nodes at or before `span` that fail together, if any. The last is at fault."""
        nodes = list(span)
        before = self.reference.ancestors(nodes[-1:], self.reference.nodes)
        for widening in range(WIDENINGS + 1):
            if self.fails(nodes):
                break
            if widening == WIDENINGS or len(nodes) == len(before):
                return []
            nodes = self.reference.ancestors(nodes[-1:], {*nodes, *before[-4 * len(nodes) :]})
        end = _first_true(len(nodes) - 1, lambda index: self.fails(nodes[: index + 1]))
        nodes = nodes[: end + 1]
        feeding = self.reference.ancestors(nodes[-1:], nodes)
        if feeding != nodes and self.fails(feeding):
            nodes = feeding
        kept = _first_true(len(nodes) - 1, lambda index: self.fails(nodes[-index - 1 :]))
        return nodes[-kept - 1 :]


def _first_true(count: int, predicate: Callable[[int], bool]) -> int:
    """The least index below `count` from which on `predicate` is true, or else `count`."""
    return bisect.bisect_left(range(count), True, key=predicate)


def blame(fails: Callable[[CompileOptions], bool], options: CompileOptions) -> tuple[Blame, str | None]:
    """Blame the import, or the last optimisation without which the fault goes away.

    Earlier ones may only create the pattern that the faulty one matches.
    """
    if options.pipeline == "reference" or fails(dataclasses.replace(options, pipeline="reference")):
        return "import", None
    for step in reversed(compiler.OPTIMISATIONS):
        if not fails(dataclasses.replace(options, disabled=frozenset({step}))):
            return "optimisation", step
    return "optimisation", None
