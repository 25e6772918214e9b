"""Writes one register tile: its starting values, its reduction loops and its stores."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from torchkiln.backend.codegen.evaluator import Computed, Evaluator, Lane
from torchkiln.backend.codegen.prefetching import PanelStream
from torchkiln.backend.codegen.transposes import load_transposed
from torchkiln.backend.codegen.writer import POINTER, SSAValue
from torchkiln.backend.loop_ir.contraction import combiner_of, contraction_of, instruction_inputs
from torchkiln.backend.loop_ir.expr import (
    Accumulator,
    Apply,
    Expr,
    Load,
    Rewriter,
    accumulator,
    apply,
    main_load,
    walk,
)
from torchkiln.backend.loop_ir.index import Index, Var
from torchkiln.backend.loop_ir.program import Nest
from torchkiln.backend.loop_ir.scalar_ops import LIBM, MULTIPLY_ADD
from torchkiln.backend.loop_ir.schedule import Tiling

_LARGEST_UNROLLED_EPILOGUE = 8
SPILL = SSAValue("%spill", POINTER)

Point = dict[Var, Index]


@dataclass(frozen=True)
class Column:
    start: Index
    lane: Lane | None


@dataclass(frozen=True)
class Tile:
    """One register tile.

    `row` gives the other loops' values at an offset in the tile. `number` is its place among the `block_size`
    tiles of its task.
    """

    height: int
    row: Callable[[Index], Point]
    columns: list[Column]
    number: Index
    block_size: Index


def at(
    point: Point,
    running: Sequence[SSAValue] = (),
    lane: Lane | None = None,
    placed: dict[Hashable, Expr] | None = None,
) -> Rewriter:
    """A rewriter that binds loop variables and accumulators. `placed` caches the loads that it has bound."""
    known = [Computed(value, lane) for value in running]

    def before(expr: Expr) -> Expr | None:
        if isinstance(expr, Accumulator):
            return known[expr.number]
        if placed is None or not isinstance(expr, Load) or expr.children:
            return None
        key = expr, *[point[var] for var in expr.free]
        if key not in placed:
            placed[key] = Rewriter(point)(expr)
        return placed[key]

    return Rewriter(point, before=before)


def updates_of(nest: Nest) -> list[Expr]:
    """The updates of a nest's reductions, with a product and its sum as one operation."""
    if instruction := nest.instruction:
        return [apply(instruction.op, *instruction_inputs(nest), accumulator(instruction.accumulator_type))]
    if contraction := contraction_of(nest):
        running = accumulator(contraction.accumulator_type)
        return [apply(contraction.dot or MULTIPLY_ADD, *contraction.factors, running)]
    return [reduction.update for reduction in nest.reductions]


def write_stores(evaluator: Evaluator, nest: Nest, bound: Rewriter) -> None:
    if len(nest.stores) == 2 and not any(store.guard for store in nest.stores):
        places = [place for store in nest.stores if isinstance(place := bound(store.place), Load)]
        if evaluator.store_interleaved(places, [evaluator.value(bound(each.value)) for each in nest.stores]):
            return
    for store in nest.stores:
        place = bound(store.place)
        assert isinstance(place, Load)
        value = evaluator.value(bound(store.value))
        with evaluator.writer.when(evaluator.any_lane(bound(store.guard))) if store.guard else nullcontext():
            evaluator.store(place, value)


def write_tile(evaluator: Evaluator, nest: Nest, tiling: Tiling, tile: Tile) -> None:
    rows = [tile.row(Index.of(offset)) for offset in range(tile.height)]
    cells = [(_in_column(nest, row, column), column.lane) for row in rows for column in tile.columns]
    running = [
        _as_vector(evaluator, evaluator.value(at(point)(reduction.initial)), lane)
        for point, lane in cells
        for reduction in nest.reductions
    ]
    if nest.reductions:
        running = _Reducer(evaluator, nest, tiling, cells, tile).loops(nest.reduced, {}, running)
    count = len(nest.reductions)
    if tile.height > 1 and count == 1 and _has_long_epilogue(nest):
        _store_row_by_row(evaluator, nest, tile, running)
        return
    if not nest.reductions and tile.height > 1:
        _store_transposed(evaluator, nest, tile, rows)
        return
    for number, (point, lane) in enumerate(cells):
        write_stores(evaluator, nest, at(point, running[number * count : (number + 1) * count], lane))


def _store_transposed(evaluator: Evaluator, nest: Nest, tile: Tile, rows: list[Point]) -> None:
    for column in tile.columns:
        points = [_in_column(nest, row, column) for row in rows]
        for read in nest.loads if column.lane else ():
            assert column.lane is not None
            load_transposed(evaluator, [Rewriter(point)(read) for point in points], column.lane)
        for point in points:
            write_stores(evaluator, nest, at(point))


