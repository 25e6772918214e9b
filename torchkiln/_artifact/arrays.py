"""The two kinds of array that an artifact is called on."""

import functools
import importlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchkiln._dtypes import dtype_name
from torchkiln._errors import Code, TorchKilnError, bad_input, in_words
from torchkiln.backend.runtime.instance import Array
from torchkiln.frontend.calling.contract import ArrayType
from torchkiln.frontend.calling.sizes import check_dtype

_SEEDS = 2**62


class NumpyArrays:
    """Results are arrays, and seeds come from NumPy's global generator."""

    def new(self, dtype: str, shape: Sequence[int]) -> tuple[Any, int]:
        array = np.empty(shape, _numpy_type(dtype))
        return array, array.ctypes.data

    def seed(self) -> int:
        return int(np.random.randint(_SEEDS))


class TorchTensors:
    """Results are tensors, and seeds come from PyTorch's generator, as a compiled model's do."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch

    def new(self, dtype: str, shape: Sequence[int]) -> tuple[Any, int]:
        tensor = self._torch.empty(shape, dtype=getattr(self._torch, dtype), device="cpu")
        return tensor, tensor.data_ptr()

    def seed(self) -> int:
        return int(self._torch.randint(_SEEDS, (), device="cpu"))


Kind = NumpyArrays | TorchTensors


def kind_of(values: Sequence[Any]) -> Kind:
    return TorchTensors(sys.modules["torch"]) if any(map(_is_tensor, values)) else NumpyArrays()


def checked(spec: ArrayType, value: Any) -> Array:
    """An array of the same memory, with the right size of element but maybe not the type."""
    if isinstance(value, np.ndarray | np.generic):
        check_dtype(spec, _type_name(value.dtype))
        return np.asarray(value)
    if not _is_tensor(value):
        raise bad_input(
            f"Expected '{spec.name}' to be a NumPy array or a tensor, got {in_words(value)}.",
            f"Convert it with numpy.asarray(value, {spec.dtype!r}).",
        )
    check_dtype(spec, dtype_name(value.dtype))
    try:
        tensor = value.detach().resolve_conj().resolve_neg()
        array: Array = np.from_dlpack(
            tensor.view(sys.modules["torch"].int16) if spec.dtype == "bfloat16" else tensor
        )
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise bad_input(f"Expected '{spec.name}' to be a dense tensor on the CPU: {error}") from None
    return array


def dense(array: Array) -> Array:
    if not array.dtype.isnative:
        return array.astype(array.dtype.newbyteorder("="), order="C")
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy()


def address(value: Any) -> int:
    return int(value.data_ptr() if _is_tensor(value) else value.ctypes.data)


def check_writable(spec: ArrayType, value: Any) -> None:
    if not _is_tensor(value) and not value.flags.writeable:
        raise bad_input(
            f"The model changes '{spec.name}' in place, but it is read-only.", "Pass a copy of it."
        )


def write(target: Any, spec: ArrayType, value: Any) -> None:
    if not _is_tensor(target):
        target[...] = checked(spec, value).view(_numpy_type(spec.dtype))
        return
    with sys.modules["torch"].inference_mode():  # The one mode that may write to any tensor.
        target.copy_(value)


def _is_tensor(value: Any) -> bool:
    """Nothing is a tensor until the caller has imported torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


@functools.lru_cache(64)
def _type_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy takes microseconds to work it out.


@functools.cache
def _numpy_type(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    try:
        dtype: np.dtype[Any] = np.dtype(importlib.import_module("ml_dtypes").bfloat16)
    except ImportError:
        raise TorchKilnError(
            "The model gives bfloat16, which NumPy lacks.",
            code=Code.UNSUPPORTED_FORMAT,
            stage="run",
            hint="Install ml_dtypes, or call the model on tensors.",
        ) from None
    return dtype
