"""Finds the narrow values that a constant is widened from, such as int8 weights and their scales."""

import functools
from collections.abc import Iterable

from torchkiln._dtypes import BY_MLIR
from torchkiln.backend.loop_ir.contraction import WIDENING
from torchkiln.backend.loop_ir.expr import Constant, Expr, constant, is_op
from torchkiln.backend.loop_ir.index import product
from torchkiln.backend.loop_ir.scalar_ops import SPREAD

NIBBLE_BITS, NIBBLES_PER_WORD = 4, 8
# Each of these is one instruction, so a kernel can afford to repeat it whenever it reads a weight.
_CHEAP = (
    *WIDENING,
    SPREAD,
    *(f"arith.{name}" for name in ["sitofp", "uitofp", "mulf", "addf", "subf", "addi", "subi"]),
)
_WORTHWHILE_SHARE = 0.8


def is_nibble(expr: Expr) -> bool:
    return is_op(expr, "arith.andi") and constant(expr.dtype, 15) in expr.args


def stored_bits(parts: Iterable[Expr]) -> int:
    return sum(
        product(var.extent for var in part.free).estimate()
        * (NIBBLE_BITS if is_nibble(part) else 8 * BY_MLIR[part.dtype].size)
        for part in parts
    )


def stored_parts(value: Expr) -> list[Expr]:
    """What to store of a constant: itself, or the narrower values that give it by a few cheap operations."""

    @functools.cache
    def best(expr: Expr) -> list[Expr]:
        if isinstance(expr, Constant):
            return []
        if not is_op(expr, *_CHEAP):
            return [expr]
        parts = list(dict.fromkeys(part for arg in expr.args for part in best(arg)))
        return parts if stored_bits(parts) < _WORTHWHILE_SHARE * stored_bits([expr]) else [expr]

    return best(value) or [value]


def is_widened(value: Expr) -> bool:
    return stored_parts(value) != [value]
