"""Operations that compute each element from the matching elements of their operands."""

import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch

from torchkiln.frontend.lowering.builder.math import is_infinite, sigmoid
from torchkiln.frontend.lowering.builder.scalars import Scalar, check, where
from torchkiln.frontend.lowering.builder.tensors import Builder, Index, Tensor
from torchkiln.frontend.lowering.steps.dtypes import widened
from torchkiln.frontend.lowering.steps.graph import Value

aten, prims = torch.ops.aten, torch.ops.prims

Rule = Callable[..., Tensor]


def _element(b: Builder, operand: Any, index: Index, dtype: torch.dtype) -> Any:
    """An operand's element. As in eager, it is rounded to the common type, then widened."""
    if operand is None or isinstance(operand, str):
        return operand
    return b.broadcast(operand, index, dtype if isinstance(operand, Tensor) else widened(dtype)).to(
        widened(dtype)
    )


def elementwise(function: Callable[..., Scalar]) -> Rule:
    """A rule whose operands are all promoted to the result's type."""

    def rule(b: Builder, out: Value, *operands: Any, **options: Any) -> Tensor:
        def element(index: Index) -> Scalar:
            return function(*(_element(b, operand, index, out.dtype) for operand in operands), **options)

        return b.tabulate(out.shape, out.dtype, element)

    return rule


def predicate(function: Callable[..., Scalar], dtype: torch.dtype | None = None) -> Rule:
    """A rule with a boolean result, whose operands are promoted to `dtype` or else to their common type."""

    def rule(b: Builder, out: Value, *operands: Any) -> Tensor:
        common = dtype or common_type(operands[0], operands[-1])
        return b.tabulate(
            out.shape,
            out.dtype,
            lambda i: function(*(b.broadcast(x, i, common).to(widened(common)) for x in operands)),
        )

    return rule


def common_type(first: Any, second: Any) -> torch.dtype:
    return torch.result_type(_promotes_like(first), _promotes_like(second))


def _promotes_like(operand: Any) -> Any:
    """A meta tensor or number with the operand's type promotion."""
    if isinstance(operand, Tensor):
        return torch.empty([0] * min(operand.rank, 1), dtype=operand.dtype, device="meta")
    if isinstance(operand, sympy.Basic):
        return 1 if operand.is_integer else 1.0
    return operand


def _math(name: str) -> Rule:
    return elementwise(lambda x, *others: x.apply(f"math.{name}", *others))


def _rounding(name: str) -> Rule:
    return elementwise(lambda x: x.apply(f"math.{name}") if x.is_float else x)


def _with_alpha(combine: Callable[[Scalar, Scalar], Scalar]) -> Rule:
    def rule(b: Builder, out: Value, first: Any, second: Any, alpha: Any = 1) -> Tensor:
        if alpha == 1:
            return elementwise(combine)(b, out, first, second)
        return elementwise(lambda x, y, factor: combine(x, y * factor))(b, out, first, second, alpha)

    return rule


def _safe_divisor(dividend: Scalar, divisor: Scalar) -> Scalar:
    """Checks the divisor, and replaces 0 and -1, on which the processor can trap."""
    check(divisor.ne(0), "integer division by zero: {0} is divided by {1}", dividend, divisor)
    return where(divisor.eq(0) | divisor.eq(-1) if divisor.dtype.is_signed else divisor.eq(0), 1, divisor)


def _fmod(x: Scalar, y: Scalar) -> Scalar:
    return x % (y if x.is_float else _safe_divisor(x, y))


def _rounds_up(rest: Scalar, y: Scalar) -> Scalar:
    """Whether a truncated quotient with this remainder lies above the true one."""
    return rest.ne(0) & (rest < 0).ne(y < 0)


def _remainder(x: Scalar, y: Scalar) -> Scalar:
    rest = _fmod(x, y)
    return where(_rounds_up(rest, y), rest + y, rest)


def _truncating_divide(x: Scalar, y: Scalar) -> Scalar:
    if x.is_float:
        return (x / y).apply("math.trunc")
    quotient = x / _safe_divisor(x, y)
    return where(y.eq(-1), -x, quotient) if x.dtype.is_signed else quotient


def _floor_divide(x: Scalar, y: Scalar) -> Scalar:
    if not x.is_float:
        quotient = _truncating_divide(x, y)
        return quotient - _rounds_up(x - quotient * y, y).to(x.dtype)
    # Python's method: floor(x / y) is wrong where the quotient rounds up to a whole number.
    rest = x % y
    quotient = (x - rest) / y - _rounds_up(rest, y).to(x.dtype)
    floor = quotient.apply("math.floor")
    nearest = where(quotient - floor > 0.5, floor + 1, floor)
    return where(y.eq(0), x / y, where(quotient.eq(0), x.like(0).with_sign_of(x / y), nearest))


def _divide(x: Scalar, y: Scalar, rounding_mode: str | None = None) -> Scalar:
    if rounding_mode is None:
        return x / y
    return _floor_divide(x, y) if rounding_mode == "floor" else _truncating_divide(x, y)


def _power(base: Scalar, exponent: Scalar) -> Scalar:
    if base.is_float:
        return base.apply("math.powf", exponent)
    result, square = base.like(1), base
    for bit in range(base.dtype.itemsize * 8):
        result = where((exponent & (1 << bit)).ne(0), result * square, result)
        square = square * square
    return where((exponent < 0) & abs(base).ne(1), 0, result)


def _clamp(x: Scalar, low: Scalar | None, high: Scalar | None) -> Scalar:
    x = x if low is None else x.maximum(low)
    return x if high is None else x.minimum(high)


