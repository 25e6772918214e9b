"""Moves an operation that is no loop nest into a function of its own, to be lowered to plain loops."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch_mlir import ir
from torch_mlir.dialects import arith, bufferization, cf, func, llvm, memref, tensor

from torchkiln.backend import mlir
from torchkiln.backend.from_linalg.state import ReaderState
from torchkiln.backend.from_linalg.values import Unplannable, View, dtype_of
from torchkiln.backend.loop_ir.buffer import Buffer
from torchkiln.backend.loop_ir.expr import load
from torchkiln.backend.loop_ir.index import Index
from torchkiln.backend.loop_ir.program import Nest, PlainCall

# These start each result from one of their last operands, and may work on it in place.
_UPDATES_LAST_OPERANDS = ("scf.for", "linalg.generic")


def outline(state: ReaderState, op: ir.OpView) -> None:
    if op.operation.name == "func.call":
        raise Unplannable("a call to another function")
    starts = _starting_operands(op)
    writes = [_result_buffer(state, op, number, starts.get(number)) for number in range(len(op.results))]
    captured = mlir.captured(op, skipped=starts.values())
    with op.context, op.location:
        kinds = list(map(_memref_for, op.results))
    with plain_function(state, op, captured, writes, kinds) as (inside, outputs):
        initial = {
            start: bufferization.to_tensor(
                op.operands[start].type, outputs[number], restrict=True, writable=True
            )
            for number, start in starts.items()
        }
        copy = op.operation.clone()
        for position, value in initial.items():
            copy.operands[position] = value
        mlir.rebind(copy, inside)
        for result, output in zip(copy.results, outputs, strict=True):
            _store_result(result, output)
    for result, buffer in zip(op.results, writes, strict=True):
        if mlir.is_tensor(result):
            state.views[result] = View.of(buffer)
        else:
            state.scalars[result] = load(buffer)


@contextmanager
def plain_function(
    state: ReaderState,
    op: ir.OpView,
    captured: Sequence[ir.Value],
    writes: Sequence[Buffer],
    written_types: Sequence[ir.Type],
    cycles: int = 0,
) -> Iterator[tuple[dict[ir.Value, ir.Value], list[ir.Value]]]:
    """Add a call, and build its function within the block.

    This gives what stands there for each captured value, and the other arguments: with `cycles` a part's
    number and the count of parts, and then the memrefs of `writes`.
    """
    if not all(value in state.scalars or value in state.views for value in captured):
        raise Unplannable("an operand that is neither a ranked tensor nor a scalar")
    tensors = [value for value in captured if value in state.views]
    constants = [value for value in captured if value not in tensors and _is_constant(value)]
    scalars = [value for value in captured if value not in tensors + constants]
    views = [state.views[value] for value in tensors]
    reads = tuple(state.copy(view, Buffer(view.dtype, view.shape, pinned=True)) for view in views)
    with op.context, op.location:
        share = [ir.IndexType.get()] * 2 if cycles else []
        kinds = [*share, *(value.type for value in scalars), *map(_memref_for, tensors), *written_types]
        function = func.FuncOp("loops", (kinds, []), ip=ir.InsertionPoint(state.outlined.body))
        with ir.InsertionPoint(function.add_entry_block()):
            arguments = iter(function.arguments)
            others = [next(arguments) for _ in share]
            inside = {value: next(arguments) for value in scalars}
            inside |= {value: value.owner.operation.clone().result for value in constants}
            for value in tensors:
                inside[value] = bufferization.to_tensor(value.type, next(arguments), restrict=True)
            yield inside, [*others, *arguments]
            func.ReturnOp([])
        name = _name_once(state, function)
    shapes = tuple(buffer.shape for buffer in (*reads, *writes))
    call = PlainCall(name, tuple(state.scalars[v] for v in scalars), reads, tuple(writes), shapes, cycles)
    state.add(Nest((), call=call, nodes=state.nodes))


def mark_unaliased(module: ir.Module, names: Sequence[str]) -> None:
    """Tell LLVM that no function writes what it reads through another argument, so that it can vectorise."""
    functions = mlir.functions(module)
    with module.context:
        apart, plain = ir.DictAttr.get({"llvm.noalias": ir.UnitAttr.get()}), ir.DictAttr.get({})
        for function in map(functions.__getitem__, names):
            kinds = function.regions[0].blocks[0].arguments.types
            marks = [apart if isinstance(kind, llvm.PointerType) else plain for kind in kinds]
            function.attributes["arg_attrs"] = ir.ArrayAttr.get(marks)


def _is_constant(value: ir.Value) -> bool:
    return isinstance(value, ir.OpResult) and value.owner.operation.name == "arith.constant"


def _name_once(state: ReaderState, function: func.FuncOp) -> str:
    """Name a new function, or drop it for an equal one, as in a repeated layer."""
    text = function.operation.get_asm(use_local_scope=True, assume_verified=True)
    if text in state.function_names:
        function.erase()
    else:
        state.function_names[text] = f"loops_{len(state.function_names) + 1}"
        function.attributes["sym_name"] = ir.StringAttr.get(state.function_names[text])
    return state.function_names[text]


def _starting_operands(op: ir.OpView) -> dict[int, int]:
    """For each tensor result that has one, the operand that it starts as."""
    if op.operation.name == "tensor.insert":
        return {0: 1}
    keeps_types = op.operation.name == "scf.while" and [v.type for v in op.operands] == list(op.results.types)
    if op.operation.name not in _UPDATES_LAST_OPERANDS and not keeps_types:
        return {}
    first = len(op.operands) - len(op.results)
    return {number: first + number for number, result in enumerate(op.results) if mlir.is_tensor(result)}


def _result_buffer(state: ReaderState, op: ir.OpView, number: int, start: int | None) -> Buffer:
    result = op.results[number]
    if start is not None:
        view = state.views[op.operands[start]]
        return state.copy(view, Buffer(view.dtype, view.shape, pinned=True))
    if mlir.is_tensor(result) and not result.type.has_static_shape:
        raise Unplannable("a size that depends on data")
    shape = tuple(map(Index.of, result.type.shape)) if mlir.is_tensor(result) else ()
    return Buffer(dtype_of(result.type), shape, pinned=True)


def _memref_for(value: ir.Value) -> ir.Type:
    kind = value.type
    return (
        ir.MemRefType.get(kind.shape, kind.element_type)
        if mlir.is_tensor(value)
        else ir.MemRefType.get([], kind)
    )


def _store_result(result: ir.Value, output: ir.Value) -> None:
    if not mlir.is_tensor(result):
        memref.store(result, output, [])
        return
    for axis in filter(result.type.is_dynamic_dim, range(result.type.rank)):
        position = arith.constant(ir.IndexType.get(), axis)
        unchanged = arith.cmpi(
            arith.CmpIPredicate.eq, tensor.dim(result, position), memref.dim(output, position)
        )
        cf.assert_(unchanged, "a loop changed the size of a tensor that it carries")
    bufferization.materialize_in_destination(None, result, output, writable=True)
