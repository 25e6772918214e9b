"""Creates an MLIR context with every supported dialect, and formats locations and diagnostics."""

import io

from torch_mlir import ir
from torch_mlir._mlir_libs import _stablehlo, _torchMlir
from torch_mlir.passmanager import PassManager

from torchkiln.backend import mlir

_MESSAGE_CHARS = 600


def new_context() -> ir.Context:
    context = ir.Context()
    context.enable_multithreading(False)
    _torchMlir.register_dialect(context)
    _stablehlo.register_dialect(context)
    with context, ir.Location.unknown():  # Only a pass that needs the torch_c dialect can load it.
        PassManager.parse("builtin.module(func.func(convert-torch-to-tosa))").run(
            ir.Module.create().operation
        )
    return context


def clone(module: ir.Module) -> ir.Module:
    stream = io.BytesIO()
    module.operation.write_bytecode(stream)
    return ir.Module.parse(stream.getvalue(), module.context)


def file_position(location: ir.Location) -> ir.Location | None:
    """The innermost file, line and column."""
    if isinstance(location, ir.FileLineColLoc):
        return location
    if isinstance(location, ir.NameLoc):
        return file_position(location.child_loc)
    if isinstance(location, ir.CallSiteLoc):
        return file_position(location.callee)
    parts = location.locations if isinstance(location, ir.FusedLoc) else ()
    return next((found for part in parts if (found := file_position(part)) is not None), None)


def describe_location(location: ir.Location) -> str:
    """A location as text: `line 4, column 8` in the source, `model.py:12`, or "" if unknown."""
    position = file_position(location)
    if position is None:
        return ", ".join(mlir.node_names(location))
    if position.filename == "-":
        return f"line {position.start_line}, column {position.start_col}"
    return f"{position.filename}:{position.start_line}"


def first_diagnostic(error: ir.MLIRError) -> str:
    if not error.error_diagnostics:
        return str(error)[:_MESSAGE_CHARS]
    first = error.error_diagnostics[0]
    where, message = describe_location(_location(first)), first.message.strip()[:_MESSAGE_CHARS]
    return f"{where}: {message}" if where else message


def error_line(error: ir.MLIRError) -> int:
    positions = (file_position(_location(each)) for each in error.error_diagnostics)
    return next((int(position.start_line) for position in positions if position is not None), 0)


def _location(diagnostic: ir.DiagnosticInfo) -> ir.Location:
    """A diagnostic's location as its concrete class. The bindings give only the base class."""
    return ir.Location.from_attr(diagnostic.location.attr, diagnostic.location.context)
