"""Finds out when a tensor may be changed in place."""

from dataclasses import replace

from torchkiln.backend.runtime.control import For, If, Move, Own, RunStage, Step, Steps, While, tensors_of

Live = frozenset[int]


def with_rivals(steps: Steps, live: Live) -> tuple[Steps, Live]:
    """Tell each Own which registers are still to be read. `live` are those read after the steps.

    Also gives those that are read from the first step on.
    """
    told: list[Step] = []
    for step in reversed(steps):
        told_step, live = _step(step, live)
        told.append(told_step)
    return tuple(reversed(told)), live


def _step(step: Step, live: Live) -> tuple[Step, Live]:
    match step:
        case RunStage():
            return step, live.difference(step.results).union(step.inputs, step.updated)
        case Move():
            return step, live.difference(step.targets).union(step.sources)
        case Own():
            rivals = live - {step.target}
            return replace(step, rivals=tuple(sorted(rivals))), rivals | {step.source}
        case If():
            (body, first), (otherwise, second) = (
                with_rivals(step.body, live),
                with_rivals(step.otherwise, live),
            )
            return If(step.condition, body, otherwise), first | second | {step.condition}
        case While() | For():
            live = live.union(tensors_of(step), with_rivals(step.body, Live())[1])
            return replace(step, body=with_rivals(step.body, live)[0]), live
    return step, live | {step.source}
