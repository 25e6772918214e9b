"""Tensors as they appear in a report."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from torchkiln._dtypes import dtype_name
from torchkiln._parity.errors import as_real
from torchkiln._schemas.report import INLINE_ELEMENTS, Output, TensorInfo, Value
from torchkiln._torch import pytree
from torchkiln.frontend.program.evaluation import leaves
from torchkiln.frontend.program.program import Program
from torchkiln.frontend.program.structure import Call, field_names, flatten


def json_value(number: bool | int | float) -> Value:
    if math.isfinite(number):
        return number
    if math.isnan(number):
        return "NaN"
    return "Infinity" if number > 0 else "-Infinity"


def input_infos(program: Program, call: Call) -> list[TensorInfo]:
    inputs = zip(program.signature.inputs, program.signature.flatten(call.args, call.kwargs), strict=True)
    return [TensorInfo(name=spec.name, dtype=dtype_name(t.dtype), shape=list(t.shape)) for spec, t in inputs]


def inline_output(name: str, tensor: torch.Tensor, key: str | None = None) -> Output:
    small = tensor.numel() <= INLINE_ELEMENTS
    data = [json_value(number) for number in as_real(tensor).reshape(-1).tolist()] if small else None
    return Output(name=name, dtype=dtype_name(tensor.dtype), shape=list(tensor.shape), key=key, data=data)


def output_keys(result: Any) -> list[str | None]:
    """Where each output lies in the result, such as `hidden_states[2]`. None if only positions lead there."""
    values, spec = flatten(result)
    paths = [path for path, value in zip(_paths(spec), values, strict=True) if leaves(value)]
    return [
        "".join(f".{key}" if isinstance(key, str) else f"[{key!r}]" for key in path).removeprefix(".")
        if any(isinstance(key, str) for key in path)
        else None
        for path in paths
    ]


def _paths(spec: pytree.TreeSpec) -> Iterator[tuple[Any, ...]]:
    if spec.is_leaf():
        yield ()
    for key, child in zip(field_names(spec.context, spec.num_children), spec.children(), strict=True):
        yield from ((key, *path) for path in _paths(child))
