"""Gives each nest its schedule, from its accesses and the target alone."""

import math
from collections.abc import Callable
from dataclasses import replace

from torchkiln._dtypes import BY_MLIR
from torchkiln.backend.loop_ir.buffer import Role
from torchkiln.backend.loop_ir.contraction import combiner_of
from torchkiln.backend.loop_ir.expr import Load, loads, main_load
from torchkiln.backend.loop_ir.guesses import in_case
from torchkiln.backend.loop_ir.index import Var, product, total
from torchkiln.backend.loop_ir.program import Kernel, LoopProgram, Nest
from torchkiln.backend.loop_ir.schedule import Panel, Sweep, Tiling
from torchkiln.backend.loop_ir.windows import is_window, slides
from torchkiln.backend.schedules.panels import lanes_for, most_rows, operands, row_loops, tile_cycles
from torchkiln.backend.target import CACHE_LINE, Target

# With this many tasks for each core, an uneven split costs little.
_TASKS_PER_CORE = 12
_PARTIAL_SUMS = 4
_GATHERED_SUMS = 8
_LARGEST_SQUARE = 8
_TRANSPOSED_TILES = 8
_TRANSPOSED_PANELS = 4
_WINDOW_SUMS = 8
_LARGEST_UNROLLED_WINDOW = 9
_LARGEST_UNROLLED_ROW = 11
_CONTRACTION_UNROLL = 2
_THIN_ROWS = 2
_LONG_ROW_TILES = 2
_DEEP = 512


def vectorise(program: LoopProgram) -> None:
    def scheduled(kernel: Kernel) -> Kernel:
        shared = 1 if kernel.chunk else _TASKS_PER_CORE * program.target.threads
        return replace(
            kernel,
            nests=tuple(_scheduled(nest, program.target, shared) for nest in kernel.nests),
            borders=tuple(_scheduled(nest, program.target, 1) for nest in kernel.borders),
        )

    program.kernels = list(map(scheduled, program.kernels))
    program.prepare_kernels = list(map(scheduled, program.prepare_kernels))


def _scheduled(nest: Nest, target: Target, tasks: int) -> Nest:
    # The lanes of a vector must all take the same number of steps.
    if nest.stores and not (nest.length and nest.length.free & set(nest.loops[-1:])):
        for kind, schedule in SCHEDULES:
            if found := schedule(nest, target, tasks):
                return replace(nest, schedule=found, kind=nest.kind or kind)
    return nest


def rounds_alike(target: Target, first: Nest, second: Nest) -> bool:
    """Whether two nests with the same reduction loops get schedules that add their terms in one order.

    Only a vector reduction and a window reorder terms, and neither by the number of tasks.
    """

    def order(nest: Nest) -> Sweep | bool:
        return sweep(nest, target, 1) or is_window(nest)

    return first.panel is not None or order(first) == order(second)


