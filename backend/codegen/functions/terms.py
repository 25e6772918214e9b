"""A value with Python's operators, so that a formula reads as one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from torchkiln.backend.codegen.writer import SSAValue, Writer
from torchkiln.backend.loop_ir.expr import is_float

_Choice = TypeVar("_Choice")
Number: TypeAlias = "Term | float"


@dataclass(frozen=True, eq=False)
class Term:
    """A float, an integer or a condition in each lane. Comparisons with NaN are false."""

    writer: Writer
    value: SSAValue

    def by_width(self, single: _Choice, double: _Choice) -> _Choice:
        return double if self.value.dtype.endswith("64") else single

    @property
    def fraction_bits(self) -> int:
        return self.by_width(23, 52)

    @property
    def exponent_bias(self) -> int:
        return self.by_width(127, 1023)

    def like(self, other: Number) -> "Term":
        if isinstance(other, Term):
            return other
        return Term(self.writer, self.writer.constant(other, self.value.dtype, self.value.lanes))

    def apply(self, name: str, *others: Number) -> "Term":
        return Term(self.writer, self.writer.op(name, self.value, *(self.like(n).value for n in others)))

    def cast(self, name: str, dtype: str) -> "Term":
        return Term(self.writer, self.writer.cast(f"arith.{name}", self.value, dtype))

    def compare(self, predicate: str, other: Number) -> "Term":
        return Term(self.writer, self.writer.compare(predicate, self.value, self.like(other).value))

    def fma(self, factor: Number, addend: Number) -> "Term":
        operands = self.value, self.like(factor).value, self.like(addend).value
        return Term(self.writer, self.writer.multiply_add(*operands))

    def __add__(self, other: Number) -> "Term":
        return self.apply("arith.addf" if is_float(self.value.dtype) else "arith.addi", other)

    def __sub__(self, other: Number) -> "Term":
        return self.apply("arith.subf" if is_float(self.value.dtype) else "arith.subi", other)

    def __rsub__(self, other: float) -> "Term":
        return self.like(other) - self

    def __mul__(self, other: Number) -> "Term":
        return self.apply("arith.mulf", other)

    def __truediv__(self, other: Number) -> "Term":
        return self.apply("arith.divf", other)

    def __rtruediv__(self, other: float) -> "Term":
        return self.like(other) / self

    def __neg__(self) -> "Term":
        return self.apply("arith.negf")

    def __abs__(self) -> "Term":
        return self.apply("math.absf")

    def __and__(self, other: Number) -> "Term":
        return self.apply("arith.andi", other)

    def __or__(self, other: Number) -> "Term":
        return self.apply("arith.ori", other)

    def __lshift__(self, count: int) -> "Term":
        return self.apply("arith.shli", count)

    def __rshift__(self, count: int) -> "Term":
        return self.apply("arith.shrui", count)

    def __lt__(self, other: Number) -> "Term":
        return self.compare("olt", other)

    def __gt__(self, other: Number) -> "Term":
        return self.compare("ogt", other)

    def equals(self, other: Number) -> "Term":
        return self.compare("oeq", other)

    def bits(self) -> "Term":
        return self.cast("bitcast", self.by_width("i32", "i64"))

    def as_float(self) -> "Term":
        return self.cast("bitcast", self.by_width("f32", "f64"))

    def sqrt(self) -> "Term":
        return self.apply("math.sqrt")

    def with_sign_of(self, other: "Term") -> "Term":
        return self.apply("math.copysign", other)

    def at_most(self, limit: Number) -> "Term":
        """The minimum with a limit that is not NaN. It is one x86 instruction, and keeps a NaN."""
        return choose(self.like(limit) < self, limit, self)

    def at_least(self, limit: Number) -> "Term":
        return choose(self.like(limit) > self, limit, self)

    def leading(self, count: int) -> "Term":
        """Cut to so many significant bits, which makes a product with it exact."""
        return (self.bits() & (-1 << self.fraction_bits + 1 - count)).as_float()

    def nearest(self, scale: float, offset: int = 0) -> tuple["Term", "Term"]:
        """The integer nearest self * scale: as a float, and plus `offset` in the low bits of an integer."""
        rounder = 1.5 * 2**self.fraction_bits + offset
        shifted = self.fma(scale, rounder)
        return shifted - rounder, shifted.bits()

    def polynomial(self, coefficients: Sequence[float]) -> "Term":
        """The constant coefficient comes first."""
        if len(coefficients) > _LONGEST_CHAIN:
            square = self * self
            return square.polynomial(coefficients[1::2]).fma(self, square.polynomial(coefficients[::2]))
        result = self.like(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            result = result.fma(self, coefficient)
        return result


# Beyond this many steps of Horner's rule, each waiting for the last, a processor runs out of other work.
_LONGEST_CHAIN = 12


def choose(condition: Term, chosen: Number, otherwise: Number) -> Term:
    model = chosen if isinstance(chosen, Term) else otherwise
    assert isinstance(model, Term)
    values = model.like(chosen).value, model.like(otherwise).value
    return Term(model.writer, model.writer.select(condition.value, *values))


def choose_rarely(condition: Term, make: Callable[[], Term], otherwise: Term) -> Term:
    """Like `choose`, but runs the code of `make` only if a lane needs it."""
    writer = condition.writer
    needed = writer.any(condition.value)
    return Term(
        writer, writer.either(needed, lambda: choose(condition, make(), otherwise).value, otherwise.value)
    )


def from_libm(name: str, *operands: Term) -> Term:
    """Calls the C library for each lane."""
    writer, dtype, lanes = operands[0].writer, operands[0].value.dtype, operands[0].value.lanes
    name += operands[0].by_width("f", "")
    results = [
        writer.call(name, [writer.lane(x.value, n) for x in operands], dtype) for n in range(lanes or 1)
    ]
    return Term(writer, writer.gather(results, lanes) if lanes else results[0])


def is_infinite(x: Term) -> Term:
    return abs(x).equals(math.inf)


def exact_sum(first: Term, second: Term) -> tuple[Term, Term]:
    """The rounded sum and its error. `first` is zero or the larger."""
    total = first + second
    return total, second - (total - first)
