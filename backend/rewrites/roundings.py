"""Rounds a clamped float to a narrow integer by one addition, as quantising an activation needs."""

import math

from torchkiln.backend.loop_ir.expr import Constant, Expr, Rewriter, apply, constant, is_op, walk
from torchkiln.backend.loop_ir.program import LoopProgram

# Adding this leaves a small number's nearest integer in the low bits, with ties going to the even one.
_ROUNDER = 1.5 * 2**23
_LARGEST = 2**22
_LOWER, _UPPER = "arith.maximumf", "arith.minimumf"


def simplify_roundings(program: LoopProgram) -> None:
    program.nests = [
        nest.rewritten(Rewriter(after=_simplified))
        if any(is_op(expr, "math.roundeven") for expr in walk(nest.roots))
        else nest
        for nest in program.nests
    ]


def _simplified(expr: Expr) -> Expr:
    if not (is_op(expr, "arith.trunci") and expr.dtype in ("i8", "i16")):
        return expr
    (whole,) = expr.args
    if not is_op(whole, "arith.fptosi") or whole.args[0].dtype != "f32":
        return expr
    value, bounds, is_rounded = whole.args[0], dict[str, Expr](), False
    # Rounding commutes with a clamp to whole numbers, so they may come in any order.
    while True:
        if is_op(value, "math.roundeven"):
            value, is_rounded = value.args[0], True
        elif (found := _clamp(value)) and found[0] not in bounds:
            op, value, bounds[found[0]] = found
        else:
            break
    if not is_rounded or len(bounds) != 2:
        return expr
    for op, bound in reversed(bounds.items()):
        value = apply(op, value, bound)
    bits = apply("arith.bitcast", apply("arith.addf", value, constant("f32", _ROUNDER)), dtype="i32")
    return apply("arith.trunci", bits, dtype=expr.dtype)


def _clamp(expr: Expr) -> tuple[str, Expr, Expr] | None:
    """The operation, the value and the bound, if that is a small whole number."""
    for op in (_LOWER, _UPPER):
        for value, bound in (expr.args, expr.args[::-1]) if is_op(expr, op) else ():
            if (
                isinstance(bound, Constant)
                and abs(bound.value) < _LARGEST
                and bound.value == math.floor(bound.value)
            ):
                return op, value, bound
    return None
