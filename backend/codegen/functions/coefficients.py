"""Works out constants and polynomials, in more precision than any float has."""

import functools
from collections.abc import Callable
from typing import Any

import mpmath

precise = mpmath.MPContext()
precise.dps = 60


@functools.cache
def fit(function: Callable[[Any], Any], low: float, high: float, count: int) -> tuple[float, ...]:
    """The polynomial that meets the function at `count` Chebyshev points, which is close to the best one."""
    angles = [precise.pi * (2 * n + 1) / (2 * count) for n in range(count)]
    points = [(low + high + (high - low) * precise.cos(angle)) / 2 for angle in angles]
    differences = list(map(function, points))
    for order in range(1, count):
        for n in reversed(range(order, count)):
            differences[n] = (differences[n] - differences[n - 1]) / (points[n] - points[n - order])
    coefficients: list[Any] = []
    for point, difference in zip(reversed(points), reversed(differences), strict=True):
        pairs = zip([difference, *coefficients], [*coefficients, 0], strict=True)
        coefficients = [raised - point * own for raised, own in pairs]
    return tuple(map(float, coefficients))


def pieces(number: Any, *bits: int) -> list[float]:
    """Positive floats that add up to a constant: one with each count of significant bits, and the rest."""
    found = []
    for count in bits:
        fraction, exponent = precise.frexp(number)
        found.append(float(precise.ldexp(precise.floor(precise.ldexp(fraction, count)), exponent - count)))
        number = number - found[-1]
    return [*found, float(number)]
