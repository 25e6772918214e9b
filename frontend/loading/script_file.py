"""Reads a TorchScript file onto the CPU, with the types of the inputs that it was traced on."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from torchkiln._torch.modules import ScriptFileReader, script_methods
from torchkiln.frontend.program import vision

_TRACED_INPUTS = "traced_inputs.pkl"


def read_script(path: Path) -> torch.nn.Module:
    module: Any = torch.jit.load(_with_known_operators(path), map_location="cpu")
    # map_location moves tensors, but not the devices that a trace wrote into the code.
    for part in module.modules():
        for method in script_methods(part).values():
            for node in method.graph.findAllNodes("prim::Constant"):
                if node.output().type().kind() == "DeviceObjType" and node.hasAttribute("value"):
                    node.s_("value", "cpu")
    return module  # type: ignore[no-any-return]


def _with_known_operators(path: Path) -> Path | io.BytesIO:
    """The file, or a copy that calls our versions of torchvision's operators."""
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if "/code/" in name and name.endswith(".py")]
        code = {name: archive.read(name).decode("latin-1") for name in names}
        changed = {name: new for name, old in code.items() if (new := vision.renamed_in(old)) != old}
        if not changed:
            return path
        copy = io.BytesIO()
        with zipfile.ZipFile(copy, "w") as written:
            for name in archive.namelist():
                written.writestr(
                    name, changed[name].encode("latin-1") if name in changed else archive.read(name)
                )
    copy.seek(0)
    return copy


def read_traced_types(path: Path) -> list[torch.dtype | None]:
    """`torch.jit.save` stores a trace's inputs without their values, so they cannot serve as examples."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Any:
            return reference[1].dtype

        def find_class(self, module: str, name: str) -> Any:
            if name.startswith("_rebuild_tensor"):
                return lambda dtype, *_: dtype
            return super().find_class(module, name)

    archive = ScriptFileReader(str(path))
    if _TRACED_INPUTS not in archive.get_all_records():
        return []
    inputs = Unpickler(io.BytesIO(archive.get_record(_TRACED_INPUTS))).load().get("forward", ())
    return [dtype if isinstance(dtype, torch.dtype) else None for dtype in inputs]
