"""Writes a kernel as a function of its thread, its buffers and the dynamic sizes."""

import functools
from contextlib import nullcontext
from dataclasses import dataclass

from torchkiln.backend.codegen.attention.dispatch import write_attention
from torchkiln.backend.codegen.evaluator import Evaluator, ExternalValues
from torchkiln.backend.codegen.microkernel import SPILL, Point, at
from torchkiln.backend.codegen.reductions import write_vector_reduction
from torchkiln.backend.codegen.tasks import ThreadShare, for_each_task
from torchkiln.backend.codegen.tile_loops import write_tiled
from torchkiln.backend.codegen.writer import POINTER, SSAValue, Writer
from torchkiln.backend.loop_ir.buffer import Buffer
from torchkiln.backend.loop_ir.index import ZERO, Index, Symbol
from torchkiln.backend.loop_ir.program import COPY, Kernel, Nest, RunTimeCheck
from torchkiln.backend.loop_ir.schedule import MOST_TILE_BYTES, Panel, Tiling, VectorReduction

_PLAIN_LOOPS = Tiling(Panel(1, 1))
# Inlined into the entry point, kernels would make one function too long for LLVM to compile quickly.
_ATTRIBUTES = "{llvm.no_inline, llvm.linkage = #llvm.linkage<internal>}"
_STATUS = SSAValue("%status", POINTER)


@dataclass(frozen=True)
class KernelCode:
    """A kernel's function, as the `text` that follows its name.

    Its arguments are the thread, the team's size, the status, `buffers` and `sizes`.
    """

    text: str
    buffers: tuple[Buffer, ...]
    sizes: tuple[Symbol, ...]
    declarations: frozenset[str]


def write_kernel(kernel: Kernel, messages: list[str]) -> KernelCode:
    buffers: dict[Buffer, SSAValue] = {}
    sizes: dict[Symbol, SSAValue] = {}
    steps: dict[Symbol, SSAValue] = {}
    outside = ExternalValues(
        lambda buffer: buffers.setdefault(buffer, SSAValue(f"%buffer{len(buffers)}", POINTER)),
        lambda symbol: steps.get(symbol) or sizes.setdefault(symbol, SSAValue(f"%size{len(sizes)}", "i64")),
    )
    writer = Writer()
    evaluator, team = (
        Evaluator(writer, outside),
        ThreadShare(SSAValue("%thread", "i64"), SSAValue("%threads", "i64")),
    )
    room = writer.constant(MOST_TILE_BYTES)
    writer.line(f"{SPILL} = llvm.alloca {room} x i8 {{alignment = 64 : i64}} : (i64) -> {POINTER}")
    for nest in kernel.borders:
        _write_nest(evaluator, nest, team, {}, messages)
    if chunk := kernel.chunk:

        def write_chunk(digits: list[Index]) -> None:
            for nest in kernel.nests:
                _write_nest(evaluator, nest, None, {chunk: digits[0]}, messages)

        for_each_task(evaluator, [chunk.extent], team, write_chunk)
    elif recurrence := kernel.recurrence:

        def write_step(step: SSAValue, _: list[SSAValue]) -> list[SSAValue]:
            steps[recurrence.step] = step
            for nest in kernel.nests:
                _write_nest(evaluator, nest, team, {}, messages)
                with writer.when(writer.compare("ne", team.size, writer.constant(1))):
                    writer.line(f"llvm.call @barrier({_STATUS}, {team.size}) : ({POINTER}, i64) -> ()")
            return []

        writer.loop(writer.constant(0), evaluator.index(recurrence.count), [], write_step)
    else:
        _write_nest(evaluator, kernel.nests[0], team, {}, messages)
    # Across a barrier, a thread reads what others wrote.
    private = "" if kernel.recurrence else " {llvm.noalias}"
    arguments = [
        f"{team.thread}: i64, {team.size}: i64, {_STATUS}: {POINTER}",
        *(f"{value}: {POINTER}{private}" for value in buffers.values()),
        *(f"{value}: i64" for value in sizes.values()),
    ]
    header = f"({', '.join(arguments)}) attributes {_ATTRIBUTES} {{"
    text = "\n".join([header, *writer.lines, "return", "}"])
    return KernelCode(text, tuple(buffers), tuple(sizes), frozenset(writer.declarations))


def _write_nest(
    evaluator: Evaluator, nest: Nest, team: ThreadShare | None, outer: Point, messages: list[str]
) -> None:
    is_needed = _condition(evaluator, nest)
    with evaluator.writer.when(is_needed) if is_needed else nullcontext():
        if check := nest.check:

            def check_point(digits: list[Index]) -> None:
                write_check(evaluator, check, dict(zip(nest.loops, digits, strict=True)), _STATUS, messages)

            for_each_task(evaluator, [var.extent for var in nest.loops], team, check_point)
        elif nest.attention:
            write_attention(evaluator, nest, team)
        elif isinstance(nest.schedule, VectorReduction):
            write_vector_reduction(evaluator, nest, nest.schedule, team, outer)
        else:
            write_tiled(evaluator, nest, nest.schedule or _PLAIN_LOOPS, team, outer)


def _condition(evaluator: Evaluator, nest: Nest) -> SSAValue | None:
    """What must hold for the nest to run, if it does not always."""
    writer = evaluator.writer
    if nest.kind == COPY:
        source, result = (evaluator.pointer(buffer, ZERO) for buffer in nest.reads + nest.writes)
        return writer.pure(f'llvm.icmp "ne" {source}, {result} : {POINTER}', "i1")
    conditions = [evaluator.value(nest.condition)] if nest.condition else []
    if any(buffer.updates for buffer in nest.writes):
        # After a failed check the positions are made up, and this may be the caller's own tensor.
        conditions.append(writer.compare("eq", writer.load(_STATUS, "i64"), writer.constant(0)))
    return functools.reduce(functools.partial(writer.op, "arith.andi"), conditions) if conditions else None


def write_check(
    evaluator: Evaluator, check: RunTimeCheck, point: Point, status: SSAValue, messages: list[str]
) -> None:
    """Record the first failure, with its values."""
    writer, bound = evaluator.writer, at(point)
    messages.append(check.message)
    with writer.when(writer.compare("eq", evaluator.value(bound(check.condition)), writer.constant(0, "i1"))):  # noqa: SIM117
        with writer.when(writer.compare("eq", writer.load(status, "i64"), writer.constant(0))):
            words = [
                writer.constant(len(messages)),
                *(evaluator.value(bound(value)) for value in check.values),
            ]
            for number, word in enumerate(words):
                writer.store(word, writer.offset(status, number, "i64"))
