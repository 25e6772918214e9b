"""Imports and exercises, in the fork server, what every job would otherwise load on first use."""

import importlib
import os
import pkgutil

import torch

from torchkiln import backend
from torchkiln.frontend.capture.capture import capture
from torchkiln.frontend.loading.load import load
from torchkiln.frontend.lowering.decompose.program import decompose

_ON_FIRST_USE = (
    "llvmlite.binding",
    "numpy.ma",
    *(f"torch_mlir.dialects.{name}" for name in ("builtin", "complex", "linalg", "llvm", "math", "tensor")),
)


def warm_up() -> None:
    """Warms up without starting a thread or making an MLIR context: neither survives a fork."""
    torch.set_num_threads(1)
    compiler = (module.name for module in pkgutil.walk_packages(backend.__path__, f"{backend.__name__}."))
    for name in (*_ON_FIRST_USE, *compiler):
        importlib.import_module(name)

    example = (torch.ones(1, 2),)
    module = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LayerNorm(2)).eval()
    with os.fdopen(os.memfd_create("warm-up"), "wb") as archive:  # in memory, since the disk may be full
        torch.export.save(torch.export.export(module, example), archive)
        archive.flush()
        decompose(capture(load(f"/proc/self/fd/{archive.fileno()}"), example, {}))
