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
from torchkiln._parity.check import CallResult, ParityChecker, as_trial, raised_trial
from torchkiln._parity.errors import as_real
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

    def applied_to(self, parity: Parity) -> Parity:
        """A failed sample fails the verdict. As with trials, an inconclusive one does not change it."""
        report, worst = self.report, self.worst[0].trial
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
    """Of each sample, only two numbers are kept, unless it is among the worst."""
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
        distances = [_distance(*pair) for pair in _float_outputs(compiled, eager)]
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
    return DatasetResult(summary, worst, list(notes))


def _badness(judged: JudgedSample) -> tuple[int, float]:
    return SEVERITY[judged.trial.verdict], judged.report.relative_error


def _float_outputs(compiled: CallResult, eager: CallResult) -> list[tuple[torch.Tensor | None, torch.Tensor]]:
    """Each of eager's float outputs, after the compiled one if that has the same shape and dtype."""
    pairs = []
    for index, theirs in enumerate(eager.outputs):
        if as_real(theirs).is_floating_point() and theirs.numel():
            ours = compiled.outputs[index] if index < len(compiled.outputs) else None
            fits = ours is not None and (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            pairs.append((ours if fits else None, theirs))
    return pairs


def _distance(compiled: torch.Tensor | None, eager: torch.Tensor) -> tuple[float, float]:
    """The relative L2 error and the cosine similarity. Outputs that cannot be compared give 1 and 0."""
    if compiled is None:
        return 1.0, 0.0
    ours, theirs = (as_real(each.detach()).double().flatten() for each in (compiled, eager))
    finite = ours.isfinite() & theirs.isfinite()
    if not finite.all():
        if not torch.allclose(ours[~finite], theirs[~finite], equal_nan=True):
            return 1.0, 0.0
        ours, theirs = ours[finite], theirs[finite]
    if torch.equal(ours, theirs):
        return 0.0, 1.0
    scale = max(ours.abs().max(), theirs.abs().max())  # so that no square overflows
    ours, theirs = ours / scale, theirs / scale
    if not (ours.norm() and theirs.norm()):
        return 1.0, 0.0
    cosine = (ours / ours.norm()) @ (theirs / theirs.norm())
    return float((ours - theirs).norm() / theirs.norm()), float(cosine.clamp(-1, 1))


def _same_top1(compiled: CallResult, eager: CallResult) -> torch.Tensor:
    """For each row of the first float output that has scores, whether both sides rank the same one first."""
    for ours, theirs in _float_outputs(compiled, eager):
        if theirs.is_floating_point() and theirs.dim() and theirs.shape[-1] > 1:
            return theirs.argmax(-1) == (-1 if ours is None else ours.argmax(-1))
    return torch.empty(0)
