"""The way in: a Model and one call of it give a Program."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram

from torchkiln._dtypes import dtype_name
from torchkiln.frontend.calling import trees
from torchkiln.frontend.calling.sizes import check_dtype, check_sizes
from torchkiln.frontend.capture.agreement import check_layout_assumptions
from torchkiln.frontend.capture.example import ExampleCall
from torchkiln.frontend.capture.from_export import from_export
from torchkiln.frontend.capture.from_module import from_module
from torchkiln.frontend.capture.inspection import check_weights, fixed_axis_notes, training_notes
from torchkiln.frontend.loading.model import Model
from torchkiln.frontend.program.binding import check_plain_tensor
from torchkiln.frontend.program.program import Program
from torchkiln.frontend.program.structure import Call
from torchkiln.frontend.program.vision import reference_notes


def capture(
    model: Model,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    *,
    static: bool = False,
) -> Program:
    """`static` fixes every size at the given inputs', whatever the export or `dynamic_shapes` say."""
    example = ExampleCall.of(model, args, kwargs or {}, dynamic_shapes)
    if isinstance(model.source, ExportedProgram):
        program = from_export(model.source, example.static(), static)
    else:
        program = from_module(model.source, example.static() if static else example)
    check_weights(program)
    if program.layout_reader:
        check_layout_assumptions(program, example, program.layout_reader)
    notes = (*training_notes(program), *(() if static else fixed_axis_notes(model, program, example.dims)))
    return replace(program, notes=program.notes + notes + reference_notes(program.graph))


def tensors_of_sibling(program: Program, model: Model, call: Call, dynamic_shapes: Any) -> list[torch.Tensor]:
    """Raises unless the call differs from the program's only in strides and in dynamic sizes."""
    contract = program.binder.contract
    tensors = trees.flatten(contract.arguments, contract.positional, call.args, call.kwargs)
    for spec, tensor in zip(contract.inputs, tensors, strict=True):
        check_plain_tensor(spec.name, tensor)
        check_dtype(spec, dtype_name(tensor.dtype))
    if not isinstance(model.source, ExportedProgram):  # An export's graph is all that is known of it.
        example = ExampleCall.of(model, call.args, call.kwargs, dynamic_shapes)
        inputs = tuple(
            spec.model_copy(
                update={"shape": [None if n in axes else size for n, size in enumerate(spec.shape)]}
            )
            for spec, axes in zip(contract.inputs, example.dims, strict=True)
        )
        contract = contract.model_copy(update={"inputs": inputs, "rules": ()})
    check_sizes(contract, [tensor.shape for tensor in tensors])
    return tensors
