"""The schedule of a contraction: a register tile, then blocks of tiles that suit the caches."""

import math
from collections.abc import Callable
from dataclasses import replace

from torchkiln._dtypes import BY_MLIR
from torchkiln.backend.loop_ir.buffer import Role
from torchkiln.backend.loop_ir.constants import is_constant
from torchkiln.backend.loop_ir.expr import Load, is_op, loads
from torchkiln.backend.loop_ir.index import Var, product, total
from torchkiln.backend.loop_ir.program import Nest
from torchkiln.backend.loop_ir.scalar_ops import WORD_AT
from torchkiln.backend.loop_ir.schedule import Panel, Tiling
from torchkiln.backend.loop_ir.size_hints import in_case
from torchkiln.backend.loop_ir.windows import slides
from torchkiln.backend.runtime.cpu import CACHE_LINE
from torchkiln.backend.schedules.blocking import panel_count, part_size, with_unrolling
from torchkiln.backend.schedules.panels import (
    SKINNY_ROWS,
    most_rows,
    operands,
    packed_load,
    row_loops,
    streams,
    tile_cycles,
)
from torchkiln.backend.target import Target

_CONTRACTION_UNROLL = 2
_LONG_ROW_TILES = 2
_DEEP_REDUCTION = 512


def contraction(nest: Nest, target: Target, tasks: int) -> Tiling | None:
    panel, instruction = nest.panel, nest.instruction
    if panel is None or instruction is None:
        return None
    height = most_rows(instruction, panel.vectors, target)
    loops = _tiled_rows(nest, lambda count: tile_cycles(instruction, height, count, panel.vectors), height)
    tiling = _register_tile(nest, panel, loops, height, target)
    if not _rows_overlap(nest, loops):
        tiling = with_unrolling(tiling, nest, _CONTRACTION_UNROLL)
    return _cache_blocks(nest, tiling, loops, target, tasks)


