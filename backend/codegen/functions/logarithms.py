"""Logarithms and inverse hyperbolic functions.

With x = 2**n * (1 + f), and 1 + f within a factor √2 of 1, log(x) is n * ln 2 + 2 * atanh(f / (2 + f)).
"""

import math
from typing import Any

from torchkiln.backend.codegen.functions.coefficients import fit, pieces, precise
from torchkiln.backend.codegen.functions.exponentials import ln2_pieces
from torchkiln.backend.codegen.functions.terms import Term, choose, exact_sum

_LARGEST_SQUARE = 0.0295  # of f / (2 + f)


def _split(x: Term, is_normal: bool = False) -> tuple[Term, Term]:
    """n and f."""
    width, root_half = x.fraction_bits, x.like(math.sqrt(0.5)).bits()
    # An integer in the low bits of this power of two is a conversion that every target has.
    carrier = x.like(2.0**width)
    excess = carrier + x.exponent_bias
    if not is_normal:
        is_subnormal = x < 2.0 ** (1 - x.exponent_bias)
        x, excess = choose(is_subnormal, x * carrier, x), choose(is_subnormal, excess + width, excess)
    moved = x.bits() + (x.like(1).bits() - root_half)
    mantissa = ((moved & (1 << width) - 1) + root_half).as_float()
    return (moved >> width | carrier.bits()).as_float() - excess, mantissa - 1


def _atanh_after_one_term(square: Any) -> Any:
    return 2 * (precise.atanh(root := precise.sqrt(square)) / root - 1) / square


def _atanh_after_two_terms(square: Any) -> Any:
    return (_atanh_after_one_term(square) - precise.mpf(2) / 3) / square


def _log1p_of_fraction(f: Term, count: int = 0) -> Term:
    ratio = f / (f + 2)
    square = ratio * ratio
    series = square.polynomial(fit(_atanh_after_one_term, 0, _LARGEST_SQUARE, count or f.by_width(3, 7)))
    return series.fma(square, -f).fma(ratio, f)


def _with_limits(x: Term, result: Term) -> Term:
    result = choose(x.equals(0), -math.inf, choose(x.equals(math.inf), math.inf, result))
    return choose(x.compare("ult", 0), math.nan, result)


def log(x: Term) -> Term:
    (n, f), (high, low) = _split(x), ln2_pieces(x)
    return _with_limits(x, n.fma(high, n.fma(low, _log1p_of_fraction(f))))


def widened_log(x: Term) -> Term:
    """The logarithm of a float32, as a float64 with some 45 right bits."""
    x = x.cast("extf", "f64")
    n, f = _split(x, is_normal=True)
    return _with_limits(x, n.fma(math.log(2), _log1p_of_fraction(f, 5)))


def log_in_two_parts(x: Term) -> tuple[Term, Term]:
    """The logarithm of a positive, finite float64, to some 63 bits. The first part has 26."""
    (n, f), (ln2_high, ln2_low) = _split(x), ln2_pieces(x)
    inverse = 1 / (f + 2)
    # So few bits make the cube of `head` exact, and every product in `tail` too.
    head, f_high = (f * inverse).leading(17), f.leading(26)
    tail = (f - head * 2 - head * f_high - head * (f - f_high)) * inverse
    ratio, cubes = head + tail, head * head * head * 2
    cubic = (cubes * (1 / 3)).leading(26)
    square = ratio * ratio
    series = square.polynomial(fit(_atanh_after_two_terms, 0, _LARGEST_SQUARE, 8)) * (square * square * ratio)
    small = (tail * tail).fma(2 / 3, (head * ratio).fma(2, 2)).fma(tail, (cubes - cubic * 3) * (1 / 3))
    partial, first_error = exact_sum(n * ln2_high, head * 2)
    total, second_error = exact_sum(partial, cubic)
    low = n.fma(ln2_low, first_error + second_error) + small + series
    high = (total + low).leading(26)
    return high, total - high + low


def log2(x: Term) -> Term:
    n, f = _split(x)
    return _with_limits(x, _log1p_of_fraction(f).fma(1 / math.log(2), n))


def log10(x: Term) -> Term:
    """In extra precision, so that a power of ten gives a whole number."""
    if x.by_width(True, False):
        return (widened_log(x) * (1 / math.log(10))).cast("truncf", "f32")
    (high, low), (scale_high, scale_low) = log_in_two_parts(x), pieces(1 / precise.ln10, 26)
    return _with_limits(x, high.fma(scale_high, high.fma(scale_low, low * (scale_high + scale_low))))


def log1p(x: Term) -> Term:
    """The logarithm of 1 + x as it was rounded, corrected for that rounding."""
    rounded = x + 1
    (n, f), (high, low) = _split(rounded, is_normal=True), ln2_pieces(x)
    small = n.fma(low, (x - (rounded - 1)) / rounded)
    return _with_limits(rounded, n.fma(high, _log1p_of_fraction(f) + small).with_sign_of(x))


def _log1p_or_log_of_twice(size: Term, argument: Term) -> Term:
    """log1p(argument), where that tends to log(2 * size) and the argument may overflow."""
    is_large = size > size.by_width(2.0**30, 2.0**60)
    return log1p(choose(is_large, size, argument)) + choose(is_large, size.like(math.log(2)), 0)


def asinh(x: Term) -> Term:
    size, square = abs(x), x * x
    return _log1p_or_log_of_twice(size, size + square / ((square + 1).sqrt() + 1)).with_sign_of(x)


def acosh(x: Term) -> Term:
    above = x - 1
    return choose(x < 1, math.nan, _log1p_or_log_of_twice(x, above + (above * (x + 1)).sqrt()))


def atanh(x: Term) -> Term:
    size = abs(x)
    return (log1p(size * 2 / (1 - size)) * 0.5).with_sign_of(x)
