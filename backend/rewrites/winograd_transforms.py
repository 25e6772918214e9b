"""The three transforms of Winograd's convolution, derived from its interpolation points."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from torchkiln.backend.loop_ir.expr import Expr, apply, constant
from torchkiln.backend.loop_ir.scalar_ops import MULTIPLY_ADD

Grid = Sequence[Sequence[Expr]]
_Matrix = Sequence[Sequence[float]]


@dataclass(frozen=True)
class Transform:
    """A Winograd algorithm that interpolates at zero, plus and minus each of `magnitudes`, and infinity."""

    magnitudes: tuple[float, ...]

    @property
    def outputs(self) -> int:
        return 2 * len(self.magnitudes)

    @property
    def inputs(self) -> int:
        return self.outputs + 2

    def of_image(self, patch: Grid) -> Grid:
        rows = [[*polyfromroots(self._others(point)), 0] for point in self._points]
        matrix = [*rows, list(np.asarray(polyfromroots(self._points)))]
        return _two_sided_product(matrix, patch, [range(0, self.inputs, 2), range(1, self.inputs, 2)])

    def of_weights(self, taps: Grid) -> Grid:
        rows = [[p**n / math.prod(p - q for q in self._others(p)) for n in range(3)] for p in self._points]
        return _two_sided_product([*rows, [0, 0, 1]], taps, [(0, 2), (1,)])

    def of_sums(self, sums: Grid) -> Grid:
        matrix = [[*(p**n for p in self._points), float(n == self.outputs - 1)] for n in range(self.outputs)]
        pairs = [(n, n + 1) for n in range(1, self.outputs, 2)]
        return _two_sided_product(matrix, sums, [(0,), (self.inputs - 1,), *pairs])

    @property
    def _points(self) -> list[float]:
        return [0, *(sign * magnitude for magnitude in self.magnitudes for sign in (1, -1))]

    def _others(self, point: float) -> list[float]:
        return [other for other in self._points if other != point]


# The worst error with 5/8 and 3/2 is a quarter of that with the customary 1 and 2.
TRANSFORMS = (Transform((1,)), Transform((0.625, 1.5)))


def _two_sided_product(matrix: _Matrix, grid: Grid, groups: Sequence[Sequence[int]]) -> Grid:
    """matrix @ grid @ matrix.T"""
    halfway = [[_weighted(row, line, groups) for row in matrix] for line in grid]
    return [[_weighted(row, column, groups) for column in zip(*halfway, strict=True)] for row in matrix]


def _weighted(weights: Sequence[float], values: Sequence[Expr], groups: Sequence[Sequence[int]]) -> Expr:
    """A weighted sum, with each group summed apart since the rows for p and -p share those sums."""
    parts = []
    for group in groups:
        if terms := [(float(weights[n]), values[n]) for n in reversed(group) if weights[n]]:
            scale = terms[0][0]
            parts.append((scale, _sum([(weight / scale, value) for weight, value in terms])))
    return _sum(parts)


def _sum(terms: list[tuple[float, Expr]]) -> Expr:
    (weight, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    if weight != 1:
        total = apply("arith.mulf", total, constant("f32", weight))
    for weight, value in rest:
        if abs(weight) == 1:
            total = apply("arith.addf" if weight > 0 else "arith.subf", total, value)
        else:
            total = apply(MULTIPLY_ADD, value, constant("f32", weight), total)
    return total
