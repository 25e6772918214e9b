"""Does once, in the workers' parent, the importing that would otherwise be left to every job."""

import importlib
import pkgutil
import tempfile
from pathlib import Path

import torch

from torchkiln import backend
from torchkiln.frontend.capture import capture
from torchkiln.frontend.loading import load
from torchkiln.frontend.lowering.decompose import decompose

_ON_FIRST_USE = (
    "llvmlite.binding",
    "numpy.ma",
    *(f"torch_mlir.dialects.{name}" for name in ("builtin", "complex", "linalg", "llvm", "math", "tensor")),
)


def warm_up() -> None:
    """Starts no thread and makes no MLIR context: neither survives a fork."""
    torch.set_num_threads(1)
    compiler = (module.name for module in pkgutil.walk_packages(backend.__path__, f"{backend.__name__}."))
    for name in (*_ON_FIRST_USE, *compiler):
        importlib.import_module(name)

    example = (torch.ones(1, 2),)
    module = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LayerNorm(2)).eval()
    with tempfile.NamedTemporaryFile(suffix=".pt2") as archive:
        torch.export.save(torch.export.export(module, example), archive.name)
        decompose(capture(load(Path(archive.name)), example, {}))
