"""Recognises sums of products: matmuls, convolutions and their kin, however they were written."""

from dataclasses import dataclass

from torchkiln.backend.loop_ir.expr import Accumulator, Expr, accumulator, apply, is_op, walk
from torchkiln.backend.loop_ir.program import Nest, Reduction
from torchkiln.backend.loop_ir.scalar_ops import ASSOCIATIVE


@dataclass(frozen=True)
class Combiner:
    """A reduction whose update is `op(running, term)`."""

    op: str
    term: Expr


def combiner_of(nest: Nest) -> Combiner | None:
    if len(nest.reductions) != 1 or nest.length:
        return None
    update = nest.reductions[0].update
    running = accumulator(update.dtype)
    op = next((op for op in ASSOCIATIVE if is_op(update, op)), None)
    if op is None or running not in update.args:
        return None
    term = update.args[1 - update.args.index(running)]
    return None if any(isinstance(expr, Accumulator) for expr in walk([term])) else Combiner(op, term)


def factors_of(nest: Nest) -> tuple[Expr, Expr] | None:
    combiner = combiner_of(nest)
    if combiner is None or combiner.op != "arith.addf" or not is_op(combiner.term, "arith.mulf"):
        return None
    left, right = combiner.term.args
    return left, right


def sum_of_products(initial: Expr, left: Expr, right: Expr) -> tuple[Reduction]:
    return (
        Reduction(initial, apply("arith.addf", accumulator(initial.dtype), apply("arith.mulf", left, right))),
    )
