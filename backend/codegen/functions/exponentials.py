"""Exponentials and hyperbolic functions, from 2**n * exp(r) with n the integer nearest x / ln 2."""

import math
from typing import Any

from torchkiln.backend.codegen.functions.coefficients import fit, pieces, precise
from torchkiln.backend.codegen.functions.terms import Number, Term, choose, exact_sum

# Minimax fits, for the functions that float32 models call most.
_EXP = (1.0, 1.0, 0.4999923, 0.16667116, 0.041890275, 0.008312508)
_TANH_LIMIT = 9.0
_TANH_ABOVE = (1.0, 0.1338398, 0.0034989961, 2.0661262e-05, 1.3419823e-08)
_TANH_BELOW = (1.0, 0.467173, 0.025890207, 0.00032910384, 7.8047293e-07)

_LOG2_E = 1 / math.log(2)
_LARGEST_REST = 0.347


def ln2_pieces(x: Term) -> list[float]:
    """The first has few enough bits for its product with an exponent to be exact."""
    return pieces(precise.ln2, x.by_width(13, 41))


def _underflows(x: Term) -> float:
    return x.by_width(-104.0, -746.0)


def _clamped(x: Term) -> Term:
    """Beyond these bounds even half the exponential is infinite, or all of it zero."""
    return x.at_least(_underflows(x)).at_most(x.by_width(90.0, 711.0))


def _reduced(x: Term, offset: int = 0) -> tuple[Term, Term]:
    """r, and an integer with n + offset in its low bits."""
    (n, bits), (high, low) = x.nearest(_LOG2_E, offset), ln2_pieces(x)
    return n.fma(-low, n.fma(-high, x)), bits


def _exp_after_two_terms(r: Any) -> Any:
    return precise.hyp1f1(1, 3, r) / 2


def _series(r: Term, count: int) -> Term:
    """(exp(r) - 1 - r) / r**2."""
    return r.polynomial(fit(_exp_after_two_terms, -_LARGEST_REST, _LARGEST_REST, count))


def _exp_of_rest(r: Term) -> Term:
    return _series(r, 10).fma(r, 1).fma(r, 1) if r.by_width(False, True) else r.polynomial(_EXP)


def _scaled(x: Term, bits: Term, is_zero: Term | None = None) -> Term:
    """x * 2**n. The factor is applied in two halves, which reach both the subnormal numbers and infinity."""
    exponent = bits << x.fraction_bits - 1
    half = exponent & (-1 << x.fraction_bits)
    first, second = (
        (part + (x.exponent_bias << x.fraction_bits)).as_float()
        for part in (half, exponent + exponent - half)
    )
    # Masked scores underflow all the time, and getting zero by way of a subnormal product is slow.
    return x * first * (second if is_zero is None else choose(is_zero, 0, second))


def exp(x: Term) -> Term:
    rest, bits = _reduced(_clamped(x))
    return _scaled(_exp_of_rest(rest), bits, x < _underflows(x))


def exp_of_normal(x: Term, count: int = 0) -> Term:
    """exp(x) where that is a normal number or just below, by a shorter series if `count` is given."""
    rest, bits = _reduced(x, x.exponent_bias)
    fraction = _series(rest, count).fma(rest, 1).fma(rest, 1) if count else _exp_of_rest(rest)
    return fraction * (bits << x.fraction_bits).as_float()


def exp_of_sum(high: Term, low: Term, factor: Number = 1) -> Term:
    """factor * exp(high + low), with `low` small. With no factor, what a float can hold is exact."""
    clamped = _clamped(high)
    low = choose(clamped.equals(high), low, 0)
    (n, bits), (ln2_high, ln2_low) = (clamped + low).nearest(_LOG2_E), ln2_pieces(high)
    rest_high, rest_low = n.fma(-ln2_high, clamped), n.fma(-ln2_low, low)
    rest, (head, error) = rest_high + rest_low, exact_sum(high.like(1), rest_high)
    fraction = head + _series(rest, high.by_width(5, 11)).fma(rest * rest, error + rest_low)
    return _scaled(fraction * factor, bits, high < _underflows(high))


def exp2(x: Term) -> Term:
    lowest = -x.exponent_bias - x.fraction_bits - 2
    clamped = x.at_least(lowest).at_most(x.exponent_bias + 2)
    n, bits = clamped.nearest(1)
    return _scaled(_exp_of_rest((clamped - n) * math.log(2)), bits, x < lowest)


def expm1(x: Term) -> Term:
    clamped = x.at_least(-40).at_most(x.by_width(89.0, 710.0))
    rest, bits = _reduced(clamped, x.exponent_bias - 1)
    near = _series(rest, x.by_width(5, 11)).fma(rest * rest, rest)
    half_power = (bits << x.fraction_bits).as_float()
    return choose(half_power.equals(0.5), near, half_power.fma(near, half_power - 0.5) * 2).with_sign_of(x)


def _half_exp(size: Term) -> Term:
    rest, bits = _reduced(_clamped(size), -1)
    return _scaled(_series(rest, size.by_width(5, 10)).fma(rest, 1).fma(rest, 1), bits)


def _sinh_after_one_term(square: Any) -> Any:
    return (precise.sinh(root := precise.sqrt(square)) / root - 1) / square


def sinh(x: Term) -> Term:
    size, square = abs(x), x * x
    near = square.polynomial(fit(_sinh_after_one_term, 0, 1, x.by_width(3, 7))).fma(square * size, size)
    half = _half_exp(size)
    return choose(size < 1, near, half - 0.25 / half).with_sign_of(x)


def cosh(x: Term) -> Term:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def odd_rational(x: Term, limit: float, above: tuple[float, ...], below: tuple[float, ...]) -> Term:
    """x * P(x**2) / Q(x**2). Past `limit` the ratio stays put, so the result grows until it is cut to 1."""
    square = (x * x).at_most(limit * limit)
    return (x * square.polynomial(above) / square.polynomial(below)).at_most(1).at_least(-1)


def tanh(x: Term) -> Term:
    if x.by_width(True, False):
        return odd_rational(x, _TANH_LIMIT, _TANH_ABOVE, _TANH_BELOW)
    grown = expm1(abs(x).at_most(20) * 2)
    return (grown / (grown + 2)).with_sign_of(x)
