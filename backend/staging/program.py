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
from torchkiln.backend.runtime.control import Control, For, If, Measure, Move, RunStage, Step, Steps, While
from torchkiln.backend.runtime.frame import stage_suffix
from torchkiln.backend.runtime.manifest import EntrySignature, Manifest
from torchkiln.backend.staging.cutter import Cutter
from torchkiln.backend.staging.linking import Linker
from torchkiln.backend.staging.liveness import with_rivals
from torchkiln.backend.staging.operations import may_need_stages
from torchkiln.backend.staging.regions import read_block
from torchkiln.backend.staging.repeater import add_repeater
from torchkiln.backend.staging.stage import Held, Stage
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
        observer("read-loop-nests", 0.0, stage.reading.program)
        lowered, manifest = tuned.lower_reading(stage.reading, own_signature, options, observer)
        start = time.perf_counter()
        names = linker.add(lowered, stage_suffix(number))
        seconds += time.perf_counter() - start
        kernels = tuple(replace(kernel, name=names[kernel.name]) for kernel in manifest.kernels)
        manifests.append(replace(manifest, kernels=kernels))
    add_repeater(linker.module)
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
    )


def _cut(
    function: ir.OpView, signature: EntrySignature, target: Target
) -> tuple[list[Stage], Control] | None:
    """None if one stage does it all."""
    cutter = Cutter(target, function.context)
    results = read_block(cutter, function.entry_block, _arguments(cutter, signature, target))
    if not cutter.stages and all(
        isinstance(step, Measure) and step.axis is not None for step in cutter.steps
    ):
        return None
    registers = tuple(map(cutter.register_of, results))
    cutter.end_stage()
    stages: list[Stage] = []
    steps, _ = with_rivals(_completed(cutter, cutter.steps, stages), frozenset(registers))
    return stages, Control(next(cutter.registers), steps, registers)


def _arguments(cutter: Cutter, signature: EntrySignature, target: Target) -> list[Held]:
    program, first_input = LoopProgram(target), len(signature.weights)
    arguments = [Held(buffer.dtype, buffer.shape) for buffer in argument_buffers(program, signature)]
    for number, (held, spec) in enumerate(zip(arguments, signature.weights, strict=False)):
        held.remake, held.fixed = functools.partial(Stage.take_weight, number=number, spec=spec), True
    for held in arguments[first_input:]:
        held.register = next(cutter.registers)
    for number, shape in enumerate(program.input_shapes):
        for axis, symbol in enumerate(size.atom for size in shape):
            if symbol in program.symbols and symbol not in cutter.sizes:
                cutter.sizes[symbol] = next(cutter.registers)
                cutter.add(Measure(number, axis, cutter.sizes[symbol]))
    return arguments


def _completed(cutter: Cutter, steps: Sequence[Step], stages: list[Stage]) -> Steps:
    """With what each stage came to take and give. Those that do anything are added to `stages`."""
    completed: list[Step] = []
    for step in steps:
        if isinstance(step, RunStage):
            if (stage := cutter.stages[step.stage]).has_effect:
                inputs = tuple(register for register, _ in stage.inputs)
                sizes = tuple(cutter.sizes[symbol] for symbol in stage.symbols)
                results, updated = tuple(stage.results), tuple(stage.updated)
                completed.append(RunStage(len(stages), tuple(stage.weights), inputs, sizes, results, updated))
                stages.append(stage)
        elif isinstance(step, If):
            body = _completed(cutter, step.body, stages)
            completed.append(If(step.condition, body, _completed(cutter, step.otherwise, stages)))
        elif isinstance(step, While | For):
            loop = replace(step, body=_completed(cutter, step.body, stages))
            completed.append(replace(loop, keeps_shapes=_keeps_shapes(cutter, loop, stages)))
        elif not isinstance(step, Move) or step.sources != step.targets:
            completed.append(step)
    return tuple(completed)


def _keeps_shapes(cutter: Cutter, loop: While | For, stages: Sequence[Stage]) -> bool:
    measures = [step for step in loop.body if isinstance(step, Measure)]
    if any(isinstance(step, If | While | For) for step in loop.body) or any(
        m.axis is not None for m in measures
    ):
        return False
    changing = {step.size for step in measures} | ({loop.counter} if isinstance(loop, For) else set())
    shaping = (
        symbol for step in loop.body if isinstance(step, RunStage) for symbol in stages[step.stage].shaping
    )
    return changing.isdisjoint(cutter.sizes.get(symbol) for symbol in shaping)
