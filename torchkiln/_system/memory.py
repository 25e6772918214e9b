"""Tune the allocator and the garbage collector, and release memory."""

import contextlib
import ctypes
import functools
import gc
import mmap
import sys
from collections.abc import Iterator

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MOST_KEPT = 1 << 30
_GLIBC_MOST_KEPT = 64 << 20  # as far as glibc raises the threshold by itself, which mallopt stops
_kept = 4 << 20
_COMPILER_MODULES = ("torch_mlir.execution_engine", "llvmlite.binding")


def keep_heap(size: int = _MOST_KEPT) -> None:
    """Let glibc keep at least `size` bytes of freed memory, for the rest of the process.

    Otherwise activations and results are faulted in again on every call, which can double its time.
    """
    global _kept
    if min(size, _MOST_KEPT) <= _kept:
        return
    _kept = min(max(2 * size, _GLIBC_MOST_KEPT), _MOST_KEPT)
    with contextlib.suppress(AttributeError):  # not glibc
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, _kept)
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that glibc accepts


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Turn off garbage collection for a while: each full collection walks all of PyTorch's objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.collect(1)  # Left to itself, it would walk all that is new once for each generation.
            gc.enable()


def trim_heap() -> None:
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def release_compiler() -> None:
    """Release what compiling left resident: freed heap, and the code of MLIR and LLVM.

    The code stays in the kernel's page cache while there is room, and faults back in for the next model.
    """
    trim_heap()
    madvise = ctypes.CDLL(None).madvise
    for start, end in _compiler_code(tuple(name for name in _COMPILER_MODULES if name in sys.modules)):
        madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


@functools.cache
def _compiler_code(loaded: tuple[str, ...]) -> list[tuple[int, ...]]:
    """The addresses of these modules' packages. Reading them takes longer than compiling a small model."""
    folders = [f"/{name.partition('.')[0]}/" for name in loaded]
    try:
        regions = psutil.Process().memory_maps(grouped=False)
    except (OSError, psutil.Error):
        return []
    # A region that was ever written, as by relocation, would lose those writes.
    return [
        tuple(int(address, 16) for address in region.addr.split("-"))
        for region in regions
        if "w" not in region.perms
        and not (region.anonymous or region.swap)
        and any(folder in region.path for folder in folders)
    ]
