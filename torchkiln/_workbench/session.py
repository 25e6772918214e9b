"""Runs a whole lowering, for the command line and for the service's worker."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
from torch_mlir import ir

from torchkiln._errors import TorchKilnError
from torchkiln._measure.timing import torch_threads
from torchkiln._parity.check import output_name
from torchkiln._parity.values import inline_output
from torchkiln._run import Lease
from torchkiln._schemas.options import Limits
from torchkiln._workbench.execution import BoundExecutable, compare, measure
from torchkiln._workbench.journal import OUTPUTS, JournalWriter
from torchkiln._workbench.options import LoweringOptions
from torchkiln._workbench.report import Counts, KernelSummary, LeftoverInfo
from torchkiln._workbench.subjects import CallValues, LoadedSource, SourceFiles, load_source, random_values
from torchkiln.backend.options import PIPELINES
from torchkiln.backend.runtime.executable import Executable
from torchkiln.backend.workbench import custom
from torchkiln.backend.workbench.lowering import PipelineOutcome, PipelineRun
from torchkiln.backend.workbench.resuming import resumable_text
from torchkiln.backend.workbench.views import native_text
from torchkiln.backend.workbench.views.documents import Document
from torchkiln.backend.workbench.views.step_text import StepPrinter

# Plain loops can take seconds a call, and timing needs several.
_SLOWEST_TIMED_REFERENCE_S = 0.2


def lower_files(
    files: SourceFiles,
    options: LoweringOptions,
    folder: Path,
    *,
    limits: Limits | None = None,
    on_stage: Callable[[str], None] = lambda stage: None,
    timing_lease: Lease = contextlib.nullcontext,
) -> None:
    """Lowers `files` into a journal in `folder`. Raises only for an unusable source or inputs."""
    journal = JournalWriter(folder)
    with torch_threads(options.threads) as threads:
        on_stage("load")
        loaded = load_source(files, options, limits or Limits(), journal.notes)
        _LoweringSession(loaded, options, journal, threads, on_stage, timing_lease).run()
    journal.update()


class _LoweringSession:
    def __init__(
        self,
        loaded: LoadedSource,
        options: LoweringOptions,
        journal: JournalWriter,
        threads: int,
        on_stage: Callable[[str], None],
        timing_lease: Lease,
    ) -> None:
        self._loaded = loaded
        self._options = options
        self._journal = journal
        self._notes = journal.notes
        self._threads = threads
        self._on_stage = on_stage
        self._timing_lease = timing_lease
        self._printer = StepPrinter()

    def run(self) -> None:
        self._on_stage("lower")
        loaded = self._loaded
        self._record_source()
        if loaded.torch_dialect and self._options.to == "torch":
            self._journal.extra("resumable", Document(resumable_text(loaded.torch_dialect)))
            return
        if loaded.torch_dialect:
            self._observe("torch-to-tosa", loaded.import_s, loaded.source.module)
        own = self._custom_pipeline()
        outcome = self._lower(own)
        self._record(outcome)
        agrees = True
        if outcome.executable and loaded.values:
            self._on_stage("run")
            agrees = self._execute(outcome.executable, against_reference=own is not None)
        if outcome.failure or outcome.leftovers or not agrees:
            self._on_stage("repair")
            self._suggest(own or custom.CustomPipeline(()))

    def _record_source(self) -> None:
        loaded = self._loaded
        view = self._printer.view(loaded.torch_dialect or loaded.source.module)
        assert view is not None
        self._journal.source(view.document, view.operations)
        self._journal.update(source_format="model" if loaded.torch_dialect else "mlir", lines=loaded.lines)
        if "torch" in view.operations and not loaded.torch_dialect:
            self._notes.append(
                "The Torch dialect is lowered by torch-mlir's own passes, which can differ from eager on "
                "unsigned integers, NaN and half precision. Post the model itself to have it checked."
            )

    def _custom_pipeline(self) -> custom.CustomPipeline | None:
        pipeline = self._options.pipeline.strip() or PIPELINES[0]
        schedule = (self._options.schedule or "").strip() or self._loaded.source.schedule
        if pipeline not in PIPELINES:
            return custom.parse_pipeline(pipeline, schedule, self._notes)
        if schedule:
            self._notes.append(
                f"The schedule took the place of the {pipeline} pipeline; standard passes finished."
            )
        return custom.parse_pipeline(None, schedule, self._notes) if schedule else None

    def _lower(self, own: custom.CustomPipeline | None) -> PipelineOutcome:
        loaded, to = self._loaded, self._options.to
        lowering = PipelineRun(
            loaded.source, loaded.interface, self._notes, self._observe, to, self._before_step
        )
        if own is None:
            pipeline = self._options.pipeline.strip() or PIPELINES[0]
            return lowering.built_in(pipeline, check_sizes=loaded.torch_dialect is None)
        lowering.prepare()
        self._printer.view(lowering.module)  # so that what we added does not count as the first pass's work
        earlier = len(self._journal.report.steps)
        outcome = own.run(lowering)
        if not outcome.failure and not any(step.changed for step in self._journal.report.steps[earlier:]):
            self._notes.append("The pipeline changed nothing: none of its passes found anything to work on.")
        return outcome

    def _before_step(self, step: str) -> None:
        self._journal.begin(f"running {step}" if step else "compiling")

    def _observe(self, name: str, seconds: float, code: object) -> None:
        if code is not None:
            view = self._printer.view(code)
            self._journal.step(
                name, seconds, view.document if view else None, view.operations if view else None
            )

    def _record(self, outcome: PipelineOutcome) -> None:
        self._notes += custom.explanation(outcome)
        leftovers = [
            LeftoverInfo(op=e.operation, count=e.count, locations=list(e.locations), lowered_by=e.lowered_by)
            for e in outcome.leftovers
        ]
        self._journal.update(failure=outcome.failure, leftovers=leftovers)
        if outcome.resumable:
            self._journal.extra("resumable", Document(outcome.resumable))
        if outcome.executable:
            self._record_native(outcome.module, outcome.executable)

    def _record_native(self, module: ir.Module, executable: Executable) -> None:
        kernels = executable.kernels
        self._notes += executable.notes
        self._journal.update(
            kernels=[
                KernelSummary(name=each.name, kind=each.kind, nodes=list(each.nodes)) for each in kernels
            ],
            lowering=Counts(
                kernels=len(kernels),
                plain_loops=sum(each.plain_loops for each in kernels),
                once_per_weights=executable.manifest.preparation_kernels,
            ),
        )
        self._journal.extra("llvm-ir", native_text.llvm_ir(module, kernels))
        self._journal.extra("assembly", native_text.assembly(executable.object_code, module, kernels))

    def _reference(self, values: CallValues) -> BoundExecutable | None:
        """Runs the reference pipeline. Its size checks guard the user's code, which has none."""
        loaded = self._loaded
        self._journal.begin("running the reference pipeline")
        lowering = PipelineRun(loaded.source, loaded.interface, [])
        outcome = lowering.built_in("reference", check_sizes=loaded.torch_dialect is None)
        if outcome.executable is None:
            self._notes.append("The reference pipeline cannot lower this source, so it checked nothing.")
            return None
        return BoundExecutable(outcome.executable, values, self._threads)

    def _execute(self, executable: Executable, *, against_reference: bool) -> bool:
        """Runs and times the code. Returns False if its outputs differ from the reference pipeline's."""
        assert self._loaded.values is not None
        reference = self._reference(self._loaded.values) if against_reference else None
        self._journal.begin("running the compiled code")
        ours = BoundExecutable(executable, self._loaded.values, self._threads)
        named = {output_name(index): tensor for index, tensor in enumerate(ours.outputs)}
        (self._journal.folder / OUTPUTS).write_bytes(safetensors.torch.save(named))
        parity = compare(ours, reference) if reference else None
        if parity and parity.verdict != "pass":
            self._notes.append("The outputs differ from the reference pipeline's: see `parity`.")
        self._journal.update(outputs=[inline_output(*pair) for pair in named.items()], parity=parity)
        if self._options.timing_budget_s:
            self._on_stage("timing")
            sides = (
                [ours, reference] if reference and reference.seconds < _SLOWEST_TIMED_REFERENCE_S else [ours]
            )
            with self._timing_lease():
                self._journal.update(timing=measure(sides, self._options.timing_budget_s, self._threads))
        return parity is None or parity.verdict == "pass"

    def _suggest(self, own: custom.CustomPipeline) -> None:
        loaded = self._loaded
        values = loaded.values or random_values(loaded)
        try:
            reference = self._reference(values) if values else None
        except TorchKilnError:
            if loaded.values:
                raise
            reference = None  # the made-up sizes do not suit it

        def works(executable: Executable) -> bool:
            if reference is None or values is None:
                return True
            try:
                return (
                    compare(BoundExecutable(executable, values, self._threads), reference).verdict == "pass"
                )
            except TorchKilnError:
                return False

        self._journal.begin("looking for a pipeline that works")
        suggestion = custom.suggest(loaded.source, loaded.interface, own, works, self._notes)
        if suggestion:
            inputs = "these inputs" if loaded.values else "random inputs"
            checked = f"agrees with the reference pipeline on {inputs}" if reference else "reaches LLVM"
            self._notes.append(f"The suggested pipeline was tried, and {checked}.")
        self._journal.update(suggested_pipeline=suggestion)
