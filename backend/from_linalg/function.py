"""Reads the entry function, one operation at a time."""

from torch_mlir import ir

from torchkiln.backend import mlir
from torchkiln.backend.from_linalg.generic import read_generic, read_scalar_or_element
from torchkiln.backend.from_linalg.outline import outline
from torchkiln.backend.from_linalg.recurrence import is_recurrence, read_recurrence
from torchkiln.backend.from_linalg.routines import is_routine, read_routine
from torchkiln.backend.from_linalg.state import ReaderState
from torchkiln.backend.from_linalg.tensors import TENSOR_READERS
from torchkiln.backend.from_linalg.values import NotANest, Unplannable, View
from torchkiln.backend.loop_ir.buffer import Buffer, Role
from torchkiln.backend.loop_ir.expr import Constant, constant, loads
from torchkiln.backend.loop_ir.index import Index, Symbol
from torchkiln.backend.loop_ir.program import LoopProgram, Nest, NodeValue, RunTimeCheck, loops_over
from torchkiln.backend.runtime.manifest import EntrySignature
from torchkiln.backend.target import Target


def read_function(function: ir.OpView, signature: EntrySignature, target: Target) -> ReaderState:
    """Read a function of one block, and leave it as it is."""
    state = new_reader_state(target, function.context)
    buffers = argument_buffers(state.program, signature)
    state.views.update(zip(function.arguments, map(View.of, buffers), strict=True))
    *operations, end = function.entry_block.operations
    for op in operations:
        read_operation(state, op)
    for value in end.operands:
        add_result(state, state.views[value])
    record_node_values(state)
    return state


def new_reader_state(target: Target, context: ir.Context) -> ReaderState:
    return ReaderState(
        LoopProgram(target), mlir.parse(f"func.func private @{mlir.CHECK}(i1, i64, i64)", context)
    )


def read_operation(state: ReaderState, op: ir.OpView) -> None:
    state.nodes = mlir.node_names(op.location)
    try:
        try:
            _read_as_nests(state, op)
        except NotANest:
            outline(state, op)
    except Unplannable as reason:
        raise Unplannable(f"{reason} (at {', '.join(state.nodes) or op.operation.name})") from None
    if len(state.nodes) == len(op.results) == 1 and op.result in state.views:
        state.last_views[state.nodes[0]] = state.views[op.result]


def add_result(state: ReaderState, view: View) -> None:
    results, state.nodes = state.program.results, ()
    results.append(state.copy(view, Buffer(view.dtype, view.shape, Role.RESULT, len(results))))
    state.last_views |= {
        node: View.of(results[-1]) for node, last in state.last_views.items() if last is view
    }


def record_node_values(state: ReaderState) -> None:
    for node, view in state.last_views.items():
        _, indices = loops_over(view.shape)
        state.program.node_values[node] = NodeValue(view.shape, indices, view.at(indices))


def argument_buffers(program: LoopProgram, signature: EntrySignature) -> list[Buffer]:
    buffers = [
        Buffer(
            spec.dtype,
            tuple(Index.of(size or 0) for size in spec.shape),
            Role.WEIGHT,
            number,
            is_constant=True,
        )
        for number, spec in enumerate(signature.weights)
    ]
    symbols: dict[str, Symbol] = {}
    for number, spec in enumerate(signature.inputs):
        shape = []
        for axis, size in enumerate(spec.shape):
            name = (spec.names and spec.names[axis]) or f"input{number}.{axis}"
            if size is None and name not in symbols:
                symbols[name] = Symbol.of_input(name, axis, spec.typical[axis] if spec.typical else 0)
            shape.append(symbols[name].index if size is None else Index.of(size))
        program.input_shapes.append(tuple(shape))
        buffers.append(Buffer(spec.dtype, tuple(shape), Role.INPUT, number))
    program.symbols = list(symbols.values())
    return buffers


def _read_as_nests(state: ReaderState, op: ir.OpView) -> None:
    name = op.operation.name
    if name == "linalg.generic":
        state.views.update(zip(op.results, read_generic(state, op), strict=True))
    elif is_recurrence(op):
        read_recurrence(state, op, _read_as_nests)
    elif is_routine(op):
        read_routine(state, op)
    elif mlir.is_check(op):
        _read_check(state, op)
    elif name in TENSOR_READERS and mlir.is_tensor(op.result):
        state.views[op.result] = TENSOR_READERS[name](state, op)
    else:
        value = read_scalar_or_element(state, op, state.scalars)
        state.scalars[op.result] = value


def _read_check(state: ReaderState, op: ir.OpView) -> None:
    condition, *values = (state.scalars[operand] for operand in op.operands)
    first, second = values or [constant("i64", 0)] * 2
    check = RunTimeCheck(condition, (first, second), mlir.check_message(op))
    if isinstance(condition, Constant) and condition.value:
        return
    if not loads((condition, first, second)):
        state.program.size_checks.append(check)
    elif values:
        state.add(Nest((), check=check, nodes=state.nodes))
    else:
        raise Unplannable("an assertion on data that must stop the call at once")
