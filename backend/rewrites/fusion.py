"""Fusion of views and elementwise nests into their readers, and of epilogues into their reductions."""

from collections.abc import Callable
from dataclasses import replace

from torchkiln.backend.loop_ir.buffer import Buffer
from torchkiln.backend.loop_ir.expr import Constant, Expr, Load, Rewriter, is_op, loads, walk
from torchkiln.backend.loop_ir.index import ONE, Index, Var, flatten, product, total, unflatten
from torchkiln.backend.loop_ir.loops import digits, split_divisions
from torchkiln.backend.loop_ir.program import LoopProgram, Nest, readers_of, sections_of, writers_of

# Past this many operations a fused body costs more to compile than it saves.
_LARGEST_BODY = 160


def axis_loops(nest: Nest) -> list[Var | None] | None:
    """The loop along each axis of the buffer, if the nest does no more than visit each element once."""
    if len(nest.stores) != 1 or nest.stores[0].guard:
        return None
    place = nest.stores[0].place
    found: list[Var | None] = []
    for index, size in zip(place.indices, place.buffer.shape, strict=True):
        if isinstance(index.atom, Var) and index.atom.extent == size:
            found.append(index.atom)
        elif index == 0 and size == 1:
            found.append(None)
        else:
            return None
    return found


def _element_of(producer: Nest, read: Load) -> Expr:
    """What an elementwise nest would have stored at the place that `read` names."""
    pairs = zip(axis_loops(producer) or (), read.indices, strict=True)
    return Rewriter({var: index for var, index in pairs if var})(producer.stores[0].value)


def _inliner(producers: dict[Buffer, Nest]) -> Rewriter:
    def inline(expr: Expr) -> Expr:
        return (
            _element_of(producers[expr.buffer], expr)
            if isinstance(expr, Load) and expr.buffer in producers
            else expr
        )

    return Rewriter(after=inline)


def inline_where(program: LoopProgram, should_inline: Callable[[Nest], bool]) -> None:
    """Inline each nest that `should_inline` accepts into all of its readers, first to last."""
    inlined: dict[Buffer, Nest] = {}
    kept = []
    for original in program.nests:
        nest = (
            original.rewritten(_inliner(inlined)) if any(b in inlined for b in original.reads) else original
        )
        if should_inline(nest):
            inlined[nest.writes[0]] = nest
        else:
            kept.append(nest)
    program.nests = kept
    inline = _inliner(inlined)
    for node, value in program.node_values.items():
        program.node_values[node] = replace(value, place=inline(value.place))


def _can_inline(nest: Nest, writers: dict[Buffer, list[Nest]]) -> bool:
    if axis_loops(nest) is None:
        return False
    buffer = nest.writes[0]
    return buffer.is_movable and buffer.border is None and len(writers[buffer]) == 1


def fold_views(program: LoopProgram) -> None:
    """Fold transposes, broadcasts, slices and fills into the indices or constants of their readers."""
    writers = writers_of(program.nests)

    def is_view(nest: Nest) -> bool:
        value = nest.stores[0].value if nest.is_elementwise else None
        if value and is_op(value, "arith.extf") and isinstance(value.args[0], Constant):
            value = value.args[0]  # the start of a sum that was widened
        return isinstance(value, Constant | Load) and not value.children and _can_inline(nest, writers)

    inline_where(program, is_view)


def drop_unread(program: LoopProgram) -> None:
    needed: set[Buffer] = set(program.results)
    kept = []
    for nest in reversed(program.nests):
        stores = tuple(store for store in nest.stores if store.place.buffer in needed)
        if (
            stores
            or nest.check
            or nest.marker
            or (nest.call and (not nest.call.cycles or needed & set(nest.writes)))
        ):
            kept.append(nest if len(stores) == len(nest.stores) else replace(nest, stores=stores))
            needed.update(kept[-1].reads, kept[-1].writes)
    program.nests = kept[::-1]


def fuse_elementwise(program: LoopProgram) -> None:
    """Inline each elementwise nest into its only reader.

    It goes last to first, so that a value read twice along one chain has a single reader when its turn comes.
    """
    nests: list[Nest | None] = list(program.nests)
    writers, sections = writers_of(program.nests), sections_of(program.nests)
    readers: dict[Buffer, set[int]] = {}
    for position in reversed(range(len(nests))):
        producer, destination = program.nests[position], position
        if producer.is_elementwise and _can_inline(producer, writers):
            found = readers.get(producer.writes[0], set())
            reader = nests[min(found)] if len(found) == 1 else None
            if reader and sections[min(found)] == sections[position] and _is_worth_inlining(producer, reader):
                destination = min(found)
                inline = _inliner({producer.writes[0]: producer})
                nests[destination] = reader.rewritten(inline, nodes=_joined(producer, reader))
                nests[position] = None
        for buffer in producer.reads:
            readers.setdefault(buffer, set()).add(destination)
    program.nests = [nest for nest in nests if nest]


def _is_worth_inlining(producer: Nest, reader: Nest) -> bool:
    """Whether inlining computes no element twice, and keeps the body small."""
    buffer = producer.writes[0]
    if len(walk(reader.roots + producer.roots)) > _LARGEST_BODY:
        return False
    in_reduction = set(loads(reduction.update for reduction in reader.reductions))
    evaluations = total(
        reader.depth if read in in_reduction else ONE for read in reader.loads if read.buffer is buffer
    )
    return (evaluations * reader.points).estimate() <= producer.points.estimate()


def fuse_epilogues(program: LoopProgram) -> None:
    """Move an elementwise nest into the reduction that it alone reads, once for each element."""
    readers, writers = readers_of(program.nests), writers_of(program.nests)
    nests: list[Nest | None] = list(program.nests)
    roots: dict[Buffer, int] = {}
    for position, nest in enumerate(program.nests):
        if nest.marker:
            roots.clear()
        elif nest.reductions and _can_inline(nest, writers) and len(readers[nest.writes[0]]) == 1:
            roots[nest.writes[0]] = position
        elif nest.is_elementwise:
            fusible = [b for b in nest.reads if b in roots and b.is_constant == nest.writes[0].is_constant]
            for place in sorted((roots[buffer] for buffer in fusible), reverse=True):
                if fused := _with_epilogue(program.nests[place], nest):
                    nests[place], nests[position] = None, fused
                    break
    program.nests = [nest for nest in nests if nest]


def _with_epilogue(root: Nest, epilogue: Nest) -> Nest | None:
    buffer = root.writes[0]

    def positions(nest: Nest) -> list[Index]:
        return [flatten(read.indices, buffer.shape) for read in nest.loads if read.buffer is buffer]

    if len(positions(epilogue)) != 1:
        return None
    epilogue = split_divisions(epilogue, positions)
    (position,) = positions(epilogue)
    found = digits(position, epilogue.loops, product(buffer.shape))
    is_complete = len(found) == len(epilogue.loops) and epilogue.points == root.points
    if not is_complete or position != total(var.index * stride for var, stride in found):
        return None
    stored = flatten(root.stores[0].place.indices, buffer.shape)
    values = unflatten(stored, [var.extent for var, _ in found])
    rewriter = Rewriter(
        {var: value for (var, _), value in zip(found, values, strict=True)},
        before=lambda expr: (
            root.stores[0].value if isinstance(expr, Load) and expr.buffer is buffer else None
        ),
    )
    return replace(root, stores=epilogue.rewritten(rewriter).stores, nodes=_joined(root, epilogue))


def _joined(first: Nest, second: Nest) -> tuple[str, ...]:
    return tuple(dict.fromkeys(first.nodes + second.nodes))
