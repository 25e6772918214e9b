"""Run one side of the benchmark in its own process, to keep threads, memory, caches and crashes apart."""

import functools
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any


class RunnerError(Exception):
    """The side cannot run this model."""


class RunnerProcess:
    """A `Runner` in another process, which starts to load at once."""

    def __init__(self, side: str, model: str, threads: int, precision: str = "exact") -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="torchkiln-bench-", ignore_cleanup_errors=True)
        spawn = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(1, spawn, _isolate, (self._scratch.name, threads))
        self._setup = side, model, threads, precision
        self._loaded = self._pool.submit(_call, self._setup, None)

    def call(self, method: str | None, *args: Any) -> Any:
        """Call a method of the runner. With None, only wait until it has loaded."""
        try:
            self._loaded.result()
            return self._pool.submit(_call, self._setup, method, *args).result()
        except BrokenProcessPool:
            raise RunnerError("Its process died.") from None

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._scratch.cleanup()


def _isolate(scratch: str, threads: int) -> None:
    # Before torch is imported. Every cache starts empty, also those that Inductor keeps under TMPDIR.
    os.environ.update(
        TMPDIR=scratch,
        TORCHINDUCTOR_CACHE_DIR=f"{scratch}/inductor",
        TORCHKILN_CACHE_DIR=f"{scratch}/torchkiln",
        OMP_NUM_THREADS=str(threads),
    )
    tempfile.tempdir = scratch
    with (Path(scratch) / "log").open("w") as log:  # the exporters' warnings would bury the table
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)


@functools.cache
def _runner(side: str, model: str, threads: int, precision: str) -> object:
    from torchkiln._bench.runner import Runner

    return Runner(side, model, threads, precision)


def _call(setup: tuple[str, str, int, str], method: str | None, *args: Any) -> Any:
    try:
        runner = _runner(*setup)
        return method and getattr(runner, method)(*args)
    except Exception as error:  # as text, since a peer's exception may not pickle
        raise RunnerError(f"{type(error).__name__}: {' '.join(str(error).split())[:600]}") from None
