"""Writes a nest that has a Tiling: its tasks, and the versions of its tile that the edges need."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from torchkiln.backend.codegen.evaluator import Evaluator, Lane
from torchkiln.backend.codegen.microkernel import Column, Tile, write_tile
from torchkiln.backend.codegen.tasks import ThreadShare, for_each_task
from torchkiln.backend.codegen.writer import SSAValue
from torchkiln.backend.loop_ir.index import ONE, ZERO, Index, Var, minimum, product, unflatten
from torchkiln.backend.loop_ir.program import Nest
from torchkiln.backend.loop_ir.schedule import Tiling

# Up to this share of rows may be computed twice, to spare a second version of the tile.
_TOLERATED_OVERLAP = 0.015

_Version = tuple[AbstractContextManager[None], list[Column]]


def write_tiled(
    evaluator: Evaluator, nest: Nest, tiling: Tiling, team: ThreadShare | None, outer: dict[Var, Index]
) -> None:
    row_loops = [nest.loops[position] for position in tiling.row_loops]
    row_count = product(var.extent for var in row_loops)
    if tiling.skinny and row_count.static is not None:
        tiling = tiling.skinny
    if skinny := tiling.skinny:
        for predicate, version in (("sle", skinny), ("sgt", replace(tiling, skinny=None))):
            with _when(evaluator, predicate, row_count, Index.of(skinny.rows)):
                write_tiled(evaluator, nest, version, team, outer)
        return
    tiles, _ = _tile_counts(tiling, row_count)
    blocks = tiles.ceil_div(tiling.tiles)
    is_uneven = tiles.static is None and tiling.tiles > 1
    block = tiles.ceil_div(blocks) if is_uneven else Index.of(tiling.tiles)
    length = nest.loops[-1].extent if nest.loops else ONE
    panels = length.ceil_div(tiling.panel.width)
    # Tasks go in the order of the loops, with a block of tiles in the place of the first row loop.
    split = min(tiling.row_loops, default=0)
    before = list(nest.loops[:split])
    after = [var for var in nest.loops[split:-1] if var not in row_loops]
    counts = [
        *(var.extent for var in before),
        blocks,
        *(var.extent for var in after),
        panels.ceil_div(tiling.panels),
    ]

    def task(digits: list[Index]) -> None:
        tile_block, panel_block = digits.pop(len(before)), digits.pop()
        point = outer | dict(zip(before + after, digits, strict=True))

        def panel(number: Index, _: Index) -> None:
            for guard, columns in _panel_versions(evaluator, tiling, length, number):

                def tile(position: Index, within: Index, columns: list[Column] = columns) -> None:
                    for row_guard, height, row_at in _row_versions(evaluator, tiling, row_count, position):

                        def row(offset: Index, row_at: Callable[[Index], Index] = row_at) -> dict[Var, Index]:
                            values = unflatten(row_at(offset), [var.extent for var in row_loops])
                            return point | dict(zip(row_loops, values, strict=True))

                        with row_guard:
                            write_tile(evaluator, nest, tiling, Tile(height, row, columns, within, block))

                with guard:
                    _for_block(evaluator, tile_block, block, tiles, tile)

        _for_block(evaluator, panel_block, Index.of(tiling.panels), panels, panel)

    for_each_task(evaluator, counts, team, task)


def _for_block(
    evaluator: Evaluator, block: Index, size: Index, count: Index, body: Callable[[Index, Index], None]
) -> None:
    """Write a loop over one block. `body` takes each number in the block, and its place within it."""
    if size == 1 or count == 1:
        body(block, ZERO)
        return
    first = block * size
    stop = first + size if count % size == 0 else minimum(first + size, count)

    def step(number: Index, _: list[SSAValue]) -> list[SSAValue]:
        body(number, number - first)
        return []

    evaluator.loop(count, step, limits=(evaluator.index(first), evaluator.index(stop)))


def _when(evaluator: Evaluator, predicate: str, left: Index, right: Index) -> AbstractContextManager[None]:
    return evaluator.writer.when(
        evaluator.writer.compare(predicate, evaluator.index(left), evaluator.index(right))
    )


def _panel_versions(evaluator: Evaluator, tiling: Tiling, length: Index, number: Index) -> Iterator[_Version]:
    """The guard and columns of a whole panel, and of each remainder that there may be."""
    lanes, width = tiling.panel.lanes, tiling.panel.width
    if lanes == 1 == width:
        yield nullcontext(), [Column(number, None)]
        return
    full = Lane(lanes, Index.of(lanes))

    def columns(panel: Index, vectors: int, last: Lane) -> list[Column]:
        return [Column(panel * width + n * lanes, last if n == vectors - 1 else full) for n in range(vectors)]

    whole, rest = length // width, length % width
    if whole != 0:
        guard = nullcontext() if rest == 0 else _when(evaluator, "slt", number, whole)
        yield guard, columns(number, tiling.panel.vectors, full)
    if rest.static:
        vectors = math.ceil(rest.static / lanes)
        active = rest - (vectors - 1) * lanes
        guard = nullcontext() if whole == 0 else _when(evaluator, "eq", number, whole)
        yield guard, columns(whole, vectors, full if active == lanes else Lane(lanes, active))
    elif rest != 0:
        left = length - number * width
        for vectors in range(1, tiling.panel.vectors + 1):
            needed = minimum(left // width, ONE) * width + left.ceil_div(lanes)
            partial = Lane(lanes, left - (vectors - 1) * lanes)
            yield _when(evaluator, "eq", needed, Index.of(vectors)), columns(number, vectors, partial)


def _tile_counts(tiling: Tiling, rows: Index) -> tuple[Index, Index]:
    """The number of tiles, and of those of full height, which come first and lie within the rows."""
    tiles = rows.ceil_div(tiling.rows)
    if not tiling.short_rows or rows % tiling.rows == 0:
        return tiles, tiles
    fits = minimum(rows // tiling.rows, ONE)
    short_rows = minimum(tiles, (tiles * tiling.rows - rows) // (tiling.rows - tiling.short_rows))
    return fits * tiles + (ONE - fits) * rows.ceil_div(tiling.short_rows), fits * (tiles - short_rows)


def _row_versions(
    evaluator: Evaluator, tiling: Tiling, count: Index, tile: Index
) -> Iterator[tuple[AbstractContextManager[None], int, Callable[[Index], Index]]]:
    """Each version's guard, its height and the row at each offset. A row made twice is only stored twice."""

    height = tiling.rows

    def named(row: Index) -> Index:
        return row if row.static is not None else evaluator.named(evaluator.index(row), count)

    def starting(row: Index) -> Callable[[Index], Index]:
        return named(row).__add__

    def clamped(first: Index) -> Callable[[Index], Index]:
        return lambda offset: named(minimum(first + offset, count - 1))

    if height == 1 or count % height == 0:
        yield nullcontext(), height, (tile * height).__add__
    elif count.static is None and not tiling.short_rows:
        yield nullcontext(), height, clamped(tile * height)
    elif count.static is None:
        _, tall = _tile_counts(tiling, count)
        first = tall * height + (tile - tall) * tiling.short_rows
        yield _when(evaluator, "slt", tile, tall), height, starting(minimum(tile * height, count - height))
        yield _when(evaluator, "sge", tile, tall), tiling.short_rows, clamped(first)
    elif (spare := -count.static % height) <= _TOLERATED_OVERLAP * count.static or tiling.is_square:
        yield nullcontext(), height, starting(minimum(tile * height, count - height))
    else:
        tall = count.ceil_div(height) - spare
        yield _when(evaluator, "slt", tile, tall), height, (tile * height).__add__
        yield _when(evaluator, "sge", tile, tall), height - 1, (tile * (height - 1) + tall).__add__
