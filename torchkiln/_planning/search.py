"""Finds the fastest mix of precisions whose error stays within a budget.

Builds at one precision give each layer's time, and a simulation gives the error that each layer adds. Those
errors add as squares, which predicts the best mix. Only the real code of a mix is trusted, and what it
measures corrects the next prediction.
"""

import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torchkiln._build import Build
from torchkiln._parity.check import ParityChecker
from torchkiln._parity.dataset import OnProgress
from torchkiln._planning.calibration import calibrate
from torchkiln._planning.mixes import Cost, Mix, best_mix, predicted_error, predicted_seconds
from torchkiln._planning.programs import Programs
from torchkiln._planning.simulation import layer_errors
from torchkiln._planning.spool import Spool
from torchkiln._planning.trials import MeasuredError, MeasuredSpeed, measure_error, measure_speed, rows_of
from torchkiln._precision.layers import WeightedLayer
from torchkiln._precision.plans import apply_plan, plan_of
from torchkiln._schemas.precision import Candidate, LayerPrecision, LayerReport, PrecisionPlan
from torchkiln._versions import Versions
from torchkiln.backend.runtime.resources import default_threads
from torchkiln.frontend.program.evaluation import random_operations
from torchkiln.frontend.program.structure import Call

_MOST_MIXES, _EXACT_SAMPLES = 4, 4
# A mix is built only if it should save this share of a call, beyond the best so far.
_LEAST_GAIN = 0.02
# With no more rows than this, a layer's time is that of reading its weight.
_FEW_ROWS = 16
_SIMULATION_S, _SIMULATED_SAMPLES = 8.0, range(2, 17)


@dataclass(frozen=True)
class _Trial:
    name: str
    mix: Mix
    build: Build
    error: MeasuredError
    speed: MeasuredSpeed


def search(
    exact: Build,
    call: Call,
    dataset: Spool,
    calibrated: Sequence[int],
    judged: Sequence[int],
    max_error: float,
    on_progress: OnProgress,
) -> tuple[Build, list[Candidate]]:
    """The best build and all that were tried. `calibrated` and `judged` are places in the dataset."""
    applied = apply_plan(exact.program, PrecisionPlan(precision="auto"))
    exact = replace(exact, plan=applied.plan, layers=applied.layers)
    if obstacle := _obstacle(exact):
        return replace(exact, notes=(*exact.notes, f"{obstacle}, so the build is exact.")), []
    return _Search(exact, call, dataset, calibrated, judged, max_error, on_progress).run()


def _obstacle(exact: Build) -> str:
    program = exact.program
    outputs = program.results[: len(program.results) - len(program.signature.mutated)]
    if not exact.layers:
        return "The model has no layer with a weight"
    if not any(node.meta["val"].is_floating_point() or node.meta["val"].is_complex() for node in outputs):
        return "The model has no float output whose error a budget could bound"
    return "The model draws random numbers, which hide its error" if random_operations(program) else ""


