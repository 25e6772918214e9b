"""The shape of a contraction's register tile."""

import math
from dataclasses import replace

from torchkiln._dtypes import BY_MLIR
from torchkiln.backend.loop_ir.contraction import factors_of
from torchkiln.backend.loop_ir.expr import Expr
from torchkiln.backend.loop_ir.index import Index, Var, product
from torchkiln.backend.loop_ir.program import Nest
from torchkiln.backend.loop_ir.schedule import Panel
from torchkiln.backend.target import Target

# Two FMAs and two loads start in each cycle, and an FMA's result is ready four cycles later.
_PER_CYCLE = 2
_LATENCY = 4
_MOST_VECTORS = 8
# Each row may need a general register for its address.
_MOST_ROWS = 8
# Any height divides this.
_MANY_ROWS = 840


def lanes_for(extent: Index, dtype: str, target: Target) -> int:
    """A whole register, or the power of two that covers a shorter loop."""
    lanes = target.vector_bytes // max(BY_MLIR[dtype].size, 4)
    return lanes if extent.static is None else min(lanes, 1 << max(extent.static - 1, 0).bit_length())


def operands(nest: Nest) -> tuple[Expr, Expr]:
    """The factor that is broadcast, then the one that is loaded as vectors."""
    factors = factors_of(nest)
    assert factors is not None
    scalar, vector = sorted(factors, key=lambda factor: nest.loops[-1] in factor.free)
    return scalar, vector


def row_loops(nest: Nest) -> list[Var]:
    """The loops along which the vector factor is reused."""
    _, vector = operands(nest)
    return [var for var in nest.loops if var not in vector.free]


def most_rows(vectors: int, target: Target) -> int:
    """Beside the sums, registers hold the panel's vectors, a broadcast and, without FMA, a product."""
    spare = target.registers - vectors - (1 if target.has_fma else 2)
    return max(1, min(_MOST_ROWS, spare // vectors))


def tile_cycles(rows: int, count: int, vectors: int) -> float:
    """For one step of the reduction over `count` rows, in tiles of at most `rows` and as even as can be."""
    tiles = math.ceil(count / rows)
    size, larger = divmod(count, tiles)

    def one(height: int) -> float:
        # Exactly enough sums to cover the latency still stall now and then, and loads are never quite free.
        loads = (height + vectors) / _PER_CYCLE
        return (
            max(height * vectors / _PER_CYCLE, loads, _LATENCY + 0.5)
            + 0.02 * vectors * vectors
            + 0.02 * loads
        )

    return larger * one(size + 1) + (tiles - larger) * one(size)


def choose_panel(nest: Nest, target: Target) -> Nest:
    scalar, vector = operands(nest)
    columns = [var for var in nest.loops if var in vector.free and var not in scalar.free]
    if not columns or columns[-1] is not nest.loops[-1]:
        return nest
    last = columns[-1]
    if last.extent.estimate() < target.vector_bytes // 4:
        last = max(reversed(columns), key=lambda var: var.extent.estimate())
    nest = replace(nest, loops=(*(var for var in nest.loops if var is not last), last))
    lanes = lanes_for(last.extent, vector.dtype, target)
    count = product(var.extent for var in row_loops(nest)).static
    count = _MANY_ROWS if count is None else max(1, count)
    needed = max(1, math.ceil(last.extent.estimate() / lanes))

    def cycles(vectors: int) -> float:
        whole, rest = divmod(needed, vectors)
        rows = most_rows(vectors, target)
        return whole * tile_cycles(rows, count, vectors) + (tile_cycles(rows, count, rest) if rest else 0)

    # A loop of dynamic length needs a version of the tile for each number of vectors that may be left over.
    widest = min(needed, _MOST_VECTORS) if last.extent.static is not None else 2
    return replace(nest, panel=Panel(lanes, min(range(1, widest + 1), key=cycles)))
