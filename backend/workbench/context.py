"""MLIR helpers for the workbench: a context with every dialect, sizes, locations and diagnostics."""

import io

from torch_mlir import ir
from torch_mlir._mlir_libs import _stablehlo, _torchMlir
from torch_mlir.dialects import arith, memref, tensor
from torch_mlir.passmanager import PassManager

from torchkiln.backend import mlir

_MESSAGE_CHARS = 600
_LOOPS = ("linalg.", "tm_tensor.", "scf.for", "scf.parallel", "scf.while", "affine.for", "affine.parallel")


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


def is_loop_nest(op: ir.OpView) -> bool:
    return bool(op.operation.name.startswith(_LOOPS))


def index_constant(number: int) -> ir.Value:
    return arith.constant(ir.IndexType.get(), number)


def size_of(value: ir.Value, axis: int) -> ir.Value:
    """The size of a tensor or memref along an axis, as an index."""
    if not value.type.is_dynamic_dim(axis):
        return index_constant(value.type.shape[axis])
    return (memref if isinstance(value.type, ir.MemRefType) else tensor).dim(value, index_constant(axis))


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


def first_message(error: ir.MLIRError) -> str:
    messages = (each.message for each in error.error_diagnostics)
    return next(messages, str(error)).strip()[:_MESSAGE_CHARS]


def first_diagnostic(error: ir.MLIRError) -> str:
    """The first message, after its location."""
    where = next((describe_location(_location(each)) for each in error.error_diagnostics), "")
    return f"{where}: {first_message(error)}" if where else first_message(error)


def error_line(error: ir.MLIRError) -> int:
    positions = (file_position(_location(each)) for each in error.error_diagnostics)
    return next((int(position.start_line) for position in positions if position is not None), 0)


def _location(diagnostic: ir.DiagnosticInfo) -> ir.Location:
    """A diagnostic's location as its concrete class. The bindings give only the base class."""
    return ir.Location.from_attr(diagnostic.location.attr, diagnostic.location.context)
