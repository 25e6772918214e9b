"""Reads branches and loops into control steps around stages."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

from torch_mlir import ir

from torchkiln._dtypes import BY_MLIR
from torchkiln.backend.loop_ir.expr import Expr, as_index, index_value
from torchkiln.backend.loop_ir.index import ONE, Index, Symbol, maximum
from torchkiln.backend.runtime.control import For, If, Measure, Move, Step, Steps, While
from torchkiln.backend.staging.cutter import Cutter
from torchkiln.backend.staging.operations import is_control
from torchkiln.backend.staging.stage import Held, Stage

# A counter with steps this short never outgrows a size.
_LONGEST_STEP = 4096


def read_block(cutter: Cutter, block: ir.Block, arguments: Sequence[Held] = ()) -> list[Held]:
    """Gives the operands of the block's last operation."""
    cutter.values.update(zip(block.arguments, arguments, strict=True))
    *operations, end = block.operations
    for op in operations:
        if is_control(op):
            results = _READERS[op.operation.name](cutter, op, *_held(cutter, op.operands))
            cutter.values.update(zip(op.results, results, strict=True))
        else:
            cutter.read(op)
    return _held(cutter, end.operands)


def _held(cutter: Cutter, values: Iterable[ir.Value]) -> list[Held]:
    return [cutter.values[value] for value in values]


def _if(cutter: Cutter, op: ir.OpView, condition: Held) -> list[Held]:
    def branch(region: ir.Region) -> Callable[[], list[Held]]:
        return lambda: read_block(cutter, region.blocks[0]) if len(region.blocks) else []

    return _choose(cutter, condition, len(op.results), *map(branch, op.regions))


def _select(cutter: Cutter, op: ir.OpView, condition: Held, first: Held, second: Held) -> list[Held]:
    return _choose(cutter, condition, 1, lambda: [first], lambda: [second])


def _choose(cutter: Cutter, condition: Held, count: int, *branches: Callable[[], list[Held]]) -> list[Held]:
    flag, targets = cutter.register_of(condition), [next(cutter.registers) for _ in range(count)]
    bodies, outcomes = [], []
    for branch in branches:
        with cutter.region() as steps:
            outcomes.append(branch())
            cutter.add(_move(cutter, outcomes[-1], targets))
        bodies.append(tuple(steps))
    pairs = zip(*map(_sizes, outcomes), strict=True)
    sizes, unknown = _agreed(cutter, [(first, second) for first, second in pairs], ())
    results = _in_registers(outcomes[0], targets, sizes)
    cutter.add(If(flag, bodies[0], bodies[1]), *_measures(cutter, results, unknown))
    return results


def _while(cutter: Cutter, op: ir.OpView, *initial: Held) -> list[Held]:
    """The test is read twice: before the loop, and after the body, so that the two share a stage."""
    test, body = (region.blocks[0] for region in op.regions)
    (condition, *results), steps = _repeat(
        cutter,
        read_block(cutter, test, initial),
        lambda carried: read_block(cutter, test, read_block(cutter, body, carried[1:])),
    )
    cutter.add(While(cutter.register_of(condition), steps))
    return results


def _for(cutter: Cutter, op: ir.OpView, start: Held, stop: Held, stride: Held, *initial: Held) -> list[Held]:
    def integer(formula: Callable[..., Index], *sources: Held) -> Held:
        def remake(stage: Stage) -> Expr:
            scalars = [cutter.fetch(source, stage) for source in sources]
            return index_value(formula(stage, *(as_index(x) for x in scalars if isinstance(x, Expr))))

        return Held("i64", None, remake=remake, sources=sources)

    counter = cutter.new_size("step")
    position = integer(lambda stage, a, step: a + step * stage.take_sizes([counter.index])[0], start, stride)
    times = integer(lambda stage, a, b, step: (b - a).ceil_div(maximum(step, ONE)), start, stop, stride)
    register, body = cutter.register_of(times), op.region.blocks[0]
    results, steps = _repeat(cutter, initial, lambda carried: read_block(cutter, body, [position, *carried]))
    cutter.add(For(register, cutter.sizes[counter], steps))
    return results