class _Search:
    def __init__(
        self,
        exact: Build,
        call: Call,
        dataset: Spool,
        calibrated: Sequence[int],
        judged: Sequence[int],
        max_error: float,
        on_progress: OnProgress,
    ) -> None:
        assert exact.source
        self._exact, self._source, self._call, self._max_error = exact, exact.source, call, max_error
        self._dataset, self._calibrated, self._judged = dataset, calibrated, judged
        self._threads = exact.options.threads or default_threads()
        self._programs = Programs(exact.source, exact.program)
        self._layers = self._programs.layers
        started = time.perf_counter()
        self._calibration = calibrate(self._programs, dataset, calibrated, on_progress)
        self._eager_s = (time.perf_counter() - started) / len(calibrated)
        self._reference = Versions(exact, self._threads)
        self._seconds: dict[str, dict[LayerPrecision, float]] = {layer.name: {} for layer in self._layers}
        self._errors: dict[tuple[str, LayerPrecision], float] = {}
        self._trials: list[_Trial] = []

    def run(self) -> tuple[Build, list[Candidate]]:
        self._try_uniform("exact")
        self._try_uniform("int8")
        sizes = Counter[bool]()
        for layer in self._layers:
            sizes[rows_of(layer) <= _FEW_ROWS] += math.prod(layer.shape) * (layer.kind != "embedding")
        if sizes[True] > sizes[False]:
            self._try_uniform("int8-weights")
            self._try_uniform("int4-weights")
        if self._best() is self._trials[0] or not all(map(self._is_within_budget, self._trials[:2])):
            self._try_uniform("bfloat16")
        self._try_mixes()
        return self._outcome()

    def _try_uniform(self, precision: LayerPrecision) -> None:
        mix = {layer.name: layer.nearest(precision)[0] for layer in self._layers}
        # Narrowing an embedding saves no time, unless a linear layer shares it.
        mix |= {each.name: "exact" for each in self._layers if each.kind == "embedding" and not each.is_tied}
        if all(trial.mix != mix for trial in self._trials):
            speed = self._try(precision, mix).speed
            for name, each in mix.items():
                self._seconds[name].setdefault(each, speed.shares[name] * self._exact_s / speed.speedup)

    def _try(self, name: str, mix: Mix) -> _Trial:
        # The exact build is given back whatever its error, so a few samples show enough of it.
        build, versions, judged = self._exact, self._reference, self._judged[:_EXACT_SAMPLES]
        if self._trials:
            choices = [self._calibration.choice(layer, mix[layer.name]) for layer in self._layers]
            source = replace(self._source, plan=plan_of("auto", choices))
            build, judged = source.build(self._call, self._exact.program), self._judged
            versions = Versions(build, self._threads)
        speed = measure_speed(self._reference.first, versions.first, self._call, self._layers)
        checker = ParityChecker(self._source.model, versions, None)
        error = measure_error(checker, self._dataset.read(judged), len(judged), self._max_error)
        self._trials.append(
            _Trial(name, mix, build, error, speed if self._trials else replace(speed, speedup=1.0))
        )
        return self._trials[-1]

    @property
    def _exact_s(self) -> float:
        return self._trials[0].speed.exact_s

    def _try_mixes(self) -> None:
        costs = self._costs()
        latest = self._trials[min(1, len(self._trials) - 1)]
        allowed = math.inf
        for number in range(1, _MOST_MIXES + 1):
            predicted = predicted_error(costs, latest.mix)
            corrected = self._max_error * (
                predicted / latest.error.bound if predicted and latest.error.bound else 1
            )
            # After a miss it aims lower each time, so that the last try is unlikely to be wasted.
            is_miss = number > 1 and not self._is_within_budget(latest)
            allowed = min(corrected, allowed) * 0.9 ** (number - 1) if is_miss else corrected
            mix = best_mix(costs, allowed)
            gain = predicted_seconds(costs, self._best().mix) - predicted_seconds(costs, mix)
            if gain < _LEAST_GAIN * self._exact_s / self._best().speed.speedup or mix in [
                t.mix for t in self._trials
            ]:
                return
            latest = self._try(f"mix {number}", mix)

    def _costs(self) -> dict[str, dict[LayerPrecision, Cost]]:
        choices = [
            self._calibration.choice(layer, precision)
            for layer in self._layers
            for precision in self._seconds[layer.name]
            if precision != "exact"
        ]
        affordable = int(2 * _SIMULATION_S / (self._eager_s * max(1, len(choices))))
        count = min(max(affordable, _SIMULATED_SAMPLES[0]), _SIMULATED_SAMPLES[-1])
        samples = list(self._programs.bind(self._dataset.read(self._calibrated[:count])))
        errors = layer_errors([each for each in samples if each.program is samples[0].program], choices)
        self._errors = {(c.layer.name, c.precision): error for c, error in zip(choices, errors, strict=True)}
        return {
            name: {
                each: Cost(seconds, self._errors.get((name, each), 0.0)) for each, seconds in known.items()
            }
            for name, known in self._seconds.items()
        }

    def _is_within_budget(self, trial: _Trial) -> bool:
        return trial.error.bound <= self._max_error

    def _best(self) -> _Trial:
        within = filter(self._is_within_budget, self._trials)
        return max([self._trials[0], *within], key=lambda trial: trial.speed.speedup)

    def _outcome(self) -> tuple[Build, list[Candidate]]:
        best, notes = self._best(), self._exact.notes
        if best is self._trials[0]:
            has_met = any(map(self._is_within_budget, self._trials[1:]))
            finding = "is faster" if has_met else f"is within max_error={self._max_error:g}"
            notes += (
                f"No lower precision that was tried {finding}, so the build is exact: float32 is kept.",
            )
        layers = tuple(map(self._explained, self._layers, best.build.layers))
        candidates = [
            Candidate(
                name=trial.name,
                layers=Counter(trial.mix.values()),
                speedup=trial.speed.speedup,
                error=trial.error.mean,
                bound=trial.error.bound,
                samples=trial.error.samples,
                within_budget=self._is_within_budget(trial),
                chosen=trial is best,
            )
            for trial in self._trials
        ]
        return replace(best.build, layers=layers, notes=notes), candidates

    def _explained(self, layer: WeightedLayer, report: LayerReport) -> LayerReport:
        seconds, own = self._seconds[layer.name], report.precision
        fastest = min(seconds, key=seconds.__getitem__)
        reason = ""
        if len(seconds) == 1:
            reason = layer.nearest("int8")[1]
        elif _BITS[fastest] < _BITS[own]:
            reason = (
                f"As {fastest} it alone adds an error of {self._errors[layer.name, fastest]:.2g}, "
                f"to save {(seconds[own] - seconds[fastest]) * 1e3:.2g} ms more."
            )
        elif own == "exact":
            reason = "No lower precision is faster."
        error, saved_s = self._errors.get((layer.name, own), 0.0), seconds["exact"] - seconds[own]
        return report.model_copy(update={"error": error, "saved_ms": saved_s * 1e3, "reason": reason})


_BITS: Mapping[LayerPrecision, int] = {
    "exact": 32,
    "bfloat16": 16,
    "int8-weights": 9,
    "int8": 8,
    "int4-weights": 4,
}
