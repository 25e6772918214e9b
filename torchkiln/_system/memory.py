"""Tune the allocator and the garbage collector, and release memory."""

import contextlib
import ctypes
import gc
import mmap
from collections.abc import Iterator

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_COMPILER_PACKAGES = ("/torch_mlir/", "/llvmlite/")


def keep_heap() -> None:
    """Stop glibc from handing freed memory back, for the rest of the process.

    Otherwise eager faults its activations in again on every call, which can make it several times slower.
    """
    with contextlib.suppress(AttributeError):  # not glibc
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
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
    with contextlib.suppress(OSError, psutil.Error):
        for region in psutil.Process().memory_maps(grouped=False):
            # A region that was ever written, as by relocation, would lose those writes.
            same_as_file = "w" not in region.perms and not region.anonymous and not region.swap
            if same_as_file and any(package in region.path for package in _COMPILER_PACKAGES):
                start, end = (int(address, 16) for address in region.addr.split("-"))
                madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
