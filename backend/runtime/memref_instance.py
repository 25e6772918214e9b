"""Calls through MLIR's standard C interface, where the code allocates its own results."""

import ctypes
import math
from collections.abc import Sequence

import numpy as np

from torchkiln.backend.runtime.frame import C_INTERFACE
from torchkiln.backend.runtime.instance import Allocator, Array, Instance, Result, check_shapes
from torchkiln.backend.runtime.library import Library
from torchkiln.backend.runtime.manifest import Manifest, Shape

# A descriptor is the allocation, the aligned address and an offset, then sizes, then strides.
_HEADER = 3


def _descriptor(address: int, shape: Shape) -> list[int]:
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return [address, address, 0, *shape, *strides]


class UnpackedInstance(Instance):
    """An instance of code that reads its weights unpacked."""

    def __init__(self, manifest: Manifest, library: Library) -> None:
        super().__init__(manifest, library)
        self._weights = [
            np.empty([size or 0 for size in spec.shape], spec.numpy_type)
            for spec in manifest.signature.weights
        ]

    def pack(self, weights: list[Array]) -> None:
        for own, weight in zip(self._weights, weights, strict=True):
            own[...] = weight.view(own.dtype)

    def packed(self) -> list[Array]:
        return [weight.reshape(-1).view(np.uint8) for weight in self._weights]

    def adopt(self, packed: Sequence[Array]) -> None:
        pairs = zip(self._weights, packed, strict=True)
        self._weights = [block.view(own.dtype).reshape(own.shape) for own, block in pairs]


class MemrefInstance(UnpackedInstance):
    def __init__(self, manifest: Manifest, library: Library) -> None:
        super().__init__(manifest, library)
        self._free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("free", ctypes.CDLL(None)))

    def run(
        self, addresses: Sequence[int], shapes: Sequence[Shape], allocate: Allocator[Result]
    ) -> list[Result]:
        signature = self._manifest.signature
        check_shapes(signature.inputs, shapes, "input")
        status = np.zeros(3, np.int64)
        descriptors = [
            *(_descriptor(weight.ctypes.data, weight.shape) for weight in self._weights),
            *map(_descriptor, addresses, shapes),
            _descriptor(status.ctypes.data, status.shape),
        ]
        returned = (ctypes.c_int64 * sum(_HEADER + 2 * len(spec.shape) for spec in signature.results))()
        arguments = [(ctypes.c_int64 * len(words))(*words) for words in descriptors]
        if signature.results:
            arguments.insert(0, returned)
        pointers = np.array([ctypes.addressof(argument) for argument in arguments], np.int64)
        table = pointers.ctypes.data + 8 * np.arange(len(arguments), dtype=np.int64)
        self._library.function(C_INTERFACE)(table.ctypes.data)
        if status[0]:
            raise self._manifest.failure(*status.tolist())
        return self._take_results(list(returned), allocate)

    def _take_results(self, words: list[int], allocate: Allocator[Result]) -> list[Result]:
        results, allocations = [], set()
        for index, spec in enumerate(self._manifest.signature.results):
            rank, item = len(spec.shape), spec.numpy_type.itemsize
            allocation, start, offset, *shape = words[: _HEADER + rank]
            del words[: _HEADER + 2 * rank]
            result, address = allocate(index, tuple(shape))
            ctypes.memmove(address, start + offset * item, math.prod(shape) * item)
            results.append(result)
            allocations.add(allocation)
        for allocation in allocations:
            self._free(allocation)
        return results