def _in_column(nest: Nest, row: Point, column: Column) -> Point:
    if not nest.loops:
        return row
    return row | {nest.loops[-1]: column.start + column.lane.index if column.lane else column.start}


def _as_vector(evaluator: Evaluator, value: SSAValue, lane: Lane | None) -> SSAValue:
    return evaluator.writer.broadcast(value, lane.width if lane else 0)


def _has_long_epilogue(nest: Nest) -> bool:
    exprs = walk([*(store.value for store in nest.stores), *(store.place for store in nest.stores)])
    ops = [expr.op for expr in exprs if isinstance(expr, Apply)]
    is_scattered = any(index.stride(nest.loops[-1]) not in (0, 1) for expr in exprs for index in expr.indices)
    return is_scattered or len(ops) > _LARGEST_UNROLLED_EPILOGUE or any(op in LIBM for op in ops)


def _store_row_by_row(evaluator: Evaluator, nest: Nest, tile: Tile, sums: list[SSAValue]) -> None:
    """Spill the sums and loop over their rows, so that a long epilogue is written only once."""
    writer, width = evaluator.writer, len(tile.columns)
    for number, value in enumerate(sums):
        writer.store(value, writer.offset(SPILL, number, value.type))

    def store_row(offset: Index, _: list[SSAValue]) -> list[SSAValue]:
        row = tile.row(offset)
        for number, column in enumerate(tile.columns):
            pointer = writer.offset(SPILL, evaluator.index(offset * width + number), sums[0].type)
            value = writer.load(pointer, sums[0].dtype, sums[0].lanes)
            write_stores(evaluator, nest, at(_in_column(nest, row, column), [value], column.lane))
        return []

    evaluator.loop(Index.of(tile.height), store_row)


class _Reducer:
    def __init__(
        self,
        evaluator: Evaluator,
        nest: Nest,
        tiling: Tiling,
        cells: list[tuple[Point, Lane | None]],
        tile: Tile,
    ) -> None:
        self._evaluator = evaluator
        self._nest = nest
        self._tiling = tiling
        self._cells = cells
        self._tile = tile
        self._updates = updates_of(nest)
        # A window's steps are put in the order of memory, so that each load is used up at once.
        self._window = main_load(self._updates) if combiner_of(nest) and not nest.panel else None

    def loops(self, loops: Sequence[Var], outer: Point, running: list[SSAValue]) -> list[SSAValue]:
        evaluator, unroll = self._evaluator, self._tiling.unroll
        if len(loops) <= self._tiling.unrolled:
            ranges = [map(Index.of, range(var.extent.static or 0)) for var in loops]
            return self._steps(
                [outer | dict(zip(loops, at, strict=True)) for at in itertools.product(*ranges)], running
            )
        var, *inner = loops
        if inner or unroll == 1:
            length, zero = self._nest.length, evaluator.writer.constant(0)
            limits = (zero, evaluator.value(at(self._cells[0][0])(length))) if length else None
            return evaluator.loop(
                var.extent, lambda n, values: self.loops(inner, outer | {var: n}, values), running, limits
            )

        def several(n: Index, values: list[SSAValue]) -> list[SSAValue]:
            return self._steps([outer | {var: n * unroll + step} for step in range(unroll)], values)

        return evaluator.loop(var.extent // unroll, several, running)

    def _steps(self, steps: list[Point], running: list[SSAValue]) -> list[SSAValue]:
        corner, lane = self._cells[0]
        if steps and lane and (self._tiling.prefetch or self._tiling.read_ahead):
            stream = PanelStream(self._evaluator, self._nest, corner, lane, steps)
            if self._tiling.read_ahead:
                stream.read_ahead(sum(column.lane.width for column in self._tile.columns if column.lane))
            if self._tiling.prefetch:
                stream.fetch_next_panel(self._tile.number, self._tile.block_size)
        work = [(point | step, number) for step in steps for number, (point, _) in enumerate(self._cells)]
        placed: dict[Hashable, Expr] = {}
        if window := self._window:
            work.sort(key=lambda item: at(item[0], placed=placed)(window).indices[0].offset)
        running, count = list(running), len(self._updates)
        for point, number in work:
            lane, span = self._cells[number][1], slice(number * count, (number + 1) * count)
            bound = at(point, running[span], lane, placed)
            running[span] = [
                _as_vector(self._evaluator, self._evaluator.value(bound(u)), lane) for u in self._updates
            ]
        return running
