"""Special functions, orthogonal polynomials, and functions of a number's bits."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torchkiln.frontend.lowering.builder.math import cases, exp, is_infinite, sin
from torchkiln.frontend.lowering.builder.routine import Routine
from torchkiln.frontend.lowering.builder.scalars import INTEGER_OF_WIDTH, Scalar, where
from torchkiln.frontend.lowering.builder.tensors import Builder, Index, Tensor
from torchkiln.frontend.lowering.rules.algorithms import bessel, gamma
from torchkiln.frontend.lowering.rules.pointwise import Rule, elementwise
from torchkiln.frontend.lowering.steps.dtypes import widened
from torchkiln.frontend.lowering.steps.graph import Value

aten, prims = torch.ops.aten, torch.ops.prims


def _with_routine(function: Callable[..., Scalar]) -> Rule:
    """An elementwise rule whose function takes a Routine before its operands."""
    return lambda b, out, *operands: elementwise(partial(function, Routine(b)))(b, out, *operands)


def _in_float64(function: Callable[..., Scalar]) -> Rule:
    """An elementwise rule that computes in float64."""
    return elementwise(lambda *operands: function(*(x.to(torch.float64) for x in operands)))


def _in_float64_with_routine(function: Callable[..., Scalar]) -> Rule:
    return _with_routine(lambda r, *operands: function(r, *(x.to(torch.float64) for x in operands)))


def _polygamma(b: Builder, out: Value, order: int, x: Tensor) -> Tensor:
    return _in_float64_with_routine(lambda r, x: gamma.polygamma(r, order, x, widened(out.dtype)))(b, out, x)


def _recurrence(
    first: Callable[[Scalar], Scalar], advance: Callable[[Scalar, Scalar, Scalar, Scalar], Scalar]
) -> Callable[..., Scalar]:
    """The polynomials that start 1, `first(x)`, and go on by `advance(x, k, this, previous)`."""

    def function(r: Routine, x: Scalar, degree: Scalar) -> Scalar:
        previous, this = r.variable(1, x.dtype), r.variable(first(x))
        with r.for_(1, where(degree > 0, degree, 0)) as k:
            following = advance(x, k.to(x.dtype), this.now, previous.now)
            previous.set(this)
            this.set(following)
        return cases((degree >= 1, this), (degree > -1, 1), otherwise=x.like(0))

    return function


def _chebyshev(slope: int, offset: int, shifted: bool) -> Rule:
    function = _recurrence(lambda x: x * slope + offset, lambda x, _, this, previous: x * 2 * this - previous)
    return _with_routine(lambda r, x, degree: function(r, x * 2 - 1 if shifted else x, degree))


def _hermite(scale: int) -> Rule:
    function = _recurrence(
        lambda x: x * scale, lambda x, k, this, previous: (x * this - k * previous) * scale
    )

    def limited(r: Routine, x: Scalar, degree: Scalar) -> Scalar:
        beyond = degree >= (513 if x.dtype == torch.float64 else 129)  # eager gives up there
        return where(beyond, torch.nan, function(r, x, where(beyond, 0, degree)))

    return _with_routine(limited)


_laguerre = _recurrence(
    lambda x: 1 - x, lambda x, k, this, previous: ((k * 2 + (1 - x)) * this - k * previous) / (k + 1)
)
_legendre = _recurrence(
    lambda x: x, lambda x, k, this, previous: ((k * 2 + 1) * x * this - k * previous) / (k + 1)
)


def _common_divisor(r: Routine, x: Scalar, y: Scalar) -> Scalar:
    large, small = r.variable(abs(x)), r.variable(abs(y))
    with r.while_(lambda: small.ne(0)):
        rest = large.apply("arith.remui", small)
        large.set(small)
        small.set(rest)
    return large.now


def _next_after(b: Builder, out: Value, start: Any, goal: Any) -> Tensor:
    integer = INTEGER_OF_WIDTH[out.dtype.itemsize]

    def element(index: Index) -> Scalar:
        narrow = [b.broadcast(operand, index, out.dtype) for operand in (start, goal)]
        (x, y), (x_bits, y_bits) = (
            (n.to(widened(out.dtype)) for n in narrow),
            (n.bits_as(integer) for n in narrow),
        )
        return cases(
            (x.is_nan(), x_bits),
            (y.is_nan() | x.eq(y), y_bits),
            (x.eq(0), (y_bits & torch.iinfo(integer).min) | 1),
            ((x < y).eq(x > 0), x_bits + 1),
            otherwise=x_bits - 1,
        ).bits_as(out.dtype)

    return b.tabulate(out.shape, out.dtype, element)


def _mantissa_and_exponent(b: Builder, out: Value, x: Tensor) -> list[Tensor]:
    def parts(index: Index) -> tuple[Scalar, Scalar]:
        number = b.load(x, index).to(torch.float64)
        tiny = abs(number) < torch.finfo(torch.float64).tiny
        bits = where(tiny, number * 2.0**54, number).bits()
        exponent = (bits.apply("arith.shrui", 52) & 0x7FF) - 1022 - tiny.to(torch.int64) * 54
        mantissa = ((bits & ~(0x7FF << 52)) | (1022 << 52)).bits_as(torch.float64)
        kept = number.eq(0) | is_infinite(number) | number.is_nan()
        return where(kept, number, mantissa), where(kept, 0, exponent)

    return [
        b.tabulate(x.shape, x.dtype, lambda index: parts(index)[0]),
        b.tabulate(x.shape, torch.int32, lambda index: parts(index)[1]),
    ]


def _bessel_rules(order: int) -> dict[str, Rule]:
    def modified(x: Scalar) -> Scalar:
        return bessel.scaled_i(order, x) * exp(abs(x))

    return {
        f"special_bessel_j{order}": _in_float64(partial(bessel.first_kind, order)),
        f"special_bessel_y{order}": _in_float64(partial(bessel.second_kind, order)),
        f"special_i{order}e": _in_float64(partial(bessel.scaled_i, order)),
        "special_i1" if order else "i0": _in_float64(modified),
        f"special_modified_bessel_i{order}": _in_float64(modified),
        f"special_modified_bessel_k{order}": _in_float64_with_routine(
            lambda r, x: bessel.scaled_k(r, order, x) * exp(-x)
        ),
        f"special_scaled_modified_bessel_k{order}": _in_float64_with_routine(
            lambda r, x: bessel.scaled_k(r, order, x)
        ),
    }


_CHEBYSHEV = {"t": (1, 0), "u": (2, 0), "v": (2, -1), "w": (2, 1)}
_BY_NAME: dict[str, Callable[..., Any]] = {
    **_bessel_rules(0),
    **_bessel_rules(1),
    **{f"special_chebyshev_polynomial_{k}": _chebyshev(*line, False) for k, line in _CHEBYSHEV.items()},
    **{
        f"special_shifted_chebyshev_polynomial_{k}": _chebyshev(*line, True) for k, line in _CHEBYSHEV.items()
    },
    "special_hermite_polynomial_h": _hermite(2),
    "special_hermite_polynomial_he": _hermite(1),
    "special_laguerre_polynomial_l": _with_routine(_laguerre),
    "special_legendre_polynomial_p": _with_routine(_legendre),
    "special_airy_ai": _in_float64_with_routine(bessel.airy),
    "special_spherical_bessel_j0": _in_float64(
        lambda x: cases((x.eq(0), 1), (is_infinite(x), 0), otherwise=sin(x) / x)
    ),
    "special_erfcx": _in_float64(gamma.scaled_erfc),
    "special_ndtri": _in_float64(gamma.normal_quantile),
    "special_zeta": _in_float64_with_routine(gamma.zeta),
    "erfinv": elementwise(gamma.inverse_erf),
    "lgamma": _in_float64(gamma.log_gamma),
    "digamma": _in_float64(gamma.digamma),
    "polygamma": _polygamma,
    "igamma": _in_float64_with_routine(partial(gamma.incomplete_gamma, upper=False)),
    "igammac": _in_float64_with_routine(partial(gamma.incomplete_gamma, upper=True)),
    "gcd": _with_routine(_common_divisor),
    "nextafter": _next_after,
    "frexp": _mantissa_and_exponent,
}
RULES: dict[Any, Callable[..., Any]] = {
    **{getattr(aten, name): rule for name, rule in _BY_NAME.items()},
    **{getattr(prims, name): _BY_NAME[name] for name in ("gcd", "lgamma", "nextafter")},
    prims.erfcx: _BY_NAME["special_erfcx"],
}
