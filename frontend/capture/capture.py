"""Captures a Model, for one kind of call, as a Program."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import Enum
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from torchkiln._errors import Code, TorchKilnError, bad_input, in_words
from torchkiln._torch import pytree
from torchkiln._torch.dynamo import UserError
from torchkiln._torch.graphs import EXPORT_LOCK
from torchkiln._torch.shapes import GuardOnDataDependentSymNode
from torchkiln.frontend.calling.contract import Contract, Tree
from torchkiln.frontend.calling.trees import constant_tree
from torchkiln.frontend.capture.agreement import Agreement, restoring
from torchkiln.frontend.capture.dynamic_shapes import Axes, dynamic_axes, enlarged
from torchkiln.frontend.capture.inspection import (
    check_not_quantised,
    check_weights,
    fixed_axis_notes,
    mixes_types,
    training_notes,
)
from torchkiln.frontend.capture.normalising import Normalised, normalise
from torchkiln.frontend.capture.small_sizes import SmallSizeCheck
from torchkiln.frontend.loading import exported
from torchkiln.frontend.loading.model import Model, call_eager
from torchkiln.frontend.loading.modules import parameters_of
from torchkiln.frontend.program.binding import Binder, check_plain_tensor, rebuilder
from torchkiln.frontend.program.control import bodies_of, every_node
from torchkiln.frontend.program.evaluation import reason
from torchkiln.frontend.program.program import Program
from torchkiln.frontend.program.signature import Signature
from torchkiln.frontend.program.structure import CallStructure, tree_of
from torchkiln.frontend.torchscript.from_python import scripted
from torchkiln.frontend.torchscript.traceable import traceable_script
from torchkiln.frontend.tracing import export
from torchkiln.frontend.tracing.padded_encoders import zeroing_padding

_CONSTANT_TYPES = (*export.CONSTANT_TYPES, Enum, torch.dtype, torch.device)


def capture(
    model: Model,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    *,
    static: bool = False,
) -> Program:
    """`static` fixes every size at the given inputs', whatever the export or `dynamic_shapes` say."""
    args, kwargs, source = tuple(args), kwargs or {}, model.source
    if isinstance(source, ExportedProgram):
        layout, variadic = exported.layout_of(source), "args"
    else:
        parameters = parameters_of(source)
        layout, variadic = parameters.layout(args, kwargs), parameters.variadic  # type: ignore[assignment]
    leaves = layout.leaves(args, kwargs)
    dims = dynamic_axes(dynamic_shapes, layout, leaves, variadic)
    if isinstance(source, ExportedProgram):
        program = _from_export(model, source, layout, leaves, static)
    else:
        program = _from_module(model, source, layout, leaves, [{} for _ in dims] if static else dims)
    check_weights(program)
    notes = (*training_notes(program), *(() if static else fixed_axis_notes(model, program, dims)))
    return replace(program, notes=program.notes + notes)


def _from_export(
    model: Model, source: ExportedProgram, layout: CallStructure, leaves: list[Any], static: bool
) -> Program:
    values, weights = exported.user_values(source), exported.weights_of(source)
    notes: tuple[str, ...] = ()
    if any(isinstance(value, torch.SymInt) for value in values):
        notes = ("The model has a dynamic integer argument, so it was specialised to the given inputs.",)
        call = layout.call(leaves)
        with restoring(weight.read() for weight in weights.values()):
            checked = replace(model, eager=source.module())
            call_eager(
                checked, *pytree.tree_map_only(torch.Tensor, torch.clone, (call.args, dict(call.kwargs)))
            )
    else:
        with EXPORT_LOCK:
            flat = normalise(source, weights, _tensor_names(layout, values))
        program = _program(flat, source.call_spec.out_spec, layout, values)
        _check_call(program, layout, leaves)
        if not (static and flat.sizes.values):
            return program
    run = exported.runner(source, keep_origins=True)
    traceable = export.Traceable(lambda tensors, given: run(*tensors, *given), tuple(weights.values()))
    return replace(_traced(model, traceable, layout, leaves, [])[0], notes=notes)


def _from_module(
    model: Model, module: torch.nn.Module, layout: CallStructure, leaves: list[Any], dims: Sequence[Axes]
) -> Program:
    for name, leaf in zip(layout.leaf_names, leaves, strict=True):
        if isinstance(leaf, torch.Tensor):
            check_plain_tensor(name, leaf)
        elif not isinstance(leaf, _CONSTANT_TYPES):
            hint = "Convert NumPy arrays with torch.from_numpy."
            raise bad_input(
                f"Expected '{name}' to be a tensor, number, string or None, got {in_words(leaf)}.", hint
            )

    def call(_: Sequence[torch.Tensor], given: Sequence[Any]) -> Any:
        made = layout.call(given)
        with zeroing_padding(module):
            return module(*made.args, **made.kwargs)

    check_not_quantised(module)
    is_script = isinstance(module, torch.jit.ScriptModule)
    traceable = traceable_script(module, layout) if is_script else export.Traceable(call, module=module)
    try:
        program, is_frozen = _traced_at_any_size(model, traceable, layout, leaves, dims)
    except Exception as error:
        if is_script and any(dims) and isinstance(error, TorchKilnError):  # Unrolled, its loops may compile.
            return _from_module(model, module, layout, leaves, [{} for _ in dims])
        if is_script or not _may_be_control_flow(error):
            raise _explained(error, model, module, layout, leaves) from error
        try:
            return _through_script(model, module, layout, leaves, dims)
        except Exception as second:
            refusal = _explained(error, model, module, layout, leaves)
            if isinstance(error, TorchKilnError):
                refusal.hint += (
                    f" torch.jit.script was tried on it, and failed: {reason(second).partition(' File ')[0]}"
                )
            raise refusal from error
    if is_frozen and not is_script:
        with contextlib.suppress(Exception):  # Otherwise the signature checks the side that was taken.
            kept = _through_script(model, module, layout, leaves, dims)
            if any(map(bodies_of, kept.graph.nodes)):
                return kept
    if any(map(mixes_types, every_node(program.graph))):
        _run_in_eager(model, module, layout, leaves)
    if isinstance(module, fx.GraphModule):
        export.restore_fx_lines(program.graph, module)
    return program


