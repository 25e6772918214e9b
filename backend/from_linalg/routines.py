"""An `scf.execute_region` marked `torchkiln.routine`, read as a call that works in planned memory.

The region allocates its arrays, copies a tensor into each that is not scratch, runs its loops, and gives
those as tensors. The steps of a loop marked `torchkiln.tasks` are independent, so threads share them.
"""

from torch_mlir import ir
from torch_mlir.dialects import arith

from torchkiln.backend import mlir
from torchkiln.backend.from_linalg.outline import plain_function
from torchkiln.backend.from_linalg.state import ReaderState
from torchkiln.backend.from_linalg.values import View, dtype_of
from torchkiln.backend.loop_ir.buffer import Buffer, Role

_TASKS = "torchkiln.tasks"
_INITIALISES = "bufferization.materialize_in_destination"
_CONVERSIONS = ("bufferization.to_tensor", "memref.cast", "tensor.cast")


def is_routine(op: ir.OpView) -> bool:
    return op.operation.name == "scf.execute_region" and "torchkiln.routine" in op.attributes


def arrays_of(routine: ir.OpView) -> list[ir.OpView]:
    return [op for op in routine.regions[0].blocks[0].operations if op.operation.name == "memref.alloc"]


def read_routine(state: ReaderState, routine: ir.OpView) -> None:
    *operations, end = routine.regions[0].blocks[0].operations
    results = [_origin(value) for value in end.operands]
    # MLIR does away with a loop of one step.
    cycles = next((op.attributes[_TASKS].value for op in operations if _TASKS in op.attributes), 0)
    initials = {
        _origin(op.operands[1]): op.operands[0] for op in operations if op.operation.name == _INITIALISES
    }
    buffers = {}
    for op in arrays_of(routine):
        array, shape = op.result, state.sizes(op.result.type.shape, op.operands)
        role = Role.SCRATCH if cycles and array not in [*initials, *results] else Role.TEMPORARY
        buffers[array] = Buffer(dtype_of(array.type.element_type), shape, role, pinned=True)
    for array, initial in initials.items():
        if not (isinstance(initial, ir.OpResult) and initial.owner.operation.name == "tensor.empty"):
            state.copy(state.views[initial], buffers[array])

    left_out = ("memref.alloc", _INITIALISES, "bufferization.to_tensor", "tensor.cast")
    body = [op for op in operations if op.operation.name not in left_out]
    used = {value for op in body for value in mlir.captured(op)}
    captured = [value for value in mlir.captured(routine) if value in used]
    kinds = [array.type for array in buffers]
    with plain_function(state, routine, captured, [*buffers.values()], kinds, cycles) as (inside, arguments):
        inside |= dict(zip(buffers, arguments[len(arguments) - len(buffers) :], strict=True))
        for op in body:
            copy = op.operation.clone()
            mlir.rebind(copy, inside)
            inside |= dict(zip(op.results, copy.results, strict=True))
            if _TASKS in op.attributes:
                _keep_part(copy, *arguments[:2])
    state.views.update(zip(routine.results, (View.of(buffers[array]) for array in results), strict=True))


def _origin(value: ir.Value) -> ir.Value:
    while value.owner.operation.name in _CONVERSIONS:
        value = value.owner.operands[0]
    return value


def _keep_part(loop: ir.OpView, part: ir.Value, parts: ir.Value) -> None:
    """Cut a loop from 0 down to one of its even parts."""
    count = loop.operands[1]
    with ir.InsertionPoint(loop):
        for position, end in enumerate((part, arith.addi(part, arith.constant(part.type, 1)))):
            loop.operands[position] = arith.ceildivui(arith.muli(count, end), parts)