def _register_tile(nest: Nest, panel: Panel, loops: list[Var], height: int, target: Target) -> Tiling:
    """Tiles as even as can be for a static number of rows, and of two heights for a dynamic one."""
    rows, positions = product(var.extent for var in loops), tuple(map(nest.loops.index, loops))
    if rows.static is not None:
        count = max(1, rows.static)
        skinny = (
            _skinny(nest, panel, positions, count, target) if count <= SKINNY_ROWS and streams(nest) else None
        )
        return Tiling(panel, math.ceil(count / math.ceil(count / height)), positions, skinny=skinny)
    # A decoder's length is that of a prompt in one call, and 1 in the next.
    may_be_one = is_constant(operands(nest)[1]) and rows == product(a.index for a in rows.atoms())
    may_be_few = may_be_one or in_case("small", rows.estimate) <= SKINNY_ROWS
    skinny = _skinny(nest, panel, positions, SKINNY_ROWS, target) if may_be_few else None
    return Tiling(panel, height, positions, short_rows=height * 2 // 3, skinny=skinny)


def _rows_overlap(nest: Nest, loops: list[Var]) -> bool:
    """Whether unrolled steps would share loads. Keeping those in registers would spill the sums."""
    scalar, _ = operands(nest)
    scalar = scalar.args[0] if is_op(scalar, WORD_AT) else scalar
    return (
        bool(loops and nest.reduced)
        and isinstance(scalar, Load)
        and slides(scalar, loops[-1], nest.reduced[-1])
    )


def _cache_blocks(nest: Nest, tiling: Tiling, loops: list[Var], target: Target, tasks: int) -> Tiling:
    """Group tiles and panels into about `tasks` tasks, so that what a task reuses stays in a cache."""
    scalar, vector = operands(nest)
    rows = product(var.extent for var in loops)
    # Blocks that suit many rows suit few as well, since they are evened out when the code runs.
    count = max(1, in_case("large", rows.estimate))
    tiles, panels = math.ceil(count / tiling.rows), panel_count(nest, tiling.panel)
    item, depth = BY_MLIR[vector.dtype].size, nest.depth.estimate()
    others = product(var.extent for var in nest.loops[:-1] if var not in loops)
    outer = max(1, in_case("small", others.estimate))
    if panels * tiling.panel.width * depth * item <= target.l1_bytes // 2 or (tiles == 1 and rows.static):
        # Every panel stays in the cache, or is read only once: go along the rows of the output.
        panels = part_size(panels, math.ceil(tasks / (outer * tiles)))
        return replace(tiling, panels=panels, read_ahead=tiles == 1 and streams(nest))

    # A block of rows stays in L2 while the panels stream past it.
    sources = total(read.buffer.bytes for read in loads([scalar])).estimate()
    row_bytes = max(1, min(depth * item, sources // max(1, (rows * others).estimate())))
    room = target.l2_bytes // 3
    blocks = max(math.ceil(count * row_bytes / room), math.ceil(tasks / (outer * panels * 2)))
    width = nest.loops[-1].extent.estimate()
    if tasks > 1 and rows.static and width * depth < count * (width + row_bytes // item):
        # The weights are the smaller part, so threads keep to their own rows, as their neighbours do.
        blocks = math.ceil(blocks / target.threads) * target.threads
    block = max(math.ceil(tiles / blocks), min(tiles, 4))
    if rows.static is None and blocks == 1:
        block = max(block, room // (row_bytes * tiling.rows))
    packed = packed_load(nest)
    prefetch = packed is not None and (packed.buffer.role is Role.CONSTANT or panels * block > 64)
    # A dynamic block may turn out to be one tile, which would fetch only half of the next panel.
    read_ahead = streams(nest) and rows.static is None
    return replace(tiling, tiles=block, prefetch=prefetch, read_ahead=read_ahead)


def _skinny(nest: Nest, panel: Panel, positions: tuple[int, ...], rows: int, target: Target) -> Tiling:
    """A tiling for one or two rows, which takes several panels at once for enough sums to hide the latency.

    One core cannot use all the memory's bandwidth, so the threads' shares must also be even.
    """
    is_widened = not isinstance(operands(nest)[1], Load)
    panels = (nest.loops[-1].extent.static or 0) // panel.width
    others = product(var.extent for n, var in enumerate(nest.loops[:-1]) if n not in positions).estimate()
    panel_bytes = panel.vectors * target.vector_bytes
    # Best first: enough for four cache lines in each step, which is as much as L2 delivers meanwhile.
    wanted = (2, 3) if is_widened else (2, 3, 1) if panel_bytes >= 2 * CACHE_LINE else (4, 3, 2)
    most_sums = target.registers // 2 // (SKINNY_ROWS if is_widened else rows)
    counts = [n for n in wanted if n <= panels and n * panel.vectors <= most_sums] or [1]
    count = min(counts, key=lambda n: n * math.ceil(others * math.ceil(panels / n) / target.threads))
    tiling = Tiling(Panel(panel.lanes, panel.vectors * count), rows, positions, read_ahead=streams(nest))
    # Weights that are widened in registers leave no time to compute one row twice.
    return with_unrolling(replace(tiling, short_rows=int(rows > 1)), nest, 1) if is_widened else tiling


def _tiled_rows(nest: Nest, cycles: Callable[[int], float], height: int) -> list[Var]:
    """The loops that tiles count through: the innermost row loop, or all if that repays dearer addresses."""
    loops = row_loops(nest)
    if len(loops) < 2:
        return loops
    inner = max(1, loops[-1].extent.estimate())
    count = max(1, product(var.extent for var in loops).estimate())
    depth = nest.depth.estimate()
    alone = count / inner * cycles(inner) * depth
    straddling = cycles(count) * depth + 3 * count
    if loops[-1].extent.static is None and inner >= _LONG_ROW_TILES * height and depth < _DEEP_REDUCTION:
        return loops[-1:]  # straddling would divide by a dynamic size for each row
    # Only rows that tiles count through can share a panel while it is in the cache.
    return loops if depth >= 64 or straddling < alone else loops[-1:]
