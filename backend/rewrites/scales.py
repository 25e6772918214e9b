"""Folds the constant scales and shifts that follow a contraction, such as batch norm, into its weights."""

from dataclasses import replace

from torchkiln.backend.loop_ir.constants import is_constant
from torchkiln.backend.loop_ir.contraction import Contraction, contraction_of
from torchkiln.backend.loop_ir.expr import Apply, Constant, Expr, Rewriter, accumulator, apply, walk
from torchkiln.backend.loop_ir.narrow import is_widened
from torchkiln.backend.loop_ir.program import LoopProgram, Nest

_ADDITIONS, _SUBTRACTIONS = ("arith.addf", "arith.addi"), ("arith.subf", "arith.subi")


def fold_scales(program: LoopProgram) -> None:
    program.nests = [_folded(nest) for nest in program.nests]


def _folded(nest: Nest) -> Nest:
    contraction = contraction_of(nest)
    if contraction is None or len(nest.stores) != 1:
        return nest
    data, weight = contraction.data_and_weight
    initial, value = contraction.initial, nest.stores[0].value
    if not is_constant(weight) or not is_constant(initial):
        return nest
    body, may_scale = walk([value]), not is_widened(weight)
    running = current = accumulator(initial.dtype)
    while step := _only_user(current, body):
        other = step.args[1 - step.args.index(current)]
        is_left = step.args[0] is current
        if not is_constant(other) or not other.free <= weight.free or _is_degenerate(other):
            break
        if may_scale and (step.op == "arith.mulf" or (step.op == "arith.divf" and is_left)):
            weight = apply(step.op, weight, other)
        elif step.op not in _ADDITIONS and not (step.op in _SUBTRACTIONS and is_left):
            break
        initial, current = apply(step.op, initial, other), step
    folded = nest.rewritten(Rewriter(before=lambda expr: running if expr is current else None))
    return replace(folded, reductions=Contraction((data, weight), initial).reductions)


def _only_user(value: Expr, body: list[Expr]) -> Apply | None:
    match [expr for expr in body if value in expr.children]:
        case [Apply(args=(_, _)) as user]:
            return user
    return None


def _is_degenerate(scale: Expr) -> bool:
    """Whether products with this scale could overflow or vanish where their sum would not."""
    return isinstance(scale, Constant) and scale.value != 0 and not 1e-12 < abs(scale.value) < 1e12
