"""Compile PyTorch models to fast CPU code, and check them against eager."""

import importlib
from typing import TYPE_CHECKING

from torchkiln._errors import TorchKilnError

if TYPE_CHECKING:
    from torchkiln._api import compare, compile, diagnose

__all__ = ["TorchKilnError", "compare", "compile", "diagnose"]


def __getattr__(name: str) -> object:
    """The functions load on first use, because they import torch and that takes seconds."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("torchkiln._api"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
