"""Reads the entry function, one operation at a time."""

from torch_mlir import ir

from torchkiln.backend import mlir
from torchkiln.backend.from_linalg.generic import read_generic, read_scalar_or_element
from torchkiln.backend.from_linalg.outline import outline
from torchkiln.backend.from_linalg.recurrence import is_recurrence, read_recurrence
from torchkiln.backend.from_linalg.state import Reading
from torchkiln.backend.from_linalg.tensors import TENSOR_READERS
from torchkiln.backend.from_linalg.values import NotANest, Unplannable, View
from torchkiln.backend.loop_ir.buffer import Buffer, Role
from torchkiln.backend.loop_ir.expr import Constant, constant, loads
from torchkiln.backend.loop_ir.index import Index, Symbol
from torchkiln.backend.loop_ir.program import LoopProgram, Nest, NodeValue, RunTimeCheck, loops_over
from torchkiln.backend.runtime.manifest import EntrySignature
from torchkiln.backend.target import Target


def read_function(function: ir.OpView, signature: EntrySignature, target: Target) -> Reading:
    """Read a function of one block, and leave it as it is."""
    reading = start_reading(target, function.context)
    buffers = argument_buffers(reading.program, signature)
    reading.views.update(zip(function.arguments, map(View.of, buffers), strict=True))
    *operations, end = function.entry_block.operations
    for op in operations:
        read_operation(reading, op)
    for value in end.operands:
        add_result(reading, reading.views[value])
    record_node_values(reading)
    return reading


def start_reading(target: Target, context: ir.Context) -> Reading:
    return Reading(LoopProgram(target), mlir.parse(f"func.func private @{mlir.CHECK}(i1, i64, i64)", context))


def read_operation(reading: Reading, op: ir.OpView) -> None:
    reading.nodes = mlir.node_names(op.location)
    try:
        try:
            _read_as_nests(reading, op)
        except NotANest:
            outline(reading, op)
    except Unplannable as reason:
        raise Unplannable(f"{reason} (at {', '.join(reading.nodes) or op.operation.name})") from None
    if len(reading.nodes) == len(op.results) == 1 and op.result in reading.views:
        reading.last_views[reading.nodes[0]] = reading.views[op.result]


def add_result(reading: Reading, view: View) -> None:
    results, reading.nodes = reading.program.results, ()
    results.append(reading.copy(view, Buffer(view.dtype, view.shape, Role.RESULT, len(results))))
    reading.last_views |= {
        node: View.of(results[-1]) for node, last in reading.last_views.items() if last is view
    }


def record_node_values(reading: Reading) -> None:
    for node, view in reading.last_views.items():
        _, indices = loops_over(view.shape)
        reading.program.node_values[node] = NodeValue(view.shape, indices, view.at(indices))


def argument_buffers(program: LoopProgram, signature: EntrySignature) -> list[Buffer]:
    buffers = [
        Buffer(spec.dtype, tuple(Index.of(size or 0) for size in spec.shape), Role.WEIGHT, number, fixed=True)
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


def _read_as_nests(reading: Reading, op: ir.OpView) -> None:
    name = op.operation.name
    if name == "linalg.generic":
        reading.views.update(zip(op.results, read_generic(reading, op), strict=True))
    elif is_recurrence(op):
        read_recurrence(reading, op, _read_as_nests)
    elif mlir.is_check(op):
        _read_check(reading, op)
    elif name in TENSOR_READERS and isinstance(op.result.type, ir.RankedTensorType):
        reading.views[op.result] = TENSOR_READERS[name](reading, op)
    else:
        value = read_scalar_or_element(reading, op, reading.scalars)
        reading.scalars[op.result] = value


def _read_check(reading: Reading, op: ir.OpView) -> None:
    condition, *values = (reading.scalars[operand] for operand in op.operands)
    first, second = values or [constant("i64", 0)] * 2
    check = RunTimeCheck(condition, (first, second), mlir.check_message(op))
    if isinstance(condition, Constant) and condition.value:
        return
    if not loads((condition, first, second)):
        reading.program.size_checks.append(check)
    elif values:
        reading.add(Nest((), check=check, nodes=reading.nodes))
    else:
        raise Unplannable("an assertion on data that must stop the call at once")