def _repeat(
    cutter: Cutter, initial: Sequence[Held], advance: Callable[[list[Held]], list[Held]]
) -> tuple[list[Held], Steps]:
    """What a loop carries, and its body.

    Sizes are first taken to stay as they start. The body is read again if it shows that some do not, or
    that it has to measure data: if its counters are sizes from the start, it may have to do so no more.
    """
    targets = [next(cutter.registers) for _ in initial]
    candidates = [number for number, held in enumerate(initial) if cutter.is_size(held)]
    cutter.add(_move(cutter, initial, targets))
    sizes = _sizes(initial)
    changing: list[Symbol] = []
    counters: list[int] = []
    while True:
        carried, measurements = _in_registers(initial, targets, sizes), cutter.measurements
        with cutter.region(repeats=True) as steps:
            for number in counters:
                cutter.measure(carried[number])
            following = advance(carried)
            cutter.add(_move(cutter, following, targets), *_measures(cutter, carried, changing))
        pairs = list(zip(sizes, _sizes(following), strict=True))
        sizes, unknown = _agreed(cutter, pairs, changing)
        tried = candidates if cutter.measurements > measurements else []
        found = [n for n in tried if n not in counters and _counts(carried[n], following[n])]
        # Sizes that share a symbol are equal from the start, and stay so if they all change alike.
        if len(unknown) == len(changing) and not found:
            cutter.add(*_measures(cutter, carried, changing))
            return carried, tuple(steps)
        changing, counters = unknown, counters + found


def _counts(before: Held, after: Held) -> bool:
    return any(
        each is before and scale == 1 and 0 <= step <= _LONGEST_STEP for each, scale, step in after.origins()
    )


def _agreed(
    cutter: Cutter, pairs: Sequence[tuple[Index, Index]], changing: Sequence[Symbol]
) -> tuple[list[Index], list[Symbol]]:
    """A size for each pair of alternatives, and the new symbols among them: one for each that differs."""
    symbols: dict[Hashable, Symbol] = {}
    for first, second in pairs:
        if (first != second or first.atom in changing) and (first, second) not in symbols:
            symbols[first, second] = cutter.new_size("size")
    return [symbols[pair].index if pair in symbols else pair[0] for pair in pairs], list(symbols.values())


def _sizes(values: Iterable[Held]) -> list[Index]:
    return [size for held in values for size in held.shape or ()]


def _in_registers(values: Sequence[Held], registers: Sequence[int], sizes: Sequence[Index]) -> list[Held]:
    """Values of the same types as these, with `sizes` shared out among them."""
    remaining, results = iter(sizes), []
    for like, register in zip(values, registers, strict=True):
        held = Held(like.dtype, None, register=register, is_read=like.shape is None)
        results.append(
            held if like.shape is None else replace(held, shape=tuple(next(remaining) for _ in like.shape))
        )
    return results


def _move(cutter: Cutter, values: Sequence[Held], targets: Sequence[int]) -> Move:
    item_bytes = tuple(BY_MLIR[held.dtype].size for held in values)
    return Move(tuple(map(cutter.register_of, values)), tuple(targets), item_bytes)


def _measures(cutter: Cutter, values: Sequence[Held], symbols: Sequence[Symbol]) -> list[Step]:
    places = {size.atom: (held, axis) for held in values for axis, size in enumerate(held.shape or ())}
    return [Measure(cutter.register_of(places[s][0]), places[s][1], cutter.sizes[s]) for s in symbols]


_READERS: dict[str, Callable[..., list[Held]]] = {
    "arith.select": _select,
    "scf.for": _for,
    "scf.if": _if,
    "scf.while": _while,
}
