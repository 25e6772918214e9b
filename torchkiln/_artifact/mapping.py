"""Maps a file's pages into memory that kernels can read."""

import ctypes
import functools
import mmap
from collections.abc import Sequence
from typing import Any

from torchkiln.backend.runtime import arena
from torchkiln.backend.runtime.instance import Array

_MAP_FIXED = 0x10


def map_extents(descriptor: int, extents: Sequence[tuple[int, int]]) -> Array | None:
    """Each offset and length of the file, end to end and read-only. None if the file cannot be mapped.

    All offsets, and all lengths but the last, are whole pages.
    """
    extents, size = joined(extents), sum(length for _, length in extents)
    # A huge page can be used only where the address and the offset are aligned alike.
    shift = extents[0][0] % arena.HUGE_PAGE
    memory = arena.allocate(shift + size)[shift:]
    address, libc = memory.ctypes.data, _libc()
    for offset, length in extents:
        flags = mmap.MAP_PRIVATE | _MAP_FIXED
        if libc.mmap(address, length, mmap.PROT_READ, flags, descriptor, offset) != address:
            return None
        libc.madvise(address, length, mmap.MADV_HUGEPAGE)
        address += length
    memory.flags.writeable = False
    return memory


def joined(extents: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    runs: list[tuple[int, int]] = []
    for offset, length in extents:
        if runs and sum(runs[-1]) == offset:
            runs[-1] = runs[-1][0], runs[-1][1] + length
        else:
            runs.append((offset, length))
    return runs


@functools.cache
def _libc() -> Any:
    """Python's own `mmap` cannot map at a given address."""
    libc, address, size, integer = ctypes.CDLL(None), ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = address, size, integer, integer, integer, ctypes.c_int64
    libc.mmap.restype = address
    libc.madvise.argtypes = address, size, integer
    return libc
