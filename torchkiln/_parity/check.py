"""Run one call in eager and in compiled code, and judge all its outputs and state."""

import copy
import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from torchkiln._bound import BoundModel
from torchkiln._compiled import CompiledModel
from torchkiln._errors import TorchKilnError
from torchkiln._inputs.snapshots import copy_call, restoring
from torchkiln._parity.budget import judge_by_error
from torchkiln._parity.judge import Tolerance, judge_output
from torchkiln._parity.relative_error import largest_relative_error
from torchkiln._parity.reruns import Reruns
from torchkiln._parity.rounding import RoundingFollower, roundings
from torchkiln._parity.unspecified import TieFollower, unspecified_operations
from torchkiln._parity.values import output_keys
from torchkiln._schemas.report import SEVERITY, OutputParity, Parity, Trial, worst_of
from torchkiln._torch.memory import strided_copy
from torchkiln._versions import Versions
from torchkiln.frontend.loading.model import Model, call_eager
from torchkiln.frontend.program.evaluation import follows_data, leaves, random_operations
from torchkiln.frontend.program.program import Program
from torchkiln.frontend.program.structure import Call

SUMMARISED_OUTPUTS = 32


@dataclass(frozen=True)
class CallResult:
    """The outputs of one call, and its inputs and state (`tensors`) afterwards."""

    outputs: list[torch.Tensor]
    tensors: list[torch.Tensor]
    keys: Sequence[str | None] = ()


def output_name(index: int) -> str:
    return f"output_{index}"