def _may_be_control_flow(error: Exception) -> bool:
    return isinstance(error.__cause__, GuardOnDataDependentSymNode) or _breaks_constraint(error)


def _breaks_constraint(error: Exception) -> bool:
    return isinstance(error, UserError) and "onstraint" in str(error)


def _through_script(
    model: Model, module: torch.nn.Module, layout: CallStructure, leaves: list[Any], dims: Sequence[Axes]
) -> Program:
    """TorchScript is not quite Python, so the result must also match the module on the example."""
    program, _ = _traced_at_any_size(model, scripted(module, layout), layout, leaves, dims)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if not Agreement(model, program, layout, _constants(leaves)).holds(tensors):
        raise RuntimeError("the scripted model computes something else")
    return program


def _traced_at_any_size(
    model: Model, traceable: export.Traceable, layout: CallStructure, leaves: list[Any], dims: Sequence[Axes]
) -> tuple[Program, bool]:
    larger = enlarged(leaves, dims)
    try:
        program, is_frozen = _traced(model, traceable, layout, larger, dims)
        _check_call(program, layout, leaves)
    except Exception:
        if all(a is b for a, b in zip(larger, leaves, strict=True)):
            raise
        return _traced(model, traceable, layout, leaves, dims)
    return program, is_frozen


def _traced(
    model: Model, traceable: export.Traceable, layout: CallStructure, leaves: list[Any], dims: Sequence[Axes]
) -> tuple[Program, bool]:
    """Also tells whether Python code branched on a dynamic size."""
    with EXPORT_LOCK:
        trace = export.trace(traceable, leaves, dims)
        try:
            flat = normalise(trace.program, trace.weights, _tensor_names(layout, leaves), export.PREFIX)
        except TorchKilnError:
            if traceable.call_apart is None:
                raise
            return _traced(
                model, export.Traceable(traceable.call_apart, traceable.weights), layout, leaves, dims
            )
    return replace(
        _program(flat, trace.result, layout, leaves, model), notes=trace.notes
    ), trace.branches_on_sizes


def _tensor_names(layout: CallStructure, leaves: Sequence[Any]) -> list[str]:
    return [
        name for name, leaf in zip(layout.leaf_names, leaves, strict=True) if isinstance(leaf, torch.Tensor)
    ]


def _program(
    flat: Normalised,
    result: pytree.TreeSpec,
    layout: CallStructure,
    leaves: Sequence[Any],
    traced: Model | None = None,
) -> Program:
    constants, numbers = _constants(leaves), itertools.count()
    arguments = (
        constant_tree(constants[index]) if index in constants else Tree(kind="input", index=next(numbers))
        for index in range(len(leaves))
    )
    contract = Contract(
        arguments=layout.argument_trees(arguments),
        positional=layout.positional,
        result=tree_of(result, iter(flat.leaves)),
        inputs=tuple(spec.array_type for spec in flat.inputs),
        mutated=flat.mutated,
        rules=flat.rules,
        small_sizes=None,
        layouts=flat.layouts,
    )
    binder, rebuild = Binder(contract), rebuilder(result, flat.leaves, flat.mutated)
    signature = Signature(flat.inputs, flat.mutated, binder.flatten, rebuild, binder)
    program = Program(flat.graph, flat.weights, flat.state, signature)
    if traced and flat.sizes.values:
        binder.small_sizes = SmallSizeCheck(
            Agreement(traced, program, layout, constants), contract, flat.sizes
        )
    return program


def _constants(leaves: Sequence[Any]) -> dict[int, Any]:
    return {index: leaf for index, leaf in enumerate(leaves) if not isinstance(leaf, torch.Tensor)}


def _check_call(program: Program, layout: CallStructure, leaves: Sequence[Any]) -> None:
    if layout.is_plain:
        program.signature.flatten(tuple(leaves), {})
    else:
        call = layout.call(leaves)
        program.signature.flatten(call.args, call.kwargs)


def _run_in_eager(model: Model, module: torch.nn.Module, layout: CallStructure, leaves: list[Any]) -> None:
    call = layout.call([leaf.clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves])
    with restoring(module.buffers()):
        call_eager(model, call.args, call.kwargs)


def _explained(
    error: Exception, model: Model, module: torch.nn.Module, layout: CallStructure, leaves: list[Any]
) -> TorchKilnError:
    """Blames the model or its inputs if it fails in eager too, and the capture if not."""
    if isinstance(error, TorchKilnError):
        return error
    try:
        _run_in_eager(model, module, layout, leaves)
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
