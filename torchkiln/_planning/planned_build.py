"""Builds a model at the precision that the options ask for."""

import random
import time
from dataclasses import replace

from torchkiln._build import Build, BuildSource, OnStage, build
from torchkiln._errors import Code, TorchKilnError
from torchkiln._parity.dataset import OnProgress
from torchkiln._planning.calibration import calibrate
from torchkiln._planning.programs import Programs
from torchkiln._planning.search import search
from torchkiln._planning.spool import Spool
from torchkiln._precision.plans import check_plan_fits, plan_of
from torchkiln._schemas.options import RunOptions
from torchkiln._schemas.precision import Candidate, PrecisionPlan
from torchkiln._schemas.report import StageTime
from torchkiln.frontend.program.structure import Call

# Calibration reads at most this many samples, and the search judges as many others.
MOST_SAMPLES = 128


def planned_build(
    source: BuildSource,
    call: Call,
    options: RunOptions,
    dataset: Spool | None,
    on_stage: OnStage = lambda stage: None,
    on_progress: OnProgress = lambda done, total: None,
) -> tuple[Build, list[Candidate]]:
    """The build, and those that a search tried. `dataset` is for options that are calibrated."""
    given = source.model, call, source.options, source.dynamic_shapes, source.limits, on_stage
    plan, precision, started = options.plan, options.precision, time.perf_counter()
    if plan is None and precision == "exact":
        return build(*given), []
    order = random.Random(0).sample(range(len(dataset)), len(dataset)) if dataset else []
    if plan is None and precision == "auto":
        if dataset is None or len(dataset) < 2:
            raise TorchKilnError(
                "precision 'auto' needs a dataset of at least 2 samples: it calibrates on half of them.",
                code=Code.INVALID_OPTIONS,
                hint="Give about a hundred calls like the real ones as the dataset.",
            )
        assert options.max_error is not None
        exact, half = build(*given), min(MOST_SAMPLES, len(order) // 2)
        on_stage("precision")
        parts = order[:half], order[half:][:MOST_SAMPLES]
        built, candidates = search(exact, call, dataset, *parts, options.max_error, on_progress)
        return _timed(built, "search", started), candidates
    on_stage("capture")
    program = source.capture(call)
    if plan:
        check_plan_fits(program, plan)
    elif dataset and precision not in ("auto", "exact"):
        on_stage("precision")
        programs = Programs(source, program)
        calibration = calibrate(programs, dataset, order[:MOST_SAMPLES], on_progress)
        plan = plan_of(precision, [calibration.choice(layer, precision) for layer in programs.layers])
    built = build(*given, plan or PrecisionPlan(precision=precision), program)
    if built.precision == "exact" and not options.plan:
        built = replace(built, notes=(*built.notes, f"No layer can be {precision}, so the build is exact."))
    return _timed(built, "capture and calibrate" if dataset else "capture", started), []


def _timed(built: Build, stage: str, started: float) -> Build:
    """Gives a first stage the time that the build's own do not account for."""
    seconds = time.perf_counter() - started - sum(each.seconds for each in built.stages)
    return replace(built, stages=(StageTime(stage=stage, seconds=max(seconds, 0)), *built.stages))
