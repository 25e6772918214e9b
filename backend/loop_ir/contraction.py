"""Recognises reductions, and among them contractions: sums of products, such as matmul and convolution."""

from dataclasses import dataclass

from torchkiln.backend.loop_ir.constants import is_constant
from torchkiln.backend.loop_ir.expr import Accumulator, Expr, accumulator, apply, is_float, is_op, walk
from torchkiln.backend.loop_ir.program import Nest, Reduction
from torchkiln.backend.loop_ir.scalar_ops import ASSOCIATIVE, DOTS
from torchkiln.backend.loop_ir.schedule import Instruction

WIDENING = ("arith.extf", "arith.extsi", "arith.extui")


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


@dataclass(frozen=True)
class Contraction:
    """`initial` plus a sum of products.

    The two `factors` have the accumulator's type, unless they are words that the operation `dot` multiplies.
    """

    factors: tuple[Expr, Expr]
    initial: Expr
    dot: str | None = None

    @property
    def accumulator_type(self) -> str:
        return self.initial.dtype

    @property
    def operands(self) -> tuple[Expr, Expr]:
        """The factors before any cast that widens them."""
        left, right = (factor.args[0] if is_op(factor, *WIDENING) else factor for factor in self.factors)
        return left, right

    @property
    def data_and_weight(self) -> tuple[Expr, Expr]:
        """The factors, with a constant one last."""
        data, weight = sorted(self.factors, key=is_constant)
        return data, weight

    @property
    def reductions(self) -> tuple[Reduction]:
        add, multiply = _sum_and_product(self.accumulator_type)
        term = apply(self.dot or multiply, *self.factors, dtype=self.accumulator_type)
        return (Reduction(self.initial, apply(add, accumulator(self.accumulator_type), term)),)

    def inputs_for(self, instruction: Instruction) -> tuple[Expr, Expr] | None:
        """What the instruction would multiply, in its own order, if the types fit."""
        if instruction.accumulator_type != self.accumulator_type:
            return None
        if self.dot:
            return self.factors if instruction.op == self.dot else None
        for step in (1, -1):
            left, right = (self.operands if instruction.widenings else self.factors)[::step]
            casts = zip(self.factors[::step], instruction.widenings or (), strict=False)
            if (left.dtype, right.dtype) == instruction.operand_types and all(is_op(*cast) for cast in casts):
                return left, right
        return None


def contraction_of(nest: Nest) -> Contraction | None:
    if (combiner := combiner_of(nest)) is None:
        return None
    add, multiply = _sum_and_product(combiner.term.dtype)
    if combiner.op != add or not is_op(combiner.term, multiply, *DOTS):
        return None
    left, right = combiner.term.args
    dot = next((op for op in DOTS if is_op(combiner.term, op)), None)
    return Contraction((left, right), nest.reductions[0].initial, dot)


def float_contraction_of(nest: Nest) -> Contraction | None:
    contraction = contraction_of(nest)
    return contraction if contraction and is_float(contraction.accumulator_type) else None


def instruction_inputs(nest: Nest) -> tuple[Expr, Expr]:
    """What a tiled contraction's instruction multiplies."""
    contraction = contraction_of(nest)
    inputs = contraction.inputs_for(nest.instruction) if contraction and nest.instruction else None
    assert inputs is not None
    return inputs


def _sum_and_product(dtype: str) -> tuple[str, str]:
    return ("arith.addf", "arith.mulf") if is_float(dtype) else ("arith.addi", "arith.muli")
