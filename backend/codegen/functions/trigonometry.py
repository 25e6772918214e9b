"""Trigonometric functions and their inverses."""

import math
from collections.abc import Callable
from typing import Any

from torchkiln.backend.codegen.functions.coefficients import fit, pieces, precise
from torchkiln.backend.codegen.functions.terms import Term, choose, choose_rarely, from_libm

# Up to here a count of quarter turns has 20 bits, so its product with a piece of 33 is exact.
_LARGEST_ANGLE = 2.0**20
_LARGEST_SQUARE = 0.617  # of an eighth of a turn
_QUARTER = math.pi / 2


def _sine_after_one_term(square: Any) -> Any:
    return (precise.sinc(precise.sqrt(square)) - 1) / square


def _cosine_after_one_term(square: Any) -> Any:
    return (precise.cos(precise.sqrt(square)) - 1) / square


def _periodic(name: str, combine: Callable[[Term, Term, Term], Term]) -> Callable[[Term], Term]:
    """`combine` takes a count of quarter turns, and the sine and cosine of the rest of the angle."""

    def function(x: Term) -> Term:
        is_narrow = x.by_width(True, False)
        rest = x.cast("extf", "f64") if is_narrow else x
        turns, quadrant = rest.nearest(1 / _QUARTER)
        for piece in pieces(precise.pi / 2, *[33] * x.by_width(1, 3)):
            rest = turns.fma(-piece, rest)
        if is_narrow:
            rest, quadrant = rest.cast("truncf", "f32"), quadrant.cast("trunci", "i32")
        square = rest * rest
        sine, cosine = (
            square.polynomial((1, *fit(series, 0, _LARGEST_SQUARE, count)))
            for series, count in (
                (_sine_after_one_term, x.by_width(3, 6)),
                (_cosine_after_one_term, x.by_width(4, 7)),
            )
        )
        near = combine(quadrant, rest * sine, cosine)
        return choose_rarely(abs(x) > _LARGEST_ANGLE, lambda: from_libm(name, x), near)

    return function


def _has_bit(quadrant: Term, bit: int) -> Term:
    return (quadrant & bit).compare("ne", 0)


def _sine(quadrant: Term, sine: Term, cosine: Term) -> Term:
    size = choose(_has_bit(quadrant, 1), cosine, sine)
    return choose(_has_bit(quadrant, 2), -size, size)


def _tangent(quadrant: Term, sine: Term, cosine: Term) -> Term:
    is_odd = _has_bit(quadrant, 1)
    return choose(is_odd, -cosine, sine) / choose(is_odd, sine, cosine)


sin = _periodic("sin", _sine)
cos = _periodic("cos", lambda quadrant, *rest: _sine(quadrant + 1, *rest))
tan = _periodic("tan", _tangent)


def _atan_after_one_term(square: Any) -> Any:
    return (precise.atan(root := precise.sqrt(square)) / root - 1) / square


def _first_quadrant_angle(y: Term, x: Term) -> Term:
    is_steep = y > x
    ratio = choose(y.equals(x), 1, choose(is_steep, x, y) / choose(is_steep, y, x))
    square = ratio * ratio
    angle = square.polynomial(fit(_atan_after_one_term, 0, 1, x.by_width(9, 21))).fma(square * ratio, ratio)
    return choose(is_steep, _QUARTER - angle, angle)


def atan(x: Term) -> Term:
    return _first_quadrant_angle(abs(x), x.like(1)).with_sign_of(x)


def atan2(y: Term, x: Term) -> Term:
    angle = choose(x.equals(0) & y.equals(0), 0, _first_quadrant_angle(abs(y), abs(x)))
    return choose(x.bits().compare("slt", 0), math.pi - angle, angle).with_sign_of(y)


def _asin_after_one_term(square: Any) -> Any:
    return (precise.asin(root := precise.sqrt(square)) / root - 1) / square


def _small_arcsine(x: Term) -> tuple[Term, Term]:
    """Whether |x| is above a half, and then half of acos |x|, or else asin |x|."""
    is_large = abs(x) > 0.5
    square = choose(is_large, abs(x).fma(-0.5, 0.5), x * x)
    sine = choose(is_large, square.sqrt(), abs(x))
    series = square.polynomial(fit(_asin_after_one_term, 0, 0.25, x.by_width(5, 13)))
    return is_large, series.fma(square * sine, sine)


def asin(x: Term) -> Term:
    is_large, angle = _small_arcsine(x)
    return choose(is_large, angle.fma(-2, _QUARTER), angle).with_sign_of(x)


def acos(x: Term) -> Term:
    is_large, angle = _small_arcsine(x)
    return choose(
        is_large, choose(x < 0, angle.fma(-2, math.pi), angle * 2), _QUARTER - angle.with_sign_of(x)
    )
