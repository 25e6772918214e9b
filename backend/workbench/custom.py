"""Parses and runs a user's own pipeline, explains its failure, and suggests one that works."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from torchkiln._errors import Code, TorchKilnError
from torchkiln.backend import mlir
from torchkiln.backend.runtime.executable import Executable
from torchkiln.backend.steps import Observer
from torchkiln.backend.workbench.catalogue import INTERPRETER
from torchkiln.backend.workbench.context import new_context
from torchkiln.backend.workbench.lowering import PipelineOutcome, PipelineRun
from torchkiln.backend.workbench.native.interface import EntryInterface, read_interface
from torchkiln.backend.workbench.passes.applying import is_schedule
from torchkiln.backend.workbench.passes.completion import explain, next_passes, phase_of, unlowered
from torchkiln.backend.workbench.passes.parsing import Pass, pipeline_text, read_passes
from torchkiln.backend.workbench.passes.repairs import repair
from torchkiln.backend.workbench.source.reading import MlirSource

_SEARCH_S = 20


@dataclass(frozen=True)
class _Attempt:
    applied: list[Pass]
    failure: str | None
    lowered: bool
    correct: bool


@dataclass(frozen=True)
class CustomPipeline:
    """A user's passes, or only a schedule if `passes` is None. With `faults` it cannot run."""

    passes: tuple[Pass, ...] | None
    schedule: str | None = None
    faults: tuple[str, ...] = ()

    def run(self, lowering: PipelineRun) -> PipelineOutcome:
        if self.faults:
            return PipelineOutcome(lowering.module, failure=" ".join(self.faults))
        if self.passes is None:
            return lowering.scheduled(self.schedule or "")
        return lowering.custom(self.passes, self.schedule)


def parse_pipeline(pipeline: str | None, schedule: str | None, notes: list[str]) -> CustomPipeline:
    """Parses and repairs pass text. `pipeline` may also be a transform schedule."""
    if pipeline is None or is_schedule(pipeline):
        return CustomPipeline(None, pipeline or schedule)
    try:
        repaired = repair(read_passes(pipeline, notes), new_context(), notes)
    except TorchKilnError as error:
        return CustomPipeline((), schedule, (error.message,))
    passes = repaired.passes
    if schedule and not any(each.name == INTERPRETER for each in passes):
        notes.append(f"The pipeline has no {INTERPRETER}, so one was put first, to apply the schedule.")
        passes = (Pass(INTERPRETER, nesting=()), *passes)
    return CustomPipeline(passes, schedule, repaired.faults)


def explanation(outcome: PipelineOutcome) -> list[str]:
    """Sentences that say why there is no executable."""
    lines = [outcome.failure] if outcome.failure else []
    if outcome.leftovers:
        count = sum(each.count for each in outcome.leftovers)
        lines.append(f"{count} operation{'s are' if count > 1 else ' is'} left that cannot reach LLVM.")
    return [*lines, *explain(outcome.leftovers)]


def suggest(
    source: MlirSource,
    interface: EntryInterface | None,
    given: CustomPipeline,
    works: Callable[[Executable], bool],
    notes: list[str],
) -> str | None:
    """A working pipeline: the user's, completed and without faulty passes, or else the standard one."""
    deadline = time.monotonic() + _SEARCH_S

    def attempt(passes: list[Pass]) -> _Attempt:
        lowering = PipelineRun(source, interface, [])
        lowering.prepare()
        applied: list[Pass] = []
        outcome = lowering.custom(_completed(lowering, passes, applied), given.schedule)
        lowered = not (outcome.failure or outcome.leftovers)
        correct = lowered and (outcome.executable is None or works(outcome.executable))
        return _Attempt(applied, outcome.failure, lowered, correct)

    passes = list(given.passes or ())
    tried = attempt(passes)
    remarks = []
    while tried.failure and tried.applied and tried.applied[-1] in passes and time.monotonic() < deadline:
        remarks.append(f"The suggested pipeline leaves out {tried.applied[-1].name}, which fails.")
        passes = [each for each in passes if each != tried.applied[-1]]
        tried = attempt(passes)
    # The last is blamed first, since an earlier pass may only have opened the way for it.
    suspects = [each for each in dict.fromkeys(reversed(passes)) if phase_of(each.name) is None]
    for suspect in suspects if tried.lowered and not tried.correct else ():
        if time.monotonic() < deadline and (tried := attempt([p for p in passes if p != suspect])).correct:
            remarks.append(
                f"The suggested pipeline leaves out {suspect.name}: with it the outputs are wrong."
            )
            break
    if passes and not tried.correct:
        remarks = ["These passes could not be made to work, so the suggested pipeline is the standard one."]
        tried = attempt([])
    notes += remarks * tried.correct
    return pipeline_text(tried.applied) if tried.correct else None


def _completed(lowering: PipelineRun, passes: list[Pass], applied: list[Pass]) -> Iterator[Pass]:
    def planned() -> Iterator[Pass]:
        for each in passes:
            if (phase := phase_of(each.name)) is not None:
                yield from next_passes(lowering.module, phase)
            yield each
        yield from next_passes(lowering.module)

    for each in planned():
        applied.append(each)
        yield each


def compile_with_pipeline(text: str | bytes, pipeline: str, observer: Observer) -> Executable:
    """Compiles the frontend's module, which checks its own sizes, with a user's pipeline."""
    source = MlirSource(mlir.parse(text, new_context()), mlir.ENTRY)
    interface = read_interface(source.function)
    notes: list[str] = []
    given = parse_pipeline(pipeline, None, notes)
    texts = {"linalg": mlir.text(source.module)}

    def keep_texts(name: str, seconds: float, subject: object) -> None:
        names = unlowered(lowering.module)
        if not names:
            texts["llvm"] = mlir.text(lowering.module, locations=False)
        elif any(each.startswith("linalg.") for each in names) and "memref.alloc" not in names:
            texts["linalg"] = mlir.text(lowering.module)
        observer(name, seconds, subject)

    lowering = PipelineRun(source, interface, notes, keep_texts)
    lowering.prepare()
    outcome = given.run(lowering)
    if outcome.executable:
        return replace(outcome.executable, texts=texts, notes=tuple(notes))
    suggestion = suggest(source, interface, given, lambda executable: True, notes)
    raise TorchKilnError(
        "\n".join(["The pipeline does not compile this model.", *notes, *explanation(outcome)]),
        code=Code.PIPELINE_FAILED,
        hint=f"This one compiles it: {suggestion}" if suggestion else "`torchkiln lower` shows each step.",
    )
