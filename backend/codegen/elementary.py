"""Elementary functions in float32, on whole vectors. Written-out coefficients are minimax fits."""

import math
from collections.abc import Callable, Sequence

from torchkiln.backend.codegen.writer import SSAValue, Writer

_EXP = (1.0, 1.0, 0.4999923, 0.16667116, 0.041890275, 0.008312508)
_EXP_UNDERFLOWS, _EXP_OVERFLOWS = -104.0, 89.0
# The first part has few enough bits for its product with an exponent to be exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this leaves a small number's nearest integer in the low bits.
_ROUNDER = 1.5 * 2**23

_EXPM1 = tuple(1 / math.factorial(n) for n in range(1, 10))
_EXPM1_LIMIT = 0.7
_ATANH = tuple(2 / n for n in range(1, 11, 2))
_ROOT_HALF_BITS = 0x3F3504F3

_ERF_LIMIT = 3.92
_ERF_ABOVE = (1.1283792, 0.1889203, 0.05138997, 0.0035461278, 0.00022939956)
_ERF_BELOW = (1.0, 0.500759, 0.11246668, 0.014356664, 0.001045012, 2.3132807e-05, -1.1251835e-07)
_TANH_LIMIT = 9.0
_TANH_ABOVE = (1.0, 0.1338398, 0.0034989961, 2.0661262e-05, 1.3419823e-08)
_TANH_BELOW = (1.0, 0.467173, 0.025890207, 0.00032910384, 7.8047293e-07)


def at_most(writer: Writer, x: SSAValue, limit: SSAValue) -> SSAValue:
    """The minimum of `x` and a limit that is not NaN. It is one x86 instruction, and keeps a NaN in `x`."""
    return writer.select(writer.compare("olt", limit, x), limit, x)


def at_least(writer: Writer, x: SSAValue, limit: SSAValue) -> SSAValue:
    return writer.select(writer.compare("ogt", limit, x), limit, x)


