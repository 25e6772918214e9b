"""Makes the compiler wrong at one operation of a model, to see whether diagnosis finds it."""

import contextlib
from dataclasses import replace
from unittest import mock

import torch

from torchkiln.backend.loop_ir.expr import apply, constant
from torchkiln.backend.pipelines import tuned
from torchkiln.frontend.lowering import pipeline
from torchkiln.frontend.lowering.steps.graph import Step, Value
from torchkiln.frontend.program.program import origin_of

FUSION = "fuse-epilogues"


@contextlib.contextmanager
def wrong_lowering(module, factor=1.05):
    """Scales the result of the operation in `module`, on every pipeline."""
    decompose = pipeline.decompose

    def corrupted(operation):
        if origin_of(operation.node).module != module or not operation.steps:
            return operation
        *steps, last = operation.steps
        right = Value(last.results[0].shape, last.results[0].dtype)
        scale = Step(torch.ops.aten.mul.Tensor, {"self": right, "other": factor}, last.results[:1])
        return replace(operation, steps=(*steps, replace(last, results=(right, *last.results[1:])), scale))

    def wrong(program):
        decomposed = decompose(program)
        return replace(decomposed, operations=tuple(map(corrupted, decomposed.operations)))

    with mock.patch.object(pipeline, "decompose", wrong):
        yield


@contextlib.contextmanager
def wrong_fusion(root, node, factor=1.05):
    """Scales what a kernel stores, only once the graph's `node` is fused onto the reduction `root`."""

    def corrupted(nest):
        if not nest.reductions or not {root, node} <= set(nest.nodes):
            return nest
        scaled = (apply("arith.mulf", store.value, constant("f32", factor)) for store in nest.stores)
        return replace(
            nest, stores=tuple(replace(s, value=v) for s, v in zip(nest.stores, scaled, strict=True))
        )

    def wrong(step):
        def run(program):
            step.apply(program)
            program.nests = list(map(corrupted, program.nests))

        return replace(step, apply=run)

    with mock.patch.object(tuned, "OPTIMISE", [wrong(s) if s.name == FUSION else s for s in tuned.OPTIMISE]):
        yield
