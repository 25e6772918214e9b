"""Operators, their schemas and the dispatcher."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.autograd import grad_mode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as disable_dispatch_modes

__all__ = [
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "TorchDispatchMode",
    "decomposition_table",
    "disable_dispatch_modes",
    "enable_python_dispatcher",
]

assert_async = torch._assert_async
below_autograd = torch._C._AutoDispatchBelowAutograd
disable_autocast = torch._C._DisableAutocast
disable_torch_function = torch._C.DisableTorchFunction
parse_schema = torch._C.parse_schema
set_grad_enabled = torch._C._set_grad_enabled
INFERENCE_MODE_SWITCHES = (grad_mode._enter_inference_mode, grad_mode._exit_inference_mode)

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def any_mode_is_active() -> bool:
    """Whether a torch function mode, such as a default device, or a dispatch mode intercepts operations."""
    return bool(torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack())


def op_name(op: OpOverload) -> str:
    """The name without its namespace or overload, such as `add`."""
    return op._opname


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def is_composite(op: OpOverload) -> bool:
    """Whether PyTorch defines the operator in terms of others."""
    return bool(op._can_decompose())


def python_composite(op: OpOverload) -> Callable[..., Any]:
    """The definition of a composite operator that fake tensors run."""
    return op.py_kernels[_COMPOSITE]


def native_composite(op: OpOverload) -> Callable[..., Any]:
    """The definition of a composite operator that eager runs."""
    return partial(op._op_dk, _COMPOSITE)


@contextlib.contextmanager
def composed_as(kernels: Mapping[OpOverload, Callable[..., Any]]) -> Iterator[None]:
    """Has fake tensors run these in place of PyTorch's own definitions. Hold the export lock."""

    def use(chosen: Mapping[OpOverload, Callable[..., Any]]) -> None:
        for op, kernel in chosen.items():
            op.py_kernels[_COMPOSITE] = kernel
            op._dispatch_cache.clear()

    stock = {op: python_composite(op) for op in kernels}
    try:
        use(kernels)
        yield
    finally:
        use(stock)
