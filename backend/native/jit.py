"""From the LLVM dialect to native code, by MLIR's ExecutionEngine."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from torch_mlir import ir
from torch_mlir.execution_engine import ExecutionEngine

from torchkiln._errors import Code, TorchKilnError
from torchkiln.backend import mlir
from torchkiln.backend.native.half_support import add_bfloat16_conversions
from torchkiln.backend.runtime.library import Library, load_support_libraries
from torchkiln.backend.target import Target

# Kernels arrive already tiled and vectorised: higher levels take longer and make the same code.
_OPTIMISATION_LEVEL = 1


def build_native(module: ir.Module, target: Target, entry_points: Sequence[str]) -> tuple[Library, bytes]:
    """The loaded code, and the object file that holds it."""
    load_support_libraries()
    add_bfloat16_conversions(module)
    _set_target(module, target)
    try:
        engine = ExecutionEngine(module, opt_level=_OPTIMISATION_LEVEL)
    except RuntimeError:
        raise _not_native(module) from None
    addresses = {name: engine.raw_lookup(name) for name in entry_points}
    if not all(addresses.values()):
        raise _not_native(module)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.o"
        engine.dump_to_object_file(str(path))
        return Library(addresses, engine), path.read_bytes()


def _set_target(module: ir.Module, target: Target) -> None:
    features = ", ".join(f'"+{feature}"' for feature in target.features)
    with module.context:
        for function in mlir.functions(module).values():
            function.attributes["target_cpu"] = ir.StringAttr.get(target.level)
            function.attributes["target_features"] = ir.Attribute.parse(
                f"#llvm.target_features<[{features}]>"
            )


def _not_native(module: ir.Module) -> TorchKilnError:
    left = {op.operation.name for op in mlir.descendants(module.operation)}
    names = ", ".join(sorted(name for name in left if not name.startswith("llvm.")))
    cause = f"these operations did not reach LLVM: {names}" if names else "it calls a function that is absent"
    return TorchKilnError(f"The program cannot be made native: {cause}.", code=Code.LOWERING_FAILED)
