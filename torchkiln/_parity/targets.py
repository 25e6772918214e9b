"""Judges each target of a build, or of an existing artifact."""

import functools
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import replace

from torchkiln._artifact.loading import Artifact
from torchkiln._build import Build
from torchkiln._inputs.datasets import Sample
from torchkiln._inputs.generated import variations
from torchkiln._parity.artifacts import BoundArtifact
from torchkiln._parity.budget import with_mean_error
from torchkiln._parity.check import ParityChecker, with_trials
from torchkiln._parity.judge import Tolerance
from torchkiln._schemas.options import RunOptions
from torchkiln._schemas.report import SEVERITY, Parity, TargetParity, Trial
from torchkiln._versions import Versions
from torchkiln.backend.runtime.cpu import LEVELS, missing_features
from torchkiln.backend.runtime.executable import Executable
from torchkiln.backend.target import target_name
from torchkiln.frontend.loading.model import Model
from torchkiln.frontend.program.structure import Call


class Targets:
    """The code under test. `best` is for the target that this processor would choose."""

    def __init__(
        self,
        model: Model,
        build: Build,
        threads: int,
        tolerance: Tolerance | None,
        artifact: Artifact | None,
        max_error: float | None = None,
    ) -> None:
        if artifact:
            self._levels = artifact.levels
            runnable = [level for level in self._levels if not missing_features(level)]
            code = {
                level: _stored(artifact, level, build, threads) for level in runnable or self._levels[-1:]
            }
        else:
            native = [build.executable] if isinstance(build.executable, Executable) else []
            code = {each.target_code.manifest.level: Versions(build, threads) for each in native}
            for sibling in (sibling for each in native for sibling in each.siblings):
                level = sibling.target_code.manifest.level
                code[level] = Versions(_for_target(build, sibling, target_name(level)), threads)
            self._levels = [level for level in reversed(LEVELS) if level in code]
        self._best_level = next(iter(code), "")
        self.best = code.pop(self._best_level) if code else Versions(build, threads)
        self._others = {
            level: ParityChecker(model, versions, tolerance, max_error) for level, versions in code.items()
        }
        self._failed_samples: dict[str, Trial] = {}
        self._errors: dict[str, list[float]] = {level: [] for level in code}

    def checking(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """The same samples, each judged on the other targets as it passes: a dataset is read only once."""
        for sample in samples:
            yield sample
            for level, checker in self._others.items():
                if (trial := checker.unbounded().trial(sample.name, sample.call)).verdict == "fail":
                    self._failed_samples.setdefault(level, trial)
                elif checker.judges_by_error and trial.relative_error is not None:
                    self._errors[level].append(trial.relative_error)

    def combined(self, parity: Parity, call: Call, options: RunOptions) -> Parity:
        """Add the other targets to the `parity` of the best. The worst verdict decides."""
        judged = {self._best_level: parity} | {
            each: self._judge(each, call, options) for each in self._others
        }
        rows = [_row(level, judged.get(level)) for level in self._levels]
        level, worst = max(judged.items(), key=lambda item: SEVERITY[item[1].verdict])
        reason = worst.reason if worst is parity else f"On the target {target_name(level)}: {worst.reason}"
        if unchecked := [row.target for row in rows if row.verdict == "unchecked"]:
            reason += f" Not checked, since this processor cannot run it: {', '.join(unchecked)}."
        return worst.model_copy(update={"targets": rows, "reason": reason})

    def _judge(self, level: str, call: Call, options: RunOptions) -> Parity:
        checker = self._others[level]
        trials = (checker.trial(name, variation) for name, variation in variations(call, options))
        errors = self._errors[level]
        parity = with_trials((checker.unbounded() if errors else checker).check(call), trials)
        if errors:
            parity = with_mean_error(parity, statistics.fmean(errors), len(errors), checker.max_error)
        if parity.verdict == "fail" or not (failed := self._failed_samples.get(level)):
            return parity
        reason = f"{failed.name} fails. {failed.reason}"
        return parity.model_copy(update={"verdict": "fail", "reason": reason, "failed_sample": failed})


def _stored(artifact: Artifact, level: str, build: Build, threads: int) -> Versions:
    bind = functools.partial(BoundArtifact, artifact, artifact.load_versions(level, threads))
    return Versions(build, threads, bind=bind)


def _for_target(build: Build, executable: Executable, target: str) -> Build:
    options = replace(build.options, target=target)
    source = build.source and replace(build.source, options=options)
    return replace(build, executable=executable, options=options, source=source)


def _row(level: str, parity: Parity | None) -> TargetParity:
    """Where the processor lacks the level, `parity` is a stand-in's, whose failure is the target's too."""
    name, missing = target_name(level), missing_features(level)
    if parity and (not missing or parity.verdict == "fail"):
        return TargetParity(target=name, verdict=parity.verdict, reason=parity.reason)
    return TargetParity(
        target=name, verdict="unchecked", reason=f"This processor lacks {', '.join(missing)}."
    )
