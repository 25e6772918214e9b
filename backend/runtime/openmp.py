"""Finds the OpenMP pool, and keeps it usable across a fork.

A child inherits libgomp's record of the pool but none of its threads, and would wait for them for ever.
"""

import ctypes
import functools
import importlib.util
import os
from dataclasses import dataclass
from pathlib import Path

_NAME = "libgomp.so.1"
_PAUSE_SOFT = 1  # omp_pause_soft
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags in /proc/self/stat


@dataclass(frozen=True)
class OpenMPPool:
    """The addresses of the functions that generated code calls."""

    launch: int
    thread_number: int
    team_size: int


@functools.cache
def find_pool() -> OpenMPPool | None:
    if not (library := _library()):
        return None
    functions = library.GOMP_parallel, library.omp_get_thread_num, library.omp_get_num_threads
    return OpenMPPool(*(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions))


@functools.cache
def _library() -> ctypes.CDLL | None:
    """Load OpenMP: PyTorch's own copy if it is installed, so that two pools never compete for cores."""
    torch = importlib.util.find_spec("torch")
    bundled = [Path(torch.origin).parent / "lib" / _NAME] if torch and torch.origin else []
    for path in (*bundled, _NAME):
        try:
            return _fresh_copy(_INHERITED) if _INHERITED else ctypes.CDLL(str(path))
        except OSError:
            continue
    return None


def _stop_threads() -> None:
    """End this thread's pool. Parent and child each start another when they need one, as does PyTorch."""
    if library := _library():
        library.omp_pause_resource_all(_PAUSE_SOFT)


def _inherited_library() -> Path | None:
    """The libgomp that this process was forked with, if that was before `_stop_threads` could run."""
    flags = _read("self/stat").rpartition(b")")[2].split()[6:7]
    if not flags or not int(flags[0]) & _FORKED_WITHOUT_EXEC:
        return None
    parent = os.getppid()
    # The auxiliary vector holds random addresses, so it is equal only in the process that this one copies.
    if _read(f"{parent}/auxv") == _read("self/auxv") and not _mapped_library(parent):
        return None
    return _mapped_library(os.getpid())


def _mapped_library(process: int) -> Path | None:
    lines = (line for line in _read(f"{process}/maps").splitlines() if b"/libgomp" in line)
    return next((Path(os.fsdecode(line.split(maxsplit=5)[5])) for line in lines), None)


def _read(name: str) -> bytes:
    try:
        return Path("/proc", name).read_bytes()
    except OSError:
        return b""


def _fresh_copy(path: Path) -> ctypes.CDLL:
    """Load the library a second time, with state of its own."""
    # It stays open, since the loader would take a later library of the same path for this one.
    copy = Path(f"/proc/self/fd/{os.memfd_create(_NAME)}")
    copy.write_bytes(path.read_bytes())
    return ctypes.CDLL(str(copy), mode=os.RTLD_DEEPBIND)


_INHERITED = _inherited_library()
os.register_at_fork(before=_stop_threads)