class ParityChecker:
    """Compares a compiled model with eager. It changes neither the model's state nor a call's inputs."""

    def __init__(
        self,
        model: Model,
        compiled: BoundModel | Versions | CompiledModel,
        tolerance: Tolerance | None,
        max_error: float | None = None,
    ) -> None:
        compiled = compiled._versions if isinstance(compiled, CompiledModel) else compiled
        self._model, self._tolerance, self.max_error = model, tolerance, max_error
        self._versions = compiled if isinstance(compiled, Versions) else None
        self.compiled = compiled.first if isinstance(compiled, Versions) else compiled
        self.program = self.compiled.build.program
        self.ties = TieFollower(self.program, self.compiled.build.options, self.compiled.threads)
        self._rounding = RoundingFollower(self.program, self.compiled.build.options, self.compiled.threads)

    @property
    def judges_by_error(self) -> bool:
        """Whether the verdict goes by the relative error of whole outputs, and not by their elements."""
        return self.max_error is not None or (
            self.compiled.build.precision != "exact" and not self._tolerance
        )

    def unbounded(self) -> "ParityChecker":
        """The checker for one call of many, whose mean error is what the budget bounds."""
        checker = copy.copy(self)
        checker.max_error = None if self.max_error is None else math.inf
        return checker

    def for_call(self, call: Call) -> "ParityChecker":
        """The checker of the version of the code that runs this call, which is built if need be."""
        bound = self._versions.bound_for(call.args, call.kwargs)[0] if self._versions else self.compiled
        if bound is self.compiled:
            return self
        return ParityChecker(self._model, bound, self._tolerance, self.max_error)

    def run_eager(self, call: Call) -> CallResult:
        own = copy_call(call)
        inputs = self.program.signature.flatten(own.args, own.kwargs)
        with restoring(self.program.state):
            result = call_eager(self._model, own.args, own.kwargs)
            outputs = leaves(result)
            if self.program.state:  # an output may be a buffer, which is about to be put back
                outputs = [output.clone() for output in outputs]
            state = [weight.read().detach().clone() for weight in self.program.state]
        return CallResult(outputs, [*inputs, *state], output_keys(result))

    def run_compiled(self, call: Call) -> CallResult:
        tensors = self._fresh_tensors(call)
        result = self.compiled.run(tensors)
        return CallResult(leaves(result), tensors, output_keys(result))

    def _fresh_tensors(self, call: Call) -> list[torch.Tensor]:
        inputs = self.program.signature.flatten(call.args, call.kwargs)
        return [strided_copy(tensor) for tensor in (*inputs, *(w.read() for w in self.program.state))]

    def check(self, call: Call) -> Parity:
        """Run both sides and judge them, without the summaries for plots."""
        checker = self.for_call(call)
        eager = checker.run_eager(call)
        return checker.judge(call, checker.run_compiled(call), eager, summarise=False)

    def judge(self, call: Call, compiled: CallResult, eager: CallResult, summarise: bool = True) -> Parity:
        if len(compiled.outputs) != len(eager.outputs):
            counts = (
                f"Eager gives {len(eager.outputs)} outputs, but the compiled model {len(compiled.outputs)}."
            )
            return Parity(verdict="fail", reason=counts, outputs=[])
        before = self._fresh_tensors(call)
        ours = compiled.outputs + compiled.tensors
        reruns = Reruns(self.program, before, eager.outputs + eager.tensors)
        parity = self._judge(ours, reruns, summarise)
        if self.judges_by_error or self.compiled.build.precision != "exact":
            error = largest_relative_error(compiled.outputs, eager.outputs)
            return parity.model_copy(update={"relative_error": error})
        if parity.verdict != "pass" and self._differs_by_rounding(call, ours, reruns):
            return _on_boundaries(parity)
        if parity.verdict == "pass" or not (unspecified := unspecified_operations(self.program)):
            return parity
        if random_operations(self.program) or not reruns.agrees_with_eager():
            return parity
        following = Reruns(self.ties.program_for(before, reruns.graph_results(ours)), before)
        if all(map(_identical, following.expected, reruns.unchanged)):
            return parity
        parity = self._judge(ours, following, summarise)
        note = f"PyTorch allows several results of {unspecified[0]}, so the nearest was taken as eager's."
        return parity.model_copy(update={"reason": f"{parity.reason} {note}"})

    def _differs_by_rounding(self, call: Call, ours: list[torch.Tensor], reruns: Reruns) -> bool:
        """Whether the graph gives each side's results once it quantises as that side did at boundaries."""
        if self._tolerance or not roundings(self.program) or random_operations(self.program):
            return False

        def explains(results: list[torch.Tensor], program: Program) -> bool:
            return self._judge(results, Reruns(program, reruns.tensors), summarise=False).verdict == "pass"

        return explains(ours, self._rounding.as_compiled(self._fresh_tensors(call))) and explains(
            reruns.expected, self._rounding.as_eager(lambda: self.run_eager(call))
        )

    def _judge(self, ours: list[torch.Tensor], reruns: Reruns, summarise: bool) -> Parity:
        theirs, before = reruns.expected, reruns.tensors
        count = len(theirs) - len(before)
        names = [*map(output_name, range(count)), *(spec.name for spec in self.program.signature.inputs)]
        names += [weight.name for weight in self.program.state]
        changed = [
            count + i
            for i, tensor in enumerate(before)
            if i in self.program.signature.mutated or not _identical(tensor, theirs[count + i])
        ]
        compared = [*range(count), *changed]
        has_floats = any(theirs[i].is_floating_point() or theirs[i].is_complex() for i in compared)
        by_error = functools.partial(judge_by_error, max_error=self.max_error, is_beside_floats=has_floats)
        judged = [
            by_error(
                names[i], ours[i], theirs[i], self._tolerance, summarise and position < SUMMARISED_OUTPUTS
            )
            if self.judges_by_error
            else judge_output(
                names[i],
                ours[i],
                theirs[i],
                self._tolerance,
                functools.partial(reruns.exact, i),
                functools.partial(reruns.near_ties, i),
                summarise=summarise and position < SUMMARISED_OUTPUTS,
            )
            for position, i in enumerate(compared)
        ]
        if random := random_operations(self.program):
            reason = f"The model draws random numbers ({random[0]}), so the two sides cannot be compared."
            sizes_vary = follows_data(self.program)
            judged = [
                _as_inconclusive(one, reason)
                if ours[i].dtype == theirs[i].dtype and (sizes_vary or ours[i].shape == theirs[i].shape)
                else one
                for i, one in zip(compared, judged, strict=True)
            ]
        elif (
            self._tolerance is None
            and not self.judges_by_error
            and any(one.verdict == "fail" for one in judged)
            and reruns.took_other_branch(ours)
        ):
            reason = "A branch, loop or mask is decided by a near-tie of floats, which rounding flipped."
            judged = [_as_inconclusive(one, reason) for one in judged]
        return combine(judged[:count], judged[count:])

    def trial(self, name: str, call: Call) -> Trial:
        try:
            checker = self.for_call(call)
            eager = checker.run_eager(call)
        except TorchKilnError as error:
            return Trial(name=name, verdict="skipped", reason=error.message)
        try:
            compiled = checker.run_compiled(call)
        except TorchKilnError as error:
            return raised_trial(name, error)
        return as_trial(name, checker.judge(call, compiled, eager, summarise=False))


