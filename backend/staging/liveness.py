"""Liveness of registers, which tells when a tensor may be changed in place."""

from dataclasses import replace

from torchkiln.backend.runtime.control import (
    ControlStep,
    ControlSteps,
    For,
    If,
    MakeWritable,
    Move,
    RunStage,
    While,
    tensors_of,
)

Live = frozenset[int]


def with_liveness(steps: ControlSteps, live: Live) -> tuple[ControlSteps, Live]:
    """Record in each MakeWritable the registers that are live after it.

    `live` are those read after the steps. Also returns those that are live before the first step.
    """
    annotated: list[ControlStep] = []
    for step in reversed(steps):
        new_step, live = _step(step, live)
        annotated.append(new_step)
    return tuple(reversed(annotated)), live


def _step(step: ControlStep, live: Live) -> tuple[ControlStep, Live]:
    match step:
        case RunStage():
            return step, live.difference(step.results).union(step.inputs, step.updated)
        case Move():
            return step, live.difference(step.targets).union(step.sources)
        case MakeWritable():
            live_after = live - {step.target}
            return replace(step, rivals=tuple(sorted(live_after))), live_after | {step.source}
        case If():
            (body, first), (otherwise, second) = (
                with_liveness(step.body, live),
                with_liveness(step.otherwise, live),
            )
            return If(step.condition, body, otherwise), first | second | {step.condition}
        case While() | For():
            live = live.union(tensors_of(step), with_liveness(step.body, Live())[1])
            return replace(step, body=with_liveness(step.body, live)[0]), live
    return step, live | {step.source}
