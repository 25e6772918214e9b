"""Finds the graph nodes whose values lie in memory after each kernel."""

from torchkiln._dtypes import BY_MLIR
from torchkiln.backend.codegen.memory import WorkspacePlan
from torchkiln.backend.loop_ir.buffer import Role
from torchkiln.backend.loop_ir.expr import Load
from torchkiln.backend.loop_ir.index import ZERO, Index, Var
from torchkiln.backend.loop_ir.program import LoopProgram
from torchkiln.backend.runtime.manifest import Probe


def probes(program: LoopProgram, workspace: WorkspacePlan) -> tuple[Probe, ...]:
    last_writer = {
        buffer: number for number, kernel in enumerate(program.kernels) for buffer in kernel.writes
    }
    found = []
    for node, value in program.node_values.items():
        place = value.place
        if not isinstance(place, Load) or place.buffer not in last_writer:
            continue
        buffer, item = place.buffer, BY_MLIR[place.dtype].size
        address = buffer.address(place.indices) * item + workspace.offsets.get(buffer, ZERO)
        strides = [
            address.stride(index.atom) if isinstance(index.atom, Var) else ZERO for index in value.indices
        ]
        shape, steps = _numbers(list(value.shape)), _numbers(strides)
        if shape is not None and steps is not None and all(isinstance(atom, Var) for atom in address.atoms()):
            result = buffer.number if buffer.role is Role.RESULT else None
            found.append(Probe(node, last_writer[buffer], place.dtype, shape, steps, address.offset, result))
    return tuple(found)


def _numbers(indices: list[Index | None]) -> tuple[int, ...] | None:
    numbers = tuple(index.static for index in indices if index is not None and index.static is not None)
    return numbers if len(numbers) == len(indices) else None
