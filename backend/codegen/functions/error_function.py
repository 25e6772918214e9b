"""The error function and its complement."""

from typing import Any

from torchkiln.backend.codegen.functions.coefficients import fit, precise
from torchkiln.backend.codegen.functions.exponentials import exp_of_normal, exp_of_sum, odd_rational
from torchkiln.backend.codegen.functions.terms import Term, choose, choose_rarely

# A minimax fit for float32.
_LIMIT = 3.92
_ABOVE = (1.1283792, 0.1889203, 0.05138997, 0.0035461278, 0.00022939956)
_BELOW = (1.0, 0.500759, 0.11246668, 0.014356664, 0.001045012, 2.3132807e-05, -1.1251835e-07)

_CENTRE = 3


def _flattened_erfc(t: Any) -> Any:
    """erfc(x) * exp(x**2) * (1 + 2 * x), which stays near 1, at t = (x - centre) / (x + centre)."""
    x = _CENTRE * (1 + t) / (1 - t)
    return precise.erfc(x) * precise.exp(x * x) * (1 + 2 * x)


def _scaled_erfc(x: Term, low: float, high: float, count: int) -> Term:
    """erfc(x) * exp(x**2)."""
    ends = [(end - _CENTRE) / (end + _CENTRE) for end in (low, high)]
    return ((x - _CENTRE) / (x + _CENTRE)).polynomial(fit(_flattened_erfc, *ends, count)) / x.fma(2, 1)


def _erf_over_x(square: Any) -> Any:
    return precise.erf(root := precise.sqrt(square)) / root


def erf(x: Term) -> Term:
    if x.by_width(True, False):
        return odd_rational(x, _LIMIT, _ABOVE, _BELOW)

    def far() -> Term:
        size = abs(x).at_most(6)
        return (1 - _scaled_erfc(size, 1, 6, 15) * exp_of_normal(-size * size)).with_sign_of(x)

    return choose_rarely(abs(x) > 1, far, x * (x * x).polynomial(fit(_erf_over_x, 0, 1, 13)))


def erfc(x: Term) -> Term:
    underflows = x.by_width(10.5, 27.5)
    size = abs(x).at_most(underflows)
    # The square of `head` is exact, and the exponential would magnify any error in it.
    head, scaled = size.leading(x.by_width(12, 26)), _scaled_erfc(size, 0, underflows, x.by_width(11, 24))
    tail = exp_of_sum(-head * head, (head - size) * (head + size), scaled)
    return choose(x < 0, 2 - tail, choose(x.equals(0), 1, tail))
