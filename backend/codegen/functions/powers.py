"""Powers, cube roots and remainders."""

import math

from torchkiln.backend.codegen.functions.exponentials import exp, exp_of_normal, exp_of_sum
from torchkiln.backend.codegen.functions.logarithms import log, log_in_two_parts, widened_log
from torchkiln.backend.codegen.functions.terms import Term, choose, choose_rarely, from_libm, is_infinite

_BEYOND_FLOAT32 = 120.0  # an exponential of this overflows, or underflows
_BEYOND_FLOAT64 = 2.0**70  # so does this power of anything but 1
_LARGEST_QUOTIENT = 2.0**24


def power(base: Term, exponent: Term) -> Term:
    """It is so accurate that a power which the type can hold, such as 10 ** 3, is exact."""
    size = abs(base)
    result = base.by_width(_power_in_float32, _power_in_float64)(size, exponent)
    result = choose(size.equals(1) | exponent.equals(0), 1, result)
    floor = exponent.apply("math.floor")
    is_odd = floor.equals(exponent) & (floor * 0.5).apply("math.floor").compare("one", floor * 0.5)
    result = choose(is_odd, result.with_sign_of(base), result)
    return choose((base < 0) & (base > -math.inf) & floor.compare("une", exponent), math.nan, result)


def _power_in_float32(size: Term, exponent: Term) -> Term:
    product = exponent.cast("extf", "f64") * widened_log(size)
    return exp_of_normal(product.at_least(-_BEYOND_FLOAT32).at_most(_BEYOND_FLOAT32), 7).cast("truncf", "f32")


def _power_in_float64(size: Term, exponent: Term) -> Term:
    (high, low), factor = log_in_two_parts(size), exponent.at_least(-_BEYOND_FLOAT64).at_most(_BEYOND_FLOAT64)
    head = factor.leading(26)
    result = exp_of_sum(head * high, (factor - head).fma(high, factor * low))
    limit = choose((size - 1) * exponent > 0, size.like(math.inf), 0)
    result = choose(size.equals(0) | size.equals(math.inf), limit, result)
    return choose(size.compare("uno", exponent), math.nan, result)


def cube_root(x: Term) -> Term:
    """An estimate, and one step of Newton's method."""
    root = exp(log(abs(x)) * (1 / 3)).with_sign_of(x)
    return choose(x.equals(0) | is_infinite(x), x, (x / (root * root) - root).fma(1 / 3, root))


def remainder(x: Term, y: Term) -> Term:
    """C's fmod, which is exact."""
    is_narrow = x.by_width(True, False)
    size, unit = (abs(n).cast("extf", "f64") if is_narrow else abs(n) for n in (x, y))
    (quotient, _), head = (size / unit).nearest(1), unit.leading(26)
    rest = quotient.fma(head - unit, quotient.fma(-head, size))
    rest = choose(size < unit, size, choose(rest < 0, rest + unit, rest))
    result = (rest.cast("truncf", "f32") if is_narrow else rest).with_sign_of(x)
    is_hard = quotient.compare("uge", _LARGEST_QUOTIENT) | (unit > 2.0**990)
    return choose_rarely(is_hard, lambda: from_libm("fmod", x, y), result)
