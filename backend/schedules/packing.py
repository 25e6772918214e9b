"""Stores a contraction's vector operand panel by panel, in the order that its tiles read it."""

from dataclasses import replace

from torchkiln._dtypes import BY_MLIR
from torchkiln.backend.loop_ir.buffer import Buffer, Role
from torchkiln.backend.loop_ir.constants import is_constant, varying_indices
from torchkiln.backend.loop_ir.contraction import contraction_of
from torchkiln.backend.loop_ir.expr import Expr, Load, Rewriter, constant, load, loads
from torchkiln.backend.loop_ir.index import ONE, ZERO, Index, Var, flatten, minimum, product
from torchkiln.backend.loop_ir.loops import split_divisions
from torchkiln.backend.loop_ir.program import LoopProgram, Nest, Store
from torchkiln.backend.schedules.panels import operands, row_loops
from torchkiln.backend.target import Target

# Copying a contiguous factor on each call pays only if this many rows then read it.
_ROWS_TO_REPAY = 48
# So few elements stay in registers, however they were gathered.
_TINY = 64


def pack_operands(program: LoopProgram) -> dict[Expr, Expr]:
    """Gives, for each constant operand of a call, the load that now reads it."""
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
    *outer, column = [var for var in nest.loops if var in vector.free]
    inner = [var for var in nest.reduced if var in vector.free]
    width = nest.panel.width
    shape = [
        *(v.extent for v in outer),
        column.extent.ceil_div(width),
        *(v.extent for v in inner),
        Index.of(width),
    ]
    role = Role.CONSTANT if once and not nest.is_constant else Role.TEMPORARY
    buffer = Buffer(vector.dtype, (product(shape),), role, is_constant=once)

    def place(panel: Index, lane: Index) -> Load:
        return load(
            buffer, flatten([*(v.index for v in outer), panel, *(v.index for v in inner), lane], shape)
        )

    def fill(first_panel: Index, panels: Index, first_lane: Index, lanes: Index, value: Expr) -> None:
        if panels != 0 and lanes != 0:
            panel, lane = Var(panels), Var(lanes)
            at = first_panel + panel.index, first_lane + lane.index
            store = Store(place(*at), Rewriter({column: at[0] * width + at[1]})(value))
            copy = Nest((*outer, panel, *inner, lane), (store,), nodes=nest.nodes, kind="pack")
            (prepare if once else before).append(split_divisions(copy, varying_indices))

    whole, rest = column.extent // width, column.extent % width
    partial = minimum(rest, ONE)
    fill(ZERO, whole, ZERO, Index.of(width), vector)
    fill(whole, partial, ZERO, rest, vector)
    # Stale memory would do for the lanes past the end, but subnormal numbers in it would be slow.
    fill(whole, partial, rest, -rest + width, constant(vector.dtype, 0))
    packed = place(column.index // width, column.index % width)
    if once:
        copies[vector] = packed
    broadcast, loaded = sorted(contraction.factors, key=lambda factor: column in factor.free)
    factors = broadcast, Rewriter(before={vector: packed}.get)(loaded)
    return replace(nest, reductions=replace(contraction, factors=factors).reductions)


def _is_worth_packing(nest: Nest, vector: Expr, target: Target) -> bool:
    size = product(var.extent for var in vector.free).estimate()
    if size > max((read.buffer.elements.estimate() for read in loads([vector])), default=size):
        return False  # overlapping windows, which packing would multiply
    if size <= _TINY:
        return False
    column = nest.loops[-1]
    if not isinstance(vector, Load) or vector.indices[0].stride(column) != 1:
        return True
    rows = product(var.extent for var in row_loops(nest)).estimate()
    matrix_bytes = (nest.depth * column.extent).estimate() * BY_MLIR[vector.dtype].size
    return rows >= _ROWS_TO_REPAY and matrix_bytes > target.l1_bytes // 2