def contraction(nest: Nest, target: Target, tasks: int) -> Tiling | None:
    if nest.panel is None:
        return None
    scalar, vector = operands(nest)
    height = most_rows(nest.panel.vectors, target)
    loops = _tiled_rows(nest, row_loops(nest), height, nest.panel.vectors)
    exact = product(var.extent for var in loops)
    # Blocks that suit many rows suit few as well, since they are evened out when the code runs.
    count = max(1, in_case("large", exact.estimate))
    tiles = math.ceil(count / height)
    positions = tuple(map(nest.loops.index, loops))
    if exact.static is None:
        tiling = Tiling(nest.panel, height, positions, short=height * 2 // 3)
        if in_case("small", exact.estimate) <= _THIN_ROWS:
            tiling = replace(tiling, thin=_thin(nest, nest.panel, positions))
    else:
        tiling = Tiling(nest.panel, math.ceil(count / tiles), positions)
    # Where rows overlap, unrolled steps would share loads, and holding on to those spills the sums.
    if not (
        loops and nest.reduced and isinstance(scalar, Load) and slides(scalar, loops[-1], nest.reduced[-1])
    ):
        tiling = _unrolled(tiling, nest, _CONTRACTION_UNROLL)

    item, depth = BY_MLIR[vector.dtype].size, nest.depth.estimate()
    panels = _panel_count(nest, nest.panel)
    others = product(var.extent for var in nest.loops[:-1] if var not in loops)
    outer = max(1, in_case("small", others.estimate))
    if panels * nest.panel.width * depth * item <= target.l1_bytes // 2 or (tiles == 1 and exact.static):
        # Every panel stays in the cache, or is read only once: go along the rows of the output.
        return replace(tiling, panels=_share(panels, math.ceil(tasks / (outer * tiles))))
    # A block of rows stays in L2 while the panels stream past it.
    sources = total(read.buffer.bytes for read in loads([scalar])).estimate()
    row_bytes = max(1, min(depth * item, sources // max(1, (exact * others).estimate())))
    blocks = max(
        math.ceil(count * row_bytes / (target.l2_bytes // 3)), math.ceil(tasks / (outer * panels * 2))
    )
    width = nest.loops[-1].extent.estimate()
    if tasks > 1 and exact.static and width * depth < count * (width + row_bytes // item):
        # The weights are the smaller part, so threads keep to their own rows, as their neighbours do.
        blocks = math.ceil(blocks / target.threads) * target.threads
    block = max(math.ceil(tiles / blocks), min(tiles, 4))
    if exact.static is None and blocks == 1:
        block = max(block, target.l2_bytes // 3 // (row_bytes * height))
    streams = isinstance(vector, Load) and (vector.buffer.role is Role.CONSTANT or panels * block > 64)
    return replace(tiling, tiles=block, prefetch=streams)


def _thin(nest: Nest, panel: Panel, row_loops: tuple[int, ...]) -> Tiling | None:
    """A row or two need several panels at once, for enough sums to keep the arithmetic units busy."""
    wide = Panel(panel.lanes, panel.vectors * 2)
    if panel.vectors > 2 or (nest.loops[-1].extent.static or 0) < wide.width:
        return None
    return Tiling(wide, _THIN_ROWS, row_loops)


def _tiled_rows(nest: Nest, loops: list[Var], height: int, vectors: int) -> list[Var]:
    """The innermost row loop alone, unless tiles that straddle it are worth their dearer addresses."""
    if len(loops) < 2:
        return loops
    inner = max(1, loops[-1].extent.estimate())
    count = max(1, product(var.extent for var in loops).estimate())
    depth = nest.depth.estimate()
    alone = count / inner * tile_cycles(height, inner, vectors) * depth
    straddling = tile_cycles(height, count, vectors) * depth + 3 * count
    if loops[-1].extent.static is None and inner >= _LONG_ROW_TILES * height and depth < _DEEP:
        return loops[-1:]  # straddling would divide by a dynamic size for each row
    # Only rows that tiles count through can share a panel while it is in the cache.
    return loops if depth >= 64 or straddling < alone else loops[-1:]


def sweep(nest: Nest, target: Target, tasks: int) -> Sweep | None:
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
    return Sweep(Panel(lanes, max(1, min(_PARTIAL_SUMS, last.extent.estimate() // lanes))))


def _is_short_window(nest: Nest, source: Load) -> bool:
    stride = source.indices[0].stride(nest.loops[-1])
    return nest.reduced[-1].extent.estimate() < 8 and stride is not None and 0 < stride.estimate() < 8


def window(nest: Nest, target: Target, tasks: int) -> Tiling | None:
    """Depthwise convolution and pooling: neighbouring rows of a tile share what they load."""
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
    panels = _share(_panel_count(nest, panel), math.ceil(tasks / max(1, outer)))
    short = int(row.extent.static is None and rows > 1)
    return _unrolled(Tiling(panel, rows, (len(nest.loops) - 2,), panels=panels, short=short), nest, 1)


def columns(nest: Nest, target: Target, tasks: int) -> Tiling | None:
    """Any other reduction, done for several points at once."""
    if not nest.reductions:
        return None
    # What runs only on a condition is rare, so its code is kept short.
    sums = _GATHERED_SUMS if nest.length else _PARTIAL_SUMS
    vectors = 1 if nest.condition else max(1, sums // len(nest.reductions))
    return _along_last_loop(nest, target, tasks, vectors)


def transpose(nest: Nest, target: Target, tasks: int) -> Tiling | None:
    """An elementwise nest that reads along one loop and writes along another."""
    source = main_load(nest.roots)
    # Preparation runs once, so there the longer code would cost more to compile than it saves.
    if source is None or not nest.is_elementwise or nest.is_fixed or len(nest.loops) < 2:
        return None
    address, last = source.indices[0], nest.loops[-1]
    row = next((var for var in nest.loops[:-1] if address.stride(var) == 1), None)
    lanes = min(_LARGEST_SQUARE, lanes_for(last.extent, source.dtype, target))
    if row is None or address.stride(last) in (None, 0, 1) or (row.extent.static or 0) < lanes or lanes < 4:
        return None
    # Two squares each way use up the cache lines that they touch, on both sides.
    panel = Panel(lanes, 2 if (last.extent.static or 0) >= 2 * lanes else 1)
    panels = min(_panel_count(nest, panel), _TRANSPOSED_PANELS)
    return Tiling(panel, lanes, (nest.loops.index(row),), tiles=_TRANSPOSED_TILES, panels=panels, square=True)


def elementwise(nest: Nest, target: Target, tasks: int) -> Tiling | None:
    return _along_last_loop(nest, target, tasks, 1)


def _along_last_loop(nest: Nest, target: Target, tasks: int, vectors: int) -> Tiling:
    if not nest.loops:
        return Tiling(Panel(1, 1))
    extent = nest.loops[-1].extent
    lanes = lanes_for(extent, nest.stores[0].value.dtype, target)
    panel = Panel(lanes, max(1, min(vectors, extent.static // lanes)) if extent.static else 1)
    outer = max(1, product(var.extent for var in nest.loops[:-1]).estimate())
    return Tiling(panel, panels=_share(_panel_count(nest, panel), math.ceil(tasks / outer)))


def _panel_count(nest: Nest, panel: Panel) -> int:
    return max(1, math.ceil(nest.loops[-1].extent.estimate() / panel.width))


def _share(count: int, parts: int) -> int:
    """The size of each of about `parts` parts, preferring one that divides `count`."""
    size = math.ceil(count / max(1, parts))
    return next((even for even in range(size, size * 2 // 3, -1) if count % even == 0), size)


def _unrolled(tiling: Tiling, nest: Nest, unroll: int) -> Tiling:
    unrolled, steps = 0, 1
    for var in reversed(nest.reduced):
        limit = _LARGEST_UNROLLED_WINDOW if unrolled else _LARGEST_UNROLLED_ROW
        if var.extent.static is None or steps * var.extent.static > limit:
            break
        unrolled, steps = unrolled + 1, steps * var.extent.static
    is_even = nest.reduced and (nest.reduced[-1].extent.static or 1) % unroll == 0
    return replace(tiling, unrolled=unrolled, unroll=unroll if is_even and not unrolled else 1)


# The first that matches is taken. Each gets the nest, the target and the number of tasks to aim for.
SCHEDULES: tuple[tuple[str, Callable[[Nest, Target, int], Tiling | Sweep | None]], ...] = (
    ("contraction", contraction),
    ("reduction", sweep),
    ("window", window),
    ("reduction", columns),
    ("transpose", transpose),
    ("elementwise", elementwise),
)
