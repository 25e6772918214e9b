"""Describes one piece of object code to the C runtime: its stages, and the steps that run them."""

import itertools
from collections.abc import Iterator, Sequence

from torchkiln._c_export.syntax import listed, numbers, string, struct
from torchkiln.backend.runtime.control import (
    Control,
    ControlStep,
    For,
    If,
    MakeWritable,
    Measure,
    Move,
    RunStage,
    dead_after,
)
from torchkiln.backend.runtime.frame import C_INTERFACE, PLAN, RUN, FrameLayout, stage_suffix
from torchkiln.backend.runtime.manifest import Manifest

Extents = Sequence[tuple[int, int]]


def declarations(manifest: Manifest, prefix: str) -> Iterator[str]:
    for _, functions in _stages(manifest, prefix):
        for role, name in functions.items():
            yield f"void {name}({'void **' if role == 'loops' else 'int64_t *'});"


def variant_table(manifest: Manifest, prefix: str, weights: Sequence[Extents]) -> str:
    """`weights` has the parts of the file for each block of packed weights."""
    control = manifest.control or _single_stage(manifest)
    if manifest.convention == "memref":
        by_stage = [list(map(stored, weights, (spec.shape for spec in manifest.signature.weights)))]
    else:
        by_stage = [[stored(extents, ())] for extents in weights]
    steps = []
    for step, dead in zip(control.steps, dead_after(control), strict=True):
        steps += [_step(step), *[struct(kind="TK_RELEASE", targets=numbers(dead))] * bool(dead)]
    stages = zip(_stages(manifest, prefix), by_stage, strict=True)
    return struct(
        stages=listed("tk_stage", (_stage(stage, functions, own) for (stage, functions), own in stages)),
        steps=listed("tk_step", steps),
        registers=control.registers,
        results=numbers(control.results),
    )


def stored(extents: Extents, shape: Sequence[int | None]) -> str:
    parts = (struct(offset=offset, bytes=length) for offset, length in extents)
    return struct(shape=numbers(size or 0 for size in shape), extents=listed("tk_extent", parts))


def _stages(manifest: Manifest, prefix: str) -> list[tuple[Manifest, dict[str, str]]]:
    """Each stage, with its functions by their fields in tk_stage."""
    if manifest.convention == "memref":
        return [(manifest, {"loops": f"{prefix}_mlir_{C_INTERFACE}"})]
    suffixed = [(stage, stage_suffix(number)) for number, stage in enumerate(manifest.stages)]
    return [
        (stage, {"plan": prefix + PLAN + suffix, "run": prefix + RUN + suffix})
        for stage, suffix in (suffixed if manifest.control else [(manifest, "")])
    ]


def _stage(stage: Manifest, functions: dict[str, str], weights: Sequence[str]) -> str:
    layout = FrameLayout.of(stage.signature)
    results = (struct(item_bytes=s.numpy_type.itemsize, rank=len(s.shape)) for s in stage.signature.results)
    return struct(
        **functions,
        kernels=len(stage.kernels),
        first_result=layout.results,
        first_size=layout.input_shapes,
        first_result_size=layout.result_shapes,
        words=layout.words,
        results=listed("tk_result", results),
        messages=listed("char *const", map(string, stage.messages)),
        weights=listed("tk_stored", weights),
    )


def _single_stage(manifest: Manifest) -> Control:
    """The steps that call code which was not cut into stages."""
    signature, registers = manifest.signature, itertools.count()
    inputs, results = (tuple(next(registers) for _ in each) for each in (signature.inputs, signature.results))
    measures = [
        Measure(number, axis, next(registers))
        for number, spec in enumerate(signature.inputs)
        for axis in range(len(spec.shape))
    ]
    run = RunStage(0, (), inputs, tuple(measure.size for measure in measures), results)
    return Control(next(registers), (*measures, run), results)


def _step(step: ControlStep) -> str:
    match step:
        case RunStage():
            return struct(
                kind="TK_RUN",
                stage=step.stage,
                inputs=numbers(step.inputs),
                sizes=numbers(step.sizes),
                targets=numbers(step.results),
                kept=numbers(step.updated),
            )
        case Measure():
            kind = "TK_READ_SIZE" if step.axis is None else "TK_MEASURE"
            return struct(kind=kind, source=step.source, target=step.size, axis=step.axis or 0)
        case Move():
            return struct(kind="TK_MOVE", inputs=numbers(step.sources), targets=numbers(step.targets))
        case MakeWritable():
            kept = numbers(step.rivals)
            return struct(kind="TK_MAKE_WRITABLE", source=step.source, target=step.target, kept=kept)
    body = listed("tk_step", map(_step, step.body))
    match step:
        case If():
            otherwise = listed("tk_step", map(_step, step.otherwise))
            return struct(kind="TK_IF", source=step.condition, body=body, otherwise=otherwise)
        case For():
            return struct(kind="TK_FOR", source=step.times, target=step.counter, body=body)
    return struct(kind="TK_WHILE", source=step.condition, body=body)
