"""Reads MLIR text or bytecode into a module, and chooses its entry function."""

import codecs
import contextlib
import re
from dataclasses import dataclass

from torch_mlir import ir

from torchkiln._errors import Code, TorchKilnError
from torchkiln.backend import mlir
from torchkiln.backend.workbench.context import error_line, first_diagnostic, first_message, new_context
from torchkiln.backend.workbench.source import old_syntax, old_tosa, pasted

_BYTECODE = b"ML\xefR"
# Errors that are found only once the whole text has been parsed.
_AFTER_PARSING = re.compile(r"^'[\w.]+' op |undeclared SSA value|never defined")


@dataclass(frozen=True)
class MlirSource:
    """A parsed source. `schedule` is a transform script found in it; `names` are its arguments'."""

    module: ir.Module
    entry: str
    schedule: str | None = None
    names: tuple[str, ...] = ()
    text: str = ""

    @property
    def function(self) -> ir.OpView:
        return mlir.functions(self.module)[self.entry]

    @property
    def has_elided_constants(self) -> bool:
        """Whether a resource lacks its data. It would be compiled as whatever lies in memory."""
        used = set(re.findall(r"dense_resource<([\w.$-]+)>", self.text))
        return any(not re.search(rf'\b{re.escape(name)}"?: *"0x', self.text) for name in used)


def read_source(content: bytes, notes: list[str], entry: str | None = None) -> MlirSource:
    text = "" if content.startswith(_BYTECODE) else pasted.extract_code(_decode(content), notes)
    if content.startswith(_BYTECODE):
        try:
            module = ir.Module.parse(content, new_context())
        except ir.MLIRError as error:
            raise _unusable(f"The bytecode cannot be read: {first_diagnostic(error)}.") from None
    else:
        module = _parse_or_upgrade(text, notes)
    schedule = _take_schedule(module)
    _unwrap(module)
    name = _choose_entry(module, entry, notes)
    _restrict_buffers(module, notes)
    _name_lines(module)
    return MlirSource(module, name, schedule, _argument_names(module, name, text), text)


def _argument_names(module: ir.Module, entry: str, text: str) -> tuple[str, ...]:
    header = re.search(rf"func\s+(?:\w+\s+)?@{re.escape(entry)}\s*\(((?:[^{{]|\{{[^%{{}}]*\}})*)", text)
    count = len(mlir.functions(module)[entry].regions[0].blocks[0].arguments)
    return tuple(re.findall(r"%([\w.$-]+)\s*:", header[1])[:count]) if header else ()


def _decode(content: bytes) -> str:
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    if "\0" in text:
        raise _unusable(f"The source is neither MLIR nor a saved model: it starts with {content[:16]!r}.")
    return re.sub(r"\r\n?", "\n", text).replace("\xa0", " ")


def _parse_or_upgrade(text: str, notes: list[str]) -> ir.Module:
    with contextlib.suppress(ir.MLIRError):
        return _as_it_is(text, notes)
    text = pasted.without_surroundings(text, notes)
    failures: list[ir.MLIRError] = []
    for read in (_as_it_is, _as_old_syntax, *[_as_old_tosa] * ("tosa." in text)):
        upgrades: list[str] = []
        try:
            module = read(text, upgrades)
        except ir.MLIRError as error:
            failures.append(error)
        else:
            notes += upgrades
            return module
    # The reading that got furthest found the fault that no upgrade mends.
    parsed = [error for error in failures if _AFTER_PARSING.search(first_message(error))]
    cause = first_diagnostic(parsed[-1] if parsed else max(reversed(failures), key=error_line))
    raise _unusable(*pasted.find_omission(text, cause) or [f"The MLIR does not parse at {cause}."])


def _as_it_is(text: str, notes: list[str]) -> ir.Module:
    return ir.Module.parse(text, new_context())


def _as_old_syntax(text: str, notes: list[str]) -> ir.Module:
    return ir.Module.parse(old_syntax.upgrade(text, notes), new_context())


