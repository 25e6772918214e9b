"""Captures an ExportedProgram: as it stands if it can be, and else by tracing its graph again."""

from dataclasses import replace

import torch
from torch.export import ExportedProgram

from torchkiln._torch.graphs import EXPORT_LOCK
from torchkiln.frontend.capture.agreement import run_in_eager
from torchkiln.frontend.capture.assembling import assemble, check_call, traced
from torchkiln.frontend.capture.example import ExampleCall
from torchkiln.frontend.loading import exported
from torchkiln.frontend.normalising.normalise import normalise
from torchkiln.frontend.program.program import Program
from torchkiln.frontend.tracing.export import Traceable

_SPECIALISED = "The model has a dynamic integer argument, so it was specialised to the given inputs."


def from_export(source: ExportedProgram, example: ExampleCall, static: bool) -> Program:
    declared, weights = replace(example, leaves=exported.user_values(source)), exported.weights_of(source)
    has_dynamic_number = any(isinstance(value, torch.SymInt) for value in declared.leaves)
    if has_dynamic_number:  # Only `module()` checks the number's range.
        checked = replace(example, model=replace(example.model, eager=source.module()))
        run_in_eager(checked, [weight.read() for weight in weights.values()])
    else:
        with EXPORT_LOCK:
            flat = normalise(source, weights, declared.tensor_names)
        program = assemble(flat, source.call_spec.out_spec, declared)
        check_call(program, example)
        if not (static and flat.sizes.values):
            return program
    run = exported.runner(source, keep_origins=True)
    program, _ = traced(
        Traceable(lambda tensors, given: run(*tensors, *given), (*weights.values(),)), example
    )
    return replace(program, notes=(_SPECIALISED,) if has_dynamic_number else ())
