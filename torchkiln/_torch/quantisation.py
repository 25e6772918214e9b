"""The operators of PT2E quantisation, and the one by which export reads a tensor subclass."""

from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # defines `quantized_decomposed`
import torch.export.custom_ops  # defines `export`
from torch.utils._python_dispatch import is_traceable_wrapper_subclass as is_wrapper_subclass

__all__ = ["is_wrapper_subclass"]

decomposed: Any = torch.ops.quantized_decomposed
inner_tensor = torch.ops.export.access_subclass_inner_tensor.default


def script_class_name(value: Any) -> str:
    """The last part of a TorchScript object's class name."""
    return str(value._type().name())


def script_class_path(value: Any) -> str:
    return str(value._type().qualified_name())
