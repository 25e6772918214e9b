"""Where a lowering can stop, and the text from which it can resume."""

from typing import TypeVar

from pydantic import TypeAdapter, ValidationError
from torch_mlir import ir

from torchkiln._errors import Code, TorchKilnError
from torchkiln.backend.runtime.manifest import Manifest
from torchkiln.backend.workbench.completion import LoweringPhase, next_passes
from torchkiln.backend.workbench.interface import Interface

# A stage is reached once nothing is left for the phases before this one.
_FIRST_PHASE_AFTER = {
    "torch": LoweringPhase.IMPORT,
    "tosa": LoweringPhase.TOSA_NAMED,
    "linalg": LoweringPhase.TENSORS,
    "loops": LoweringPhase.BRANCHES,
}
# The LLVM dialect no longer says what a function takes, so its text carries that.
_INTERFACE, _MANIFEST = "torchkiln.interface", "torchkiln.manifest"
_Carried = TypeVar("_Carried")


def has_reached(module: ir.Module, stage: str | None) -> bool:
    """Never for llvm, where a lowering ends anyway."""
    return stage in _FIRST_PHASE_AFTER and next(next_passes(module, _FIRST_PHASE_AFTER[stage]), None) is None


def resumable_text(
    module: ir.Module, interface: Interface | None = None, manifest: Manifest | None = None
) -> str:
    """Whole, with no constant elided. `manifest` is for the code of the built-in pipelines."""
    for name, kind, value in ((_INTERFACE, Interface, interface), (_MANIFEST, Manifest, manifest)):
        if value is not None:
            text = TypeAdapter(kind).dump_json(value).decode()
            module.operation.attributes[name] = ir.StringAttr.get(text, module.context)
    return str(module.operation.get_asm())


def carried_interface(module: ir.Module) -> Interface | None:
    return _carried(module, _INTERFACE, Interface)


def carried_manifest(module: ir.Module) -> Manifest | None:
    return _carried(module, _MANIFEST, Manifest)


def _carried(module: ir.Module, name: str, kind: type[_Carried]) -> _Carried | None:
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
