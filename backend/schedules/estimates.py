"""Rough costs of nests, in cycles of one core."""

import math

from torchkiln.backend.loop_ir.expr import Apply, Expr, walk
from torchkiln.backend.loop_ir.index import product
from torchkiln.backend.loop_ir.program import Nest, attention_products
from torchkiln.backend.loop_ir.scalar_ops import LIBM
from torchkiln.backend.schedules.panels import most_rows, row_loops, tile_cycles
from torchkiln.backend.target import Target

_INSTRUCTIONS_PER_FUNCTION = 16
_INSTRUCTIONS_PER_CYCLE = 3
_PRODUCTS_PER_CYCLE = 1.5


def cycles(nest: Nest, target: Target, row_parts: int = 1) -> float:
    """The cycles that a nest takes, if a contraction's rows are first cut into `row_parts` pieces."""
    if nest.call:
        return nest.call.cycles * nest.call.elements.estimate()
    points, depth = nest.points.estimate(), nest.depth.estimate()
    finishing = _instructions([store.value for store in nest.stores]) + len(nest.stores)
    per_vector = _INSTRUCTIONS_PER_CYCLE * target.vector_bytes / 4
    if nest.attention:
        return (
            attention_products(nest).estimate() * _INSTRUCTIONS_PER_CYCLE / _PRODUCTS_PER_CYCLE / per_vector
        )
    if nest.panel is None or nest.instruction is None:
        updating = _instructions([reduction.update for reduction in nest.reductions])
        return points * (depth * updating + finishing) / per_vector
    vectors = nest.panel.vectors
    rows = max(1, math.ceil(product(var.extent for var in row_loops(nest)).estimate() / row_parts))
    per_row = (
        tile_cycles(nest.instruction, most_rows(nest.instruction, vectors, target), rows, vectors) / rows
    )
    return points * (depth * per_row / nest.panel.width + finishing / per_vector)


def _instructions(roots: list[Expr]) -> int:
    return sum(
        _INSTRUCTIONS_PER_FUNCTION if isinstance(e, Apply) and e.op in LIBM else 1 for e in walk(roots)
    )
