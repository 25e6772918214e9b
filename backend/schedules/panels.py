"""The shape of a contraction's register tile."""

import functools
import math
from dataclasses import replace

from torchkiln._dtypes import BY_MLIR
from torchkiln.backend.loop_ir.constants import is_constant
from torchkiln.backend.loop_ir.contraction import instruction_inputs
from torchkiln.backend.loop_ir.expr import Expr, Load, main_load
from torchkiln.backend.loop_ir.index import Index, Var, product
from torchkiln.backend.loop_ir.program import Nest
from torchkiln.backend.loop_ir.schedule import Instruction, Panel
from torchkiln.backend.target import Target

_LOADS_PER_CYCLE = 2
_MOST_VECTORS = 8
SKINNY_ROWS = 2
_STREAMED_ELEMENTS = 1 << 16
# Each row may need a general register for its address.
_MOST_ROWS = 8
# Any height divides this.
_MANY_ROWS = 840


def lanes_for(extent: Index, dtype: str, target: Target) -> int:
    """The lanes of a whole register, or the power of two that covers a shorter loop."""
    lanes = target.vector_bytes // max(BY_MLIR[dtype].size, 4)
    return lanes if extent.static is None else min(lanes, 1 << max(extent.static - 1, 0).bit_length())


def operands(nest: Nest) -> tuple[Expr, Expr]:
    """The operand that is broadcast, then the one that is loaded as vectors."""
    scalar, vector = sorted(instruction_inputs(nest), key=lambda factor: nest.loops[-1] in factor.free)
    return scalar, vector


def packed_load(nest: Nest) -> Load | None:
    """The vector operand's load, or the largest of those that it is widened from."""
    _, vector = operands(nest)
    return main_load([vector]) if isinstance(vector, Load) or is_constant(vector) else None


def streams(nest: Nest) -> bool:
    """Whether the vector operand is a weight so large that a model of such layers overflows L2."""
    _, vector = operands(nest)
    return is_constant(vector) and product(var.extent for var in vector.free).estimate() >= _STREAMED_ELEMENTS


def row_loops(nest: Nest) -> list[Var]:
    """The loops along which the vector operand is reused."""
    _, vector = operands(nest)
    return [var for var in nest.loops if var not in vector.free]


def most_rows(instruction: Instruction, vectors: int, target: Target) -> int:
    """The height of the tallest tile whose sums fit in registers beside the panel's vectors."""
    spare = target.registers - vectors * instruction.vector_registers - instruction.scratch_registers
    return max(1, min(_MOST_ROWS, spare // vectors))


def tile_cycles(instruction: Instruction, rows: int, count: int, vectors: int) -> float:
    """The cycles of one reduction step over `count` rows, in even tiles of at most `rows`."""
    tiles = math.ceil(count / rows)
    size, larger = divmod(count, tiles)

    def one(height: int) -> float:
        # Exactly enough sums to cover the latency still stall now and then, and loads are never quite free.
        loads = (height + vectors) / _LOADS_PER_CYCLE
        return (
            max(height * vectors / instruction.throughput, loads, instruction.latency + 0.5)
            + 0.02 * vectors * vectors
            + 0.02 * loads
        )

    return larger * one(size + 1) + (tiles - larger) * one(size)


def choose_panel(nest: Nest, instruction: Instruction, target: Target) -> Nest:
    """Give a contraction its instruction and its cheapest panel, if its last loop can be the vector."""
    scalar, vector = operands(replace(nest, instruction=instruction))
    columns = [var for var in nest.loops if var in vector.free and var not in scalar.free]
    if not columns or columns[-1] is not nest.loops[-1]:
        return nest
    last = columns[-1]
    if last.extent.estimate() < target.vector_bytes // 4:
        last = max(reversed(columns), key=lambda var: var.extent.estimate())
    nest = replace(
        nest, loops=(*(var for var in nest.loops if var is not last), last), instruction=instruction
    )
    lanes = lanes_for(last.extent, instruction.accumulator_type, target)
    count = product(var.extent for var in row_loops(nest)).static
    # Weights that stream from memory suit any panel, so a build for one row can share those of one for many.
    is_shared = count is not None and count <= SKINNY_ROWS and streams(nest)
    count = _MANY_ROWS if count is None or is_shared else max(1, count)
    needed = max(1, math.ceil(last.extent.estimate() / lanes))

    def cycles(vectors: int) -> float:
        whole, rest = divmod(needed, vectors)
        step = functools.partial(tile_cycles, instruction, most_rows(instruction, vectors, target), count)
        return whole * step(vectors) + (step(rest) if rest else 0)

    # A loop of dynamic length needs a version of the tile for each number of vectors that may be left over.
    widest = min(needed, _MOST_VECTORS) if last.extent.static is not None else 2
    return replace(nest, panel=Panel(lanes, min(range(1, widest + 1), key=cycles)))
