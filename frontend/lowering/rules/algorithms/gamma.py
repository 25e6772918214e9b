"""The gamma, zeta and error functions and their relatives, in float64."""

import math

import torch

from torchkiln.frontend.lowering.builder.math import (
    cases,
    exp,
    is_infinite,
    is_whole,
    log,
    polynomial,
    sin,
    sqrt,
)
from torchkiln.frontend.lowering.builder.routine import Routine
from torchkiln.frontend.lowering.builder.scalars import Scalar, where

_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}
_SHIFT = 10  # from here on, the asymptotic series reach full precision
_ROOT_PI = math.sqrt(math.pi)
_WINITZKI = 0.147  # the constant of his approximation to erf, which has three right digits


def _angle(x: Scalar) -> Scalar:
    """pi * x, less its whole turns of pi."""
    return (x - x.apply("math.roundeven")) * math.pi


def log_gamma(x: Scalar) -> Scalar:
    """Stirling's series, after the reflection formula and a shift."""
    y = where(x < 0.5, 1 - x, x)
    rising = math.prod((y + k for k in range(1, _SHIFT)), start=y)
    z, rising = where(y < _SHIFT, y + _SHIFT, y), where(y < _SHIFT, rising, 1)
    tail = polynomial(1 / (z * z), [number / (n * (n - 1)) for n, number in _BERNOULLI.items()]) / z
    direct = (z - 0.5) * log(z) - z + math.log(math.tau) / 2 + tail - log(rising)
    reflected = math.log(math.pi) - log(abs(sin(_angle(x)))) - direct
    return cases((is_infinite(x), math.inf), (x.eq(1) | x.eq(2), 0), (x < 0.5, reflected), otherwise=direct)


def digamma(x: Scalar) -> Scalar:
    y = where(x < 0, 1 - x, x)
    z = y + _SHIFT
    tail = polynomial(1 / (z * z), [0, *(number / n for n, number in _BERNOULLI.items())])
    direct = log(z) - 0.5 / z - tail - sum((1 / (y + k) for k in range(1, _SHIFT)), 1 / y)
    reflected = where(is_whole(x), math.nan, direct - math.pi / _angle(x).apply("math.tan"))
    return where(x < 0, reflected, direct)


def zeta(r: Routine, s: Scalar, q: Scalar) -> Scalar:
    """Hurwitz's zeta: the first terms one by one, and the rest by the Euler-Maclaurin formula."""
    undefined = (s < 1) | ((q <= 0) & ~is_whole(q) & ~is_whole(s))
    pole = s.eq(1) | ((q <= 0) & is_whole(q) & ~undefined)
    count = where((q < 0) & ~pole & ~undefined, -q, 0).apply("math.ceil") + 2 * _SHIFT
    head = r.sum(0, count, lambda k: (q + k.to(q.dtype)).apply("math.powf", -s))
    edge = q + count
    power = edge.apply("math.powf", -s)
    tail, factor = edge.apply("math.powf", 1 - s) / (s - 1) + power / 2, power * s / edge
    for n, number in _BERNOULLI.items():
        tail = tail + factor * (number / math.factorial(n))
        factor = factor * (s + (n - 1)) * (s + n) / (edge * edge)
    return cases((pole, math.inf), (undefined, math.nan), (s.eq(math.inf), head), otherwise=head + tail)


def polygamma(r: Routine, order: int, x: Scalar, precision: torch.dtype) -> Scalar:
    if order == 0:
        return digamma(x)
    if order > 1:
        factorial = exp(x.like(math.lgamma(order + 1)))
        return zeta(r, x.like(order + 1), x) * (factorial if order % 2 else -factorial)
    direct = zeta(r, x.like(2), where(x < 0.5, 1 - x, x))
    # Eager rounds the angle, and so is large but finite at the poles.
    sine = sin((x.to(precision) * math.pi).to(x.dtype))
    return where(x < 0.5, math.pi**2 / (sine * sine) - direct, direct)


def incomplete_gamma(r: Routine, a: Scalar, x: Scalar, upper: bool) -> Scalar:
    """The regularised incomplete gamma: by series, continued fraction, or normal curve for huge `a`."""
    huge = ~(a < 1e7)
    series, fraction = r.variable(1, x.dtype), r.variable(0, x.dtype)
    with r.for_(1, sqrt(where(huge | (a < 0), 0, a)) * 10 + 120, backwards=True) as turn:
        n = turn.to(x.dtype)
        series.set(series * x / (a + n) + 1)
        fraction.set(n * (a - n) / (x - a + n * 2 + 1 + fraction))
    scale = exp(a * log(x) - x - log_gamma(a))
    below, above = scale * series / a, scale / (x - a + 1 + fraction)
    deviations = ((x / a).apply("math.cbrt") - 1 + 1 / (a * 9)) * sqrt(a * 4.5)
    return cases(
        (~((a >= 0) & (x >= 0)) | (a.eq(x) & (a.eq(0) | is_infinite(a))), math.nan),
        (a.eq(0) | is_infinite(x), float(not upper)),
        (x.eq(0) | is_infinite(a), float(upper)),
        (huge, (deviations if upper else -deviations).apply("math.erfc") / 2),
        (x < a + 1, 1 - below if upper else below),
        otherwise=above if upper else 1 - above,
    )


def _solve_erf(y: Scalar, rest: Scalar, steps: int) -> Scalar:
    """The x >= 0 with erf(x) = y and erfc(x) = rest, by Halley's method. The smaller of the two counts."""
    w = -log(rest * (y + 1))
    middle = 2 / (math.pi * _WINITZKI) - w / 2
    series = y * polynomial(y * y, [_ROOT_PI / 2, _ROOT_PI**3 / 24])
    x = where(y < 0.25, series, sqrt(sqrt(middle * middle + w / _WINITZKI) - middle))
    for _ in range(steps):
        miss = where(y < 0.5, x.apply("math.erf") - y, rest - x.apply("math.erfc"))
        half = exp(x * x / 2)
        step = miss * half * half * (_ROOT_PI / 2)
        x = x - step / (x * step + 1)
    return cases((rest.eq(0), math.inf), (rest < 0, math.nan), otherwise=x)


def inverse_erf(y: Scalar) -> Scalar:
    return _solve_erf(abs(y), 1 - abs(y), 2 if y.dtype == torch.float64 else 1).with_sign_of(y)


def normal_quantile(p: Scalar) -> Scalar:
    return _solve_erf(abs(p * 2 - 1), p.minimum(1 - p) * 2, 3).with_sign_of(p - 0.5) * math.sqrt(2)


def scaled_erfc(x: Scalar) -> Scalar:
    """exp(x * x) * erfc(x)."""
    odd_products = [math.prod(range(1, 2 * n, 2)) for n in range(9)]
    asymptotic = polynomial(-0.5 / (x * x), odd_products) / (x * _ROOT_PI)
    return where(x > 25, asymptotic, exp(x * x) * x.apply("math.erfc"))
