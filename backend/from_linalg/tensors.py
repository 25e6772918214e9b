"""Operations of the tensor dialect. Most only change how elements are found."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch_mlir import ir

from torchkiln.backend.from_linalg.state import ReaderState
from torchkiln.backend.from_linalg.values import NotANest, Unplannable, View, dtype_of
from torchkiln.backend.loop_ir.buffer import Border, Buffer, Role
from torchkiln.backend.loop_ir.expr import (
    Constant,
    Expr,
    apply,
    as_index,
    compare,
    constant,
    embedded,
    index_value,
    load,
    loads,
)
from torchkiln.backend.loop_ir.index import ZERO, Index, flatten, product, total, unflatten


def _uniform(value: Expr, shape: tuple[Index, ...]) -> View:
    return View(value.dtype, shape, lambda indices: value)


def _static_shape(op: ir.OpView) -> tuple[Index, ...]:
    return tuple(map(Index.of, op.result.type.shape))


def _literal(state: ReaderState, op: ir.OpView) -> View:
    dtype, shape, elements = dtype_of(op.result.type), _static_shape(op), op.attributes["value"]
    if 0 in shape:
        return _uniform(constant(dtype, 0), shape)
    if isinstance(elements, ir.DenseElementsAttr) and elements.is_splat:
        return _uniform(constant(dtype, elements.get_splat_value().value), shape)
    state.literals.append(elements)
    return View.of(Buffer(dtype, shape, Role.LITERAL, len(state.literals) - 1, is_constant=True))


def _empty(state: ReaderState, op: ir.OpView) -> View:
    return _uniform(constant(dtype_of(op.result.type), 0), state.sizes(op.result.type.shape, op.operands))


def _splat(state: ReaderState, op: ir.OpView) -> View:
    return _uniform(state.scalars[op.input], state.sizes(op.result.type.shape, op.dynamicSizes))


def _from_elements(state: ReaderState, op: ir.OpView) -> View:
    elements, shape = [state.scalars[operand] for operand in op.operands], _static_shape(op)

    def at(indices: Sequence[Index]) -> Expr:
        position = flatten(indices, shape)
        if position.static is not None:
            return elements[position.static]
        chosen = elements[0]
        for number, element in enumerate(elements[1:], 1):
            here = compare("eq", index_value(position), constant("i64", number))
            chosen = apply("arith.select", here, element, chosen)
        return chosen

    return View(dtype_of(op.result.type), shape, at)


def _cast(state: ReaderState, op: ir.OpView) -> View:
    source, kind = state.views[op.source], op.result.type
    shape = [
        size if kind.is_dynamic_dim(axis) else state.same_size(size, Index.of(kind.shape[axis]))
        for axis, size in enumerate(source.shape)
    ]
    return replace(source, shape=tuple(shape))


def _reshaped(state: ReaderState, source: View, shape: tuple[Index, ...]) -> View:
    state.require("eq", product(source.shape), product(shape), "{0} elements cannot be reshaped to {1}")
    # The last axes, where they stay as they are, keep their indices.
    kept = len(
        list(
            itertools.takewhile(
                lambda pair: pair[0] == pair[1], zip(shape[::-1], source.shape[::-1], strict=False)
            )
        )
    )
    own, theirs = len(shape) - kept, len(source.shape) - kept

    def at(indices: Sequence[Index]) -> Expr:
        position = flatten(indices[:own], shape[:own])
        return source.at([*unflatten(position, source.shape[:theirs]), *indices[own:]])

    return View(source.dtype, shape, at)


def _collapse(state: ReaderState, op: ir.OpView) -> View:
    source = state.views[op.src]
    shape = tuple(product(source.shape[axis.value] for axis in group) for group in op.reassociation)
    return _reshaped(state, source, shape)


def _expand(state: ReaderState, op: ir.OpView) -> View:
    return _reshaped(state, state.views[op.src], state.sizes(op.static_output_shape, op.output_shape))


def _reshape(state: ReaderState, op: ir.OpView) -> View:
    listed, kind = state.views[op.shape], op.result.type
    shape = []
    for axis in range(kind.rank):
        size = listed.at([Index.of(axis)]) if kind.is_dynamic_dim(axis) else constant("i64", kind.shape[axis])
        if size.dtype != "i64" or loads([size]):
            raise Unplannable("a size that depends on data")
        shape.append(as_index(size))
    return _reshaped(state, state.views[op.source], tuple(shape))


def _slice_of(state: ReaderState, op: ir.OpView, whole: View) -> tuple[tuple[Index, ...], ...]:
    offsets = state.mixed(op.static_offsets, op.offsets)
    sizes = state.sizes(op.static_sizes, op.sizes)
    steps = state.mixed(op.static_strides, op.strides)
    for offset, size, step, limit in zip(offsets, sizes, steps, whole.shape, strict=True):
        if size != 0 and not loads(embedded((offset, step))):
            state.require("sge", offset, ZERO, "a slice starts at {0}")
            end = offset + (size - 1) * step + 1
            state.require("sge", limit, end, "a slice ends at {1}, past the size {0}")
    return offsets, sizes, steps


def _extract_slice(state: ReaderState, op: ir.OpView) -> View:
    source = state.views[op.source]
    offsets, sizes, steps = _slice_of(state, op, source)

    def at(indices: Sequence[Index]) -> Expr:
        return source.at(
            [start + index * step for start, index, step in zip(offsets, indices, steps, strict=True)]
        )

    # A slice may drop axes of size one.
    wanted, shape = list(op.result.type.shape), []
    for static, size in zip(op.static_sizes, sizes, strict=True):
        if wanted and wanted[0] == static:
            shape.append(size)
            wanted.pop(0)
    piece = View(source.dtype, sizes, at)
    return piece if len(shape) == len(sizes) else _reshaped(state, piece, tuple(shape))


def _insert_slice(state: ReaderState, op: ir.OpView) -> View:
    """Read a tensor.insert_slice. A chain of them, TOSA's concatenation, writes to one buffer."""
    whole, source = state.views[op.dest], op.dest.owner
    buffer = state.assembled.get(op.dest) if len(list(op.dest.uses)) == 1 else None
    if buffer is None or source.operation.parent != op.operation.parent:
        buffer = Buffer(whole.dtype, whole.shape)
        if not isinstance(op.dest, ir.OpResult) or source.operation.name != "tensor.empty":
            state.copy(whole, buffer)
    state.assembled[op.result] = buffer
    return write_slice(state, op, buffer)


