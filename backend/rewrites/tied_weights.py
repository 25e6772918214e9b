"""Looks rows up in a weight's packed copy, so that a tied embedding table is not kept a second time."""

import math
from collections.abc import Sequence

from torchkiln._dtypes import BY_MLIR
from torchkiln.backend.loop_ir.buffer import Buffer
from torchkiln.backend.loop_ir.expr import Expr, Load, Rewriter, embedded, is_op, load, main_load
from torchkiln.backend.loop_ir.index import Var, flatten, unflatten
from torchkiln.backend.loop_ir.program import LoopProgram, Nest, readers_of
from torchkiln.backend.loop_ir.scalar_ops import CONCATENATE
from torchkiln.backend.schedules.narrow_weights import element_of_word
from torchkiln.backend.schedules.packing import pack_operands

# A packed row has each element in another cache line, so lookups must be a tiny part of the work.
_WORK_PER_LOOKUP = 250


def pack_and_share(program: LoopProgram) -> None:
    packed = pack_operands(program)
    work = sum((nest.points * nest.depth).estimate() for nest in program.nests)
    readers = readers_of(program.nests)
    redirections: dict[Expr, Expr] = {}
    for part, copy in (_by_element(*pair) for pair in packed.items()):
        source = main_load([part])
        users = readers[source.buffer] if source else []
        lookups = sum((nest.points * nest.depth).estimate() for nest in users)
        if not source or not users or lookups * _WORK_PER_LOOKUP > work:
            continue
        loops = _covering_loops(source)
        if loops and part.free == source.free and all(_looks_up(nest, source.buffer) for nest in users):
            for read in (read for nest in users for read in nest.loads if read.buffer is source.buffer):
                redirections |= _at_address(part, copy, read, loops)
    if redirections:
        rewriter = Rewriter(before=redirections.get)
        program.nests = [nest.rewritten(rewriter) for nest in program.nests]


def _by_element(part: Expr, copy: Expr) -> tuple[Expr, Expr]:
    """For a word of neighbouring elements, any one of them and how to take it out of the packed word."""
    first = part.args[0] if is_op(part, CONCATENATE) else None
    if not isinstance(first, Load) or not all(isinstance(arg, Load) for arg in part.args):
        return part, copy
    position, address = Var(len(part.args)), first.indices[0]
    element = load(first.buffer, address + position.index * (part.args[1].indices[0] - address))
    return element, element_of_word(copy, position.index, 8 * BY_MLIR[first.dtype].size, first.dtype)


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


def _at_address(part: Expr, copy: Expr, read: Load, loops: Sequence[Var]) -> dict[Expr, Expr]:
    """The packed part where its table is read at `read`, and the same value in the packed copy."""
    digits = unflatten(read.indices[0], [var.extent for var in loops])
    rewriter = Rewriter(dict(zip(loops, digits, strict=True)))
    return {rewriter(part): rewriter(copy)}
