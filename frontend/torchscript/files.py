"""Reads a TorchScript file onto the CPU, with the inputs that it was traced on."""

import io
import pickle
from pathlib import Path
from typing import Any

import torch

from torchkiln.frontend.model import Call

_TRACED_INPUTS = "traced_inputs"


def read_script(path: Path) -> torch.nn.Module:
    with path.open("rb") as file:
        module: Any = torch.jit.load(file, map_location="cpu")
    # map_location moves tensors, but not the devices that a trace wrote into the code.
    for part in module.modules():
        for method in part._c._method_names():
            for node in part._c._get_method(method).graph.findAllNodes("prim::Constant"):
                if node.output().type().kind() == "DeviceObjType" and node.hasAttribute("value"):
                    node.s_("value", "cpu")
    return module  # type: ignore[no-any-return]


def read_traced_inputs(path: Path) -> Call | None:
    """`torch.jit.save` stores them, and `torch.jit.load` leaves them out."""
    with path.open("rb") as file:
        archive = torch._C.PyTorchFileReader(file)
        if not archive.has_record(f"{_TRACED_INPUTS}.pkl"):
            return None

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, reference: Any) -> Any:
                _, kind, key, *_ = reference
                data = bytearray(archive.get_record(f"{_TRACED_INPUTS}/{key}"))
                storage = (
                    torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0)
                ).untyped_storage()
                return torch.TypedStorage(wrap_storage=storage, dtype=kind.dtype, _internal=True)

        inputs = Unpickler(io.BytesIO(archive.get_record(f"{_TRACED_INPUTS}.pkl"))).load().get("forward")
    return Call(tuple(inputs)) if inputs else None
