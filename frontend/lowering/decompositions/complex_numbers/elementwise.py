"""Complex arithmetic, comparisons and elementary functions. A zero's sign picks a branch, as in C."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, where

from torchkiln.frontend.lowering.decompositions.complex_numbers.parts import as_complex, parts_of
from torchkiln.frontend.lowering.steps.graph import Step

aten, prims = torch.ops.aten, torch.ops.prims

Function = Callable[..., Tensor]

# From here on, tanh is 1 in float64.
_SATURATED = 30.0


def _add(x: Tensor, y: Tensor) -> Tensor:
    return torch.complex(x.real + y.real, x.imag + y.imag)


def _subtract(x: Tensor, y: Tensor) -> Tensor:
    return torch.complex(x.real - y.real, x.imag - y.imag)


def _multiply(x: Tensor, y: Tensor) -> Tensor:
    a, b, c, d = *parts_of(x), *parts_of(y)
    return torch.complex(a * c - b * d, a * d + b * c)


def _divide(x: Tensor, y: Tensor) -> Tensor:
    """Smith's method, in which no square can overflow."""
    a, b, c, d = *parts_of(x), *parts_of(y)
    is_wide = c.abs() >= d.abs()
    large, small = where(is_wide, c, d), where(is_wide, d, c)
    ratio = where(large == 0, 0, small / large)
    divisor = where(large == 0, 0, large + small * ratio)
    real = where(is_wide, a + b * ratio, a * ratio + b)
    return torch.complex(real / divisor, where(is_wide, b - a * ratio, b * ratio - a) / divisor)


def _times_i(z: Tensor) -> Tensor:
    return torch.complex(-z.imag, z.real)


def _over_i(z: Tensor) -> Tensor:
    return torch.complex(z.imag, -z.real)


def _shifted(z: Tensor, amount: float) -> Tensor:
    """`z + amount`, keeping the sign of an imaginary part of zero."""
    return torch.complex(z.real + amount, z.imag)


def _scaled(z: Tensor, factor: Any) -> Tensor:
    return torch.complex(z.real * factor, z.imag * factor)


def _times(size: Tensor, factor: Tensor) -> Tensor:
    """A product that is zero if `factor` is, even where `size` has overflowed."""
    return where(factor == 0, factor * size.sign(), size * factor)


def _in_double(function: Function) -> Function:
    """For a formula whose steps would overflow or cancel in single precision."""

    @functools.wraps(function)
    def wrapped(*operands: Tensor) -> Tensor:
        return function(*(z.to(torch.complex128) for z in operands)).to(operands[0].dtype)

    return wrapped


def _exp(z: Tensor) -> Tensor:
    size = z.real.exp()
    angle = where(size == 0, 0, z.imag)
    return torch.complex(size * angle.cos(), where(angle == 0, angle, size * angle.sin()))


def _expm1(z: Tensor) -> Tensor:
    x, y = parts_of(z)
    return torch.complex(x.expm1() * y.cos() - 2 * (y / 2).sin().square(), _times(x.exp(), y.sin()))


@_in_double
def _log(z: Tensor) -> Tensor:
    return torch.complex(z.abs().log(), z.angle())


@_in_double
def _log1p(z: Tensor) -> Tensor:
    (x, y), whole = parts_of(z), _log(_shifted(z, 1))
    return torch.complex(where(z.abs() < 0.5, (x * (x + 2) + y * y).log1p() / 2, whole.real), whole.imag)


@_in_double
def _sqrt(z: Tensor) -> Tensor:
    x, y = parts_of(z)
    large = (z.abs() / 2 + x.abs() / 2).sqrt()
    small = where(large == 0, 0, y.abs() / large / 2)
    large = where(y.isinf(), math.inf, large)
    small = where(y.isinf(), math.inf, small)
    return torch.complex(where(x < 0, small, large), where(x < 0, large, small).copysign(y))


def _sinh(z: Tensor) -> Tensor:
    return torch.complex(z.real.sinh() * z.imag.cos(), _times(z.real.cosh(), z.imag.sin()))


def _cosh(z: Tensor) -> Tensor:
    return torch.complex(z.real.cosh() * z.imag.cos(), _times(z.real.sinh(), z.imag.sin()))


@_in_double
def _tanh(z: Tensor) -> Tensor:
    x, cosine = z.real.clamp(-_SATURATED, _SATURATED), z.imag.cos()
    divisor = x.sinh().square() + cosine.square()
    return torch.complex(x.sinh() * x.cosh() / divisor, z.imag.sin() * cosine / divisor)


# The inverse functions are Kahan's, from "Branch Cuts for Complex Elementary Functions".
@_in_double
def _asin(z: Tensor) -> Tensor:
    a, b, c, d = *parts_of(_sqrt(_shifted(-z, 1))), *parts_of(_sqrt(_shifted(z, 1)))
    return torch.complex(z.real.atan2(a * c - b * d), (a * d - b * c).asinh())


@_in_double
def _acos(z: Tensor) -> Tensor:
    a, b, c, d = *parts_of(_sqrt(_shifted(-z, 1))), *parts_of(_sqrt(_shifted(z, 1)))
    return torch.complex(2 * a.atan2(c), (c * b - d * a).asinh())


@_in_double
def _acosh(z: Tensor) -> Tensor:
    a, b, c, d = *parts_of(_sqrt(_shifted(z, -1))), *parts_of(_sqrt(_shifted(z, 1)))
    return torch.complex((a * c + b * d).asinh(), 2 * b.atan2(c))


