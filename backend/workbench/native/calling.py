"""Calls code through MLIR's standard C interface, with tensors, memrefs and scalars."""

import ctypes
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torchkiln.backend.runtime.executable import Executable
from torchkiln.backend.runtime.instance import Allocator, Array, Instance, Result, check_shapes
from torchkiln.backend.runtime.manifest import Shape
from torchkiln.backend.runtime.memref_instance import UnpackedInstance
from torchkiln.backend.workbench.native.interface import EntryInterface, ValueType

RELEASE, STATUS = "torchkiln_release", "torchkiln_status_address"
# A descriptor is the allocation, the aligned address and an offset, then sizes, then strides.
_HEADER = 3


@dataclass(frozen=True, kw_only=True)
class CInterfaceExecutable(Executable):
    """Code called through a C wrapper. With `out_parameters`, the caller allocates the results."""

    wrapper: str
    interface: EntryInterface
    out_parameters: bool
    # The code keeps its status and its allocations in globals.
    lock: threading.Lock = field(default_factory=threading.Lock)

    def _new_instance(self, threads: int) -> Instance:
        return _CInterfaceInstance(self)


class _CInterfaceInstance(UnpackedInstance):
    def __init__(self, executable: CInterfaceExecutable) -> None:
        super().__init__(executable.manifest, executable.library)
        self._executable = executable
        self._returned_types = () if executable.out_parameters else executable.interface.results
        self._returned_struct = np.dtype(
            [("", *_layout(declared)) for declared in self._returned_types], align=True
        )
        self._entry, self._release = map(self._library.function, (executable.wrapper, RELEASE))
        address = ctypes.c_int64()
        table = _words([ctypes.addressof(address)])
        self._library.function(STATUS)(ctypes.addressof(table))
        self._status = (ctypes.c_int64 * 3).from_address(address.value)

    def run(
        self, addresses: Sequence[int], shapes: Sequence[Shape], allocate: Allocator[Result]
    ) -> list[Result]:
        check_shapes(self._manifest.signature.inputs, shapes, "input")
        interface = self._executable.interface
        weights = ((array.ctypes.data, array.shape) for array in self._weights)
        inputs = zip(addresses, shapes, strict=True)
        alive: list[Any] = []
        table: list[int] = []
        written: list[Result] = []
        given: list[Result] = []

        def by_descriptor(address: int, shape: Shape) -> int:
            strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
            return by_pointer(_words([address, address, 0, *shape, *strides]))

        def by_pointer(memory: Any) -> int:
            alive.extend((memory, _words([ctypes.addressof(memory)])))
            return ctypes.addressof(alive[-1])

        for declared in interface.arguments:
            address, shape = next(weights if declared.weight else inputs)
            if declared.written:  # the caller's own memory is never changed
                result, copy = allocate(len(interface.results) + len(written), shape)
                address = ctypes.memmove(copy, address, math.prod(shape) * declared.spec.numpy_type.itemsize)
                written.append(result)
            table.append(address if declared.kind == "scalar" else by_descriptor(address, shape))
        for index, declared in enumerate(interface.results if self._executable.out_parameters else ()):
            shape = tuple(size or 0 for size in declared.shape)
            result, address = allocate(index, shape)
            given.append(result)
            table.append(by_descriptor(address, shape))
        returned = ctypes.create_string_buffer(self._returned_struct.itemsize + 8)
        if [declared.kind for declared in self._returned_types] == ["scalar"]:
            table.append(ctypes.addressof(returned))
        elif self._returned_types:
            table.insert(0, by_pointer(returned))
        packed = _words(table)
        with self._executable.lock:
            try:
                self._status[0] = 0
                self._entry(ctypes.addressof(packed))
                if self._status[0]:
                    raise self._manifest.failure(*self._status)
                return [*self._copy_results(returned, allocate), *given, *written]
            finally:
                self._release(0)

    def _copy_results(self, returned: Any, allocate: Allocator[Result]) -> list[Result]:
        results = []
        for index, declared in enumerate(self._returned_types):
            value = np.frombuffer(returned, self._returned_struct, 1)[0][index]
            array = np.asarray(value) if declared.kind == "scalar" else _memref_view(value.tolist(), declared)
            array = np.require(
                array & 1 if declared.kind == "scalar" and declared.element == "i1" else array, None, "C"
            )
            result, address = allocate(index, array.shape)
            ctypes.memmove(address, array.ctypes.data, array.nbytes)
            results.append(result)
        return results


def _words(values: Sequence[int]) -> Any:
    return (ctypes.c_int64 * len(values))(*values)


def _layout(declared: ValueType) -> tuple[str, Shape]:
    if declared.kind == "scalar":
        return f"u{declared.spec.numpy_type.itemsize}", ()
    return "i8", (_HEADER + 2 * len(declared.shape),)


def _memref_view(words: list[int], declared: ValueType) -> Array:
    """A view of the memory that a descriptor describes."""
    rank, dtype = len(declared.shape), declared.spec.numpy_type
    _, start, offset = words[:_HEADER]
    shape, strides = words[_HEADER : _HEADER + rank], words[_HEADER + rank :]
    if 0 in shape:
        return np.empty(shape, dtype)
    first = (ctypes.c_char * dtype.itemsize).from_address(start + offset * dtype.itemsize)
    return np.lib.stride_tricks.as_strided(
        np.frombuffer(memoryview(first), dtype), shape, [stride * dtype.itemsize for stride in strides]
    )
