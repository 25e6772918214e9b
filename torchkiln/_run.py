"""Compile a model, compare it with eager and time both: for `compare`, the command line and the service."""

import contextlib
import functools
import hashlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from torchkiln._artifact.format import is_artifact
from torchkiln._artifact.loading import Artifact
from torchkiln._bound import BoundModel
from torchkiln._build import Build, BuildSource, OnStage
from torchkiln._compiled import CompiledModel
from torchkiln._errors import Code, TorchKilnError
from torchkiln._fallback.report import fallback_report
from torchkiln._inputs.datasets import Sample, as_inputs_file, choose_example, from_path, peek
from torchkiln._inputs.files import as_safetensors, unpacked_size
from torchkiln._inputs.generated import variations
from torchkiln._inputs.snapshots import copy_call, restoring
from torchkiln._measure.profile import profile_kernels
from torchkiln._measure.timing import Samples, cpu_name, latencies, time_in_turns, torch_threads
from torchkiln._parity.artifacts import dynamic_shapes_of
from torchkiln._parity.check import CallResult, ParityChecker, output_name, with_trials
from torchkiln._parity.dataset import JudgedSample, OnProgress, check_dataset
from torchkiln._parity.judge import Tolerance
from torchkiln._parity.saved_tolerance import read_tolerance
from torchkiln._parity.targets import Targets
from torchkiln._parity.values import inline_output, input_infos
from torchkiln._planning.planned_build import planned_build
from torchkiln._planning.spool import spooled
from torchkiln._schemas.options import Limits, RunOptions
from torchkiln._schemas.report import ModelInfo, Output, Profile, Report, StageTime, Timing
from torchkiln._system.memory import keep_heap
from torchkiln.backend.options import CompileOptions
from torchkiln.backend.runtime.resources import default_threads
from torchkiln.frontend.loading.load import load
from torchkiln.frontend.loading.model import Model
from torchkiln.frontend.program.structure import Call

Lease = Callable[[], contextlib.AbstractContextManager[object]]


@dataclass(frozen=True)
class RunRequest:
    """A loaded model, with the call to run it on."""

    model: Model
    info: ModelInfo
    call: Call
    dynamic_shapes: Any = None
    notes: tuple[str, ...] = ()
    saved_tolerance: Tolerance | None = None
    dataset: Iterator[Sample] | None = None
    artifact: Path | None = None  # judged in place of the code that is compiled

    def tolerance(self, options: RunOptions) -> Tolerance | None:
        return Tolerance.given(options.rtol, options.atol) or self.saved_tolerance

    def tolerance_notes(self, options: RunOptions) -> list[str]:
        saved = self.saved_tolerance
        if saved is None or self.tolerance(options) is not saved:
            return []
        return [
            f"The verdict uses rtol={saved.rtol:g} and atol={saved.atol:g}, which are saved in the model."
        ]


@dataclass(frozen=True)
class RunResult:
    report: Report
    build: Build
    outputs: list[torch.Tensor]
    eager_outputs: list[torch.Tensor]
    model: Model
    worst_samples: list[JudgedSample]
    other_builds: list[Build]  # the versions that trials and samples needed

    @property
    def mlir(self) -> str:
        """The MLIR that the backend was given. It holds no weights."""
        return self.build.lowered.mlir

    def ir(self, stage: str) -> str:
        return self.build.ir(stage)

    def save_outputs(self, path: Path, of: Literal["compiled", "eager"] = "compiled") -> None:
        outputs = self.outputs if of == "compiled" else self.eager_outputs
        path.write_bytes(as_safetensors({output_name(index): each for index, each in enumerate(outputs)}))

    def save_sample(self, rank: int, path: Path) -> None:
        """Write the sample `report.dataset.worst[rank]` as an inputs file."""
        judged = self.worst_samples[rank]
        path.write_bytes(as_inputs_file(self.model, judged.program, judged.sample.call))

    def save_artifact(self, path: Path) -> None:
        """Write an artifact, with the buffers as they were before the run."""
        if self.report.parity.verdict == "fail":
            raise TorchKilnError(
                f"No artifact is made of code that fails parity. {self.report.parity.reason}",
                code=Code.PARITY_FAILED,
                hint="A diagnosis finds the cause. If the tolerance is too tight, run again with another.",
            )
        CompiledModel(self.build, self.report.timing.threads, self.other_builds).save(path)


