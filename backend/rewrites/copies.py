"""Lets a call in plain loops work straight on inputs and results, in place of copies of them."""

from dataclasses import replace

from torchkiln.backend.loop_ir.buffer import Buffer, Role
from torchkiln.backend.loop_ir.expr import Expr, Load, Rewriter, load
from torchkiln.backend.loop_ir.index import flatten, unflatten
from torchkiln.backend.loop_ir.program import LoopProgram, Nest, writers_of

_GIVEN = (Role.INPUT, Role.WEIGHT, Role.LITERAL)


def forward_copies(program: LoopProgram) -> None:
    if not any(nest.call for nest in program.nests):
        return
    writers = writers_of(program.nests)
    successors: dict[Buffer, Buffer] = {}
    kept = []
    for nest in program.nests:
        source = _copied(nest)
        copy = nest.writes[0] if source and len(writers[nest.writes[0]]) == 1 else None
        if source and copy and _is_operand(copy) and (source.pinned or source.role in _GIVEN):
            successors[copy] = source
        elif (
            source and copy and copy.role is Role.RESULT and _is_operand(source) and source not in successors
        ):
            successors[source] = copy
        else:
            kept.append(nest)

    def final(buffer: Buffer) -> Buffer:
        return final(successors[buffer]) if buffer in successors else buffer

    def moved(place: Load) -> Load:
        if (buffer := final(place.buffer)) is place.buffer:
            return place
        return load(buffer, *unflatten(flatten(place.indices, place.buffer.shape), buffer.shape))

    def redirect(expr: Expr) -> Expr:
        return moved(expr) if isinstance(expr, Load) else expr

    def updated(nest: Nest) -> Nest:
        if successors.keys().isdisjoint(nest.reads + nest.writes):
            return nest
        nest = nest.rewritten(Rewriter(after=redirect))
        if call := nest.call:
            call = replace(call, reads=tuple(map(final, call.reads)), writes=tuple(map(final, call.writes)))
        return replace(nest, stores=tuple(replace(s, place=moved(s.place)) for s in nest.stores), call=call)

    program.nests = list(map(updated, kept))
    for node, value in program.node_values.items():
        program.node_values[node] = replace(value, place=Rewriter(after=redirect)(value.place))


def _is_operand(buffer: Buffer) -> bool:
    return buffer.pinned and buffer.role is Role.TEMPORARY


def _copied(nest: Nest) -> Buffer | None:
    """The buffer that a nest copies whole, with its elements in the same order."""
    if not nest.is_elementwise or not isinstance(read := nest.stores[0].value, Load):
        return None
    place = nest.stores[0].place
    if read.buffer.border or not read.buffer.elements == place.buffer.elements == nest.points:
        return None
    is_same = flatten(read.indices, read.buffer.shape) == flatten(place.indices, place.buffer.shape)
    return read.buffer if is_same else None
