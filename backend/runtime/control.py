"""The order in which a staged program runs its stages. Values pass between steps in numbered registers.

A register holds a tensor, or a size. A scalar is a 0-d tensor. The program's inputs fill the first registers.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

Registers: TypeAlias = tuple[int, ...]
# No memory is this large, and sums of such sizes cannot overflow.
LARGEST_SIZE = 1 << 48


@dataclass(frozen=True)
class RunStage:
    """Calls a stage. `weights` numbers the program's weights that it takes.

    The results that are `updated` are in their registers already, and the stage changes them in place.
    """

    stage: int
    weights: tuple[int, ...]
    inputs: Registers
    sizes: Registers
    results: Registers
    updated: Registers = ()
    kind: Literal["run"] = "run"


@dataclass(frozen=True)
class Measure:
    """Reads a size: a tensor's extent along `axis` or, with no axis, the integer that it holds."""

    source: int
    axis: int | None
    size: int
    kind: Literal["measure"] = "measure"


@dataclass(frozen=True)
class Move:
    """Assigns registers to others, all at once and without copying any data."""

    sources: Registers
    targets: Registers
    item_bytes: tuple[int, ...]
    kind: Literal["move"] = "move"


@dataclass(frozen=True)
class MakeWritable:
    """Copy on write: makes a tensor safe to change in place.

    It is copied if the caller or a live register holds it. The stored format calls the live registers
    `rivals`.
    """

    source: int
    target: int
    item_bytes: int
    rivals: Registers = ()
    kind: Literal["own"] = "own"


@dataclass(frozen=True)
class If:
    condition: int
    body: ControlSteps
    otherwise: ControlSteps
    kind: Literal["if"] = "if"


@dataclass(frozen=True)
class While:
    """A while loop. One that `keeps_shapes` holds no branch or loop, and has the same shapes at each step."""

    condition: int
    body: ControlSteps
    keeps_shapes: bool = False
    kind: Literal["while"] = "while"


@dataclass(frozen=True)
class For:
    """A counted loop. `times` holds an integer, and the size `counter` runs from 0 up to it."""

    times: int
    counter: int
    body: ControlSteps
    keeps_shapes: bool = False
    kind: Literal["for"] = "for"


ControlStep: TypeAlias = RunStage | Measure | Move | MakeWritable | If | While | For
ControlSteps: TypeAlias = tuple[ControlStep, ...]


@dataclass(frozen=True)
class Control:
    registers: int
    steps: ControlSteps
    results: Registers


def nested(steps: Sequence[ControlStep]) -> Iterator[ControlStep]:
    """Every step, those inside others included."""
    for step in steps:
        yield step
        if isinstance(step, If | While | For):
            yield from nested(step.body)
        if isinstance(step, If):
            yield from nested(step.otherwise)


def tensors_of(step: ControlStep) -> Registers:
    """The registers of the tensors that the step itself reads or writes."""
    match step:
        case RunStage():
            return step.inputs + step.results
        case Move():
            return step.sources + step.targets
        case MakeWritable():
            return step.source, step.target
        case Measure():
            return (step.source,)
        case For():
            return (step.times,)
    return (step.condition,)


def dead_after(control: Control) -> list[list[int]]:
    """For each outermost step, the registers of the tensors that it is the last to use."""
    last_uses = {
        register: position
        for position, step in enumerate(control.steps)
        for inner in nested([step])
        for register in tensors_of(inner)
        if register not in control.results
    }
    return [
        [r for r, last in last_uses.items() if last == position] for position in range(len(control.steps))
    ]


def destinations(steps: Sequence[ControlStep], wanted: dict[int, int]) -> dict[int, int]:
    """For each register that a stage fills once, and is then sure to be returned, the result that it is."""
    found: dict[int, int] = {}
    wanted = dict(wanted)
    for step in reversed(steps):
        if isinstance(step, RunStage):
            found |= {register: wanted[register] for register in step.results if register in wanted}
        elif isinstance(step, If):
            found |= destinations(step.body, wanted) | destinations(step.otherwise, wanted)
        elif isinstance(step, Move):
            moved = zip(step.sources, step.targets, strict=True)
            wanted |= {source: wanted[target] for source, target in moved if target in wanted}
        elif isinstance(step, While | For):
            for register in (r for inner in nested([step]) if isinstance(inner, Move) for r in inner.targets):
                wanted.pop(register, None)
    return found
