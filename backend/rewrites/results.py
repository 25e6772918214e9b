"""Builds a result where the caller will find it, rather than in the workspace."""

from collections.abc import Mapping
from dataclasses import replace

from torchkiln.backend.loop_ir.buffer import Buffer, Role
from torchkiln.backend.loop_ir.expr import Expr, Load, Rewriter, load
from torchkiln.backend.loop_ir.program import COPY, LoopProgram, Nest, sections_of, writers_of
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
    for result in reversed(program.results):  # new values of inputs come last
        source = copied_buffer(writers[result][0]) if len(writers[result]) == 1 else None
        if source is None or source.role is not Role.TEMPORARY or source.border or source.order:
            continue
        if sum(len(nest.stores) for nest in writers[source]) > 1 or source.pinned:
            source.role, source.number = Role.RESULT, result.number
            replaced[result] = source
    program.results = [replaced.get(result, result) for result in program.results]
    program.nests = [nest for nest in program.nests if replaced.keys().isdisjoint(nest.writes)]

    rewriter = _redirecting(replaced)
    for node, value in program.node_values.items():
        program.node_values[node] = replace(value, place=rewriter(value.place))


def _redirecting(replaced: Mapping[Buffer, Buffer]) -> Rewriter:
    def redirected(expr: Expr) -> Expr:
        if isinstance(expr, Load) and expr.buffer in replaced:
            return load(replaced[expr.buffer], *expr.indices)
        return expr

    return Rewriter(after=redirected)


def update_in_place(program: LoopProgram) -> None:
    """Let a result that is an input with some elements changed, such as a cache, share the input's memory.

    The copy then comes before every read of the input, which reads the result instead, and is skipped if
    the caller gives both one address.
    """
    for result in reversed(program.results):
        nests = program.nests
        copy, *changes = [n for n, nest in enumerate(nests) if result in nest.writes] or [0]
        source = copied_buffer(nests[copy]) if changes else None
        if (
            source is None
            or source.role is not Role.INPUT
            or any(r.updates is source for r in program.results)
        ):
            continue
        readers = [n for n, nest in enumerate(nests) if source in nest.reads]
        if readers[-1] >= changes[0] or any(nests[n].call or nests[n].marker for n in readers):
            continue
        if any(nest.marker for nest in nests[readers[0] : changes[-1]]) or sections_of(nests)[copy] % 2:
            continue
        result.updates, rewriter = source, _redirecting({source: result})
        others = [
            nests[n].rewritten(rewriter) if n in readers else nests[n] for n in range(len(nests)) if n != copy
        ]
        others.insert(readers[0], replace(nests[copy], kind=COPY))
        program.nests = others
