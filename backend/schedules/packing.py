"""Stores a contraction's vector operand panel by panel, in the order that its tiles read it."""

from dataclasses import replace

from torchkiln._dtypes import BY_MLIR
from torchkiln.backend.loop_ir.buffer import Buffer, Role
from torchkiln.backend.loop_ir.constants import is_constant, varying_indices
from torchkiln.backend.loop_ir.contraction import contraction_of
from torchkiln.backend.loop_ir.expr import Expr, Load, Rewriter, constant, is_op, load, loads
from torchkiln.backend.loop_ir.index import ONE, ZERO, Index, Var, flatten, minimum, product
from torchkiln.backend.loop_ir.loops import split_divisions
from torchkiln.backend.loop_ir.narrow import NIBBLE_BITS, stored_parts
from torchkiln.backend.loop_ir.program import LoopProgram, Nest, Store
from torchkiln.backend.loop_ir.scalar_ops import CONCATENATE
from torchkiln.backend.schedules.narrow_weights import (
    element_of_word,
    nibble_conversions,
    nibble_loop,
    word_of_nibbles,
)
from torchkiln.backend.schedules.panels import operands, row_loops
from torchkiln.backend.target import Target

# Copying a contiguous factor on each call pays only if this many rows then read it.
_ROWS_TO_REPAY = 48
# So few elements stay in registers, however they were gathered.
_TINY = 64


def pack_operands(program: LoopProgram) -> dict[Expr, Expr]:
    """Gives, for each stored part of a call's constant operands, what now reads it."""
    copies: dict[Expr, Expr] = {}
    prepare: list[Nest] = []
    for nest in program.prepare:
        prepare.append(_packed(nest, program.target, prepare, prepare, {}))
    nests: list[Nest] = []
    for nest in program.nests:
        nests.append(_packed(nest, program.target, prepare, nests, copies))
    program.prepare, program.nests = prepare, nests
    return copies


def _packed(
    nest: Nest, target: Target, prepare: list[Nest], before: list[Nest], copies: dict[Expr, Expr]
) -> Nest:
    if nest.panel is None or (contraction := contraction_of(nest)) is None:
        return nest
    _, vector = operands(nest)
    once = is_constant(vector)
    if not once and not _is_worth_packing(nest, vector, target):
        return nest
    fills = prepare if once else before
    packed: dict[Expr, Expr] = {}
    conversions: dict[Expr, Expr] = {}
    for part in stored_parts(vector) if once and not nest.is_constant else [vector]:
        if loop := nibble_loop(nest, part):
            word = _pack(nest, word_of_nibbles(part, loop), fills)
            packed[part] = element_of_word(word, loop.index, NIBBLE_BITS, part.dtype)
            conversions |= nibble_conversions(vector, part, word, loop, target)
        elif nest.loops[-1] in part.free:
            packed[part] = _pack(nest, part, fills)
    if once:
        copies.update(packed)
    rewriter = Rewriter(before=(packed | conversions).get)
    left, right = (rewriter(factor) if factor is vector else factor for factor in contraction.factors)
    return replace(nest, reductions=replace(contraction, factors=(left, right)).reductions)


def _pack(nest: Nest, value: Expr, fills: list[Nest]) -> Load:
    """Add the nests that store `value` to `fills`, and give the load that reads it back."""
    assert nest.panel is not None
    *outer, column = [var for var in nest.loops if var in value.free]
    inner = [var for var in nest.reduced if var in value.free]
    width = nest.panel.width
    shape = [
        *(v.extent for v in outer),
        column.extent.ceil_div(width),
        *(v.extent for v in inner),
        Index.of(width),
    ]
    once = is_constant(value)
    role = Role.CONSTANT if once and not nest.is_constant else Role.TEMPORARY
    buffer = Buffer(value.dtype, (product(shape),), role, is_constant=once)

    def place(panel: Index, lane: Index) -> Load:
        return load(
            buffer, flatten([*(v.index for v in outer), panel, *(v.index for v in inner), lane], shape)
        )

    def fill(first_panel: Index, panels: Index, first_lane: Index, lanes: Index, stored: Expr) -> None:
        if panels != 0 and lanes != 0:
            panel, lane = Var(panels), Var(lanes)
            at = first_panel + panel.index, first_lane + lane.index
            store = Store(place(*at), Rewriter({column: at[0] * width + at[1]})(stored))
            copy = Nest((*outer, panel, *inner, lane), (store,), nodes=nest.nodes, kind="pack")
            fills.append(split_divisions(copy, varying_indices))

    whole, rest = column.extent // width, column.extent % width
    partial = minimum(rest, ONE)
    fill(ZERO, whole, ZERO, Index.of(width), value)
    fill(whole, partial, ZERO, rest, value)
    # Stale memory would do for the lanes past the end, but subnormal numbers in it would be slow.
    fill(whole, partial, rest, -rest + width, constant(value.dtype, 0))
    return place(column.index // width, column.index % width)


def _is_worth_packing(nest: Nest, vector: Expr, target: Target) -> bool:
    size = product(var.extent for var in vector.free).estimate()
    if size > max((read.buffer.elements.estimate() for read in loads([vector])), default=size):
        return False  # overlapping windows, which packing would multiply
    if size <= _TINY:
        return False
    column = nest.loops[-1]
    sources = loads([vector]) if is_op(vector, CONCATENATE) else [vector]
    if not all(isinstance(source, Load) and source.indices[0].stride(column) == 1 for source in sources):
        return True
    rows = product(var.extent for var in row_loops(nest)).estimate()
    matrix_bytes = (nest.depth * column.extent).estimate() * BY_MLIR[vector.dtype].size
    return rows >= _ROWS_TO_REPAY and matrix_bytes > target.l1_bytes // 2
