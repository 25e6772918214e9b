"""Lets the elementwise readers of a concatenation read its parts, so that it is never stored."""

from collections.abc import Sequence
from dataclasses import dataclass

from torchkiln.backend.loop_ir.buffer import Buffer
from torchkiln.backend.loop_ir.expr import Expr, Load, Rewriter
from torchkiln.backend.loop_ir.index import ZERO, Index, Var
from torchkiln.backend.loop_ir.program import LoopProgram, Nest, readers_of, sections_of, writers_of

_MOST_PARTS = 4
# A reader cut any finer would leave its vectors mostly empty.
_SHORTEST_PART = 8


@dataclass(frozen=True)
class _Part:
    """An elementwise nest that fills a buffer from `start` along one axis. `loops` has each axis's loop."""

    nest: Nest
    loops: tuple[Var | None, ...]
    start: Index


def read_parts(program: LoopProgram) -> None:
    readers, writers = readers_of(program.nests), writers_of(program.nests)
    sections = dict(zip(program.nests, sections_of(program.nests), strict=True))
    replaced: dict[Nest, list[Nest]] = {}
    for buffer, own in list(writers.items()):
        involved = [*own, *readers[buffer]]
        if not (1 < len(own) <= _MOST_PARTS and buffer.is_movable and not buffer.border and readers[buffer]):
            continue
        if len({sections[nest] for nest in involved}) > 1 or not replaced.keys().isdisjoint(involved):
            continue
        is_copied = all(isinstance(nest.stores[0].value, Load) for nest in own if nest.stores)
        if not (found := _parts(buffer, own)) or not (is_copied or len(readers[buffer]) == 1):
            continue
        axis, parts = found
        loops = [_loop_along(reader, buffer, axis, is_copied) for reader in readers[buffer]]
        if None in loops or any(_is_epilogue(reader, readers, writers) for reader in readers[buffer]):
            continue
        replaced |= {nest: [] for nest in own}
        for reader, var in zip(readers[buffer], filter(None, loops), strict=True):
            replaced[reader] = [_reading(reader, var, part, axis) for part in parts]
    program.nests = [new for nest in program.nests for new in replaced.get(nest, [nest])]


def _parts(buffer: Buffer, writers: Sequence[Nest]) -> tuple[int, list[_Part]] | None:
    """The axis along which the writers lie end to end, if they do."""
    if not all(nest.is_elementwise and not nest.condition for nest in writers):
        return None
    axes = [
        axis
        for axis, index in enumerate(writers[-1].stores[0].place.indices)
        if index.atom is None and index != 0
    ]
    if len(axes) != 1:
        return None
    (axis,), end, parts = axes, ZERO, []
    for nest in writers:
        indices = [
            index - end if n == axis else index for n, index in enumerate(nest.stores[0].place.indices)
        ]
        loops = tuple(index.atom if isinstance(index.atom, Var) else None for index in indices)
        for number, (var, index, size) in enumerate(zip(loops, indices, buffer.shape, strict=True)):
            if number != axis and not (var.extent == size if var else index == 0 and size == 1):
                return None
        along = loops[axis]
        if along is None or along.extent.estimate() < _SHORTEST_PART or set(nest.loops) - set(loops):
            return None
        parts.append(_Part(nest, loops, end))
        end += along.extent
    return (axis, parts) if end == buffer.shape[axis] else None


def _loop_along(reader: Nest, buffer: Buffer, axis: int, may_repeat: bool) -> Var | None:
    """The one loop by which an elementwise nest goes along the whole axis."""
    reads = [read for read in reader.loads if read.buffer is buffer]
    if not reader.is_elementwise or reader.is_constant != buffer.is_constant:
        return None
    var = reads[0].indices[axis].atom
    if not (may_repeat or (len(reads) == 1 and reader.points == buffer.elements)):
        return None
    is_whole = isinstance(var, Var) and var.extent == buffer.shape[axis]
    return (
        var if isinstance(var, Var) and is_whole and all(r.indices[axis].atom is var for r in reads) else None
    )


def _is_epilogue(nest: Nest, readers: dict[Buffer, list[Nest]], writers: dict[Buffer, list[Nest]]) -> bool:
    """Whether the nest could join a reduction, which saves more."""
    sums = (b for b in nest.reads if len(readers[b]) == 1 and any(each.reductions for each in writers[b]))
    return any(sum(read.buffer is buffer for read in nest.loads) == 1 for buffer in sums)


def _reading(reader: Nest, var: Var, part: _Part, axis: int) -> Nest:
    own = part.loops[axis]
    assert own is not None
    inner, store = Var(own.extent), part.nest.stores[0]

    def inlined(expr: Expr) -> Expr:
        if not isinstance(expr, Load) or expr.buffer is not store.place.buffer:
            return expr
        values = {loop: index for loop, index in zip(part.loops, expr.indices, strict=True) if loop}
        return Rewriter(values | {own: inner.index})(store.value)

    return reader.rewritten(
        Rewriter({var: part.start + inner.index}, after=inlined),
        loops=tuple(inner if loop is var else loop for loop in reader.loops),
        nodes=tuple(dict.fromkeys(part.nest.nodes + reader.nodes)),
    )
