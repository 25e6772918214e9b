"""Scripts an `nn.Module` whose Python branches and loops export cannot follow."""

import warnings
from dataclasses import replace

import torch

from torchkiln._torch.modules import has_hooks
from torchkiln.frontend.program.structure import CallStructure
from torchkiln.frontend.torchscript.traceable import traceable_script
from torchkiln.frontend.tracing.export import Traceable, read_by_path


def scripted(module: torch.nn.Module, layout: CallStructure) -> Traceable:
    """Scripts the module, keeping its own weights. Raises if TorchScript cannot take it."""
    if has_hooks(module):
        raise RuntimeError("it has hooks")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        traceable = traceable_script(torch.jit.script(module), layout)
    return replace(traceable, weights=tuple(read_by_path(weight, module) for weight in traceable.weights))
