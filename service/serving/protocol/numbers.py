"""Converts tensor data to and from JSON lists. A value out of range is refused, never wrapped."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import to_json

from torchkiln._dtypes import BY_DATATYPE, Datatype
from torchkiln.service.serving.tensors import Bytes, Shape

_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


CHUNK_VALUES = 2**15  # converted at a time, which bounds the Python objects and the wait for the GIL


class LazyValues(ABC):
    """A tensor's values that are not Python objects yet."""

    @abstractmethod
    def chunks(self, shape: Shape) -> Iterator[list[Any]]:
        """The values in row-major order. Raises `ValueError` if they do not fit `shape`."""


def to_bytes(data: Any, datatype: Datatype, shape: Shape) -> bytearray:
    """Packs `data`, which is flat or nested as `shape`. Raises `ValueError` if it does not fit."""
    chunks = (
        data.chunks(shape)
        if isinstance(data, LazyValues)
        else [_flat(data if isinstance(data, list) else [data], shape)]
    )
    packed, count = bytearray(), 0
    for values in chunks:
        count += len(values)
        packed += _pack(values, datatype)
    check_count(count, shape)
    return packed


def to_json_list(data: Bytes, datatype: Datatype) -> Iterator[bytes]:
    """The pieces of a flat JSON list."""
    array = np.frombuffer(data, BY_DATATYPE[datatype].numpy)
    yield b"["
    for start in range(0, len(array), CHUNK_VALUES):
        chunk = array[start : start + CHUNK_VALUES]
        values = (_from_bfloat16(chunk) if datatype == "BF16" else chunk).tolist()
        yield b"," * bool(start) + to_json(values, inf_nan_mode="strings")[1:-1]
    yield b"]"


def check_count(count: int, shape: Shape) -> None:
    if count != math.prod(shape):
        raise ValueError(f"has {count:,} values, but its shape {list(shape)} has {math.prod(shape):,}")


def badly_nested(shape: Shape) -> ValueError:
    return ValueError(f"has data that is neither flat nor nested as its shape, {list(shape)}")


def _pack(values: list[Any], datatype: Datatype) -> bytes:
    if datatype in ("FP16", "BF16", "FP32", "FP64"):
        return _floats(values, datatype).tobytes()
    kinds = (bool, int) if datatype == "BOOL" else (int,)
    if not set(map(type, values)).issubset(kinds):
        values = [_whole(value, kinds, datatype) for value in values]
    low, high = (0, 1) if datatype == "BOOL" else _range(datatype)
    for extreme in (min(values, default=0), max(values, default=0)):
        if not low <= extreme <= high:
            raise _cannot_hold(extreme, datatype)
    return np.array(values, BY_DATATYPE[datatype].numpy).tobytes()


def _flat(data: list[Any], shape: Shape) -> list[Any]:
    if not data or not isinstance(data[0], list):
        return data
    level = [data]
    for size in shape:
        if not all(isinstance(part, list) and len(part) == size for part in level):
            raise badly_nested(shape)
        level = list(itertools.chain.from_iterable(level))
    return level


def _floats(values: list[Any], datatype: Datatype) -> NDArray[Any]:
    if not set(map(type, values)) <= {int, float}:
        values = [_real(value, datatype) for value in values]
    try:
        exact = np.array(values, np.float64)
    except OverflowError:
        raise _cannot_hold(max(values, key=abs), datatype) from None
    with np.errstate(over="ignore"):
        rounded = _to_bfloat16(exact) if datatype == "BF16" else exact.astype(BY_DATATYPE[datatype].numpy)
    overflowed = np.isinf(_from_bfloat16(rounded) if datatype == "BF16" else rounded) & np.isfinite(exact)
    if overflowed.any():
        raise _cannot_hold(values[overflowed.argmax()], datatype)
    return rounded


def _real(value: Any, datatype: Datatype) -> Any:
    if isinstance(value, str) and value in _NOT_FINITE:
        return _NOT_FINITE[value]
    if type(value) not in (int, float):
        raise _cannot_hold(value, datatype)
    return value


def _whole(value: Any, kinds: tuple[type, ...], datatype: Datatype) -> Any:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if type(value) not in kinds:
        raise _cannot_hold(value, datatype)
    return value


def _range(datatype: Datatype) -> tuple[int, int]:
    limits = np.iinfo(BY_DATATYPE[datatype].numpy)
    return limits.min, limits.max


def _to_bfloat16(exact: NDArray[np.float64]) -> NDArray[np.uint16]:
    """To the nearest even, by way of float32, as PyTorch does."""
    bits = exact.astype(np.float32).view(np.uint32)
    return np.where(np.isnan(exact), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def _from_bfloat16(bits: NDArray[Any]) -> NDArray[np.float32]:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _cannot_hold(value: Any, datatype: Datatype) -> ValueError:
    return ValueError(f"has the value {value!r:.40}, which {datatype} cannot hold")
