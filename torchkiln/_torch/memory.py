"""Reads a tensor's memory in place. PyTorch takes `data_ptr()` and `numpy()` for writes."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

address_of: Callable[[torch.Tensor], int] = torch.Tensor.const_data_ptr  # type: ignore[attr-defined]


def memory_of(tensor: torch.Tensor) -> NDArray[Any]:
    """The bits of its elements, from the first in memory to the last. The tensor must outlive them."""
    bits = np.dtype("V16" if tensor.dtype == torch.complex128 else f"u{tensor.element_size()}")
    if not tensor.numel():
        return np.empty(0, bits)
    memory = (ctypes.c_char * (_span(tensor) * bits.itemsize)).from_address(address_of(tensor))
    return np.frombuffer(memoryview(memory), bits)


def view_of(tensor: torch.Tensor) -> NDArray[Any]:
    """The bits of its elements, with its shape and strides."""
    strides = [stride * tensor.element_size() for stride in tensor.stride()]
    return np.lib.stride_tricks.as_strided(memory_of(tensor), tensor.shape, strides)


def strided_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike `clone`, it keeps the gaps and overlaps between elements."""
    if tensor.layout != torch.strided or tensor.is_contiguous() or not tensor.numel():
        return tensor.detach().clone()
    memory = tensor.detach().as_strided((_span(tensor),), (1,))
    return memory.clone().as_strided(tensor.shape, tensor.stride())


def _span(tensor: torch.Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
