"""Large blocks of memory for weights and workspaces."""

import contextlib
import mmap

import numpy as np
from numpy.typing import NDArray

HUGE_PAGE = 2 << 20
# Kernels read whole vectors, which may run past the last buffer.
_SLACK = 4096


def allocate(size: int) -> NDArray[np.uint8]:
    """Zeroed, page-aligned memory. A large block is on huge pages if possible, to spare the TLB."""
    is_large = size >= HUGE_PAGE // 8
    length = -(-(size + _SLACK) // HUGE_PAGE) * HUGE_PAGE + HUGE_PAGE if is_large else size + _SLACK
    memory = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    block = np.frombuffer(memory, np.uint8)
    if not is_large:
        return block[:size]
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    start = -block.ctypes.data % HUGE_PAGE
    return block[start : start + size]