def polynomial(writer: Writer, coefficients: Sequence[float], x: SSAValue) -> SSAValue:
    result = writer.constant(coefficients[-1], x.dtype, x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        result = writer.multiply_add(result, x, writer.constant(coefficient, x.dtype, x.lanes))
    return result


def _exp(writer: Writer, x: SSAValue) -> SSAValue:
    """2**n * exp(r), with n the integer nearest x / ln 2."""
    real = writer.constants("f32", x.lanes)
    whole = writer.constants("i32", x.lanes)
    clamped = at_most(writer, at_least(writer, x, real(_EXP_UNDERFLOWS)), real(_EXP_OVERFLOWS))
    shifted = writer.multiply_add(clamped, real(1 / math.log(2)), real(_ROUNDER))
    n = writer.op("arith.subf", shifted, real(_ROUNDER))
    rest = writer.multiply_add(n, real(-_LN2_LOW), writer.multiply_add(n, real(-_LN2_HIGH), clamped))
    # 2**n is applied in two halves, which reach both the subnormal numbers and infinity.
    exponent = writer.op("arith.shli", writer.cast("arith.bitcast", shifted, "i32"), whole(22))
    half = writer.op("arith.andi", exponent, whole(-1 << 23))
    other = writer.op("arith.subi", writer.op("arith.addi", exponent, exponent), half)
    first, second = (
        writer.cast("arith.bitcast", writer.op("arith.addi", part, whole(127 << 23)), "f32")
        for part in (half, other)
    )
    # Masked scores underflow all the time, and getting zero by way of a subnormal product is slow.
    second = writer.select(writer.compare("olt", x, real(_EXP_UNDERFLOWS)), real(0), second)
    return writer.op("arith.mulf", writer.op("arith.mulf", polynomial(writer, _EXP, rest), first), second)


def decay(writer: Writer, x: SSAValue) -> SSAValue:
    """exp(x) for a float32 that is not positive, in half the operations. Subnormal results may be zero."""
    real = writer.constants("f32", x.lanes)
    clamped = at_least(writer, x, real(-88.0))
    # The low bits are then the biased exponent of 2**n, which is zero at the clamp.
    shifted = writer.multiply_add(clamped, real(1 / math.log(2)), real(_ROUNDER + 127))
    n = writer.op("arith.subf", shifted, real(_ROUNDER + 127))
    rest = writer.multiply_add(n, real(-_LN2_LOW), writer.multiply_add(n, real(-_LN2_HIGH), clamped))
    bits = writer.op(
        "arith.shli", writer.cast("arith.bitcast", shifted, "i32"), writer.constant(23, "i32", x.lanes)
    )
    return writer.op("arith.mulf", polynomial(writer, _EXP, rest), writer.cast("arith.bitcast", bits, "f32"))


def _expm1(writer: Writer, x: SSAValue) -> SSAValue:
    series = writer.op("arith.mulf", x, polynomial(writer, _EXPM1, x))
    direct = writer.op("arith.subf", _exp(writer, x), writer.constant(1, "f32", x.lanes))
    is_small = writer.compare("olt", writer.op("math.absf", x), writer.constant(_EXPM1_LIMIT, "f32", x.lanes))
    return writer.select(is_small, series, direct)


def _log(writer: Writer, x: SSAValue) -> SSAValue:
    """n * ln 2 + 2 * atanh((m - 1) / (m + 1)), where x is 2**n * m and m is within a factor √2 of 1."""
    real = writer.constants("f32", x.lanes)
    whole = writer.constants("i32", x.lanes)
    is_subnormal = writer.compare("olt", x, real(2.0**-126))
    bits = writer.cast(
        "arith.bitcast", writer.select(is_subnormal, writer.op("arith.mulf", x, real(2.0**23)), x), "i32"
    )
    exponent = writer.op("arith.shrsi", writer.op("arith.subi", bits, whole(_ROOT_HALF_BITS)), whole(23))
    m = writer.cast(
        "arith.bitcast", writer.op("arith.subi", bits, writer.op("arith.shli", exponent, whole(23))), "f32"
    )
    n = writer.op(
        "arith.subf",
        writer.cast("arith.sitofp", exponent, "f32"),
        writer.select(is_subnormal, real(23), real(0)),
    )
    ratio = writer.op("arith.divf", writer.op("arith.subf", m, real(1)), writer.op("arith.addf", m, real(1)))
    series = writer.op("arith.mulf", ratio, polynomial(writer, _ATANH, writer.op("arith.mulf", ratio, ratio)))
    result = writer.multiply_add(n, real(_LN2_HIGH), writer.multiply_add(n, real(_LN2_LOW), series))
    for predicate, limit, special in (
        ("oeq", math.inf, math.inf),
        ("oeq", 0, -math.inf),
        ("ult", 0, math.nan),
    ):
        result = writer.select(writer.compare(predicate, x, real(limit)), real(special), result)
    return result


def _log1p(writer: Writer, x: SSAValue) -> SSAValue:
    """The logarithm of 1 + x as it was rounded, corrected for that rounding."""
    one = writer.constant(1, "f32", x.lanes)
    rounded = writer.op("arith.addf", one, x)
    added, plain = writer.op("arith.subf", rounded, one), _log(writer, rounded)
    corrected = writer.op("arith.mulf", plain, writer.op("arith.divf", x, added))
    result = writer.select(writer.compare("oeq", added, x), plain, corrected)
    return writer.select(writer.compare("oeq", rounded, one), x, result)


def _odd_rational(
    limit: float, above: Sequence[float], below: Sequence[float]
) -> Callable[[Writer, SSAValue], SSAValue]:
    """x * P(x**2) / Q(x**2). Past `limit` the ratio stays put, so the result grows until it is cut to 1."""

    def expand(writer: Writer, x: SSAValue) -> SSAValue:
        square = at_most(
            writer, writer.op("arith.mulf", x, x), writer.constant(limit * limit, "f32", x.lanes)
        )
        numerator = writer.op("arith.mulf", x, polynomial(writer, above, square))
        ratio = writer.op("arith.divf", numerator, polynomial(writer, below, square))
        one, minus_one = (writer.constant(value, "f32", x.lanes) for value in (1, -1))
        return at_least(writer, at_most(writer, ratio, one), minus_one)

    return expand


EXPANSIONS: dict[str, Callable[[Writer, SSAValue], SSAValue]] = {
    "math.exp": _exp,
    "math.expm1": _expm1,
    "math.log": _log,
    "math.log1p": _log1p,
    "math.erf": _odd_rational(_ERF_LIMIT, _ERF_ABOVE, _ERF_BELOW),
    "math.tanh": _odd_rational(_TANH_LIMIT, _TANH_ABOVE, _TANH_BELOW),
}
