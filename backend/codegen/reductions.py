"""Writes a nest whose schedule is a VectorReduction."""

from collections.abc import Sequence

from torchkiln.backend.codegen.arithmetic import compute
from torchkiln.backend.codegen.evaluator import Evaluator, Lane
from torchkiln.backend.codegen.microkernel import Point, at, updates_of, write_stores
from torchkiln.backend.codegen.tasks import ThreadShare, for_each_task
from torchkiln.backend.codegen.writer import SSAValue, Writer
from torchkiln.backend.loop_ir.contraction import combiner_of
from torchkiln.backend.loop_ir.index import ONE, Index, Var, minimum
from torchkiln.backend.loop_ir.program import Nest
from torchkiln.backend.loop_ir.scalar_ops import neutral
from torchkiln.backend.loop_ir.schedule import VectorReduction


def write_vector_reduction(
    evaluator: Evaluator,
    nest: Nest,
    vector_reduction: VectorReduction,
    team: ThreadShare | None,
    outer: Point,
) -> None:
    writer, combiner = evaluator.writer, combiner_of(nest)
    assert combiner is not None
    dtype, panel = combiner.term.dtype, vector_reduction.panel

    def task(digits: list[Index]) -> None:
        point = outer | dict(zip(nest.loops, digits, strict=True))
        partials = [writer.constant(neutral(combiner.op, dtype), dtype, panel.lanes)] * panel.vectors
        result = across_lanes(
            writer, combiner.op, _loops(evaluator, nest, vector_reduction, nest.reduced, point, partials)
        )
        initial = evaluator.value(at(point)(nest.reductions[0].initial))
        write_stores(evaluator, nest, at(point, [compute(writer, combiner.op, dtype, (initial, result))]))

    for_each_task(evaluator, [var.extent for var in nest.loops], team, task)


def _loops(
    evaluator: Evaluator,
    nest: Nest,
    vector_reduction: VectorReduction,
    loops: Sequence[Var],
    point: Point,
    partials: list[SSAValue],
) -> list[SSAValue]:
    var, *inner = loops
    if inner:
        return evaluator.loop(
            var.extent,
            lambda n, values: _loops(evaluator, nest, vector_reduction, inner, point | {var: n}, values),
            partials,
        )
    (update,), lanes, width = updates_of(nest), vector_reduction.panel.lanes, vector_reduction.panel.width
    full = Lane(lanes, Index.of(lanes))

    def step(start: Index, lane: Lane, partial: SSAValue) -> SSAValue:
        result = evaluator.value(at(point | {var: start + lane.index}, [partial], lane)(update))
        return result if lane.is_full else evaluator.writer.select(evaluator.mask(lane), result, partial)

    partials = evaluator.loop(
        var.extent // width,
        lambda n, values: [step(n * width + k * lanes, full, value) for k, value in enumerate(values)],
        partials,
    )
    done, vectors, rest = var.extent // width * width, var.extent % width // lanes, var.extent % lanes
    first = partials[:1]
    if width > lanes:
        first = evaluator.loop(vectors, lambda n, values: [step(done + n * lanes, full, values[0])], first)
    if rest != 0:
        last = Lane(lanes, rest)
        start = var.extent - rest
        first = evaluator.loop(minimum(rest, ONE), lambda _, values: [step(start, last, values[0])], first)
    return first + partials[1:]


def across_lanes(writer: Writer, op: str, partials: list[SSAValue]) -> SSAValue:
    """Combine the vectors in pairs, then the halves of the one that is left."""
    dtype = partials[0].dtype
    while len(partials) > 1:
        partials = [*partials[2:], compute(writer, op, dtype, partials[:2])]
    (vector,) = partials
    while vector.lanes > 1:
        half = vector.lanes // 2
        halves = [writer.shuffle(vector, vector, range(start, start + half)) for start in (0, half)]
        vector = compute(writer, op, dtype, halves)
    return writer.lane(vector, 0)
