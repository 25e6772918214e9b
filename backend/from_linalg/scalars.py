"""Scalar operations, at the top of a function or in the body of a Linalg operation."""

import math
import operator
from collections.abc import Callable, Sequence

from torch_mlir import ir
from torch_mlir.dialects import arith

from torchkiln.backend.from_linalg.values import NotANest, dtype_of
from torchkiln.backend.loop_ir.expr import Constant, Expr, apply, as_index, compare, constant, index_value
from torchkiln.backend.loop_ir.index import Index, maximum, minimum, total
from torchkiln.backend.loop_ir.scalar_ops import ARITHMETIC, CASTS, LIBM

_OnIndices = Callable[[Index, Index], Index]
_ON_INDICES: dict[str, _OnIndices] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.floordivsi": operator.floordiv,
    "arith.minsi": minimum,
    "arith.maxsi": maximum,
}
# These round as indices do only where nothing is negative.
_ON_NONNEGATIVES: dict[str, _OnIndices] = {
    "arith.divsi": operator.floordiv,
    "arith.divui": operator.floordiv,
    "arith.remsi": operator.mod,
    "arith.remui": operator.mod,
    "arith.ceildivsi": Index.ceil_div,
    "arith.ceildivui": Index.ceil_div,
}


def read_scalar(op: ir.OpView, operands: Sequence[Expr]) -> Expr:
    name = op.operation.name
    if len(op.results) != 1:
        raise NotANest(name)
    dtype = dtype_of(op.result.type)
    if name == "arith.constant":
        return constant(dtype, op.attributes["value"].value)
    if name == "affine.apply":
        affine = op.attributes["map"].value
        indices = [as_index(operand) for operand in operands]
        return index_value(affine_index(affine.results[0], indices, indices[affine.n_dims :]))
    if name in ("arith.index_cast", "arith.index_castui"):
        return _resize(operands[0], dtype, signed=name == "arith.index_cast")
    if name in ("arith.cmpf", "arith.cmpi"):
        predicates = arith.CmpFPredicate if name == "arith.cmpf" else arith.CmpIPredicate
        predicate = str(predicates(op.attributes["predicate"].value))
        if predicate == "eq" and operands[0] is operands[1]:
            return constant("i1", 1)
        return compare(predicate, *operands)
    if name in ("math.isnan", "math.isinf", "math.isfinite"):
        predicate = {"math.isnan": "uno", "math.isinf": "oeq", "math.isfinite": "olt"}[name]
        return compare(predicate, apply("math.absf", operands[0]), constant(operands[0].dtype, math.inf))
    if name == "math.powf" and (simpler := _power(*operands)):
        return simpler
    if isinstance(op.result.type, ir.IndexType) and len(operands) == 2:
        left, right = map(as_index, operands)
        if name in _ON_INDICES:
            return index_value(_ON_INDICES[name](left, right))
        if name in _ON_NONNEGATIVES and left.is_nonnegative() and right.is_nonnegative():
            return index_value(_ON_NONNEGATIVES[name](left, right))
    if name in ARITHMETIC or name in CASTS or name in LIBM:
        return apply(name, *operands, dtype=dtype)
    raise NotANest(name)


def affine_index(expr: ir.AffineExpr, dims: Sequence[Index], symbols: Sequence[Index] = ()) -> Index:
    if isinstance(expr, ir.AffineDimExpr):
        return dims[int(expr.position)]
    if isinstance(expr, ir.AffineSymbolExpr):
        return symbols[int(expr.position)]
    if isinstance(expr, ir.AffineConstantExpr):
        return Index.of(expr.value)
    left, right = affine_index(expr.lhs, dims, symbols), affine_index(expr.rhs, dims, symbols)
    if isinstance(expr, ir.AffineAddExpr):
        return total((left, right))
    if isinstance(expr, ir.AffineMulExpr):
        return left * right
    if isinstance(expr, ir.AffineModExpr):
        return left % right
    return left // right if isinstance(expr, ir.AffineFloorDivExpr) else left.ceil_div(right)


def _resize(value: Expr, dtype: str, signed: bool) -> Expr:
    if value.dtype == dtype:
        return value
    widening = "arith.extsi" if signed else "arith.extui"
    return apply(widening if dtype == "i64" else "arith.trunci", value, dtype=dtype)


def _power(base: Expr, exponent: Expr) -> Expr | None:
    """A power without pow, for the exponents that PyTorch also treats so."""
    if not isinstance(exponent, Constant):
        return None
    square, one = apply("arith.mulf", base, base), constant(base.dtype, 1)
    return {
        0.5: apply("math.sqrt", base),
        1: base,
        2: square,
        3: apply("arith.mulf", square, base),
        -0.5: apply("math.rsqrt", base),
        -1: apply("arith.divf", one, base),
        -2: apply("arith.divf", one, square),
    }.get(exponent.value)
