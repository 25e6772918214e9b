"""From a model and one call of it to native code."""

import dataclasses
import time
from collections.abc import Callable, Hashable
from typing import Any

import torch

from torchkiln._errors import Code, TorchKilnError
from torchkiln._fallback.executable import PartitionedExecutable
from torchkiln._fallback.partition import Partition, eager_operations, lower_with_fallback
from torchkiln._precision.plans import apply_plan
from torchkiln._schemas.options import Limits
from torchkiln._schemas.precision import LayerReport, Precision, PrecisionPlan
from torchkiln._schemas.report import IR_STAGES, Lowering, Stage, StageTime
from torchkiln._system.memory import gc_paused
from torchkiln.backend.compiler import compile_module
from torchkiln.backend.options import PIPELINES, CompileOptions
from torchkiln.backend.runtime.executable import Executable
from torchkiln.backend.steps import Observer
from torchkiln.backend.workbench.custom import compile_with_pipeline
from torchkiln.frontend.capture.capture import capture, tensors_of_sibling
from torchkiln.frontend.loading.model import Model
from torchkiln.frontend.lowering.pipeline import Lowered, lower
from torchkiln.frontend.program.control import every_node
from torchkiln.frontend.program.program import Program, autocast_dtype
from torchkiln.frontend.program.structure import Call

OnStage = Callable[[Stage], None]


@dataclasses.dataclass(frozen=True)
class BuildSource:
    """All that it takes to build the same model for another call."""

    model: Model
    options: CompileOptions
    dynamic_shapes: Any
    limits: Limits | None
    plan: PrecisionPlan | None = None

    def build(self, call: Call, program: Program | None = None) -> "Build":
        return build(
            self.model, call, self.options, self.dynamic_shapes, self.limits, plan=self.plan, program=program
        )

    def capture(self, call: Call, *, static: bool = False) -> Program:
        program = capture(self.model, call.args, call.kwargs, self.dynamic_shapes, static=static)
        _check_size(program, self.limits or Limits())
        return program

    def kind_of(self, program: Program, call: Call) -> Hashable | None:
        """What a version for this call would be specialised to. None if no version may take it."""
        try:
            tensors = tensors_of_sibling(program, self.model, call, self.dynamic_shapes)
        except TorchKilnError:
            return None
        return autocast_dtype(), *((t.shape, t.stride(), t.storage_offset()) for t in tensors)


@dataclasses.dataclass(frozen=True)
class Build:
    program: Program
    lowered: Lowered
    executable: Executable | PartitionedExecutable
    stages: tuple[StageTime, ...]
    notes: tuple[str, ...]
    options: CompileOptions = dataclasses.field(default_factory=CompileOptions)
    source: BuildSource | None = None
    plan: PrecisionPlan | None = None  # with every layer at the precision that `program` has
    layers: tuple[LayerReport, ...] = ()

    @property
    def precision(self) -> Precision:
        return "exact" if self.plan is None or self.plan.is_exact else self.plan.precision

    def ir(self, stage: str) -> str:
        if stage not in IR_STAGES:
            raise TorchKilnError(
                f"There is no IR stage {stage!r}: expected one of {', '.join(IR_STAGES)}.",
                code=Code.UNKNOWN_STAGE,
            )
        return self.lowered.ir(stage) if stage in ("torch", "tosa") else self.executable.ir(stage)

    @property
    def counts(self) -> Lowering:
        kernels = self.executable.kernels
        return Lowering(
            tosa=self.lowered.tosa,
            direct=self.lowered.direct,
            eager=len(eager_operations(self.lowered)),
            kernels=len(kernels),
            plain_loops=sum(kernel.plain_loops for kernel in kernels),
        )


@gc_paused()
def build(
    model: Model,
    call: Call,
    options: CompileOptions,
    dynamic_shapes: Any = None,
    limits: Limits | None = None,
    on_stage: OnStage = lambda stage: None,
    plan: PrecisionPlan | None = None,
    program: Program | None = None,
) -> Build:
    """A dynamic program that cannot be compiled as such is specialised to this call, with a note.

    `program` is the call's exact one, if it has been captured already.
    """
    clock, source = _Clock(), BuildSource(model, options, dynamic_shapes, limits, plan)

    def captured(static: bool) -> Program:
        program = source.capture(call, static=static)
        clock.lap("capture")
        return program

    def compiled(program: Program, *notes: str) -> Build:
        on_stage("import")
        applied = plan and apply_plan(program, plan)
        program = applied.program if applied else program
        lowered = lower_program(program, options)
        clock.lap("import")
        on_stage("compile")
        executable = compile_lowered(lowered, options, clock.step)
        clock.lap("load from cache" if executable.cached else "other")
        return Build(
            program,
            lowered,
            executable,
            clock.stages(),
            (*program.notes, *executable.notes, *notes),
            options,
            source,
            applied.plan if applied else None,
            applied.layers if applied else (),
        )

    if program is None:
        on_stage("capture")
        program = captured(static=False)
    try:
        return compiled(program)
    except TorchKilnError as error:
        is_dynamic = any(isinstance(size, str) for spec in program.signature.inputs for size in spec.shape)
        if error.code == Code.INTERNAL_ERROR or not is_dynamic:
            raise
        clock.lap("dynamic attempt")
        cause = " ".join(error.message.split())[:300]
    return compiled(captured(static=True), f"The dynamic sizes were fixed at those of these inputs. {cause}")


def lower_program(program: Program, options: CompileOptions) -> Lowered:
    return lower_with_fallback(program) if options.fallback else lower(program)


def compile_lowered(
    lowered: Lowered, options: CompileOptions, observer: Observer = lambda name, seconds, subject: None
) -> Executable | PartitionedExecutable:
    """By one of our pipelines, or by the user's own passes, which the workbench runs."""
    if isinstance(lowered, Partition):
        stages = {stage: _native(each, options, observer) for stage, each in lowered.stages.items()}
        return PartitionedExecutable(lowered, stages)
    return _native(lowered, options, observer)


def _native(lowered: Lowered, options: CompileOptions, observer: Observer) -> Executable:
    if options.pipeline in PIPELINES:
        return compile_module(lowered.mlir, options, observer)
    return compile_with_pipeline(lowered.mlir, options.pipeline, observer)


def _check_size(program: Program, limits: Limits) -> None:
    limits.check_graph(sum(node.op == "call_function" for node in every_node(program.graph)))
    for index, node in enumerate(program.results):
        value = node.meta["val"]
        if isinstance(value, torch.Tensor) and isinstance(value.numel(), int):
            limits.check_tensor(f"Output {index}", value.numel() * value.element_size())


class _Clock:
    """Shares out the time since it was made among named stages."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}
        self._accounted_until = time.perf_counter()

    def step(self, name: str, seconds: float, subject: object = None) -> None:
        self._seconds[name] = self._seconds.get(name, 0.0) + seconds
        self._accounted_until += seconds

    def lap(self, name: str) -> None:
        self.step(name, max(0.0, time.perf_counter() - self._accounted_until))

    def stages(self) -> tuple[StageTime, ...]:
        return tuple(StageTime(stage=name, seconds=seconds) for name, seconds in self._seconds.items())
