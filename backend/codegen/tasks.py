"""Sharing a nest's work among threads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torchkiln.backend.codegen.evaluator import Evaluator
from torchkiln.backend.codegen.writer import SSAValue
from torchkiln.backend.loop_ir.index import Index, product, unflatten


@dataclass(frozen=True)
class ThreadShare:
    thread: SSAValue
    size: SSAValue


def for_each_task(
    evaluator: Evaluator,
    counts: Sequence[Index],
    team: ThreadShare | None,
    body: Callable[[list[Index]], None],
) -> None:
    """Write a loop over this thread's tasks.

    They are consecutive, so a thread mostly reads what it wrote in the kernel before.
    """
    writer, count = evaluator.writer, product(counts)
    limits = None
    if team is not None:
        ends = team.thread, writer.op("arith.addi", team.thread, writer.constant(1))
        first, last = (
            writer.op("arith.ceildivui", writer.op("arith.muli", evaluator.index(count), end), team.size)
            for end in ends
        )
        limits = first, last

    def task(number: Index, _: list[SSAValue]) -> list[SSAValue]:
        digits = unflatten(number, counts)
        body(
            [
                d if d == 0 else evaluator.named(evaluator.index(d), n)
                for d, n in zip(digits, counts, strict=True)
            ]
        )
        return []

    evaluator.loop(count, task, limits=limits)
