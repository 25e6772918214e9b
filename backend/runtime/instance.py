"""Compiled code bound to its weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from torchkiln._errors import Code, TorchKilnError
from torchkiln.backend.runtime.library import Library, require_features
from torchkiln.backend.runtime.manifest import KernelInfo, KernelProfile, Manifest, Shape, TensorType

Array = NDArray[Any]
Result = TypeVar("Result")
Allocator = Callable[[int, Shape], tuple[Result, int]]

_PROFILE_SECONDS = 0.05
_PROFILE_CALLS = 25


class Instance(ABC):
    """Code bound to weights. It is safe to call from several threads, and results belong to the caller.

    `siblings` hold the same weights, packed for the executable's other targets.
    """

    siblings: Sequence["Instance"] = ()

    def __init__(self, manifest: Manifest, library: Library) -> None:
        require_features(manifest.level, manifest.extensions)
        self._manifest = manifest
        self._library = library

    def updated_in_place(self, mutated: Sequence[int]) -> dict[int, int]:
        """The results that may share an input's memory, given that the last are new values for `mutated`."""
        first = len(self._manifest.signature.results) - len(mutated)
        return dict(set(enumerate(mutated, first)) & set(self._manifest.in_place))

    @abstractmethod
    def pack(self, weights: list[Array]) -> None:
        """Take a snapshot of contiguous weights, before the first call."""

    @abstractmethod
    def packed(self) -> list[Array]:
        """The memory that holds the snapshot, not a copy."""

    def adopt(self, packed: Sequence[Array]) -> None:
        """Use this memory as the snapshot, before the first call. It must come from the arena."""
        raise NotImplementedError("Only code that can be stored takes stored weights.")

    def share_packed(self) -> None:  # noqa: B027
        """Keep no copy of what another instance that shares has packed alike. It cannot be saved then."""

    @abstractmethod
    def run(
        self, addresses: Sequence[int], shapes: Sequence[Shape], allocate: Allocator[Result]
    ) -> list[Result]:
        """Run on contiguous inputs. `allocate(index, shape)` gives a result and its address."""

    def __call__(self, *arrays: Array) -> list[Array]:
        inputs = contiguous(self._manifest.signature.inputs, arrays, "input")
        return self.run([array.ctypes.data for array in inputs], [a.shape for a in inputs], self._new_array)

    def profile(self, *arrays: Array) -> list[KernelProfile]:
        """Each kernel's time and cost, where the pipeline has kernels that can be told apart."""
        return []

    def trace(self, *arrays: Array) -> Iterator[tuple[KernelInfo, dict[str, Array]]]:
        """After each kernel, the values of the nodes that it stored."""
        return iter(())

    def _new_array(self, index: int, shape: Shape) -> tuple[Array, int]:
        array = np.empty(shape, self._manifest.signature.results[index].numpy_type)
        return array, array.ctypes.data


def median_profile(kernels: Sequence[KernelInfo], sample: Callable[[], Array]) -> list[KernelProfile]:
    """The median of several calls. `sample` makes one, and gives each kernel's seconds, flops and bytes."""
    samples = [sample()]
    while len(samples) < _PROFILE_CALLS and sum(each[:, 0].sum() for each in samples) < _PROFILE_SECONDS:
        samples.append(sample())
    rows = zip(kernels, np.median(samples, axis=0).tolist(), strict=True)
    return [
        KernelProfile(kernel, seconds, int(flops), int(moved)) for kernel, (seconds, flops, moved) in rows
    ]


def contiguous(specs: Sequence[TensorType], arrays: Sequence[Array], role: str) -> list[Array]:
    check_shapes(specs, [array.shape for array in arrays], role)
    for index, (spec, array) in enumerate(zip(specs, arrays, strict=True)):
        if array.itemsize != spec.numpy_type.itemsize or not array.dtype.isnative:
            raise _mismatch(f"Expected {role} {index} to be {spec.dtype}, but it is {array.dtype}.")
    return [np.require(array, requirements=["C", "A"]) for array in arrays]


def check_shapes(specs: Sequence[TensorType], shapes: Sequence[Shape], role: str) -> None:
    if len(shapes) != len(specs):
        raise _mismatch(f"Expected {len(specs)} {role}s, but got {len(shapes)}.")
    named: dict[str, tuple[int, str]] = {}
    for index, (spec, shape) in enumerate(zip(specs, shapes, strict=True)):
        if len(shape) != len(spec.shape) or any(
            wanted not in (None, size) for wanted, size in zip(spec.shape, shape, strict=True)
        ):
            expected = ", ".join("?" if size is None else str(size) for size in spec.shape)
            raise _mismatch(f"Expected {role} {index} to have shape [{expected}], but it has {list(shape)}.")
        for axis, (name, size) in enumerate(zip(spec.names, shape, strict=False)):
            place = f"axis {axis} of {role} {index}"
            first, first_place = named.setdefault(name, (size, place))
            if name and first != size:
                raise _mismatch(f"Sizes must agree: {first_place} is {first}, but {place} is {size}.")


def _mismatch(message: str) -> TorchKilnError:
    return TorchKilnError(message, code=Code.BAD_INPUT, stage="run")
