"""Memory for the tensors that pass between stages. Each is freed when no register holds it any more."""

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from torchkiln.backend.runtime.control import Control, destinations
from torchkiln.backend.runtime.cpu import CACHE_LINE
from torchkiln.backend.runtime.frame_code import out_of_memory
from torchkiln.backend.runtime.instance import Allocator
from torchkiln.backend.runtime.manifest import Shape, TensorType

# A tensor's address, its shape, and what keeps its memory alive: None if that is the caller's.
Block: TypeAlias = tuple[int, Shape, Any]

# ctypes makes a block of a known size several times as fast as NumPy does.
_SMALL = [(size, ctypes.c_char * size) for size in (16, 256, 4096)]


class Blocks:
    """Allocates tensors between stages. One that is sure to be a result goes in the caller's memory."""

    allocate: Allocator[Any]

    def __init__(self, control: Control, results: Sequence[TensorType]) -> None:
        self._registers = control.results
        self._item_bytes = [spec.numpy_type.itemsize for spec in results]
        self._destinations = destinations(control.steps, {r: n for n, r in enumerate(control.results)})
        self._results: dict[int, Any] = {}

    def maker(self, register: int, shape: Shape, item_bytes: int) -> Callable[[], Block]:
        if register in self._destinations:
            return partial(self._result, self._destinations[register], shape)
        size = math.prod(shape) * item_bytes
        for limit, kind in _SMALL:
            if size <= limit:
                return lambda: (ctypes.addressof(memory := kind()), shape, memory)
        return partial(new_block, size, shape)

    def results(self, registers: Sequence[Block]) -> list[Any]:
        for number, register in enumerate(self._registers):
            if number not in self._results:
                address, shape, _ = registers[register]
                size = math.prod(shape) * self._item_bytes[number]
                ctypes.memmove(self._result(number, shape)[0], address, size)
        return [self._results[number] for number in range(len(self._registers))]

    def end_call(self) -> None:
        self._results.clear()
        del self.allocate

    def _result(self, number: int, shape: Shape) -> Block:
        try:
            self._results[number], address = self.allocate(number, shape)
        except (MemoryError, RuntimeError):  # NumPy's way to say it, and PyTorch's
            raise out_of_memory(math.prod(shape) * self._item_bytes[number]) from None
        return address, shape, None


def copy_of(block: Block, item_bytes: int) -> Block:
    address, shape, _ = block
    size = math.prod(shape) * item_bytes
    copy = new_block(size, shape)
    ctypes.memmove(copy[0], address, size)
    return copy


def new_block(size: int, shape: Shape) -> Block:
    try:
        memory = np.empty(size + CACHE_LINE, np.uint8)
    except (MemoryError, ValueError):
        raise out_of_memory(size) from None
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))
    return address + -address % CACHE_LINE, shape, memory
