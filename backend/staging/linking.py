"""Joins the stages' code, in the LLVM dialect, into one module."""

from torch_mlir import ir

from torchkiln.backend.runtime.frame import FRAME_ENTRY_POINTS

_REFERENCES = {"llvm.call": "callee", "llvm.mlir.addressof": "global_name"}


class Linker:
    """Merges modules into one, and keeps one copy of functions that are equal."""

    def __init__(self, context: ir.Context) -> None:
        self.module = ir.Module.create(ir.Location.unknown(context))
        self._declared: set[str] = set()
        self._defined: dict[str, str] = {}

    def add(self, module: ir.Module, suffix: str) -> dict[str, str]:
        """Takes what `module` holds, and gives the new name of each thing that it defined."""
        operations = {op.attributes["sym_name"].value: op for op in module.body.operations}
        names = {name: name + suffix for name, op in operations.items() if not _is_declaration(op)}
        unseen = set(names)
        for name, op in operations.items():
            if name not in names:
                if name not in self._declared:
                    self._declared.add(name)
                    self.module.body.append(op)
                continue
            # What a function calls before it is seen must keep the name that it was called by.
            is_promised = name not in unseen
            unseen -= {name, *_rename_references(op, names)}
            if op.operation.name == "llvm.func" and name not in FRAME_ENTRY_POINTS and not is_promised:
                op.attributes["sym_name"] = ir.StringAttr.get("unnamed", module.context)
                names[name] = self._defined.setdefault(op.get_asm(use_local_scope=True), names[name])
            if names[name] == name + suffix:
                op.attributes["sym_name"] = ir.StringAttr.get(names[name], module.context)
                self.module.body.append(op)
        return names


def _is_declaration(op: ir.OpView) -> bool:
    return bool(op.operation.name == "llvm.func" and not len(op.regions[0].blocks))


def _rename_references(function: ir.OpView, names: dict[str, str]) -> set[str]:
    found = set()

    def visit(op: ir.Operation) -> ir.WalkResult:
        key = _REFERENCES.get(op.name)
        if key and key in op.attributes and (name := op.attributes[key].value) in names:
            found.add(name)
            op.attributes[key] = ir.FlatSymbolRefAttr.get(names[name], op.context)
        return ir.WalkResult.ADVANCE

    function.operation.walk(visit)
    return found
