"""Compile PyTorch models to fast CPU code, and check them against eager."""

import importlib
from typing import TYPE_CHECKING

from torchkiln._errors import TorchKilnError

if TYPE_CHECKING:
    from torchkiln._api import compare, compile, diagnose
    from torchkiln._artifact.loading import load
    from torchkiln._assertion import assert_parity
    from torchkiln._client.client import Client

__all__ = ["Client", "TorchKilnError", "assert_parity", "compare", "compile", "diagnose", "load"]

_MODULES = {"Client": "_client.client", "assert_parity": "_assertion", "load": "_artifact.loading"}


def __getattr__(name: str) -> object:
    """Each name loads on first use. Most import torch, which takes seconds; the others must work without."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"torchkiln.{_MODULES.get(name, '_api')}"), name)
    except ModuleNotFoundError as error:
        error.add_note(
            f"torchkiln.{name} needs the whole of torchkiln. The runtime has only load and Client."
        )
        raise


def __dir__() -> list[str]:
    return sorted(__all__)
