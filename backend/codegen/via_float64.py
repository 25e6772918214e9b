"""Float32 functions that need float64 on the way: sine, cosine and powers, on whole vectors."""

import functools
import math

from torchkiln.backend.codegen.elementary import at_least, at_most, polynomial
from torchkiln.backend.codegen.writer import SSAValue, Writer

# Adding this leaves a number's nearest integer in the low bits.
_ROUNDER = 1.5 * 2**52
# The first part has few enough bits for its product with a count of quarter turns to be exact.
_QUARTER_HIGH = math.floor(math.pi * 2**29) / 2**30
_QUARTER_LOW = math.pi / 2 - _QUARTER_HIGH + math.cos(math.pi / 2)
LARGEST_ANGLE = 2.0**20
_SINE = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(5))
_COSINE = tuple((-1) ** n / math.factorial(2 * n) for n in range(6))

_ATANH = tuple(2 / n for n in range(1, 17, 2))
_EXP = tuple(1 / math.factorial(n) for n in range(11))
_ROOT_HALF_BITS = 0x3FE6A09E667F3BCD
# Its exponential is beyond float32 in either direction.
_LARGEST_EXPONENT = 120.0


def _nearest(writer: Writer, x: SSAValue, scale: float) -> tuple[SSAValue, SSAValue]:
    """The integer nearest x * scale: as a float, and in the low bits of an integer."""
    rounder = writer.constant(_ROUNDER, "f64", x.lanes)
    shifted = writer.multiply_add(x, writer.constant(scale, "f64", x.lanes), rounder)
    return writer.op("arith.subf", shifted, rounder), writer.cast("arith.bitcast", shifted, "i64")


def sine(writer: Writer, x: SSAValue, quarters: int) -> SSAValue:
    """The sine of x plus so many quarter turns, for x up to LARGEST_ANGLE."""
    whole = writer.constants("i32", x.lanes)
    rest = writer.cast("arith.extf", x, "f64")
    turns, bits = _nearest(writer, rest, 2 / math.pi)
    for part in (_QUARTER_HIGH, _QUARTER_LOW):
        rest = writer.multiply_add(turns, writer.constant(-part, "f64", x.lanes), rest)
    rest = writer.cast("arith.truncf", rest, "f32")
    square = writer.op("arith.mulf", rest, rest)
    quadrant = writer.op("arith.addi", writer.cast("arith.trunci", bits, "i32"), whole(quarters))
    is_odd, is_negative = (
        writer.compare("ne", writer.op("arith.andi", quadrant, whole(bit)), whole(0)) for bit in (1, 2)
    )
    odd = writer.op("arith.mulf", rest, polynomial(writer, _SINE, square))
    result = writer.select(is_odd, polynomial(writer, _COSINE, square), odd)
    return writer.select(is_negative, writer.op("arith.negf", result), result)


def power(writer: Writer, base: SSAValue, exponent: SSAValue) -> SSAValue:
    """base ** exponent, so accurate that a power which float32 can hold, such as 10 ** 3, is exact."""
    real = writer.constants("f32", base.lanes)
    either = functools.partial(writer.op, "arith.ori")
    both = functools.partial(writer.op, "arith.andi")

    def is_fraction(x: SSAValue) -> SSAValue:
        return writer.compare("une", writer.op("math.floor", x), x)

    size = writer.op("math.absf", base)
    wide, logarithm = writer.cast("arith.extf", exponent, "f64"), _log(writer, size)
    result = writer.cast("arith.truncf", _exp(writer, writer.op("arith.mulf", wide, logarithm)), "f32")
    is_one = either(writer.compare("oeq", size, real(1)), writer.compare("oeq", exponent, real(0)))
    result = writer.select(is_one, real(1), result)
    floor = writer.op("math.floor", exponent)
    is_odd = both(
        writer.compare("oeq", floor, exponent), is_fraction(writer.op("arith.mulf", floor, real(0.5)))
    )
    result = writer.select(is_odd, writer.op("math.copysign", result, base), result)
    is_negative = both(writer.compare("olt", base, real(0)), writer.compare("ogt", base, real(-math.inf)))
    return writer.select(both(is_negative, is_fraction(exponent)), real(math.nan), result)


def _log(writer: Writer, size: SSAValue) -> SSAValue:
    real = writer.constants("f64", size.lanes)
    whole = writer.constants("i64", size.lanes)
    x = writer.cast("arith.extf", size, "f64")
    bits = writer.cast("arith.bitcast", x, "i64")
    above = writer.op("arith.andi", writer.op("arith.subi", bits, whole(_ROOT_HALF_BITS)), whole(-1 << 52))
    m = writer.cast("arith.bitcast", writer.op("arith.subi", bits, above), "f64")
    # AVX2 converts only 32-bit integers.
    scaled = writer.cast("arith.trunci", writer.op("arith.shrui", above, whole(32)), "i32")
    ratio = writer.op("arith.divf", writer.op("arith.subf", m, real(1)), writer.op("arith.addf", m, real(1)))
    series = writer.op("arith.mulf", ratio, polynomial(writer, _ATANH, writer.op("arith.mulf", ratio, ratio)))
    result = writer.multiply_add(
        writer.cast("arith.sitofp", scaled, "f64"), real(math.log(2) / 2**20), series
    )
    result = writer.select(writer.compare("oeq", x, real(0)), real(-math.inf), result)
    return writer.select(writer.compare("ueq", x, real(math.inf)), x, result)


def _exp(writer: Writer, x: SSAValue) -> SSAValue:
    real = writer.constants("f64", x.lanes)
    x = at_most(writer, at_least(writer, x, real(-_LARGEST_EXPONENT)), real(_LARGEST_EXPONENT))
    n, bits = _nearest(writer, x, 1 / math.log(2))
    biased = writer.op("arith.addi", bits, writer.constant(1023, "i64", x.lanes))
    scale = writer.cast(
        "arith.bitcast", writer.op("arith.shli", biased, writer.constant(52, "i64", x.lanes)), "f64"
    )
    return writer.op(
        "arith.mulf", polynomial(writer, _EXP, writer.multiply_add(n, real(-math.log(2)), x)), scale
    )