def _shift(x: Scalar, count: Scalar, name: str) -> Scalar:
    """Shifts by `count`. A count outside the type's width shifts everything out."""
    last = x.dtype.itemsize * 8 - 1
    valid = (count >= 0) & (count <= last)
    shifted = x.apply(name, where(valid, count, last))
    return shifted if name == "arith.shrsi" else where(valid, shifted, 0)


def _shift_right(x: Scalar, count: Scalar) -> Scalar:
    return _shift(x, count, "arith.shrsi" if x.dtype.is_signed else "arith.shrui")


def _sign_bit(x: Scalar) -> Scalar:
    return (x.bits() if x.is_float else x) < 0


def _round(x: Scalar, decimals: int = 0) -> Scalar:
    if not x.is_float:
        return x
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return (x / scale).apply("math.roundeven") * scale
    return (x * scale).apply("math.roundeven") / scale


def _select(b: Builder, out: Value, condition: Tensor, chosen: Any, otherwise: Any) -> Tensor:
    def element(index: Index) -> Scalar:
        choices = (b.broadcast(operand, index, out.dtype) for operand in (chosen, otherwise))
        return where(b.broadcast(condition, index, torch.bool), *choices)

    return b.tabulate(out.shape, out.dtype, element)


def _triangle(keeps: Callable[[Scalar, Scalar], Scalar]) -> Rule:
    def rule(b: Builder, out: Value, x: Tensor, diagonal: Any) -> Tensor:
        def element(index: Index) -> Scalar:
            return where(keeps(b.scalar(index[-1] - index[-2]), b.scalar(diagonal)), b.load(x, index), 0)

        return b.tabulate(out.shape, out.dtype, element)

    return rule


# These have the same name in ATen, in PyTorch's primitives and in the math dialect.
_MATH = [
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "erf", "erfc", "sin", "cos"),
    *("tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
]
_BY_NAME: dict[str, Rule] = {
    **{name: _math(name) for name in _MATH},
    **{name: _rounding(name) for name in ("floor", "ceil", "trunc")},
    **{name: predicate(getattr(operator, name)) for name in ("lt", "le", "gt", "ge")},
    "eq": predicate(Scalar.eq),
    "ne": predicate(Scalar.ne),
    "signbit": predicate(_sign_bit),
    "add": _with_alpha(operator.add),
    "sub": _with_alpha(operator.sub),
    "mul": elementwise(operator.mul),
    "neg": elementwise(operator.neg),
    "abs": elementwise(abs),
    "reciprocal": elementwise(lambda x: 1 / x),
    "sign": elementwise(lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype)),
    "round": elementwise(_round),
    "fmod": elementwise(_fmod),
    "remainder": elementwise(_remainder),
    "pow": elementwise(_power),
    "hypot": elementwise(lambda x, y: _hypot(x.to(torch.float64), y.to(torch.float64))),
    "maximum": elementwise(Scalar.maximum),
    "minimum": elementwise(Scalar.minimum),
    "fmax": elementwise(lambda x, y: where(x.is_nan() | (y > x), y, x)),
    "fmin": elementwise(lambda x, y: where(x.is_nan() | (y < x), y, x)),
    "bitwise_and": elementwise(operator.and_),
    "bitwise_or": elementwise(operator.or_),
    "bitwise_xor": elementwise(operator.xor),
    "bitwise_not": elementwise(operator.invert),
}


def _hypot(x: Scalar, y: Scalar) -> Scalar:
    large, small = abs(x).maximum(abs(y)), abs(x).minimum(abs(y))
    ratio = where(large.eq(0), 0, small / large)
    return where(is_infinite(x) | is_infinite(y), math.inf, large * (ratio * ratio + 1).apply("math.sqrt"))


RULES: dict[Any, Rule] = {
    **{getattr(space, name): rule for name, rule in _BY_NAME.items() for space in (aten, prims)},
    **dict.fromkeys((aten.clamp, aten.clip), elementwise(_clamp)),
    **dict.fromkeys(
        (aten.bitwise_left_shift, aten.__lshift__), elementwise(lambda x, n: _shift(x, n, "arith.shli"))
    ),
    **dict.fromkeys((aten.bitwise_right_shift, aten.__rshift__), elementwise(_shift_right)),
    aten.div: elementwise(_divide),
    prims.div: elementwise(lambda x, y: x / y if x.is_float else _truncating_divide(x, y)),
    aten.floor_divide: elementwise(_floor_divide),
    aten.copysign: elementwise(Scalar.with_sign_of),
    aten.angle: elementwise(lambda x: where(x.is_nan(), x, (x < 0).to(x.dtype) * math.pi)),
    aten.relu: elementwise(lambda x: x.maximum(0)),
    aten.sigmoid: elementwise(sigmoid),
    aten.isnan: predicate(Scalar.is_nan),
    aten.isinf: predicate(is_infinite),
    prims.isfinite: predicate(lambda x: ~(is_infinite(x) | x.is_nan())),
    aten.logical_and: predicate(operator.and_, torch.bool),
    aten.logical_or: predicate(operator.or_, torch.bool),
    aten.logical_xor: predicate(operator.xor, torch.bool),
    aten.logical_not: predicate(operator.invert, torch.bool),
    **dict.fromkeys(
        (aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther, aten.where.Scalar), _select
    ),
    prims.where: _select,
    aten.masked_fill: lambda b, out, x, mask, number: _select(b, out, mask, number, x),
    aten.tril: _triangle(operator.le),
    aten.triu: _triangle(operator.ge),
}
