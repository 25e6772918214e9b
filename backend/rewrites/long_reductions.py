"""Cuts a long reduction with few results into parts, which threads share, and combines those after.

The parts depend on the sizes alone, so the result does not depend on the thread count.
"""

import math
from dataclasses import replace

from torchkiln.backend.loop_ir.buffer import Buffer
from torchkiln.backend.loop_ir.contraction import combiner_of
from torchkiln.backend.loop_ir.expr import (
    Expr,
    Rewriter,
    accumulator,
    apply,
    constant,
    is_op,
    load,
    main_load,
)
from torchkiln.backend.loop_ir.index import Index, Var, flatten, product
from torchkiln.backend.loop_ir.loops import merge_contiguous
from torchkiln.backend.loop_ir.program import LoopProgram, Nest, Reduction, Store, split_outside_recurrences
from torchkiln.backend.loop_ir.scalar_ops import LONGEST_NARROW_SUM, neutral

_TERMS_IN_PART = LONGEST_NARROW_SUM
_FEWEST_PARTS = 16
_ENOUGH_TASKS = 8
_COLUMNS_IN_TASK = 64
_INTERLEAVED_ROWS = 16


def split_long_reductions(program: LoopProgram) -> None:
    split_outside_recurrences(program, _split)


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
    return _in_parts(nest, max(1, _TERMS_IN_PART // max(terms, 1)), interleaved=False)


def _in_parts(nest: Nest, size: int, interleaved: bool) -> list[Nest]:
    """Takes the outermost reduction loop `size` steps at a time: as one part, or as one step of each part."""
    combiner, (rows, *inner) = combiner_of(nest), nest.reduced
    assert combiner is not None
    blocks = rows.extent // size
    if blocks.static in (0, 1):
        return [nest]
    block, within, leftover = Var(blocks), Var(size), Var(rows.extent % size)
    part, step = (within, block) if interleaved else (block, within)
    nests = []

    def reduction(initial: Expr, term: Expr) -> tuple[Reduction]:
        return (Reduction(initial, apply(combiner.op, accumulator(term.dtype), term)),)

    def stored(loops: tuple[Var, ...], steps: Var, row: Index, initial: Expr, term: Expr) -> Expr:
        shape = [var.extent for var in loops]
        place = load(Buffer(term.dtype, (product(shape),)), flatten([var.index for var in loops], shape))
        stores, reductions = (
            (Store(place, accumulator(term.dtype)),),
            reduction(initial, Rewriter({rows: row})(term)),
        )
        nests.append(merge_contiguous(Nest(loops, stores, (steps, *inner), reductions, nodes=nest.nodes)))
        return place

    term, initial = combiner.term, nest.reductions[0].initial
    is_short = (product(var.extent for var in (step, *inner)).static or math.inf) <= LONGEST_NARROW_SUM
    own = term.args[0] if nest.is_widened and is_short and is_op(term, "arith.extf") else term
    own = own if own.dtype == "f32" else term
    start = constant(own.dtype, neutral(combiner.op, own.dtype))
    partial = stored((part, *nest.loops), step, block.index * size + within.index, start, own)
    if leftover.extent != 0:
        initial = stored(nest.loops, leftover, blocks * size + leftover.index, initial, term)
    partial = partial if own is term else apply("arith.extf", partial, dtype=term.dtype)
    return [*nests, replace(nest, reduced=(part,), reductions=reduction(initial, partial))]
