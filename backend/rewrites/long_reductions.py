"""Cuts a long reduction with few results into parts, which threads share, and combines those after.

The parts depend on the sizes alone, so the result does not depend on the thread count.
"""

import math
from dataclasses import replace

from torchkiln.backend.loop_ir.buffer import Buffer
from torchkiln.backend.loop_ir.contraction import combiner_of
from torchkiln.backend.loop_ir.expr import Expr, Rewriter, accumulator, apply, constant, load, main_load
from torchkiln.backend.loop_ir.index import Index, Var, flatten, product
from torchkiln.backend.loop_ir.loops import merge_contiguous
from torchkiln.backend.loop_ir.program import LoopProgram, Nest, Reduction, Store, sections_of
from torchkiln.backend.loop_ir.scalar_ops import neutral

_TERMS_IN_PART = 16_384
_FEWEST_PARTS = 4
_ENOUGH_TASKS = 8
_COLUMNS_IN_TASK = 64
_INTERLEAVED_ROWS = 16


def split_long_reductions(program: LoopProgram) -> None:
    sections = sections_of(program.nests)
    program.nests = [
        part
        for nest, section in zip(program.nests, sections, strict=True)
        for part in ([nest] if section % 2 else _split(nest))
    ]


def _split(nest: Nest) -> list[Nest]:
    combiner, points = combiner_of(nest), nest.points.static
    if not (combiner and points and nest.reduced) or nest.panel or nest.condition or nest.attention:
        return [nest]
    source, rows = main_load([combiner.term]), nest.reduced[0]
    if source is None or points * nest.depth.estimate() < _FEWEST_PARTS * _TERMS_IN_PART:
        return [nest]
    address = source.indices[0]
    by_columns = bool(nest.loops) and address.stride(nest.loops[-1]) == 1
    if by_columns and points < _COLUMNS_IN_TASK // 2 and address.stride(rows) == points:
        # Several short rows together fill the vectors.
        first, *rest = _in_parts(nest, _INTERLEAVED_ROWS, interleaved=True)
        return [*_split(first), *rest]
    if points >= _ENOUGH_TASKS * (_COLUMNS_IN_TASK if by_columns else 1):
        return [nest]
    terms = product(var.extent for var in nest.reduced[1:]).estimate() * (points if by_columns else 1)
    return _in_parts(nest, math.ceil(_TERMS_IN_PART / max(terms, 1)), interleaved=False)


def _in_parts(nest: Nest, size: int, interleaved: bool) -> list[Nest]:
    """Takes the outermost reduction loop `size` steps at a time: as one part, or as one step of each part."""
    combiner, (rows, *inner) = combiner_of(nest), nest.reduced
    assert combiner is not None
    dtype, blocks = combiner.term.dtype, rows.extent // size
    if blocks.static in (0, 1):
        return [nest]
    block, within, leftover = Var(blocks), Var(size), Var(rows.extent % size)
    part, step = (within, block) if interleaved else (block, within)
    nests = []

    def reduction(initial: Expr, term: Expr) -> tuple[Reduction]:
        return (Reduction(initial, apply(combiner.op, accumulator(dtype), term)),)

    def stored(loops: tuple[Var, ...], steps: Var, row: Index, initial: Expr) -> Expr:
        shape = [var.extent for var in loops]
        place = load(Buffer(dtype, (product(shape),)), flatten([var.index for var in loops], shape))
        reductions = reduction(initial, Rewriter({rows: row})(combiner.term))
        own = Nest(loops, (Store(place, accumulator(dtype)),), (steps, *inner), reductions, nodes=nest.nodes)
        nests.append(merge_contiguous(own))
        return place

    start, initial = constant(dtype, neutral(combiner.op, dtype)), nest.reductions[0].initial
    partial = stored((part, *nest.loops), step, block.index * size + within.index, start)
    if leftover.extent != 0:
        initial = stored(nest.loops, leftover, blocks * size + leftover.index, initial)
    return [*nests, replace(nest, reduced=(part,), reductions=reduction(initial, partial))]
