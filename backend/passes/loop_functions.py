"""Gives each loop nest of a bufferized function a function of its own.

LLVM's time grows much faster than a function's length, and equal functions are then compiled once.
"""

from torch_mlir import ir
from torch_mlir.dialects import func

from torchkiln.backend import mlir
from torchkiln.backend.steps import passes


def outline_loop_nests(module: ir.Module) -> None:
    entry = mlir.functions(module).get(mlir.ENTRY)
    if entry is None:
        return
    for number, op in enumerate(list(entry.entry_block.operations)):
        # A failed check returns from the function that it is in, so it has to stay in this one.
        if op.operation.name.startswith("linalg.") and not any(map(mlir.is_check, mlir.descendants(op))):
            with module.context, op.location:
                _outline(op, f"nest_{number}", module)
    passes("duplicate-function-elimination").apply(module)


def _outline(op: ir.OpView, name: str, module: ir.Module) -> None:
    captured = mlir.captured(op)
    constants = [v for v in captured if isinstance(v, ir.OpResult) and v.owner.name == "arith.constant"]
    arguments = [value for value in captured if value not in constants]
    kinds = [value.type for value in arguments]
    function = func.FuncOp(name, (kinds, []), visibility="private", ip=ir.InsertionPoint(module.body))
    function.attributes["llvm.no_inline"] = ir.UnitAttr.get()
    if "iterator_types" in op.attributes and "reduction" in str(op.attributes["iterator_types"]):
        # Only elementwise work is ever done in place. Knowing that, LLVM keeps the sum in a register.
        apart = {"llvm.noalias": ir.UnitAttr.get()}
        function.arg_attrs = [ir.DictAttr.get(apart if isinstance(k, ir.MemRefType) else {}) for k in kinds]
    with ir.InsertionPoint(function.add_entry_block()):
        inside = dict(zip(arguments, function.arguments, strict=True))
        inside |= {value: value.owner.operation.clone().result for value in constants}
        mlir.rebind(op.operation.clone(), inside)
        func.ReturnOp([])
    func.CallOp(function, arguments, ip=ir.InsertionPoint(op))
    op.erase()
