"""The way in: a Model and one call of it give a Program."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.export import ExportedProgram

from torchkiln.frontend.capture.example import ExampleCall
from torchkiln.frontend.capture.from_export import from_export
from torchkiln.frontend.capture.from_module import from_module
from torchkiln.frontend.capture.inspection import check_weights, fixed_axis_notes, training_notes
from torchkiln.frontend.loading.model import Model
from torchkiln.frontend.program.program import Program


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
    notes = (*training_notes(program), *(() if static else fixed_axis_notes(model, program, example.dims)))
    return replace(program, notes=program.notes + notes)
