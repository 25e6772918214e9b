"""Tensors as they appear in a report."""

import math

import torch

from torchkiln._dtypes import dtype_name
from torchkiln._schemas.report import INLINE_ELEMENTS, Output, TensorInfo, Value


def json_value(number: bool | int | float) -> Value:
    if math.isfinite(number):
        return number
    if math.isnan(number):
        return "NaN"
    return "Infinity" if number > 0 else "-Infinity"


def tensor_info(name: str, tensor: torch.Tensor) -> TensorInfo:
    return TensorInfo(name=name, dtype=dtype_name(tensor.dtype), shape=list(tensor.shape))


def inline_output(name: str, tensor: torch.Tensor) -> Output:
    small = tensor.numel() <= INLINE_ELEMENTS
    data = [json_value(number) for number in tensor.reshape(-1).tolist()] if small else None
    return Output(name=name, dtype=dtype_name(tensor.dtype), shape=list(tensor.shape), data=data)