def run_files(
    model: Path,
    inputs: Path | None,
    options: RunOptions,
    *,
    dataset: Path | None = None,
    model_name: str = "",
    limits: Limits | None = None,
    cache_dir: Path | None = None,
    on_stage: OnStage = lambda stage: None,
    on_progress: OnProgress = lambda done, total: None,
    timing_lease: Lease = contextlib.nullcontext,
) -> RunResult:
    """Run a saved model. `on_stage` is called as each stage begins; `timing_lease` is held while timing."""
    with torch_threads(options.threads):
        job = open_job(model, inputs, options, limits or Limits(), model_name, on_stage, dataset)
    return run_job(
        job,
        options,
        limits=limits,
        cache_dir=cache_dir,
        on_stage=on_stage,
        on_progress=on_progress,
        timing_lease=timing_lease,
    )


def open_job(
    path: Path,
    inputs: Path | None,
    options: RunOptions,
    limits: Limits,
    name: str = "",
    on_stage: OnStage = lambda stage: None,
    dataset: Path | None = None,
) -> RunRequest:
    on_stage("load")
    model, info = open_model(path, limits, name)
    on_stage("inputs")
    first, samples = peek(from_path(model, dataset, limits)) if dataset else (None, None)
    call, notes = choose_example(model, inputs, first, options, limits)
    return RunRequest(
        model, info, call, options.dynamic_shapes, tuple(notes), saved_tolerance(path, model), samples
    )


def open_model(path: Path, limits: Limits, name: str = "") -> tuple[Model, ModelInfo]:
    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise TorchKilnError(
            f"The model file {path} cannot be read: {error.strerror}.",
            code=Code.UNREADABLE_MODEL,
        ) from None
    limits.check_unpacked("The model file", unpacked_size(path))
    if is_artifact(path):
        raise TorchKilnError(
            f"{path.name} is a TorchKiln artifact, which is compiled already and holds no model.",
            code=Code.BAD_MODEL,
            hint="Call it with torchkiln.load(path), or give the model that it was made from.",
        )
    model = load(path)
    return model, ModelInfo(id=digest, name=name or path.name, format=model.format)


def saved_tolerance(path: Path, model: Model) -> Tolerance | None:
    return read_tolerance(path) if model.format == "export" else None


def backend_options(options: RunOptions, cache_dir: Path | None = None) -> CompileOptions:
    threads = options.threads or default_threads()
    return CompileOptions(
        pipeline=options.pipeline,
        target=tuple(options.target) if options.target else None,
        threads=threads,
        cache_dir=cache_dir,
        fallback=options.fallback,
    )


def build_job(job: RunRequest, options: RunOptions, cache_dir: Path | None) -> Build:
    """The code alone. With a budget that no search has proved, it is judged first."""
    is_searched = options.precision == "auto" and options.plan is None
    if options.max_error is not None and not is_searched:
        result = run_job(job, options.model_copy(update={"timing_budget_s": 0}), cache_dir=cache_dir)
        parity = result.report.parity
        if parity.verdict == "fail":
            raise TorchKilnError(
                f"The compiled model is not within max_error. {parity.reason}",
                code=Code.PARITY_FAILED,
                hint='precision="auto" keeps the layers that add the most error wide.',
            )
        if parity.verdict == "inconclusive":
            raise TorchKilnError(
                f"The compiled model cannot be shown to be within max_error. {parity.reason}",
                code=Code.PARITY_INCONCLUSIVE,
                hint="Leave out max_error to compile it unchecked.",
            )
        return result.build
    source = BuildSource(job.model, backend_options(options, cache_dir), job.dynamic_shapes, None)
    if not (job.dataset and options.is_calibrated):
        return planned_build(source, job.call, options, None)[0]
    with torch_threads(options.threads), spooled(job.dataset) as spool:
        return planned_build(source, job.call, options, spool)[0]


