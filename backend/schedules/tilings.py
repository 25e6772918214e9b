"""Gives each nest its schedule, from its accesses and the target alone."""

import math
from collections.abc import Callable
from dataclasses import replace

from torchkiln._dtypes import BY_MLIR
from torchkiln.backend.loop_ir.buffer import Role
from torchkiln.backend.loop_ir.contraction import combiner_of
from torchkiln.backend.loop_ir.expr import Load, main_load, walk
from torchkiln.backend.loop_ir.index import Var, product
from torchkiln.backend.loop_ir.program import Kernel, LoopProgram, Nest
from torchkiln.backend.loop_ir.schedule import Panel, Tiling, VectorReduction
from torchkiln.backend.loop_ir.windows import is_window
from torchkiln.backend.runtime.cpu import CACHE_LINE
from torchkiln.backend.schedules.blocking import panel_count, part_size, with_unrolling
from torchkiln.backend.schedules.contractions import contraction
from torchkiln.backend.schedules.panels import lanes_for
from torchkiln.backend.target import Target

# With this many tasks for each core, an uneven split costs little.
_TASKS_PER_THREAD = 12
_PARTIAL_SUMS = 4
_GATHERED_SUMS = 8
_LARGEST_SQUARE = 8
_TRANSPOSED_TILES = 2
_TRANSPOSED_PANELS = 16
_WINDOW_SUMS = 8
_LONG_ROW = 128
# Work that only waits for a large input goes faster in loads of half a cache line.
_STREAMED_BYTES, _STREAMED_VECTOR_BYTES, _LONGEST_STREAMED_TERM = 2 << 20, 32, 2
_GATHERED_ROWS, _QUARTER_LANES = 4, 4
_MOST_GATHERS = 2


def vectorise(program: LoopProgram) -> None:
    def scheduled(kernel: Kernel) -> Kernel:
        shared = 1 if kernel.chunk else _TASKS_PER_THREAD * program.target.threads
        return replace(
            kernel,
            nests=tuple(_scheduled(nest, program.target, shared) for nest in kernel.nests),
            borders=tuple(_scheduled(nest, program.target, 1) for nest in kernel.borders),
        )

    program.kernels = list(map(scheduled, program.kernels))
    program.prepare_kernels = list(map(scheduled, program.prepare_kernels))


def _scheduled(nest: Nest, target: Target, tasks: int) -> Nest:
    # The lanes of a vector must all take the same number of steps.
    if nest.stores and not nest.attention and not (nest.length and nest.length.free & set(nest.loops[-1:])):
        for kind, schedule in SCHEDULES:
            if found := schedule(nest, target, tasks):
                return replace(nest, schedule=found, kind=nest.kind or kind)
    return nest


def rounds_alike(target: Target, first: Nest, second: Nest) -> bool:
    """Whether two nests with the same reduction loops get schedules that add their terms in one order.

    Only a vector reduction and a window reorder terms, and neither by the number of tasks.
    """

    def order(nest: Nest) -> VectorReduction | bool:
        return vector_reduction(nest, target, 1) or is_window(nest)

    return first.panel is not None or order(first) == order(second)


