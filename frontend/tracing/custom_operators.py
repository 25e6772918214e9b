"""Traces a custom operator's body in its place, where that body is ordinary PyTorch."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchkiln._torch import pytree
from torchkiln._torch.custom_ops import (
    MUTATION_WRAPPERS,
    namespace_of,
    overload_for,
    python_kernel,
    unrecorded,
)
from torchkiln._torch.ops import OpOverload, schema_of
from torchkiln.frontend.program import origins, vision
from torchkiln.frontend.program.quantisation import stays_whole

_NOT_CUSTOM = (None, "aten", "prim", "prims", "profiler", "torchkiln", vision.NAMESPACE)
_HARMLESS_PACKAGES = {*sys.stdlib_module_names, "torch", "numpy"}
_MEMORY_ACCESSORS = {
    *("data_ptr", "const_data_ptr", "untyped_storage", "storage", "numpy", "__array__", "__dlpack__"),
}


def has_body(function: Any) -> bool:
    """Whether it is a custom operator written in Python, and one that is not called only for side effects."""
    if not isinstance(function, OpOverload) or function.namespace in _NOT_CUSTOM or stays_whole(function):
        return False
    schema = schema_of(function)
    return bool(schema.returns or schema.is_mutable) and python_kernel(function) is not None


def traceable_body(function: Any, args: Any, kwargs: Any) -> Callable[..., Any] | None:
    """What to trace in place of this call. None leaves the call in the graph, to be refused by name."""
    if namespace_of(function) in _NOT_CUSTOM:
        return MUTATION_WRAPPERS.get(function)
    op = overload_for(function, args, kwargs)
    body = python_kernel(op) if has_body(op) else None
    if body is None:
        return None
    # A body that fails halfway must leave nothing in the graph, so it is tried on other tensors first.
    try:
        with unrecorded(), _refusing_extensions():
            args, kwargs = pytree.tree_map_only(torch.Tensor, torch.empty_like, (args, kwargs))
            with _Trial():
                body(*args, **kwargs)
    except Exception:
        return None
    return body


class _NeedsMemory(Exception):
    """The body hands a tensor to other code, which a trace would miss, and which a fake tensor may crash."""


class _Trial(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _MEMORY_ACCESSORS:
            raise _NeedsMemory
        body = traceable_body(func, args, kwargs or {})
        with self if body else contextlib.nullcontext():
            return (body or func)(*args, **(kwargs or {}))


@contextlib.contextmanager
def _refusing_extensions() -> Iterator[None]:
    """Stops the body before it calls a function of a C extension. A running profiler is left alone."""

    def watch(frame: FrameType, event: str, function: Any) -> None:
        package = (
            (getattr(function, "__module__", None) or "torch").partition(".")[0]
            if event == "c_call"
            else "torch"
        )
        if package not in _HARMLESS_PACKAGES and origins.is_model_code(frame):
            raise _NeedsMemory

    if sys.getprofile() is not None:
        yield
        return
    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)
