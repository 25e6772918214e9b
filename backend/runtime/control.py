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
    """Makes a size of a tensor's extent along `axis` or, with no axis, of the integer that it holds."""

    source: int
    axis: int | None
    size: int
    kind: Literal["measure"] = "measure"


@dataclass(frozen=True)
class Move:
    """All at once, and without copying any data."""

    sources: Registers
    targets: Registers
    item_bytes: tuple[int, ...]
    kind: Literal["move"] = "move"


@dataclass(frozen=True)
class Own:
    """Readies a tensor to be changed in place. It is copied if the caller or one of `rivals` holds it."""

    source: int
    target: int
    item_bytes: int
    rivals: Registers = ()
    kind: Literal["own"] = "own"


@dataclass(frozen=True)
class If:
    condition: int
    body: Steps
    otherwise: Steps
    kind: Literal["if"] = "if"


@dataclass(frozen=True)
class While:
    """A loop that `keeps_shapes` holds no branch or loop, and has the same sizes of tensor at each step."""

    condition: int
    body: Steps
    keeps_shapes: bool = False
    kind: Literal["while"] = "while"


@dataclass(frozen=True)
class For:
    """`times` holds an integer, and the size `counter` runs from 0 up to it."""

    times: int
    counter: int
    body: Steps
    keeps_shapes: bool = False
    kind: Literal["for"] = "for"


Step: TypeAlias = RunStage | Measure | Move | Own | If | While | For
Steps: TypeAlias = tuple[Step, ...]


@dataclass(frozen=True)
class Control:
    registers: int
    steps: Steps
    results: Registers


def nested(steps: Sequence[Step]) -> Iterator[Step]:
    """Every step, those inside others included."""
    for step in steps:
        yield step
        if isinstance(step, If | While | For):
            yield from nested(step.body)
        if isinstance(step, If):
            yield from nested(step.otherwise)


def tensors_of(step: Step) -> Registers:
    """The registers of the tensors that the step itself reads or writes."""
    match step:
        case RunStage():
            return step.inputs + step.results
        case Move():
            return step.sources + step.targets
        case Own():
            return step.source, step.target
        case Measure():
            return (step.source,)
        case For():
            return (step.times,)
    return (step.condition,)


def destinations(steps: Sequence[Step], wanted: dict[int, int]) -> dict[int, int]:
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
