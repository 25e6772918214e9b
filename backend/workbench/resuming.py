"""Stops a lowering at a stage, and writes and reads the text from which it resumes."""

from typing import TypeVar

from pydantic import TypeAdapter, ValidationError
from torch_mlir import ir

from torchkiln._errors import Code, TorchKilnError
from torchkiln.backend.runtime.manifest import Manifest
from torchkiln.backend.workbench.native.interface import EntryInterface
from torchkiln.backend.workbench.passes.completion import Phase, next_passes

# A stage is reached once nothing is left for the phases before this one.
_FIRST_PHASE_AFTER = {
    "torch": Phase.IMPORT,
    "tosa": Phase.TOSA_NAMED,
    "linalg": Phase.TENSORS,
    "loops": Phase.BRANCHES,
}
# The LLVM dialect no longer says what a function takes, so its text carries that.
_INTERFACE, _MANIFEST = "torchkiln.interface", "torchkiln.manifest"
_NAMES = "torchkiln.argument_names"  # printing renames the arguments, by which inputs bind
_Embedded = TypeVar("_Embedded")


def has_reached(module: ir.Module, stage: str | None) -> bool:
    """Whether the module is lowered as far as `stage`. False for llvm, where a lowering ends anyway."""
    return stage in _FIRST_PHASE_AFTER and next(next_passes(module, _FIRST_PHASE_AFTER[stage]), None) is None


def resumable_text(
    module: ir.Module,
    names: tuple[str, ...] = (),
    interface: EntryInterface | None = None,
    manifest: Manifest | None = None,
) -> str:
    """The module with no constant elided. `manifest` is for the code of the built-in pipelines."""
    for name, value in ((_NAMES, names), (_INTERFACE, interface), (_MANIFEST, manifest)):
        if value:
            text = TypeAdapter(type(value)).dump_json(value).decode()
            module.operation.attributes[name] = ir.StringAttr.get(text, module.context)
    return str(module.operation.get_asm())


def embedded_names(module: ir.Module) -> tuple[str, ...] | None:
    return _embedded(module, _NAMES, tuple[str, ...])


def embedded_interface(module: ir.Module) -> EntryInterface | None:
    return _embedded(module, _INTERFACE, EntryInterface)


def embedded_manifest(module: ir.Module) -> Manifest | None:
    return _embedded(module, _MANIFEST, Manifest)


def _embedded(module: ir.Module, name: str, kind: type[_Embedded]) -> _Embedded | None:
    if name not in module.operation.attributes:
        return None
    try:
        return TypeAdapter(kind).validate_json(module.operation.attributes[name].value)
    except (ValidationError, AttributeError):
        raise TorchKilnError(
            f"The module's attribute {name} is damaged.",
            code=Code.INVALID_MLIR,
            hint="Leave it as it was written: it says how the code is called.",
        ) from None
