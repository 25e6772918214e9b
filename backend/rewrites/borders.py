"""Padding without a copy: a producer writes straight into a buffer that has a border."""

import math
from dataclasses import replace

from torchkiln.backend.loop_ir.buffer import Border, Buffer
from torchkiln.backend.loop_ir.expr import Load, constant, load
from torchkiln.backend.loop_ir.index import ZERO, Index, maximum
from torchkiln.backend.loop_ir.loops import merge
from torchkiln.backend.loop_ir.program import LoopProgram, Nest, Store, loops_over
from torchkiln.backend.rewrites.fusion import axis_loops, inline_where


def share_borders(program: LoopProgram) -> None:
    """Move the border of each padded copy to the buffer that it copies."""
    inline_where(program, _move_border)


def _widen_border(buffer: Buffer, border: Border) -> bool:
    """Grow a buffer's border to cover `border`. False if it has one with another fill value."""
    old = buffer.border or border
    if old.fill != border.fill or math.copysign(1, old.fill) != math.copysign(1, border.fill):
        return False
    buffer.border = Border(
        tuple(map(maximum, old.low, border.low)), tuple(map(maximum, old.high, border.high)), border.fill
    )
    return True


def _move_border(copy: Nest) -> bool:
    loops = axis_loops(copy) if copy.is_elementwise else None
    if loops is None or (border := copy.writes[0].border) is None:
        return False
    read = copy.stores[0].value
    if not isinstance(read, Load) or not read.buffer.is_movable or read.buffer.is_constant:
        return False
    order = copy.writes[0].order
    if order is not None and (
        read.buffer.order not in (None, order) or read.indices != copy.stores[0].place.indices
    ):
        return False
    low, high = [ZERO] * len(read.indices), [ZERO] * len(read.indices)
    for var, before, after in zip(loops, border.low, border.high, strict=True):
        if before == 0 and after == 0:
            continue
        axes = [axis for axis, index in enumerate(read.indices) if var in index.free]
        if (
            not var
            or len(axes) != 1
            or read.indices[axes[0]] != var.index
            or read.buffer.shape[axes[0]] != var.extent
        ):
            return False
        low[axes[0]], high[axes[0]] = before, after
    if not _widen_border(read.buffer, Border(tuple(low), tuple(high), border.fill)):
        return False
    read.buffer.order = order or read.buffer.order
    return True


def _border_nests(buffer: Buffer) -> list[Nest]:
    """Nests that fill the border of a buffer that has been laid out."""
    border = buffer.border
    if border is None:
        return []
    nests = []
    starts, sizes = [-low for low in border.low], list(buffer.stored_shape)
    for axis in buffer.memory_order:
        for start, size in ((-border.low[axis], border.low[axis]), (buffer.shape[axis], border.high[axis])):
            starts[axis], sizes[axis] = start, size
            if size != 0:
                nests.append(_fill(buffer, starts, sizes, axis, border.fill))
        starts[axis], sizes[axis] = ZERO, buffer.shape[axis]
    return nests


def _fill(buffer: Buffer, starts: list[Index], sizes: list[Index], axis: int, fill: float) -> Nest:
    order = buffer.memory_order
    loops, indices = loops_over(sizes[axis] for axis in order)
    place = tuple(start + indices[order.index(axis)] for axis, start in enumerate(starts))
    nest = Nest(loops, (Store(load(buffer, buffer.address(place)), constant(buffer.dtype, fill)),))
    contiguous = [var for var in loops if var.index in indices[order.index(axis) :]]
    return merge(nest, contiguous) if len(contiguous) > 1 else nest


def fill_borders(program: LoopProgram) -> None:
    """Make the first kernel that writes a buffer fill its border, since the workspace is reused."""
    filled: set[Buffer] = set()
    for kernels in (program.prepare_kernels, program.kernels):
        for position, kernel in enumerate(kernels):
            fills = [
                nest for buffer in kernel.writes if buffer not in filled for nest in _border_nests(buffer)
            ]
            filled.update(kernel.writes)
            kernels[position] = replace(kernel, borders=tuple(fills))
