"""Captures an ExportedProgram: as it stands if it can be, and else by tracing its graph again."""

from dataclasses import replace

import torch
from torch.export import Dim, ExportedProgram

from torchkiln._errors import Code, TorchKilnError
from torchkiln._torch.custom_ops import called_by
from torchkiln._torch.graphs import EXPORT_LOCK
from torchkiln.frontend.capture.agreement import run_in_eager
from torchkiln.frontend.capture.assembling import assemble, check_call, traced
from torchkiln.frontend.capture.example import ExampleCall
from torchkiln.frontend.loading import exported
from torchkiln.frontend.normalising.normalise import normalise
from torchkiln.frontend.program.program import Program, autocast_dtype
from torchkiln.frontend.tracing.custom_operators import has_body
from torchkiln.frontend.tracing.export import Traceable
from torchkiln.frontend.tracing.flex_attention import FLEX

_SPECIALISED = "The model has a dynamic integer argument, so it was specialised to the given inputs."


def from_export(source: ExportedProgram, example: ExampleCall, static: bool) -> Program:
    declared, weights = replace(example, leaves=exported.user_values(source)), exported.weights_of(source)
    has_dynamic_number = any(isinstance(value, torch.SymInt) for value in declared.leaves)
    rules: tuple[str, ...] = ()  # The export's own limits on sizes, which a new trace does not know.
    if has_dynamic_number:  # Only `module()` checks the number's range.
        checked = replace(example, model=replace(example.model, eager=source.module()))
        run_in_eager(checked, [weight.read() for weight in weights.values()])
    else:
        with EXPORT_LOCK, torch.autocast("cpu", enabled=False):
            flat = normalise(source, weights, declared.tensor_names)
        program = assemble(flat, source.call_spec.out_spec, declared)
        is_final = not (autocast_dtype() or (static and flat.sizes.values) or _hides_operations(program))
        if _fits_in_memory(program, example) and is_final:
            return program
        if not static:
            rules = flat.rules
            dims = [
                {axis: Dim.AUTO for axis, n in enumerate(spec.shape) if isinstance(n, str)}
                for spec in flat.inputs
            ]
            example = replace(example, dims=dims).with_small_axes_fixed()
    run = exported.runner(source, keep_origins=True)
    program, _ = traced(
        Traceable(lambda tensors, given: run(*tensors, *given), (*weights.values(),)), example
    )
    contract = program.binder.contract
    program.binder.contract = contract.model_copy(update={"rules": (*rules, *contract.rules)})
    return replace(program, notes=(_SPECIALISED,) if has_dynamic_number else ())


def _hides_operations(program: Program) -> bool:
    """Whether it calls something that a trace would replace by ordinary operations."""
    return any(node.target in FLEX or has_body(called_by(node)) for node in program.graph.nodes)


def _fits_in_memory(program: Program, example: ExampleCall) -> bool:
    """Whether the example is laid out as the program needs. Raises if anything else is wrong with it."""
    try:
        check_call(program, example)
    except TorchKilnError as error:
        if error.code != Code.UNSUPPORTED_OPERATION:
            raise
        return False
    return True
