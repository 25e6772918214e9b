"""The tuned pipeline for a whole function, in one stage or in several."""

import functools
import time
from collections.abc import Sequence
from dataclasses import replace

from torch_mlir import ir

from torchkiln.backend import mlir
from torchkiln.backend.from_linalg.function import argument_buffers
from torchkiln.backend.from_linalg.values import Unplannable
from torchkiln.backend.loop_ir.program import LoopProgram
from torchkiln.backend.options import CompileOptions
from torchkiln.backend.pipelines import tuned
from torchkiln.backend.runtime.control import (
    Control,
    ControlStep,
    ControlSteps,
    For,
    If,
    Measure,
    Move,
    RunStage,
    While,
)
from torchkiln.backend.runtime.frame import stage_suffix
from torchkiln.backend.runtime.manifest import EntrySignature, Manifest
from torchkiln.backend.staging.linking import Linker
from torchkiln.backend.staging.liveness import with_liveness
from torchkiln.backend.staging.loop_driver import add_loop_driver
from torchkiln.backend.staging.operations import may_need_stages
from torchkiln.backend.staging.partitioner import Partitioner
from torchkiln.backend.staging.regions import read_block
from torchkiln.backend.staging.stage import StageBuilder, StagedValue
from torchkiln.backend.steps import Observer
from torchkiln.backend.target import Target


def lower_program(
    module: ir.Module, signature: EntrySignature, target: Target, options: CompileOptions, observer: Observer
) -> tuple[ir.Module, Manifest]:
    """Lower the function in as many stages as it needs, or raise Unplannable. `module` is left as it is."""
    function, start = mlir.entry_function(module), time.perf_counter()
    if len(function.body.blocks) != 1:
        raise Unplannable("branches between blocks")
    cut = may_need_stages(function) and _cut(function, signature, target)
    if not cut:
        return tuned.lower_program(module, signature, target, options, observer)
    stages, control = cut
    observer("cut-stages", time.perf_counter() - start, module)
    linker, manifests, seconds = Linker(module.context), [], 0.0
    for number, stage in enumerate(stages):
        own_signature = stage.finish()
        observer("read-loop-nests", 0.0, stage.state.program)
        lowered, manifest = tuned.lower_nests(stage.state, own_signature, options, observer)
        start = time.perf_counter()
        names = linker.add(lowered, stage_suffix(number))
        seconds += time.perf_counter() - start
        kernels = tuple(replace(kernel, name=names[kernel.name]) for kernel in manifest.kernels)
        manifests.append(replace(manifest, kernels=kernels))
    add_loop_driver(linker.module)
    observer("link-stages", seconds, linker.module)
    return linker.module, Manifest(
        "staged",
        target.level,
        signature,
        tuple(kernel for manifest in manifests for kernel in manifest.kernels),
        (),
        constant_bytes=sum(manifest.constant_bytes for manifest in manifests),
        preparation_kernels=sum(manifest.preparation_kernels for manifest in manifests),
        stages=tuple(manifests),
        control=control,
        extensions=tuple(sorted({extension for manifest in manifests for extension in manifest.extensions})),
    )


def _cut(
    function: ir.OpView, signature: EntrySignature, target: Target
) -> tuple[list[StageBuilder], Control] | None:
    """The function's stages and their control, or None if one stage does it all."""
    partitioner = Partitioner(target, function.context)
    results = read_block(partitioner, function.entry_block, _arguments(partitioner, signature, target))
    if not partitioner.stages and all(
        isinstance(step, Measure) and step.axis is not None for step in partitioner.steps
    ):
        return None
    registers = tuple(map(partitioner.register_of, results))
    partitioner.end_stage()
    stages: list[StageBuilder] = []
    steps, _ = with_liveness(_completed(partitioner, partitioner.steps, stages), frozenset(registers))
    return stages, Control(next(partitioner.registers), steps, registers)


def _arguments(partitioner: Partitioner, signature: EntrySignature, target: Target) -> list[StagedValue]:
    program, first_input = LoopProgram(target), len(signature.weights)
    arguments = [StagedValue(buffer.dtype, buffer.shape) for buffer in argument_buffers(program, signature)]
    for number, (staged, spec) in enumerate(zip(arguments, signature.weights, strict=False)):
        staged.rematerialise, staged.is_constant = (
            functools.partial(StageBuilder.take_weight, number=number, spec=spec),
            True,
        )
    for staged in arguments[first_input:]:
        staged.register = next(partitioner.registers)
    for number, shape in enumerate(program.input_shapes):
        for axis, symbol in enumerate(size.atom for size in shape):
            if symbol in program.symbols and symbol not in partitioner.sizes:
                partitioner.sizes[symbol] = next(partitioner.registers)
                partitioner.add(Measure(number, axis, partitioner.sizes[symbol]))
    return arguments


def _completed(
    partitioner: Partitioner, steps: Sequence[ControlStep], stages: list[StageBuilder]
) -> ControlSteps:
    """The steps with each stage's final inputs and results. Stages with an effect are added to `stages`."""
    completed: list[ControlStep] = []
    for step in steps:
        if isinstance(step, RunStage):
            if (stage := partitioner.stages[step.stage]).has_effect:
                inputs = tuple(register for register, _ in stage.inputs)
                sizes = tuple(partitioner.sizes[symbol] for symbol in stage.symbols)
                results, updated = tuple(stage.results), tuple(stage.updated)
                completed.append(RunStage(len(stages), tuple(stage.weights), inputs, sizes, results, updated))
                stages.append(stage)
        elif isinstance(step, If):
            body = _completed(partitioner, step.body, stages)
            completed.append(If(step.condition, body, _completed(partitioner, step.otherwise, stages)))
        elif isinstance(step, While | For):
            loop = replace(step, body=_completed(partitioner, step.body, stages))
            completed.append(replace(loop, keeps_shapes=_keeps_shapes(partitioner, loop, stages)))
        elif not isinstance(step, Move) or step.sources != step.targets:
            completed.append(step)
    return tuple(completed)


def _keeps_shapes(partitioner: Partitioner, loop: While | For, stages: Sequence[StageBuilder]) -> bool:
    measures = [step for step in loop.body if isinstance(step, Measure)]
    if any(isinstance(step, If | While | For) for step in loop.body) or any(
        m.axis is not None for m in measures
    ):
        return False
    changing = {step.size for step in measures} | ({loop.counter} if isinstance(loop, For) else set())
    shape_symbols = (
        symbol
        for step in loop.body
        if isinstance(step, RunStage)
        for symbol in stages[step.stage].shape_symbols
    )
    return changing.isdisjoint(partitioner.sizes.get(symbol) for symbol in shape_symbols)
