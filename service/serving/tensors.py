"""Tensors as the Open Inference Protocol describes them. The server sees only their bytes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from torchkiln._served import ANY_SIZE, Datatype, TensorSpec

Shape = tuple[int, ...]
Bytes = bytes | bytearray | memoryview

# PyTorch's name for each.
DTYPE_NAMES: dict[Datatype, str] = {
    "BOOL": "bool",
    "UINT8": "uint8",
    "INT8": "int8",
    "INT16": "int16",
    "INT32": "int32",
    "INT64": "int64",
    "FP16": "float16",
    "BF16": "bfloat16",
    "FP32": "float32",
    "FP64": "float64",
}
# NumPy has no bfloat16, so it holds the bits.
NUMPY_TYPES = {
    datatype: np.dtype("uint16" if datatype == "BF16" else name) for datatype, name in DTYPE_NAMES.items()
}


@dataclass(frozen=True, slots=True)
class Tensor:
    """`data` is row-major and little-endian."""

    shape: Shape
    data: Bytes


def shapes_of(tensors: Sequence[Tensor]) -> tuple[Shape, ...]:
    return tuple([tensor.shape for tensor in tensors])


def admits(spec: TensorSpec, shape: Shape) -> bool:
    return shape == spec.shape or (
        len(shape) == len(spec.shape)
        and all(wanted in (size, ANY_SIZE) for wanted, size in zip(spec.shape, shape, strict=True))
    )


def byte_size(spec: TensorSpec, shape: Shape) -> int:
    return math.prod(shape) * NUMPY_TYPES[spec.datatype].itemsize


def listed(specs: Sequence[TensorSpec]) -> str:
    return ", ".join(f"{spec.name!r} ({spec.datatype} {list(spec.shape)})" for spec in specs) or "nothing"


def expectation(inputs: Sequence[TensorSpec]) -> str:
    free = any(ANY_SIZE in spec.shape for spec in inputs)
    return f"The model expects {listed(inputs)}{', where -1 is a size that may vary' if free else ''}."