@_in_double
def _atanh(z: Tensor) -> Tensor:
    return _scaled(_log1p(z) - _log1p(-z), 0.5)


@_in_double
def _general_power(base: Tensor, exponent: Tensor) -> Tensor:
    return where(exponent == 0, 1, _exp(exponent * _log(base)))


# Eager treats these exponents apart, too.
_POWERS: dict[complex, Function] = {
    0: torch.ones_like,
    1: lambda z: z,
    2: lambda z: z * z,
    3: lambda z: z * z * z,
    0.5: torch.sqrt,
    -0.5: torch.rsqrt,
    -1: torch.reciprocal,
    -2: lambda z: (z * z).reciprocal(),
}


def _power(step: Step, base: Any, exponent: Any) -> Tensor:
    dtype = step.results[0].dtype
    if isinstance(exponent, int | float | complex) and exponent in _POWERS:
        return _POWERS[exponent](as_complex(base, dtype))
    return _general_power(as_complex(base, dtype), as_complex(exponent, dtype))


def _magnitude(z: Tensor) -> Tensor:
    x, y = parts_of(z)
    if z.dtype == torch.complex128:
        return torch.hypot(x, y)
    # No square of a float32 overflows in float64, which spares the division in hypot.
    size = (x.double().square() + y.double().square()).sqrt().float()
    return where(x.isinf() | y.isinf(), math.inf, size)


def _sign(z: Tensor) -> Tensor:
    size = z.abs()
    return torch.complex(*(where(size == 0, 0, part / size) for part in parts_of(z)))


def _equal(x: Any, y: Any) -> Tensor:
    a, b, c, d = (part for each in (x, y) for part in parts_of(as_complex(each, torch.result_type(x, y))))
    return (a == c) & (b == d)  # type: ignore[no-any-return]


def _is_close(x: Tensor, y: Tensor, relative: float, absolute: float, equal_nan: bool) -> Tensor:
    error = (x - y).abs()
    close: Tensor = (x == y) | (error.isfinite() & (error <= absolute + (y * relative).abs()))
    return close | (x.isnan() & y.isnan()) if equal_nan else close


def _promoted(function: Function) -> Function:
    """Makes every operand a tensor of the result's type."""
    return lambda step, *operands: function(*(as_complex(x, step.results[0].dtype) for x in operands))


def _with_alpha(function: Function) -> Function:
    def decomposition(step: Step, x: Any, y: Any, alpha: Any = 1) -> Tensor:
        x, y = (as_complex(each, step.results[0].dtype) for each in (x, y))
        return function(x, y if alpha == 1 else y * alpha)

    return decomposition


def _logical(function: Function) -> Function:
    return lambda *operands: function(*(x != 0 for x in operands))


def _named(table: dict[str, Function]) -> dict[Any, Function]:
    spaces = (aten, prims)
    return {getattr(s, name): entry for name, entry in table.items() for s in spaces if hasattr(s, name)}


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = _named(
    {
        **dict.fromkeys(("neg", "_neg_view", "_neg_view_copy"), lambda z: torch.complex(-z.real, -z.imag)),
        **dict.fromkeys(
            ("conj", "_conj", "_conj_copy", "conj_physical", "_conj_physical"),
            lambda z: torch.complex(z.real, -z.imag),
        ),
        "abs": _magnitude,
        "angle": lambda z: torch.atan2(z.imag, z.real),
        "polar": lambda size, angle: torch.complex(size * angle.cos(), size * angle.sin()),
        "sgn": _sign,
        "reciprocal": lambda z: _divide(z.new_ones(()), z),
        "sqrt": _sqrt,
        "rsqrt": lambda z: _sqrt(z).reciprocal(),
        "exp": _exp,
        "exp2": lambda z: _exp(_scaled(z, math.log(2))),
        "expm1": _expm1,
        "log": _log,
        "log2": lambda z: _scaled(_log(z), 1 / math.log(2)),
        "log10": lambda z: _scaled(_log(z), 1 / math.log(10)),
        "log1p": _log1p,
        "sigmoid": _in_double(lambda z: _shifted(_exp(-z), 1).reciprocal()),
        "sinh": _sinh,
        "cosh": _cosh,
        "tanh": _tanh,
        "sin": lambda z: _over_i(_sinh(_times_i(z))),
        "cos": lambda z: _cosh(_times_i(z)),
        "tan": lambda z: _over_i(_tanh(_times_i(z))),
        "asin": _asin,
        "acos": _acos,
        "atan": lambda z: _over_i(_atanh(_times_i(z))),
        "asinh": lambda z: _over_i(_asin(_times_i(z))),
        "acosh": _acosh,
        "atanh": _atanh,
        "eq": _equal,
        "ne": lambda x, y: ~_equal(x, y),
        "isclose": _is_close,
        "isnan": lambda z: z.real.isnan() | z.imag.isnan(),
        "isinf": lambda z: z.real.isinf() | z.imag.isinf(),
        "isfinite": lambda z: z.real.isfinite() & z.imag.isfinite(),
        "logical_and": _logical(operator.and_),
        "logical_or": _logical(operator.or_),
        "logical_xor": _logical(operator.xor),
        "logical_not": _logical(operator.invert),
    }
)

# Each of these takes the step, and then its arguments.
FAMILIES: dict[Any, Callable[..., Any]] = _named(
    {
        "add": _with_alpha(_add),
        "sub": _with_alpha(_subtract),
        "mul": _promoted(_multiply),
        "div": lambda step, x, y, rounding_mode=None: _promoted(_divide)(step, x, y),
        "pow": _power,
    }
)
