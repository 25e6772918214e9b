"""One element of a tensor, with Python's operators emitting arith and math operations.

MLIR's integers are signless, so a `Scalar` carries the PyTorch dtype that says how to treat its bits.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch_mlir import ir

from torchkiln.frontend.lowering.steps.dtypes import DTYPES, widened

INTEGER_OF_WIDTH = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_UNSIGNED = (torch.bool, torch.uint8)

# The values of arith's predicate enumerations: for floats, signed and unsigned integers.
_PREDICATES = {
    "eq": (1, 0, 0),
    "ne": (13, 1, 1),
    "lt": (4, 2, 6),
    "le": (5, 3, 7),
    "gt": (2, 4, 8),
    "ge": (3, 5, 9),
}

Operand: TypeAlias = "Scalar | float"


def element_type(dtype: torch.dtype) -> ir.Type:
    return ir.Type.parse(DTYPES[dtype])


def emit(name: str, result: ir.Type, /, *operands: ir.Value, **attributes: ir.Attribute) -> ir.Value:
    """Insert an operation that has one result."""
    return ir.Operation.create(name, [result], operands, attributes).result


def integer_attribute(number: int) -> ir.Attribute:
    return ir.IntegerAttr.get(element_type(torch.int64), number)


def literal(number: float, dtype: torch.dtype) -> ir.Attribute:
    if dtype.is_floating_point:
        return ir.FloatAttr.get(element_type(dtype), float(number))
    if dtype == torch.bool:
        return ir.BoolAttr.get(bool(number))
    half = 1 << (dtype.itemsize * 8 - 1)
    return ir.IntegerAttr.get(element_type(dtype), (int(number) + half) % (2 * half) - half)


def constant(number: float, dtype: torch.dtype) -> "Scalar":
    return Scalar(emit("arith.constant", element_type(dtype), value=literal(number, dtype)), dtype)


@dataclass(frozen=True, eq=False)
class Scalar:
    """An SSA value that is one number.

    The other operand of an operator is a Scalar of the same dtype, or a Python number.
    """

    value: ir.Value
    dtype: torch.dtype

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    def like(self, other: Operand) -> "Scalar":
        return other if isinstance(other, Scalar) else constant(other, self.dtype)

    def apply(self, name: str, *others: Operand) -> "Scalar":
        """Any operation whose operands and result share one type, such as `math.exp`."""
        operands = [self.like(other).value for other in others]
        return Scalar(emit(name, self.value.type, self.value, *operands), self.dtype)

    def _by_kind(self, floating: Any, signed: Any, unsigned: Any) -> Any:
        return floating if self.is_float else unsigned if self.dtype in _UNSIGNED else signed

    def to(self, dtype: torch.dtype) -> "Scalar":
        if dtype == self.dtype:
            return self
        if dtype == torch.bool:
            return self.ne(0)
        if torch.float32 not in (self.dtype, dtype) and torch.float32 in (
            widened(self.dtype),
            widened(dtype),
        ):
            return self.to(torch.float32).to(dtype)
        wider = self.dtype == torch.bool or dtype.itemsize > self.dtype.itemsize
        if dtype.is_floating_point:
            name = self._by_kind("extf" if wider else "truncf", "sitofp", "uitofp")
        elif self.is_float:
            if dtype.itemsize < 4:  # out of range, eager keeps the low bits of a wider integer
                return self.to(torch.int64).to(dtype)
            name = "fptosi"
        elif DTYPES[dtype] == DTYPES[self.dtype]:
            return Scalar(self.value, dtype)
        else:
            name = self._by_kind(None, "extsi", "extui") if wider else "trunci"
        return Scalar(emit(f"arith.{name}", element_type(dtype), self.value), dtype)

    def bits_as(self, dtype: torch.dtype) -> "Scalar":
        return Scalar(emit("arith.bitcast", element_type(dtype), self.value), dtype)

    def __add__(self, other: Operand) -> "Scalar":
        if self.dtype == torch.bool:
            return self | other
        return self.apply("arith.addf" if self.is_float else "arith.addi", other)

    def __sub__(self, other: Operand) -> "Scalar":
        return self.apply("arith.subf" if self.is_float else "arith.subi", other)

    def __rsub__(self, other: float) -> "Scalar":
        return self.like(other) - self

    def __mul__(self, other: Operand) -> "Scalar":
        return self.apply("arith.mulf" if self.is_float else "arith.muli", other)

    def __truediv__(self, other: Operand) -> "Scalar":
        """Divides. On integers this truncates, and the caller keeps the divisor from being zero."""
        return self.apply(self._by_kind("arith.divf", "arith.divsi", "arith.divui"), other)

    def __rtruediv__(self, other: float) -> "Scalar":
        return self.like(other) / self

    def __mod__(self, other: Operand) -> "Scalar":
        """The remainder, with the sign of the dividend, as in C."""
        return self.apply(self._by_kind("arith.remf", "arith.remsi", "arith.remui"), other)

    def __neg__(self) -> "Scalar":
        return self.apply("arith.negf") if self.is_float else 0 - self

    def __abs__(self) -> "Scalar":
        return self.apply("math.absf") if self.is_float else where(self < 0, -self, self)

    def __and__(self, other: Operand) -> "Scalar":
        return self.apply("arith.andi", other)

    def __or__(self, other: Operand) -> "Scalar":
        return self.apply("arith.ori", other)

    def __xor__(self, other: Operand) -> "Scalar":
        return self.apply("arith.xori", other)

    def __invert__(self) -> "Scalar":
        return self ^ -1

    def maximum(self, other: Operand) -> "Scalar":
        """The larger of the two, or NaN if either is NaN."""
        return self.apply(self._by_kind("arith.maximumf", "arith.maxsi", "arith.maxui"), other)

    def minimum(self, other: Operand) -> "Scalar":
        return self.apply(self._by_kind("arith.minimumf", "arith.minsi", "arith.minui"), other)

    def _compare(self, relation: str, other: Operand) -> "Scalar":
        predicate = integer_attribute(self._by_kind(*_PREDICATES[relation]))
        name, operands = "arith.cmpf" if self.is_float else "arith.cmpi", (self.value, self.like(other).value)
        return Scalar(emit(name, element_type(torch.bool), *operands, predicate=predicate), torch.bool)

    def eq(self, other: Operand) -> "Scalar":
        return self._compare("eq", other)

    def ne(self, other: Operand) -> "Scalar":
        return self._compare("ne", other)

    def __lt__(self, other: Operand) -> "Scalar":
        return self._compare("lt", other)

    def __le__(self, other: Operand) -> "Scalar":
        return self._compare("le", other)

    def __gt__(self, other: Operand) -> "Scalar":
        return self._compare("gt", other)

    def __ge__(self, other: Operand) -> "Scalar":
        return self._compare("ge", other)

    def bits(self) -> "Scalar":
        """A float32 or float64 as the integer of its width."""
        return self.bits_as(torch.int64 if self.dtype == torch.float64 else torch.int32)

    def with_sign_of(self, other: "Scalar") -> "Scalar":
        return where(other.bits() < 0, -abs(self), abs(self))

    def is_nan(self) -> "Scalar":
        return self.ne(self)

    def __bool__(self) -> bool:
        raise TypeError("A Scalar has no value until the program runs; use where().")


def where(condition: Scalar, chosen: Operand, otherwise: Operand) -> Scalar:
    """Selects one of two values, of which at least one is a Scalar."""
    model = chosen if isinstance(chosen, Scalar) else otherwise
    assert isinstance(model, Scalar)
    operands = condition.value, model.like(chosen).value, model.like(otherwise).value
    return Scalar(emit("arith.select", model.value.type, *operands), model.dtype)


def bit_length(number: Scalar) -> Scalar:
    """The bits that an integer needs, taken as unsigned."""
    bits, step = number.like(0), number.dtype.itemsize * 4
    while step:
        shift = where(number.apply("arith.shrui", step).ne(0), number.like(step), 0)
        number, bits, step = number.apply("arith.shrui", shift), bits + shift, step // 2
    return (bits + number).to(torch.int64)


def check(condition: Scalar, message: str, first: Operand = 0, second: Operand = 0) -> None:
    """Fail the call unless `condition` holds. `{0}` and `{1}` in the message show the two integers.

    Inside a loop the failure is only recorded, so the code that follows must be safe either way.
    """
    shown = [
        n.to(torch.int64) if isinstance(n, Scalar) else constant(n, torch.int64) for n in (first, second)
    ]
    attributes = {
        "callee": ir.FlatSymbolRefAttr.get("torchkiln_check"),
        "message": ir.StringAttr.get(message),
    }
    ir.Operation.create("func.call", [], [condition.value, *(n.value for n in shown)], attributes)