def as_trial(name: str, parity: Parity) -> Trial:
    return Trial(
        name=name,
        verdict=parity.verdict,
        reason=parity.reason,
        mismatched=sum(one.mismatched for one in parity.outputs + parity.state),
        max_abs_error=parity.max_abs_error,
        max_rel_error=parity.max_rel_error,
        relative_error=parity.relative_error,
        worst=parity.worst and parity.worst.model_copy(update={"trial": name}),
    )


def raised_trial(name: str, error: TorchKilnError) -> Trial:
    return Trial(
        name=name, verdict="fail", reason=f"Eager runs, but the compiled model raises. {error.message}"
    )


def _on_boundaries(parity: Parity) -> Parity:
    """The verdict becomes a pass. The figures stay those against eager."""

    def passed(one: OutputParity) -> OutputParity:
        reason = (
            f"{one.mismatched:,} of {one.elements:,} elements differ, by up to {one.max_abs_error:.3g}, only "
            "because values on a rounding boundary were quantised to the next integer."
        )
        update = {"verdict": "pass", "mismatched": 0, "reason": reason}
        return one if one.verdict == "pass" else one.model_copy(update=update)

    return combine([*map(passed, parity.outputs)], [*map(passed, parity.state)])


def _as_inconclusive(output: OutputParity, reason: str) -> OutputParity:
    return (
        output.model_copy(update={"verdict": "inconclusive", "reason": reason})
        if output.verdict == "fail"
        else output
    )


def combine(outputs: Sequence[OutputParity], state: Sequence[OutputParity]) -> Parity:
    judged = [*outputs, *state]
    worst = worst_of(judged)
    if worst is None or (
        worst.verdict == "pass" and all(one.elements == one.eager_non_finite.nan for one in judged)
    ):
        return Parity(
            verdict="inconclusive",
            reason="There is nothing to compare: the model returns no elements, or only NaN on both sides.",
            outputs=list(outputs),
            state=list(state),
        )
    reason = worst.reason
    if len(judged) > 1:
        alike = sum(one.verdict == worst.verdict for one in judged)
        outcome = {"pass": "match eager", "fail": "fail", "inconclusive": "cannot be judged"}[worst.verdict]
        reason = f"{alike} of {len(judged)} results {outcome}. The worst is {worst.name}: {reason}"
    return Parity(
        verdict=worst.verdict,
        reason=reason,
        max_abs_error=max((one.max_abs_error for one in outputs), default=0.0),
        max_rel_error=max((one.max_rel_error for one in outputs), default=0.0),
        outputs=list(outputs),
        state=list(state),
    )


def with_trials(parity: Parity, trials: Iterable[Trial]) -> Parity:
    """Add the trials to a verdict. A failed trial fails it, and an inconclusive one does not change it."""
    tried = list(trials)
    if not tried:
        return parity
    worst = max(tried, key=lambda trial: (SEVERITY[trial.verdict], trial.max_rel_error))
    update: dict[str, object] = {"trials": tried, "worst_trial": worst.name}
    if worst.verdict == "fail" and parity.verdict != "fail":
        update |= {"verdict": "fail", "reason": f"The trial {worst.name!r} fails. {worst.reason}"}
    return parity.model_copy(update=update)


def _identical(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and bool(((first == second) | (first.isnan() & second.isnan())).all())
