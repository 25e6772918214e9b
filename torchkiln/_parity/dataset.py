"""Check parity on every sample of a dataset, and summarise the errors."""

import array
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch

from torchkiln._errors import TorchKilnError
from torchkiln._inputs.datasets import Sample, naming
from torchkiln._inputs.snapshots import copy_call
from torchkiln._parity.budget import with_mean_error
from torchkiln._parity.check import CallResult, ParityChecker, as_trial, raised_trial
from torchkiln._parity.relative_error import distance, float_outputs
from torchkiln._parity.summary import log_histogram
from torchkiln._parity.values import input_infos
from torchkiln._schemas.report import (
    SEVERITY,
    CosineSimilarity,
    DatasetParity,
    Parity,
    RelativeError,
    SampleParity,
    Trial,
    Verdict,
)
from torchkiln.frontend.program.program import Program

WORST_SAMPLES = 5
MAX_NOTES = 10

OnProgress = Callable[[int, int | None], None]


@dataclass(frozen=True)
class JudgedSample:
    sample: Sample
    program: Program
    trial: Trial
    report: SampleParity


@dataclass(frozen=True)
class DatasetResult:
    """`worst` holds the samples of `report.worst`."""

    report: DatasetParity
    worst: list[JudgedSample]
    notes: list[str]
    is_judged_by_mean: bool = False  # There is a budget or a lower precision, and no sample fails outright.
    max_error: float | None = None

    def applied_to(self, parity: Parity) -> Parity:
        """A failed sample fails the verdict. As with trials, an inconclusive one does not change it."""
        report, worst = self.report, self.worst[0].trial
        if self.is_judged_by_mean:
            judged = with_mean_error(parity, report.relative_error.mean, report.samples, self.max_error)
            return judged.model_copy(update={"failed_sample": worst}) if report.failed else judged
        if not report.failed:
            passed = f"{report.samples - report.inconclusive:,} of {report.samples:,} samples pass"
            rest = ", and the others are inconclusive" * bool(report.inconclusive)
            update = {"reason": f"{parity.reason} {passed}{rest}."}
            if report.inconclusive == report.samples and parity.verdict == "pass":
                update = {"verdict": "inconclusive", "reason": f"No sample can be judged. {worst.reason}"}
            return parity.model_copy(update=update)
        finding = f"{report.failed:,} of {report.samples:,} samples fail"
        reason = f"{finding}. The worst is {worst.name}: {worst.reason}"
        if parity.verdict == "fail":
            reason = f"{parity.reason} {finding} too."
        return parity.model_copy(update={"verdict": "fail", "reason": reason, "failed_sample": worst})


def check_dataset(
    first: ParityChecker, samples: Iterable[Sample], on_progress: OnProgress = lambda done, total: None
) -> DatasetResult:
    """Of each sample, only two numbers are kept, unless it is among the worst.

    A budget bounds the mean error. Only if that is over it do the samples that are over it fail.
    """
    max_error, first = first.max_error, first.unbounded()
    errors, cosines = array.array("d"), array.array("d")
    verdicts = dict.fromkeys(SEVERITY, 0)
    agreeing = rows = 0
    worst: list[JudgedSample] = []
    notes: dict[str, None] = {}
    for sample in samples:
        with naming(sample.name):
            checker = first.for_call(sample.call)
            eager = checker.run_eager(sample.call)
        try:
            compiled = checker.run_compiled(sample.call)
        except TorchKilnError as error:
            trial, compiled = raised_trial(sample.name, error), CallResult([], [])
        else:
            trial = as_trial(sample.name, checker.judge(sample.call, compiled, eager, summarise=False))
        distances = [distance(*pair) for pair in float_outputs(compiled.outputs, eager.outputs)]
        errors.append(max((error for error, _ in distances), default=0.0))
        if distances:
            cosines.append(min(cosine for _, cosine in distances))
        same = _same_top1(compiled, eager)
        agreeing, rows = agreeing + int(same.sum()), rows + same.numel()
        verdicts[trial.verdict] += 1
        if checker is not first:
            notes["Some samples needed another version of the code, which was compiled for them."] = None
        notes |= dict.fromkeys(sample.notes if len(notes) < MAX_NOTES else ())

        if len(worst) < WORST_SAMPLES or (SEVERITY[trial.verdict], errors[-1]) > _badness(worst[-1]):
            report = SampleParity(
                index=sample.index,
                name=sample.name,
                verdict=cast(Verdict, trial.verdict),  # No sample is skipped.
                reason=trial.reason,
                relative_error=errors[-1],
                inputs=input_infos(checker.program, sample.call),
            )
            # A copy, since a loader may fill the same tensors again.
            kept = Sample(sample.index, copy_call(sample.call), source=sample.source)
            worst = sorted(
                [*worst, JudgedSample(kept, checker.program, trial, report)], key=_badness, reverse=True
            )[:WORST_SAMPLES]
        on_progress(len(errors), sample.total)

    is_judged_by_mean = first.judges_by_error and bool(cosines) and not verdicts["fail"]
    if is_judged_by_mean and max_error is not None and statistics.fmean(errors) > max_error:
        verdicts["fail"] = sum(error > max_error for error in errors)
        worst = [_failed(each) if each.report.relative_error > max_error else each for each in worst]
    summary = DatasetParity(
        samples=len(errors),
        failed=verdicts["fail"],
        inconclusive=verdicts["inconclusive"],
        relative_error=RelativeError(
            mean=statistics.fmean(errors), p99=np.percentile(errors, 99), max=max(errors)
        ),
        histogram=log_histogram(np.asarray(errors)),
        top1_agreement=agreeing / rows if rows else None,
        cosine_similarity=CosineSimilarity(mean=statistics.fmean(cosines), min=min(cosines))
        if cosines
        else None,
        worst=[each.report for each in worst],
    )
    return DatasetResult(summary, worst, list(notes), is_judged_by_mean, max_error)


def _failed(judged: JudgedSample) -> JudgedSample:
    failed = {"verdict": "fail"}
    trial, report = judged.trial.model_copy(update=failed), judged.report.model_copy(update=failed)
    return JudgedSample(judged.sample, judged.program, trial, report)


def _badness(judged: JudgedSample) -> tuple[int, float]:
    return SEVERITY[judged.trial.verdict], judged.report.relative_error


def _same_top1(compiled: CallResult, eager: CallResult) -> torch.Tensor:
    """For each row of the first float output that has scores, whether both sides rank the same one first."""
    for ours, theirs in float_outputs(compiled.outputs, eager.outputs):
        if theirs.is_floating_point() and theirs.dim() and theirs.shape[-1] > 1:
            return theirs.argmax(-1) == (-1 if ours is None else ours.argmax(-1))
    return torch.empty(0)
