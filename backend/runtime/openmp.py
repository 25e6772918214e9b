"""Finds the OpenMP pool."""

import ctypes
import functools
import importlib.util
from dataclasses import dataclass
from pathlib import Path

_NAME = "libgomp.so.1"


@dataclass(frozen=True)
class OpenMPPool:
    """The addresses of the functions that generated code calls."""

    launch: int
    thread_number: int
    team_size: int


@functools.cache
def find_pool() -> OpenMPPool | None:
    """Load OpenMP: PyTorch's own copy if it is installed, so that two pools never compete for cores."""
    torch = importlib.util.find_spec("torch")
    bundled = [Path(torch.origin).parent / "lib" / _NAME] if torch and torch.origin else []
    for path in (*bundled, _NAME):
        try:
            library = ctypes.CDLL(str(path))
        except OSError:
            continue
        functions = library.GOMP_parallel, library.omp_get_thread_num, library.omp_get_num_threads
        return OpenMPPool(*(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions))
    return None
