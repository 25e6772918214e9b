"""Captures a module by tracing it, or by scripting it where it has branches and loops to keep."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum
from typing import Any

import torch
from torch import fx

from torchkiln._errors import Code, TorchKilnError, bad_input, in_words
from torchkiln._torch.dynamo import UserError
from torchkiln._torch.shapes import GuardOnDataDependentSymNode
from torchkiln.frontend.capture.agreement import agrees, run_in_eager
from torchkiln.frontend.capture.assembling import check_call, traced
from torchkiln.frontend.capture.example import ExampleCall
from torchkiln.frontend.capture.hidden_state import hidden_state_notes
from torchkiln.frontend.capture.inspection import mixes_types
from torchkiln.frontend.program.binding import check_plain_tensor
from torchkiln.frontend.program.control import bodies_of, every_node
from torchkiln.frontend.program.evaluation import reason
from torchkiln.frontend.program.program import Program
from torchkiln.frontend.torchscript.from_python import scripted
from torchkiln.frontend.torchscript.traceable import traceable_script
from torchkiln.frontend.tracing import export
from torchkiln.frontend.tracing.export import Trace, Traceable
from torchkiln.frontend.tracing.packed_weights import watching_layers, with_unpacked_layers
from torchkiln.frontend.tracing.padded_encoders import zeroing_padding

_CONSTANT_TYPES = (*export.CONSTANT_TYPES, Enum, torch.dtype, torch.device)


def from_module(module: torch.nn.Module, example: ExampleCall) -> Program:
    _check_leaves(example)
    if isinstance(module, torch.jit.ScriptModule):
        program = _from_script(module, example)
    else:
        program = _from_python(with_unpacked_layers(module), example)
    if any(map(mixes_types, every_node(program.graph))):
        run_in_eager(example, module.buffers())
    if isinstance(module, fx.GraphModule):
        export.restore_fx_lines(program.graph, module)
    return watching_layers(program, module)


def _from_script(module: torch.nn.Module, example: ExampleCall) -> Program:
    traceable = traceable_script(module, example.structure)
    try:
        return _traced_at_any_size(traceable, example)[0]
    except Exception as error:
        if any(example.dims) and isinstance(error, TorchKilnError) and error.code != Code.INTERNAL_ERROR:
            return _from_script(module, example.static())  # Unrolled, its loops may compile.
        raise _explained(error, module, example) from error


def _from_python(module: torch.nn.Module, example: ExampleCall) -> Program:
    def call(_: Sequence[torch.Tensor], leaves: Sequence[Any]) -> Any:
        made = example.structure.call(leaves)
        with zeroing_padding(module):
            return module(*made.args, **made.kwargs)

    traceable = Traceable(call, module=module)
    try:
        program, trace = _traced_at_any_size(traceable, example)
    except Exception as error:
        if not (isinstance(error.__cause__, GuardOnDataDependentSymNode) or _breaks_constraint(error)):
            raise _explained(error, module, example) from error
        try:
            return _through_script(module, example)
        except Exception as second:
            refusal = _explained(error, module, example)
            if isinstance(error, TorchKilnError):
                cause = reason(second).partition(" File ")[0]
                refusal.hint += f" torch.jit.script was tried on it, and failed: {cause}"
            raise refusal from error
    notes = hidden_state_notes(traceable, example.with_small_axes_fixed(), program, trace)
    if trace.branches_on_sizes:
        with contextlib.suppress(Exception):  # Otherwise the signature checks the side that was taken.
            kept = _through_script(module, example)
            if any(map(bodies_of, kept.graph.nodes)):
                return kept
    return replace(program, notes=notes)


def _through_script(module: torch.nn.Module, example: ExampleCall) -> Program:
    """TorchScript is not quite Python, so the result must also match the module on the example."""
    program, _ = _traced_at_any_size(scripted(module, example.structure), example)
    if not agrees(program, example):
        raise RuntimeError("the scripted model computes something else")
    return program


def _traced_at_any_size(traceable: Traceable, example: ExampleCall) -> tuple[Program, Trace]:
    """Export fixes an axis whose example has size 0 or 1, so those are first tried at size 2."""
    shapes = [
        tuple(max(size, 2) if axis in axes else size for axis, size in enumerate(tensor.shape))
        for tensor, axes in zip(example.tensors, example.dims, strict=True)
    ]
    if shapes != [tensor.shape for tensor in example.tensors]:
        larger = [t if t.shape == n else t.new_zeros(n) for t, n in zip(example.tensors, shapes, strict=True)]
        with contextlib.suppress(Exception):
            program, trace = traced(traceable, example.with_tensors(larger))
            check_call(program, example)
            return program, trace
    program, trace = traced(traceable, example.with_small_axes_fixed())
    try:
        check_call(program, example)
    except TorchKilnError:
        if not any(example.dims):
            raise
        return _traced_at_any_size(traceable, example.static())  # A size that follows from these is 0 or 1.
    return program, trace


def _check_leaves(example: ExampleCall) -> None:
    for name, leaf in zip(example.structure.leaf_names, example.leaves, strict=True):
        if isinstance(leaf, torch.Tensor):
            check_plain_tensor(name, leaf)
        elif not isinstance(leaf, _CONSTANT_TYPES):
            raise bad_input(
                f"Expected '{name}' to be a tensor, number, string or None, got {in_words(leaf)}.",
                "Convert NumPy arrays with torch.from_numpy.",
            )


def _breaks_constraint(error: Exception) -> bool:
    return isinstance(error, UserError) and "onstraint" in str(error)


def _explained(error: Exception, module: torch.nn.Module, example: ExampleCall) -> TorchKilnError:
    """Blames the model or its inputs if it fails in eager too, and the capture if not."""
    if isinstance(error, TorchKilnError):
        return error
    try:
        run_in_eager(example, module.buffers())
    except TorchKilnError as raised:
        return raised
    if _breaks_constraint(error):
        violation = str(error).split("The error above")[0].strip()
        return TorchKilnError(
            f"The model does not admit these dynamic_shapes. {violation}",
            code=Code.BAD_OPTION,
            hint='List the axes, as in {"x": [0]}, to have their ranges inferred.',
        )
    place = export.failing_line(error, "The model")
    return TorchKilnError(
        f"{place} runs in eager PyTorch but could not be captured: {reason(error)}",
        code=Code.UNSUPPORTED_MODEL,
        hint="The model must be one that torch.export can trace: no NumPy, and no use of a tensor's storage.",
    )