def vector_reduction(nest: Nest, target: Target, tasks: int) -> VectorReduction | None:
    """Split an associative reduction over lanes, if it runs along contiguous memory."""
    combiner = combiner_of(nest)
    source = main_load([combiner.term]) if combiner else None
    if not combiner or not nest.reduced or nest.condition:
        return None
    last = nest.reduced[-1]
    if nest.loops and (
        source is None or source.indices[0].stride(last) != 1 or _is_short_window(nest, source)
    ):
        return None
    lanes = lanes_for(last.extent, source.dtype if source else combiner.term.dtype, target)
    vectors = _PARTIAL_SUMS
    if source and _is_streamed(source) and len(walk([combiner.term])) <= _LONGEST_STREAMED_TERM:
        lanes, vectors = (
            min(lanes, _STREAMED_VECTOR_BYTES // BY_MLIR[source.dtype].size),
            target.registers // 4,
        )
    return VectorReduction(Panel(lanes, max(1, min(vectors, last.extent.estimate() // lanes))))


def _is_streamed(read: Load) -> bool:
    return read.buffer.role is Role.INPUT and read.buffer.bytes.estimate() > _STREAMED_BYTES


def _is_short_window(nest: Nest, source: Load) -> bool:
    stride = source.indices[0].stride(nest.loops[-1])
    return nest.reduced[-1].extent.estimate() < 8 and stride is not None and 0 < stride.estimate() < 8


def window(nest: Nest, target: Target, tasks: int) -> Tiling | None:
    """Tile a depthwise convolution or pooling, so that neighbouring rows of a tile share their loads."""
    if not is_window(nest):
        return None
    row, last = nest.loops[-2:]
    lanes = lanes_for(last.extent, nest.reductions[0].update.dtype, target)
    # A whole cache line at a time, unless a long row of weights needs the registers.
    is_wide = nest.reduced[-1].extent.estimate() <= 3 and (last.extent.static or 0) >= 2 * lanes
    panel = Panel(lanes, 2 if is_wide and target.vector_bytes < CACHE_LINE else 1)
    count = max(1, row.extent.estimate())
    rows = math.ceil(count / math.ceil(count * panel.vectors / _WINDOW_SUMS))
    outer = nest.points.estimate() // max(1, rows * nest.loops[-1].extent.estimate())
    panels = part_size(panel_count(nest, panel), math.ceil(tasks / max(1, outer)))
    short_rows = int(row.extent.static is None and rows > 1)
    return with_unrolling(
        Tiling(panel, rows, (len(nest.loops) - 2,), panels=panels, short_rows=short_rows), nest, 1
    )


def gather(nest: Nest, target: Target, tasks: int) -> Tiling | None:
    """Tile a nest that gathers its lanes, so that several rows share the reading of their positions."""
    if len(nest.loops) < 2 or nest.length or nest.condition or len(nest.stores) != 1:
        return None
    *outer, last = nest.loops
    gathers = [read for read in nest.loads if any(last in position.free for position in read.children)]
    moved = {var for read in gathers for position in read.children for var in position.free}
    row = next((var for var in reversed(outer) if var not in moved), None)
    if row is None or not 0 < len(gathers) <= _MOST_GATHERS or row.extent.estimate() < 2:
        return None
    # Lanes are filled one by one, and joining a register's quarters costs as much as a step of a reduction.
    lanes = lanes_for(last.extent, gathers[0].dtype, target)
    panel = Panel(min(lanes, _QUARTER_LANES if nest.reductions else 2 * _QUARTER_LANES), 1)
    height = min(_GATHERED_ROWS, row.extent.static or _GATHERED_ROWS)
    tiles = max(1, product(var.extent for var in outer).estimate() // height)
    panels = part_size(panel_count(nest, panel), math.ceil(tasks / tiles))
    return replace(_overlapping(nest, panel, row, height), panels=panels)


def _overlapping(nest: Nest, panel: Panel, row: Var, rows: int) -> Tiling:
    """Tiles that keep their height at the edge, unless a dynamic size turns out to be less."""
    short_rows = int(row.extent.static is None)
    return Tiling(panel, rows, (nest.loops.index(row),), is_square=True, short_rows=short_rows)


def columns(nest: Nest, target: Target, tasks: int) -> Tiling | None:
    """Vectorise any other reduction across the points of its last loop."""
    if not nest.reductions:
        return None
    # What runs only on a condition is rare, so its code is kept short.
    sums = _GATHERED_SUMS if nest.length else _PARTIAL_SUMS
    vectors = 1 if nest.condition else max(1, sums // len(nest.reductions))
    return _along_last_loop(nest, target, tasks, vectors)


def transpose(nest: Nest, target: Target, tasks: int) -> Tiling | None:
    """Tile in squares an elementwise nest that reads along one loop and writes along another."""
    source = main_load(nest.roots)
    # Preparation runs once, so there the longer code would cost more to compile than it saves.
    if source is None or not nest.is_elementwise or nest.is_constant or len(nest.loops) < 2:
        return None
    address, last = source.indices[0], nest.loops[-1]
    row = next((var for var in nest.loops[:-1] if address.stride(var) == 1), None)
    lanes = min(_LARGEST_SQUARE, lanes_for(last.extent, source.dtype, target))
    stride = address.stride(last)
    if row is None or stride is None or stride in (0, 1) or row.extent.estimate() < lanes or lanes < 4:
        return None
    # Two squares each way use up the cache lines that they touch, on both sides.
    panel = Panel(lanes, 2 if (last.extent.static or 0) >= 2 * lanes else 1)
    panels = min(panel_count(nest, panel), 2 * _TRANSPOSED_PANELS // panel.vectors)
    return replace(_overlapping(nest, panel, row, lanes), tiles=_TRANSPOSED_TILES, panels=panels)


def elementwise(nest: Nest, target: Target, tasks: int) -> Tiling | None:
    return _along_last_loop(nest, target, tasks, 1)


def _along_last_loop(nest: Nest, target: Target, tasks: int, vectors: int) -> Tiling:
    if not nest.loops:
        return Tiling(Panel(1, 1))
    extent = nest.loops[-1].extent
    lanes = lanes_for(extent, nest.stores[0].value.dtype, target)
    # A dynamic length needs a version of the tile for each number of vectors that may be left over.
    most = extent.static // lanes if extent.static else min(_PARTIAL_SUMS, extent.estimate() // _LONG_ROW)
    panel = Panel(lanes, max(1, min(vectors, most)))
    outer = max(1, product(var.extent for var in nest.loops[:-1]).estimate())
    return Tiling(panel, panels=part_size(panel_count(nest, panel), math.ceil(tasks / outer)))


# The first that matches is taken. Each gets the nest, the target and the number of tasks to aim for.
SCHEDULES: tuple[tuple[str, Callable[[Nest, Target, int], Tiling | VectorReduction | None]], ...] = (
    ("contraction", contraction),
    ("reduction", vector_reduction),
    ("window", window),
    ("gather", gather),
    ("reduction", columns),
    ("transpose", transpose),
    ("elementwise", elementwise),
)
