"""Runs one pipeline on a source, and reports each step to an observer."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

from torch_mlir import ir

from torchkiln._errors import TorchKilnError
from torchkiln.backend import compiler, mlir, steps
from torchkiln.backend.native.jit import build_native
from torchkiln.backend.options import CompileOptions
from torchkiln.backend.pipelines.definitions import TO_LINALG
from torchkiln.backend.runtime.executable import Executable
from torchkiln.backend.runtime.frame import entry_points
from torchkiln.backend.runtime.manifest import KernelInfo, Manifest
from torchkiln.backend.steps import Observer, PipelineStep
from torchkiln.backend.target import find_target
from torchkiln.backend.workbench import resuming
from torchkiln.backend.workbench.catalogue import DECOMPOSE, INTERPRETER
from torchkiln.backend.workbench.context import clone, is_loop_nest
from torchkiln.backend.workbench.native import linking
from torchkiln.backend.workbench.native.checks import add_size_checks, assertions_to_checks
from torchkiln.backend.workbench.native.interface import EntryInterface
from torchkiln.backend.workbench.passes.applying import apply_pass
from torchkiln.backend.workbench.passes.completion import (
    Leftover,
    Phase,
    has_sign,
    leftovers,
    next_passes,
    unlowered,
)
from torchkiln.backend.workbench.passes.parsing import Pass
from torchkiln.backend.workbench.source.reading import MlirSource

_BUILT_IN_READS = {"func", "linalg", "tensor", "arith", "math", "scf", "cf"}
_TO_TOSA = (
    Pass("torchdynamo-export-to-torch-backend-pipeline"),
    Pass("torch-backend-to-tosa-backend-pipeline"),
)


@dataclass
class PipelineOutcome:
    """How a pipeline ended. There is an `executable` if it reached LLVM and can be called."""

    module: ir.Module
    executable: Executable | None = None
    resumable: str | None = None
    failure: str | None = None
    leftovers: list[Leftover] = field(default_factory=list)


class PipelineRun:
    """One run of a pipeline, on a copy of the source. Without an `interface` it makes no native code.

    `before_step` is called with each step's name before it runs, so that a crash can name the step.
    """

    def __init__(
        self,
        source: MlirSource,
        interface: EntryInterface | None,
        notes: list[str],
        observer: Observer = steps.unobserved,
        to: str | None = None,
        before_step: Callable[[str], None] = lambda name: None,
    ) -> None:
        self.module = clone(source.module)
        self._source = source
        self._interface = interface
        self._notes = notes
        self._observer = observer
        self._to = to
        self._before_step = before_step
        self._kernels: tuple[KernelInfo, ...] = ()

    def built_in(self, pipeline: str, *, check_sizes: bool = True) -> PipelineOutcome:
        return self._guarded(partial(self._built_in, pipeline, check_sizes))

    def custom(self, passes: Iterable[Pass], schedule: str | None = None) -> PipelineOutcome:
        """Runs `passes`, which may be a generator that looks at `module` between steps."""
        return self._guarded(lambda: self._standard(self._as_steps(passes, schedule)))

    def scheduled(self, schedule: str) -> PipelineOutcome:
        """Lowers to named Linalg operations, applies a transform schedule, then runs standard passes."""

        def passes() -> Iterator[Pass]:
            yield from next_passes(self.module, Phase.TENSORS)
            yield Pass(INTERPRETER)
            yield from next_passes(self.module)

        return self.custom(passes(), schedule)

    def prepare(self) -> None:
        """Readies the module for passes that are not ours."""
        linking.request_c_interface(self.module, self._source.entry)
        assertions_to_checks(self.module)

    def _guarded(self, lower: Callable[[], PipelineOutcome]) -> PipelineOutcome:
        try:
            return lower()
        except TorchKilnError as error:
            return PipelineOutcome(self.module, failure=error.message, leftovers=leftovers(self.module))

    def _built_in(self, pipeline: str, check_sizes: bool) -> PipelineOutcome:
        if manifest := resuming.embedded_manifest(self.module):
            return self._resume_native(manifest)
        if self._to == "tosa" and any(name.startswith("torch.") for name in unlowered(self.module)):
            self._run(self._as_steps(_TO_TOSA))
        if self._to in ("torch", "tosa"):
            return self._stopped()
        self._run(self._to_linalg())
        if self._to == "linalg":
            return self._stopped()
        checks = [PipelineStep("add-size-checks", add_size_checks)] * check_sizes
        if self._to != "loops" and self._interface and self._suits_built_in(self._interface):
            self._run(checks)
            return self._build(pipeline, self._interface)
        if self._to != "loops" and unlowered(self.module):
            self._notes.append(
                f"The {pipeline} pipeline reads functions on tensors, so standard passes lowered this one."
            )
        self._run([*checks, PipelineStep("request-c-interface", lambda _: self.prepare())])
        return self._standard(self._as_steps(next_passes(self.module)))

    def _to_linalg(self) -> Iterator[PipelineStep[ir.Module]]:
        if (
            "func.call" in unlowered(self.module)
            and len(mlir.functions(self.module).keys() - {mlir.CHECK}) > 1
        ):
            yield PipelineStep("inline", self._inline)
        yield from self._as_steps(next_passes(self.module, Phase.TOSA_NAMED))
        if "linalg.softmax" in unlowered(self.module):
            yield from self._as_steps([Pass(DECOMPOSE)])
        yield from TO_LINALG
        if "tosa.apply_scale" in unlowered(self.module):
            yield steps.passes("tosa-to-arith{include-apply-rescale}", on_functions=True)
        if any(map(has_sign, mlir.descendants(self.module.operation))):
            yield steps.passes("stablehlo-convert-to-signless,reconcile-unrealized-casts,canonicalize")

    def _inline(self, module: ir.Module) -> None:
        for name, function in mlir.functions(module).items():
            visibility = "public" if name == self._source.entry else "private"
            function.attributes["sym_visibility"] = ir.StringAttr.get(visibility, module.context)
        apply_pass(Pass("inline"), module)

    def _suits_built_in(self, interface: EntryInterface) -> bool:
        names = unlowered(self.module)
        values = (*interface.arguments, *interface.results)
        return (
            bool(interface.results)
            and all(value.kind == "tensor" and value.element != "index" for value in values)
            and all(name.partition(".")[0] in _BUILT_IN_READS and "forall" not in name for name in names)
            and all(map(mlir.is_check, names.get("func.call", ())))
        )

    def _build(self, pipeline: str, interface: EntryInterface) -> PipelineOutcome:
        functions = mlir.functions(self.module)
        entry = functions.pop(self._source.entry)
        for name in functions.keys() - {mlir.CHECK}:
            functions[name].erase()
        entry.attributes["sym_name"] = ir.StringAttr.get(mlir.ENTRY, self.module.context)
        if "sym_visibility" in entry.attributes:
            del entry.attributes["sym_visibility"]
        before_native: list[ir.Module] = []

        def observer(name: str, seconds: float, subject: object) -> None:
            if isinstance(subject, ir.Module):
                self.module = subject
                before_native[:] = [clone(subject)] if self._to else []
            self._observer(name, seconds, subject)

        self._before_step("")
        executable = compiler.build_linalg(self.module, CompileOptions(pipeline), find_target(), observer)
        outcome = PipelineOutcome(self.module, executable)
        if before_native:
            outcome.resumable = resuming.resumable_text(
                before_native[0], self._source.names, interface, executable.manifest
            )
        return outcome

    def _resume_native(self, manifest: Manifest) -> PipelineOutcome:
        resumable = resuming.resumable_text(self.module) if self._to else None
        library, code = build_native(self.module, find_target(), entry_points(manifest))
        return PipelineOutcome(self.module, Executable(manifest, library, code, {}), resumable)

    def _standard(self, planned: Iterable[PipelineStep[ir.Module]]) -> PipelineOutcome:
        self._find_kernels()
        for step in planned:
            if resuming.has_reached(self.module, self._to):
                break
            self._run([step])
            self._find_kernels()
        if unlowered(self.module):
            stopped = self._stopped()
            stopped.leftovers = [] if resuming.has_reached(self.module, self._to) else leftovers(self.module)
            return stopped
        outcome = PipelineOutcome(self.module)
        if self._to:
            outcome.resumable = resuming.resumable_text(self.module, self._source.names, self._interface)
        if self._interface:
            self._before_step("")
            entry, target = self._source.entry, find_target()
            outcome.executable = linking.link(self.module, entry, self._interface, self._kernels, target)
        return outcome

    def _find_kernels(self) -> None:
        """Records the entry's loop nests as its kernels, for as long as they are not yet branches."""
        entry = mlir.functions(self.module).get(self._source.entry)
        blocks = list(entry.regions[0].blocks) if entry else []
        found = tuple(
            KernelInfo(op.operation.name, "loops", mlir.node_names(op.location), plain_loops=True)
            for op in (blocks[0].operations if len(blocks) == 1 else ())
            if is_loop_nest(op)
        )
        self._kernels = found or self._kernels

    def _stopped(self) -> PipelineOutcome:
        entry = mlir.functions(self.module).get(self._source.entry)
        is_llvm = entry is not None and entry.operation.name == "llvm.func"
        text = resuming.resumable_text(self.module, self._source.names, self._interface if is_llvm else None)
        return PipelineOutcome(self.module, resumable=text)

    def _as_steps(
        self, passes: Iterable[Pass], schedule: str | None = None
    ) -> Iterator[PipelineStep[ir.Module]]:
        return (PipelineStep(each.name, partial(apply_pass, each, schedule=schedule)) for each in passes)

    def _run(self, planned: Iterable[PipelineStep[ir.Module]]) -> None:
        for step in planned:
            self._before_step(step.name)
            steps.run([step], self.module, self._observer)
