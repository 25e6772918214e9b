"""Emits the arithmetic of sympy expressions over dynamic sizes and loop indices."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch_mlir import ir

from torchkiln.frontend.lowering.builder.scalars import Scalar, check, constant, element_type, emit, where
from torchkiln.frontend.lowering.steps.errors import UndefinedSize, Unsupported
from torchkiln.frontend.lowering.steps.graph import Size, plain
from torchkiln.frontend.lowering.steps.sizes import floor_divide, same_size
from torchkiln.frontend.program.symbols import from_data

_INDEX_OPERATIONS = {
    "Add": "arith.addi",
    "Mul": "arith.muli",
    "FloorDiv": "arith.floordivsi",
    "CleanDiv": "arith.floordivsi",
    "CeilDiv": "arith.ceildivsi",
    "Mod": "arith.remsi",  # PyTorch makes this one only for operands that are not negative
    "Max": "arith.maxsi",
    "Min": "arith.minsi",
    "BitwiseFn_bitwise_and": "arith.andi",
    "BitwiseFn_bitwise_or": "arith.ori",
}
_DIVISIONS = ("FloorDiv", "CleanDiv", "CeilDiv", "Mod")
_RELATIONS: dict[str, Callable[[Scalar, Scalar], Scalar]] = {
    "Equality": Scalar.eq,
    "Unequality": Scalar.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
}
_FLOAT_OPERATIONS = {
    "Add": "arith.addf",
    "Mul": "arith.mulf",
    "IntTrueDiv": "arith.divf",
    "FloatTrueDiv": "arith.divf",
    "Pow": "math.powf",
    "FloatPow": "math.powf",
    "PowByNatural": "math.powf",
    "Max": "arith.maximumf",
    "Min": "arith.minimumf",
}
_ROUNDINGS = {
    "TruncToInt": "math.trunc",
    "TruncToFloat": "math.trunc",
    "FloorToInt": "math.floor",
    "floor": "math.floor",
    "CeilToInt": "math.ceil",
    "ceiling": "math.ceil",
    "RoundToInt": "math.roundeven",
}


def as_index(number: Scalar) -> ir.Value:
    return emit("arith.index_cast", ir.IndexType.get(), number.to(torch.int64).value)


def from_index(index: ir.Value) -> Scalar:
    return Scalar(emit("arith.index_cast", element_type(torch.int64), index), torch.int64)


class SizeBuilder:
    """Emits the arithmetic for an expression, given the value of each symbol in it."""

    def __init__(self) -> None:
        self.symbols: dict[sympy.Symbol, ir.Value] = {}  # an `index` for an integer, and an `f64` for a float
        self.checked_sizes: set[sympy.Basic] = set()

    def index(self, size: Size) -> ir.Value:
        """An integer as an `index`, in the few operations that the backend can follow symbolically."""
        size, kind, index_type = plain(size), type(size).__name__, ir.IndexType.get()
        if isinstance(size, Scalar):
            return as_index(size)
        if isinstance(size, int):
            return emit("arith.constant", index_type, value=ir.IntegerAttr.get(index_type, size))
        if size.is_Symbol and size.is_integer:
            return self._value_of(size)
        if kind in _DIVISIONS and any(map(from_data, size.args[1].free_symbols)):
            divisor = self.scalar(size.args[1])
            check(divisor.ne(0), "integer division of {0} by zero", self.scalar(size.args[0]))
            safe = as_index(where(divisor.ne(0), divisor, 1))
            return emit(_INDEX_OPERATIONS[kind], index_type, self.index(size.args[0]), safe)
        if kind in _INDEX_OPERATIONS and all(term.is_integer for term in size.args):
            combine = functools.partial(emit, _INDEX_OPERATIONS[kind], index_type)
            return functools.reduce(combine, map(self.index, size.args))
        if kind in ("Pow", "PowByNatural") and size.args[1].is_Integer and size.args[1] > 0:
            multiply = functools.partial(emit, "arith.muli", index_type)
            return functools.reduce(multiply, [self.index(size.args[0])] * int(size.args[1]))
        if kind == "Abs":
            return as_index(abs(self.scalar(size.args[0])))
        if kind == "PythonMod":
            dividend, divisor = size.args
            return self.index(dividend - divisor * floor_divide(dividend, divisor))
        real = self._real(size)
        if any(from_data(symbol) and not symbol.is_integer for symbol in size.free_symbols):
            fits = abs(real) < 2.0**63
            check(fits, "a float that is NaN, infinite or too large cannot become an integer")
            real = where(fits, real, 0)
        return as_index(real)

    def scalar(self, number: Any, dtype: torch.dtype = torch.int64) -> Scalar:
        """A Python number, an expression or a Scalar, in `dtype`."""
        number = plain(number)
        if isinstance(number, Scalar):
            return number.to(dtype)
        if not isinstance(number, sympy.Basic):
            return constant(number, dtype)
        if number.is_Relational or number.is_Boolean:
            return self._condition(number).to(dtype)
        return (from_index(self.index(number)) if number.is_integer else self._real(number)).to(dtype)

    def _value_of(self, symbol: sympy.Symbol) -> ir.Value:
        if symbol not in self.symbols:
            raise UndefinedSize(f"it needs {symbol}, which is no size of an input or of an earlier result")
        return self.symbols[symbol]

    def _condition(self, condition: sympy.Basic) -> Scalar:
        kind = type(condition).__name__
        if kind in _RELATIONS:
            dtype = torch.int64 if all(side.is_integer for side in condition.args) else torch.float64
            return _RELATIONS[kind](*(self.scalar(side, dtype) for side in condition.args))
        terms = [self.scalar(term, torch.bool) for term in condition.args]
        if kind == "Not":
            return ~terms[0]
        if kind in ("And", "Or"):
            return functools.reduce(operator.and_ if kind == "And" else operator.or_, terms)
        raise Unsupported(f"the condition {condition} on sizes cannot be computed")

    def _real(self, number: sympy.Basic) -> Scalar:
        kind = type(number).__name__
        if number.is_Symbol:
            return Scalar(self._value_of(number), torch.float64)
        if kind == "Piecewise":
            result = self.scalar(number.args[-1].expr, torch.float64)
            for value, condition in reversed(number.args[:-1]):
                result = where(self.scalar(condition, torch.bool), self.scalar(value, torch.float64), result)
            return result
        terms = [self.scalar(term, torch.float64) for term in number.args]
        if kind in ("ToFloat", "Identity"):
            return terms[0]
        if kind == "Abs":
            return abs(terms[0])
        if kind in _FLOAT_OPERATIONS:
            return functools.reduce(lambda left, right: left.apply(_FLOAT_OPERATIONS[kind], right), terms)
        if kind in _ROUNDINGS:
            return terms[0].apply(_ROUNDINGS[kind])
        if kind.startswith("OpaqueUnaryFn_"):
            return terms[0].apply(f"math.{kind.removeprefix('OpaqueUnaryFn_')}")
        raise Unsupported(f"the size {number} cannot be computed")


def require_equal(sizes: SizeBuilder, first: Size, second: Size, message: str) -> None:
    """Stop the call unless the two sizes are equal. The message shows them as `{0}` and `{1}`."""
    if not same_size(first, second):
        one, other = sizes.scalar(first), sizes.scalar(second)
        check(one.eq(other), message, one, other)


def require(sizes: SizeBuilder, less: Size, greater: Size, message: str) -> None:
    """Stop the call unless the first size is below the second. The message shows them as `{0}` and `{1}`."""
    margin = plain(greater - less)
    if not (isinstance(margin, int) and margin > 0):
        first, second = sizes.scalar(less), sizes.scalar(greater)
        check(first < second, message, first, second)
