"""Dynamo and Inductor. Importing this takes seconds."""

import importlib

from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.exc import UserError

__all__ = ["UserError", "compile_lock"]


def load_inductor_with_freezing() -> None:
    """Freezing cannot be an option of the call, since Dynamo reads it first."""
    importlib.import_module("torch._inductor.compile_fx")
    importlib.import_module("torch._inductor.config").freezing = True  # type: ignore[attr-defined]