def _as_old_tosa(text: str, notes: list[str]) -> ir.Module:
    context = new_context()
    context.allow_unregistered_dialects = True
    context.dialects["tosa"]
    module = ir.Module.parse(old_tosa.as_unregistered(old_syntax.upgrade(text, notes)), context)
    old_tosa.rebuild(module)
    notes.append(
        "Old syntax was upgraded. TOSA from before 1.0 now has `values` on constants, permutations as "
        "attributes, shapes as operands, zero points, accumulator types and no quantised types."
    )
    return ir.Module.parse(module.operation.get_asm(enable_debug_info=True), new_context())


def _take_schedule(module: ir.Module) -> str | None:
    scripts = [
        op
        for op in mlir.descendants(module.operation)
        if op.operation.name.startswith("transform.") and op.operation.parent.name == "builtin.module"
    ]
    if not scripts:
        return None
    body = "\n".join(op.operation.get_asm(use_local_scope=True, enable_debug_info=True) for op in scripts)
    for op in scripts:
        op.erase()
    for op in list(module.body.operations):
        if op.operation.name == "builtin.module" and not len(op.regions[0].blocks[0].operations):
            op.erase()
    return f"module attributes {{transform.with_named_sequence}} {{\n{body}\n}}"


def _unwrap(module: ir.Module) -> None:
    """Removes nested modules. The parser adds one around text with anything beside its module."""
    while [op.operation.name for op in module.body.operations] == ["builtin.module"]:
        inner = module.body.operations[0]
        for op in list(inner.regions[0].blocks[0].operations):
            module.body.append(op)
        inner.erase()


def _choose_entry(module: ir.Module, wanted: str | None, notes: list[str]) -> str:
    defined = [name for name, function in mlir.functions(module).items() if len(function.regions[0].blocks)]
    if not defined:
        raise _unusable("The source defines no function.", "Put the operations in a func.func.")
    is_compiled = "torchkiln.manifest" in module.operation.attributes  # its entry points are our own
    if wanted is not None and not is_compiled:
        if wanted.removeprefix("@") not in defined:
            raise _unusable(f"There is no function @{wanted}.", f"The source has {', '.join(defined[:20])}.")
        return wanted.removeprefix("@")
    if usual := [name for name in ("main", "forward") if name in defined]:
        return usual[0]
    called = {
        getattr(op.attributes["callee"], "value", None)
        for op in mlir.descendants(module.operation)
        if "callee" in op.attributes
    }
    roots = [name.removeprefix("_mlir_ciface_") for name in defined if name not in called] or defined
    if len(roots) > 1 and not is_compiled:
        notes.append(
            f"Of several functions, @{roots[0]} is the one that runs. The option `entry` picks another."
        )
    return roots[0]


def _restrict_buffers(module: ir.Module, notes: list[str]) -> None:
    found = [
        op
        for op in mlir.descendants(module.operation)
        if op.operation.name == "bufferization.to_tensor" and "restrict" not in op.attributes
    ]
    for op in found:
        op.attributes["restrict"] = ir.UnitAttr.get(module.context)
    if found:
        notes.append("`bufferization.to_tensor` was marked `restrict`, which one-shot-bufferize requires.")


def _name_lines(module: ir.Module) -> None:
    """Names each location after its line, since kernels are reported by the names in locations."""
    for op in mlir.descendants(module.operation):
        location = op.location
        if isinstance(location, ir.FileLineColLoc) and op.operation.name not in ("func.func", "llvm.func"):
            op.operation.location = ir.Location.name(line_node(location.start_line), location, module.context)


def line_node(line: int) -> str:
    return f"line_{line}"


def _unusable(message: str, hint: str = "") -> TorchKilnError:
    hint = hint or "Send MLIR in the Torch, TOSA, StableHLO, Linalg or arith dialects, or a saved model."
    return TorchKilnError(message, code=Code.INVALID_MLIR, hint=hint)