def write_slice(state: ReaderState, op: ir.OpView, buffer: Buffer) -> View:
    """Do a tensor.insert_slice in place."""
    offsets, sizes, steps = _slice_of(state, op, View.of(buffer))
    return View.of(state.copy(_reshaped(state, state.views[op.source], sizes), buffer, offsets, steps))


def _concat(state: ReaderState, op: ir.OpView) -> View:
    parts, axis = [state.views[operand] for operand in op.operands], op.dim.value
    shape = list(parts[0].shape)
    for part in parts[1:]:
        shape = [size if n == axis else state.same_size(size, part.shape[n]) for n, size in enumerate(shape)]
    shape[axis] = total(part.shape[axis] for part in parts)
    buffer, offsets = Buffer(parts[0].dtype, tuple(shape)), [ZERO] * len(shape)
    for part in parts:
        state.copy(part, buffer, offsets)
        offsets[axis] += part.shape[axis]
    return View.of(buffer)


def _pad(state: ReaderState, op: ir.OpView) -> View:
    source = state.views[op.source]
    low, high = state.sizes(op.static_low, op.low), state.sizes(op.static_high, op.high)
    shape = tuple(map(total, zip(low, source.shape, high, strict=True)))
    *_, end = op.region.blocks[0].operations
    fill = state.scalars.get(end.operands[0])
    if fill is None:
        raise NotANest("tensor.pad with a value that varies")
    if not isinstance(fill, Constant) or 0 in source.shape:
        return View.of(state.copy(source, state.copy(_uniform(fill, shape), Buffer(fill.dtype, shape)), low))
    buffer = state.copy(source, Buffer(source.dtype, source.shape, border=Border(low, high, fill.value)))
    return View(source.dtype, shape, lambda indices: load(buffer, *map(Index.__sub__, indices, low)))


TENSOR_READERS: dict[str, Callable[[ReaderState, ir.OpView], View]] = {
    "arith.constant": _literal,
    "tensor.cast": _cast,
    "tensor.collapse_shape": _collapse,
    "tensor.concat": _concat,
    "tensor.empty": _empty,
    "tensor.expand_shape": _expand,
    "tensor.extract_slice": _extract_slice,
    "tensor.from_elements": _from_elements,
    "tensor.insert_slice": _insert_slice,
    "tensor.pad": _pad,
    "tensor.reshape": _reshape,
    "tensor.splat": _splat,
}
