"""Tensors as shapes and raw bytes, which is all that the server's own process handles."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torchkiln._dtypes import BY_DATATYPE
from torchkiln._schemas.served import ANY_SIZE, TensorSpec

Shape = tuple[int, ...]
Bytes = bytes | bytearray | memoryview


@dataclass(frozen=True, slots=True)
class RawTensor:
    """A shape and its row-major, little-endian bytes."""

    shape: Shape
    data: Bytes


def shapes_of(tensors: Sequence[RawTensor]) -> tuple[Shape, ...]:
    return tuple([tensor.shape for tensor in tensors])


def admits(spec: TensorSpec, shape: Shape) -> bool:
    return shape == spec.shape or (
        len(shape) == len(spec.shape)
        and all(wanted in (size, ANY_SIZE) for wanted, size in zip(spec.shape, shape, strict=True))
    )


def byte_size(spec: TensorSpec, shape: Shape) -> int:
    return math.prod(shape) * BY_DATATYPE[spec.datatype].size


def listed(specs: Sequence[TensorSpec]) -> str:
    return ", ".join(f"{spec.name!r} ({spec.datatype} {list(spec.shape)})" for spec in specs) or "nothing"


def expectation(inputs: Sequence[TensorSpec]) -> str:
    free = any(ANY_SIZE in spec.shape for spec in inputs)
    return f"The model expects {listed(inputs)}{', where -1 is a size that may vary' if free else ''}."
