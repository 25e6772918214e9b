"""Bessel and Airy functions: power series near zero, and Hankel's expansions far from it."""

import math

from torchkiln.frontend.lowering.builder.math import cases, cos, exp, is_infinite, log, polynomial, sin, sqrt
from torchkiln.frontend.lowering.builder.routine import Routine
from torchkiln.frontend.lowering.builder.scalars import Scalar, where

_EULER = 0.5772156649015329
# Where an alternating series has lost as many digits as the expansion still lacks: both keep about 11.
_FAR = 13
_FAR_FOR_I = 20
_HANKEL_TERMS = 24


def _hankel(order: float) -> list[float]:
    coefficients = [1.0]
    for k in range(1, _HANKEL_TERMS):
        coefficients.append(coefficients[-1] * (4 * order**2 - (2 * k - 1) ** 2) / (8 * k))
    return coefficients


def _series(order: float, terms: int = 36) -> list[float]:
    """The coefficients of I(x) / (x / 2) ** order in x * x / 4. Those of J alternate in sign."""
    return [1 / (math.factorial(k) * math.gamma(k + order + 1)) for k in range(terms)]


def _asymptotic(order: float, x: Scalar) -> tuple[Scalar, Scalar]:
    """J and Y far from zero."""
    coefficients, t = _hankel(order), -1 / (x * x)
    p, q = polynomial(t, coefficients[::2]), polynomial(t, coefficients[1::2]) / x
    phase, height = x - (order / 2 + 0.25) * math.pi, sqrt(2 / math.pi / x)
    return (p * cos(phase) - q * sin(phase)) * height, (p * sin(phase) + q * cos(phase)) * height


def _near_j(order: int, x: Scalar) -> Scalar:
    even = polynomial(x * x / -4, _series(order))
    return even * x / 2 if order else even


def first_kind(order: int, x: Scalar) -> Scalar:
    far = _asymptotic(order, abs(x))[0]
    return where(abs(x) < _FAR, _near_j(order, x), where(x < 0, far * (-1) ** order, far))


def second_kind(order: int, x: Scalar) -> Scalar:
    def harmonic(n: int) -> float:
        return math.fsum(1 / k for k in range(1, n + 1))

    weighted = [c * (harmonic(k) + harmonic(k + order)) for k, c in enumerate(_series(order))]
    rest = polynomial(x * x / -4, weighted)
    near = (log(x / 2) + _EULER) * _near_j(order, x) * 2 - (rest * x / 2 + 2 / x if order else rest)
    return cases((x.eq(0), -math.inf), (x < _FAR, near / math.pi), otherwise=_asymptotic(order, x)[1])


def scaled_i(order: int, x: Scalar) -> Scalar:
    """exp(-|x|) * I(x)."""
    size = abs(x)
    near = polynomial(x * x / 4, _series(order, 44)) * exp(-size) * (size / 2 if order else 1)
    value = where(size < _FAR_FOR_I, near, polynomial(-1 / size, _hankel(order)) / sqrt(size * math.tau))
    return value.with_sign_of(x) if order else value


def scaled_k(r: Routine, order: float, x: Scalar) -> Scalar:
    """exp(x) * K(x): the trapezoid rule on the integral of exp(-x * (cosh t - 1)) * cosh(order * t)."""
    ordinary = (x > 0) & ~is_infinite(x)
    end = (sqrt(22 / where(ordinary, x, 1).maximum(1e-305))).apply("math.asinh") * 2
    count = (end * 5).apply("math.ceil").maximum(24)
    step = end / count

    def height(k: Scalar) -> Scalar:
        t = (k.to(x.dtype) + 0.5) * step
        half = (t / 2).apply("math.sinh")
        return exp(x * half * half * -2) * (t * order).apply("math.cosh")

    integral = r.sum(0, count, height) * step
    return cases((ordinary, integral), (x.eq(0), math.inf), (x > 0, 0), otherwise=x.like(math.nan))


def airy(r: Routine, x: Scalar) -> Scalar:
    """Ai, through the Bessel functions of order 1/3."""
    size, cube = abs(x), x * x * x / 9
    z = size * sqrt(size) * (2 / 3)
    near = polynomial(cube, _series(-1 / 3)) / 3 ** (2 / 3) - x * polynomial(cube, _series(1 / 3)) / 3 ** (
        4 / 3
    )
    j, y = _asymptotic(1 / 3, z)
    return cases(
        (is_infinite(x), math.nan),
        (x > 2, scaled_k(r, 1 / 3, z) * exp(-z) * sqrt(size / 3) / math.pi),
        (z < _FAR, near),
        otherwise=(j - y / math.sqrt(3)) * sqrt(size) / 2,
    )
