"""Looks rows up in a weight's packed copy, so that a tied embedding table is not kept a second time."""

import math
from collections.abc import Sequence

from torchkiln.backend.loop_ir.buffer import Buffer, Role
from torchkiln.backend.loop_ir.expr import Expr, Load, Rewriter, apply, embedded, is_op
from torchkiln.backend.loop_ir.index import Var, flatten, unflatten
from torchkiln.backend.loop_ir.program import LoopProgram, Nest, readers_of
from torchkiln.backend.schedules.packing import pack_operands

# A packed row has each element in another cache line, so lookups must be a tiny part of the work.
_WORK_PER_LOOKUP = 1000


def pack_and_share(program: LoopProgram) -> None:
    packed = pack_operands(program)
    work = sum((nest.points * nest.depth).estimate() for nest in program.nests)
    for operand, copy in packed.items():
        source = operand.args[0] if is_op(operand, "arith.extf") else operand
        if not isinstance(source, Load) or source.buffer.role is not Role.WEIGHT:
            continue
        readers, loops = readers_of(program.nests)[source.buffer], _covering_loops(source)
        lookups = sum((nest.points * nest.depth).estimate() for nest in readers)
        if loops and lookups * _WORK_PER_LOOKUP <= work and all(_looks_up(n, source.buffer) for n in readers):
            rewriter = _reading_from(copy, source.buffer, loops)
            program.nests = [nest.rewritten(rewriter) if nest in readers else nest for nest in program.nests]


def _covering_loops(read: Load) -> list[Var]:
    """The loops, outermost in memory first, if they visit each of the buffer's elements once."""
    (address,) = read.indices
    strides = {var: stride.static for var in read.free if (stride := address.stride(var))}
    loops = sorted(read.free, key=lambda var: strides.get(var) or 0, reverse=True)
    is_row_major = address == flatten([var.index for var in loops], [var.extent for var in loops])
    is_whole = read.buffer.elements == math.prod(var.extent.static or 0 for var in loops)
    return loops if is_row_major and is_whole else []


def _looks_up(nest: Nest, table: Buffer) -> bool:
    reads = [read for read in nest.loads if read.buffer is table]
    return not (nest.call or nest.panel or nest.marker) and all(embedded(read.indices) for read in reads)


def _reading_from(copy: Expr, table: Buffer, loops: Sequence[Var]) -> Rewriter:
    def redirected(expr: Expr) -> Expr:
        if not isinstance(expr, Load) or expr.buffer is not table:
            return expr
        digits = unflatten(expr.indices[0], [var.extent for var in loops])
        element = Rewriter(dict(zip(loops, digits, strict=True)))(copy)
        return element if copy.dtype == table.dtype else apply("arith.truncf", element, dtype=table.dtype)

    return Rewriter(after=redirected)
