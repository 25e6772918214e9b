"""Builds a result where the caller will find it, rather than in the workspace."""

from dataclasses import replace

from torchkiln.backend.loop_ir.buffer import Buffer, Role
from torchkiln.backend.loop_ir.expr import Expr, Load, Rewriter, load
from torchkiln.backend.loop_ir.program import LoopProgram, Nest, writers_of
from torchkiln.backend.rewrites.fusion import axis_loops


def copied_buffer(nest: Nest) -> Buffer | None:
    """The buffer that a nest copies whole, each element to its own place."""
    if not nest.is_elementwise or axis_loops(nest) is None:
        return None
    place, read = nest.stores[0].place, nest.stores[0].value
    is_copy = isinstance(read, Load) and (read.indices, read.buffer.shape) == (
        place.indices,
        place.buffer.shape,
    )
    return read.buffer if is_copy and isinstance(read, Load) else None


def assemble_results(program: LoopProgram) -> None:
    """Make a result of the buffer that it copies, if that is put together in steps, as a concatenation is.

    Any other producer is left for fusion, which is free to choose its layout.
    """
    writers = writers_of(program.nests)
    replaced: dict[Buffer, Buffer] = {}
    for result in program.results:
        source = copied_buffer(writers[result][0]) if len(writers[result]) == 1 else None
        if source is None or source.role is not Role.TEMPORARY or source.border or source.order:
            continue
        if len(writers[source]) > 1 or source.pinned:
            source.role, source.number = Role.RESULT, result.number
            replaced[result] = source
    program.results = [replaced.get(result, result) for result in program.results]
    program.nests = [nest for nest in program.nests if replaced.keys().isdisjoint(nest.writes)]

    def redirected(expr: Expr) -> Expr:
        is_moved = isinstance(expr, Load) and expr.buffer in replaced
        return load(replaced[expr.buffer], *expr.indices) if is_moved and isinstance(expr, Load) else expr

    rewriter = Rewriter(after=redirected)
    for node, value in program.node_values.items():
        program.node_values[node] = replace(value, place=rewriter(value.place))