def run_job(
    job: RunRequest,
    options: RunOptions,
    *,
    limits: Limits | None = None,
    cache_dir: Path | None = None,
    on_stage: OnStage = lambda stage: None,
    on_progress: OnProgress = lambda done, total: None,
    timing_lease: Lease = contextlib.nullcontext,
) -> RunResult:
    with torch_threads(options.threads) as threads, contextlib.ExitStack() as stack:
        backend = backend_options(options, cache_dir)
        artifact, dynamic_shapes = Artifact(job.artifact) if job.artifact else None, job.dynamic_shapes
        if artifact and job.dataset and dynamic_shapes is None:
            dynamic_shapes = dynamic_shapes_of(artifact, job.model)
        samples, spool = job.dataset, None
        if samples and options.is_calibrated:
            on_stage("precision")
            spool = stack.enter_context(spooled(samples))
            samples = spool.read()
        source = BuildSource(job.model, backend, dynamic_shapes, limits)
        built, candidates = planned_build(source, job.call, options, spool, on_stage, on_progress)
        started = time.perf_counter()
        targets = Targets(job.model, built, threads, job.tolerance(options), artifact, options.max_error)
        versions = targets.best
        compiled = versions.first
        stages = [*built.stages, StageTime(stage="pack weights", seconds=time.perf_counter() - started)]
        notes = [*job.model.notes, *job.notes, *built.notes, *job.tolerance_notes(options)]
        if job.artifact:
            notes.append(f"Parity and latency are those of the artifact {job.artifact}.")

        on_stage("run")
        checker = ParityChecker(job.model, versions, job.tolerance(options), options.max_error)
        eager = checker.run_eager(job.call)
        ours = checker.run_compiled(job.call)

        on_stage("parity")
        trials = (checker.trial(name, call) for name, call in variations(job.call, options))
        parity = (checker.unbounded() if samples else checker).judge(job.call, ours, eager)
        parity = with_trials(parity, trials)
        dataset = None
        if samples:
            on_stage("dataset")
            dataset = check_dataset(checker, targets.checking(samples), on_progress)
            parity = dataset.applied_to(parity)
            notes += dataset.notes
        parity = targets.combined(parity, job.call, options)

        timing = Timing(
            threads=threads,
            compile_s=sum(stage.seconds for stage in stages),
            cached=built.executable.cached,
            compile_stages=stages,
            cpu=cpu_name(),
        )
        profile: Profile | None = None
        if options.timing_budget_s:
            on_stage("timing")
            with timing_lease():
                profile = profile_kernels(compiled, job.call, cache_dir)
                timing = _timed(timing, job, compiled, options.timing_budget_s, notes)
            notes += [kernel.warning for kernel in profile.kernels if kernel.warning] if profile else []

    report = Report(
        model=job.info,
        inputs=input_infos(built.program, job.call),
        outputs=_inline(ours),
        eager_outputs=_inline(eager),
        parity=parity,
        dataset=dataset.report if dataset else None,
        precision=built.precision,
        max_error=options.max_error,
        relative_error=dataset.report.relative_error.mean
        if dataset and parity.relative_error is not None
        else parity.relative_error,
        layers=list(built.layers),
        candidates=candidates,
        plan=built.plan,
        timing=timing,
        lowering=built.counts,
        fallback=fallback_report(built.lowered, profile),
        profile=profile,
        notes=list(dict.fromkeys(notes)),
    )
    worst, others = dataset.worst if dataset else [], [bound.build for bound in versions.all[1:]]
    return RunResult(report, built, ours.outputs, eager.outputs, job.model, worst, others)


def _inline(result: CallResult) -> list[Output]:
    outputs = enumerate(zip(result.outputs, result.keys, strict=True))
    return [inline_output(output_name(index), tensor, key) for index, (tensor, key) in outputs]


def _timed(
    timing: Timing, job: RunRequest, compiled: BoundModel, budget_s: float, notes: list[str]
) -> Timing:
    program = compiled.build.program
    try:
        samples = _sample(job, compiled, budget_s)
    except Exception as error:
        if not program.signature.mutated:
            raise
        notes.append(f"Timing was skipped: the model changes its state, and a repeated call raised: {error}")
        return timing
    if samples.overlapped:
        notes.append("Other work used the same cores during timing, so the times are uncertain.")
    ours, theirs = latencies(samples.seconds)
    measured = {
        "compiled_ms": ours,
        "eager_ms": theirs,
        "speedup": theirs.median / ours.median,
        "samples": len(samples.seconds[0]),
        "overlapped": samples.overlapped,
    }
    return timing.model_copy(update=measured)


def _sample(job: RunRequest, compiled: BoundModel, budget_s: float) -> Samples:
    keep_heap()
    ours, theirs = copy_call(job.call), copy_call(job.call)
    sides = [
        functools.partial(compiled, *ours.args, **ours.kwargs),
        functools.partial(job.model.eager, *theirs.args, **theirs.kwargs),
    ]
    with restoring(compiled.build.program.state), torch.inference_mode():
        return time_in_turns(sides, budget_s)
