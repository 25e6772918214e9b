"""A recurrent layer's loop over time, read as nests that are repeated."""

from collections.abc import Callable
from dataclasses import replace

from torch_mlir import ir

from torchkiln.backend.from_linalg.state import ReaderState
from torchkiln.backend.from_linalg.tensors import write_slice
from torchkiln.backend.from_linalg.values import NotANest, Unplannable, View
from torchkiln.backend.loop_ir.buffer import Buffer
from torchkiln.backend.loop_ir.expr import Rewriter, as_index, constant, index_value, load
from torchkiln.backend.loop_ir.index import ZERO, Index, Symbol
from torchkiln.backend.loop_ir.program import Nest, Recurrence, RunTimeCheck


def is_recurrence(op: ir.OpView) -> bool:
    return op.operation.name == "scf.for" and "torchkiln.recurrence" in op.attributes


def read_recurrence(
    state: ReaderState, op: ir.OpView, read: Callable[[ReaderState, ir.OpView], None]
) -> None:
    """Read the loop's body between two markers.

    A sequence is filled in place. Any other carried tensor is double-buffered.
    """
    start, stop, stride = (state.scalars[operand] for operand in op.operands[:3])
    initials = [state.views.get(operand) for operand in op.operands[3:]]
    if (start, stride) != (constant("i64", 0), constant("i64", 1)) or None in initials or state.in_recurrence:
        raise Unplannable("a recurrence that is nested, carries a scalar or does not count up from 0 by 1")
    counter, *arguments = op.region.blocks[0].arguments
    *operations, end = op.region.blocks[0].operations
    step, count = Symbol("step"), state.sizes([ir.ShapedType.get_dynamic_size()], [op.operands[1]])[0]
    sequences: dict[ir.Value, Buffer] = {}
    buffers = []
    for argument, view, following in zip(arguments, filter(None, initials), end.operands, strict=True):
        if _only_fills(argument, following):
            buffer = sequences[following] = state.copy(view, Buffer(view.dtype, view.shape))
        else:
            buffer = Buffer(view.dtype, (Index.of(2), *view.shape))
            _set_copy(state, buffer, ZERO, view)
            state.views[argument] = _copy_of(buffer, step.index)
        buffers.append(buffer)

    marker = Recurrence(step, as_index(stop), tuple(buffers))
    checked = len(state.program.size_checks)
    state.scalars[counter], state.in_recurrence = index_value(step.index), True
    state.add(Nest((), marker=marker))
    try:
        for inner in operations:
            if inner.results and (sequence := sequences.get(inner.results[0])):
                write_slice(state, inner, sequence)
            else:
                read(state, inner)
    except NotANest as reason:
        raise Unplannable(f"{reason} in a recurrence") from None
    for result, buffer, following in zip(op.results, buffers, end.operands, strict=True):
        if following not in sequences:
            _set_copy(state, buffer, step.index + 1, state.views[following])
        state.views[result] = View.of(buffer) if following in sequences else _copy_of(buffer, count)
    state.add(Nest((), marker=marker))
    state.in_recurrence = False
    checks = state.program.size_checks
    checks[checked:] = [_at(check, step, ends) for check in checks[checked:] for ends in (ZERO, count - 1)]


def _only_fills(argument: ir.Value, following: ir.Value) -> bool:
    uses, producer = list(argument.uses), following.owner
    is_insertion = isinstance(following, ir.OpResult) and producer.operation.name == "tensor.insert_slice"
    return is_insertion and producer.operands[1] == argument and len(uses) == len(list(following.uses)) == 1


def _copy_of(buffer: Buffer, step: Index) -> View:
    return View(buffer.dtype, buffer.shape[1:], lambda indices: load(buffer, step % 2, *indices))


def _set_copy(state: ReaderState, buffer: Buffer, step: Index, view: View) -> None:
    shape = tuple(map(state.same_size, buffer.shape[1:], view.shape))
    raised = View(view.dtype, (Index.of(1), *shape), lambda indices: view.at(indices[1:]))
    state.copy(raised, buffer, [step % 2, *[ZERO] * len(shape)])


def _at(check: RunTimeCheck, step: Symbol, value: Index) -> RunTimeCheck:
    """The check at one step. A slice that moves evenly is in bounds throughout if it is so at both ends."""
    rewriter = Rewriter({step: value})
    first, second = map(rewriter, check.values)
    return replace(check, condition=rewriter(check.condition), values=(first, second))
