"""Keeps long sums accurate."""

from dataclasses import replace

from torchkiln.backend.graph.contraction import combiner_of
from torchkiln.backend.graph.expr import Accumulator, Expr, Rewriter, accumulator, apply
from torchkiln.backend.graph.program import Nest, Program, Reduction

# Eager adds in a tree, so its error hardly grows with the length. A running float32 sum's does.
_LONGEST_NARROW_SUM = 4096


def widen_long_sums(program: Program) -> None:
    program.nests = list(map(_widened, program.nests))
    program.prepare = list(map(_widened, program.prepare))


def _widened(nest: Nest) -> Nest:
    combiner, depth = combiner_of(nest), nest.depth.static
    if nest.panel or not combiner or (combiner.op, combiner.term.dtype) != ("arith.addf", "f32"):
        return nest
    if depth is not None and depth <= _LONGEST_NARROW_SUM:
        return nest

    def wide(value: Expr) -> Expr:
        return apply("arith.extf", value, dtype="f64")

    running = accumulator("f64")
    result = apply("arith.truncf", running, dtype="f32")
    reduction = Reduction(wide(nest.reductions[0].initial), apply("arith.addf", running, wide(combiner.term)))
    narrowed = nest.rewritten(Rewriter(before=lambda expr: result if isinstance(expr, Accumulator) else None))
    return replace(narrowed, reductions=(reduction,))
