"""Moves an operation that is no loop nest into a function of its own, to be lowered to plain loops."""

from torch_mlir import ir
from torch_mlir.dialects import arith, bufferization, cf, func, memref, tensor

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
    scalars = [value for value in captured if value in state.scalars]
    tensors = [value for value in captured if value in state.views]
    if len(scalars) + len(tensors) != len(captured):
        raise Unplannable("an operand that is neither a ranked tensor nor a scalar")
    views = [state.views[value] for value in tensors]
    reads = [state.copy(view, Buffer(view.dtype, view.shape, pinned=True)) for view in views]

    name = f"loops_{len(state.outlined.body.operations)}"
    with op.context, op.location:
        _build_function(state.outlined, name, op, scalars, tensors, starts)
    call = PlainCall(name, tuple(state.scalars[value] for value in scalars), tuple(reads), tuple(writes))
    state.add(Nest((), call=call, nodes=state.nodes))
    for result, buffer in zip(op.results, writes, strict=True):
        if mlir.is_tensor(result):
            state.views[result] = View.of(buffer)
        else:
            state.scalars[result] = load(buffer)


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


def _build_function(
    module: ir.Module,
    name: str,
    op: ir.OpView,
    scalars: list[ir.Value],
    tensors: list[ir.Value],
    starts: dict[int, int],
) -> None:
    kinds = [value.type for value in scalars] + [_memref_for(value) for value in (*tensors, *op.results)]
    function = func.FuncOp(name, (kinds, []), ip=ir.InsertionPoint(module.body))
    with ir.InsertionPoint(function.add_entry_block()):
        arguments = iter(function.arguments)
        inside = {value: next(arguments) for value in scalars}
        for value in tensors:
            inside[value] = bufferization.to_tensor(value.type, next(arguments), restrict=True)
        outputs = list(arguments)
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
        func.ReturnOp([])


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
