"""One whole lowering. The CLI and the service's worker both come here."""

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
from torchkiln._workbench.execution import Bound, compare, measure
from torchkiln._workbench.journal import OUTPUTS, Journal
from torchkiln._workbench.options import LoweringOptions
from torchkiln._workbench.report import Counts, KernelSummary, LeftoverInfo
from torchkiln._workbench.subjects import SourceFiles, Subject, Values, open_subject, trial_values
from torchkiln.backend.options import PIPELINES
from torchkiln.backend.runtime.executable import Executable
from torchkiln.backend.workbench import custom, native_text
from torchkiln.backend.workbench.documents import Document
from torchkiln.backend.workbench.lowering import Outcome, PipelineRun
from torchkiln.backend.workbench.stages import resumable_text
from torchkiln.backend.workbench.views import Viewer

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
    """Leaves a journal in `folder`. Raises only if the source or the inputs cannot be used."""
    journal = Journal(folder)
    with torch_threads(options.threads) as threads:
        on_stage("load")
        subject = open_subject(files, options, limits or Limits(), journal.notes)
        _Session(subject, options, journal, threads, on_stage, timing_lease).run()
    journal.update()


class _Session:
    def __init__(
        self,
        subject: Subject,
        options: LoweringOptions,
        journal: Journal,
        threads: int,
        on_stage: Callable[[str], None],
        timing_lease: Lease,
    ) -> None:
        self._subject = subject
        self._options = options
        self._journal = journal
        self._notes = journal.notes
        self._threads = threads
        self._on_stage = on_stage
        self._timing_lease = timing_lease
        self._viewer = Viewer()

    def run(self) -> None:
        self._on_stage("lower")
        subject = self._subject
        self._record_source()
        if subject.torch_dialect and self._options.to == "torch":
            self._journal.extra("resumable", Document(resumable_text(subject.torch_dialect)))
            return
        if subject.torch_dialect:
            self._observe("torch-to-tosa", subject.import_s, subject.source.module)
        plan = self._plan()
        outcome = self._lower(plan)
        self._record(outcome)
        agrees = True
        if outcome.executable and subject.values:
            self._on_stage("run")
            agrees = self._execute(outcome.executable, against_reference=plan is not None)
        if outcome.failure or outcome.leftovers or not agrees:
            self._on_stage("repair")
            self._suggest(plan or custom.CustomPipeline(()))

    def _record_source(self) -> None:
        subject = self._subject
        view = self._viewer.view(subject.torch_dialect or subject.source.module)
        assert view is not None
        self._journal.source(view.document, view.operations)
        self._journal.update(source_format="model" if subject.torch_dialect else "mlir", lines=subject.lines)
        if "torch" in view.operations and not subject.torch_dialect:
            self._notes.append(
                "The Torch dialect is lowered by torch-mlir's own passes, which can differ from eager on "
                "unsigned integers, NaN and half precision. Post the model itself to have it checked."
            )

    def _plan(self) -> custom.CustomPipeline | None:
        pipeline = self._options.pipeline.strip() or PIPELINES[0]
        schedule = (self._options.schedule or "").strip() or self._subject.source.schedule
        if pipeline not in PIPELINES:
            return custom.plan(pipeline, schedule, self._notes)
        if schedule:
            self._notes.append(
                f"The schedule took the place of the {pipeline} pipeline; standard passes finished."
            )
        return custom.plan(None, schedule, self._notes) if schedule else None

    def _lower(self, plan: custom.CustomPipeline | None) -> Outcome:
        subject, to = self._subject, self._options.to
        lowering = PipelineRun(
            subject.source, subject.interface, self._notes, self._observe, to, self._announce
        )
        if plan is None:
            pipeline = self._options.pipeline.strip() or PIPELINES[0]
            return lowering.built_in(pipeline, check_sizes=subject.torch_dialect is None)
        lowering.prepare()
        self._viewer.view(lowering.module)  # so that what we added does not count as the first pass's work
        earlier = len(self._journal.report.steps)
        outcome = plan.run(lowering)
        if not outcome.failure and not any(step.changed for step in self._journal.report.steps[earlier:]):
            self._notes.append("The pipeline changed nothing: none of its passes found anything to work on.")
        return outcome

    def _announce(self, step: str) -> None:
        self._journal.doing(f"running {step}" if step else "compiling")

    def _observe(self, name: str, seconds: float, subject: object) -> None:
        if subject is not None:
            view = self._viewer.view(subject)
            self._journal.step(
                name, seconds, view.document if view else None, view.operations if view else None
            )

    def _record(self, outcome: Outcome) -> None:
        self._notes += custom.explanation(outcome)
        leftovers = [
            LeftoverInfo(op=e.operation, count=e.count, locations=list(e.places), lowered_by=e.lowered_by)
            for e in outcome.leftovers
        ]
        self._journal.update(failure=outcome.failure, leftovers=leftovers)
        if outcome.resumable:
            self._journal.extra("resumable", Document(outcome.resumable))
        if outcome.executable:
            self._record_native(outcome.module, outcome.executable)

    def _record_native(self, module: ir.Module, executable: Executable) -> None:
        kernels = executable.kernels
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

    def _reference(self, values: Values) -> Bound | None:
        """It checks sizes, so code without checks is only ever called on inputs that it has accepted."""
        subject = self._subject
        self._journal.doing("running the reference pipeline")
        lowering = PipelineRun(subject.source, subject.interface, [])
        outcome = lowering.built_in("reference", check_sizes=subject.torch_dialect is None)
        if outcome.executable is None:
            self._notes.append("The reference pipeline cannot lower this source, so it checked nothing.")
            return None
        return Bound(outcome.executable, values, self._threads)

    def _execute(self, executable: Executable, *, against_reference: bool) -> bool:
        """False if the outputs differ from the reference pipeline's."""
        assert self._subject.values is not None
        reference = self._reference(self._subject.values) if against_reference else None
        self._journal.doing("running the compiled code")
        ours = Bound(executable, self._subject.values, self._threads)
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

    def _suggest(self, plan: custom.CustomPipeline) -> None:
        subject = self._subject
        values = subject.values or trial_values(subject)
        try:
            reference = self._reference(values) if values else None
        except TorchKilnError:
            if subject.values:
                raise
            reference = None  # the made-up sizes do not suit it

        def works(executable: Executable) -> bool:
            if reference is None or values is None:
                return True
            try:
                return compare(Bound(executable, values, self._threads), reference).verdict == "pass"
            except TorchKilnError:
                return False

        self._journal.doing("looking for a pipeline that works")
        suggestion = custom.suggest(subject.source, subject.interface, plan, works, self._notes)
        if suggestion:
            inputs = "these inputs" if subject.values else "random inputs"
            checked = f"agrees with the reference pipeline on {inputs}" if reference else "reaches LLVM"
            self._notes.append(f"The suggested pipeline was tried, and {checked}.")
        self._journal.update(suggested_pipeline=suggestion)
