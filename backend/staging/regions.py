"""Reads branches and loops into control steps around stages."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

from torch_mlir import ir

from torchkiln._dtypes import BY_MLIR
from torchkiln.backend.loop_ir.expr import Expr, as_index, index_value
from torchkiln.backend.loop_ir.index import ONE, Index, Symbol, maximum
from torchkiln.backend.runtime.control import ControlStep, ControlSteps, For, If, Measure, Move, While
from torchkiln.backend.staging.operations import is_control
from torchkiln.backend.staging.partitioner import Partitioner
from torchkiln.backend.staging.stage import StageBuilder, StagedValue

# A counter with steps this short never outgrows a size.
_LONGEST_STEP = 4096


def read_block(
    partitioner: Partitioner, block: ir.Block, arguments: Sequence[StagedValue] = ()
) -> list[StagedValue]:
    """Read a block, and return the operands of its terminator."""
    partitioner.values.update(zip(block.arguments, arguments, strict=True))
    *operations, end = block.operations
    for op in operations:
        if is_control(op):
            results = _READERS[op.operation.name](partitioner, op, *_staged(partitioner, op.operands))
            partitioner.values.update(zip(op.results, results, strict=True))
        else:
            partitioner.read(op)
    return _staged(partitioner, end.operands)


def _staged(partitioner: Partitioner, values: Iterable[ir.Value]) -> list[StagedValue]:
    return [partitioner.values[value] for value in values]


def _if(partitioner: Partitioner, op: ir.OpView, condition: StagedValue) -> list[StagedValue]:
    def branch(region: ir.Region) -> Callable[[], list[StagedValue]]:
        return lambda: read_block(partitioner, region.blocks[0]) if len(region.blocks) else []

    return _choose(partitioner, condition, len(op.results), *map(branch, op.regions))


def _select(
    partitioner: Partitioner, op: ir.OpView, condition: StagedValue, first: StagedValue, second: StagedValue
) -> list[StagedValue]:
    return _choose(partitioner, condition, 1, lambda: [first], lambda: [second])


def _choose(
    partitioner: Partitioner, condition: StagedValue, count: int, *branches: Callable[[], list[StagedValue]]
) -> list[StagedValue]:
    flag, targets = partitioner.register_of(condition), [next(partitioner.registers) for _ in range(count)]
    bodies, outcomes = [], []
    for branch in branches:
        with partitioner.region() as steps:
            outcomes.append(branch())
            partitioner.add(_move(partitioner, outcomes[-1], targets))
        bodies.append(tuple(steps))
    pairs = zip(*map(_sizes, outcomes), strict=True)
    sizes, unknown = _unify_sizes(partitioner, [(first, second) for first, second in pairs], ())
    results = _in_registers(outcomes[0], targets, sizes)
    partitioner.add(If(flag, bodies[0], bodies[1]), *_measures(partitioner, results, unknown))
    return results


def _while(partitioner: Partitioner, op: ir.OpView, *initial: StagedValue) -> list[StagedValue]:
    """Read an scf.while. Its test is read before the loop and again after the body, whose stage it shares."""
    test, body = (region.blocks[0] for region in op.regions)
    (condition, *results), steps = _repeat(
        partitioner,
        read_block(partitioner, test, initial),
        lambda carried: read_block(partitioner, test, read_block(partitioner, body, carried[1:])),
    )
    partitioner.add(While(partitioner.register_of(condition), steps))
    return results


def _for(
    partitioner: Partitioner,
    op: ir.OpView,
    start: StagedValue,
    stop: StagedValue,
    stride: StagedValue,
    *initial: StagedValue,
) -> list[StagedValue]:
    def integer(formula: Callable[..., Index], *sources: StagedValue) -> StagedValue:
        def rematerialise(stage: StageBuilder) -> Expr:
            scalars = [partitioner.fetch(source, stage) for source in sources]
            return index_value(formula(stage, *(as_index(x) for x in scalars if isinstance(x, Expr))))

        return StagedValue("i64", None, rematerialise=rematerialise, sources=sources)

    counter = partitioner.new_size("step")
    position = integer(lambda stage, a, step: a + step * stage.take_sizes([counter.index])[0], start, stride)
    times = integer(lambda stage, a, b, step: (b - a).ceil_div(maximum(step, ONE)), start, stop, stride)
    register, body = partitioner.register_of(times), op.region.blocks[0]
    results, steps = _repeat(
        partitioner, initial, lambda carried: read_block(partitioner, body, [position, *carried])
    )
    partitioner.add(For(register, partitioner.sizes[counter], steps))
    return results


def _repeat(
    partitioner: Partitioner,
    initial: Sequence[StagedValue],
    advance: Callable[[list[StagedValue]], list[StagedValue]],
) -> tuple[list[StagedValue], ControlSteps]:
    """Read a loop's body to a fixed point, and return the carried values and the body's steps.

    Sizes are first taken to stay as they start. The body is read again if it shows that some do not, or that
    it has to measure data: if its counters are sizes from the start, it may have to do so no more.
    """
    targets = [next(partitioner.registers) for _ in initial]
    candidates = [number for number, staged in enumerate(initial) if partitioner.is_size(staged)]
    partitioner.add(_move(partitioner, initial, targets))
    sizes = _sizes(initial)
    changing: list[Symbol] = []
    counters: list[int] = []
    while True:
        carried, measurements = _in_registers(initial, targets, sizes), partitioner.measurements
        with partitioner.region(repeats=True) as steps:
            for number in counters:
                partitioner.measure(carried[number])
            following = advance(carried)
            partitioner.add(
                _move(partitioner, following, targets), *_measures(partitioner, carried, changing)
            )
        pairs = list(zip(sizes, _sizes(following), strict=True))
        sizes, unknown = _unify_sizes(partitioner, pairs, changing)
        tried = candidates if partitioner.measurements > measurements else []
        found = [n for n in tried if n not in counters and _is_counter(carried[n], following[n])]
        # Sizes that share a symbol are equal from the start, and stay so if they all change alike.
        if len(unknown) == len(changing) and not found:
            partitioner.add(*_measures(partitioner, carried, changing))
            return carried, tuple(steps)
        changing, counters = unknown, counters + found


def _is_counter(before: StagedValue, after: StagedValue) -> bool:
    return any(
        each is before and scale == 1 and 0 <= step <= _LONGEST_STEP for each, scale, step in after.origins()
    )


def _unify_sizes(
    partitioner: Partitioner, pairs: Sequence[tuple[Index, Index]], changing: Sequence[Symbol]
) -> tuple[list[Index], list[Symbol]]:
    """A size for each pair of alternatives, and the new symbols among them: one for each that differs."""
    symbols: dict[Hashable, Symbol] = {}
    for first, second in pairs:
        if (first != second or first.atom in changing) and (first, second) not in symbols:
            symbols[first, second] = partitioner.new_size("size")
    return [symbols[pair].index if pair in symbols else pair[0] for pair in pairs], list(symbols.values())


def _sizes(values: Iterable[StagedValue]) -> list[Index]:
    return [size for staged in values for size in staged.shape or ()]


def _in_registers(
    values: Sequence[StagedValue], registers: Sequence[int], sizes: Sequence[Index]
) -> list[StagedValue]:
    """Values of the same types as these, with `sizes` shared out among them."""
    remaining, results = iter(sizes), []
    for like, register in zip(values, registers, strict=True):
        staged = StagedValue(like.dtype, None, register=register, is_read=like.shape is None)
        results.append(
            staged
            if like.shape is None
            else replace(staged, shape=tuple(next(remaining) for _ in like.shape))
        )
    return results


def _move(partitioner: Partitioner, values: Sequence[StagedValue], targets: Sequence[int]) -> Move:
    item_bytes = tuple(BY_MLIR[staged.dtype].size for staged in values)
    return Move(tuple(map(partitioner.register_of, values)), tuple(targets), item_bytes)


def _measures(
    partitioner: Partitioner, values: Sequence[StagedValue], symbols: Sequence[Symbol]
) -> list[ControlStep]:
    places = {size.atom: (staged, axis) for staged in values for axis, size in enumerate(staged.shape or ())}
    return [
        Measure(partitioner.register_of(places[s][0]), places[s][1], partitioner.sizes[s]) for s in symbols
    ]


_READERS: dict[str, Callable[..., list[StagedValue]]] = {
    "arith.select": _select,
    "scf.for": _for,
    "scf.if": _if,
    "scf.while": _while,
}
