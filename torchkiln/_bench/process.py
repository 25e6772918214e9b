"""A contender in another process, which keeps its threads, memory, caches and crashes apart."""

import multiprocessing
import os
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

EXIT_WAIT_S = 10


class ContenderError(Exception):
    """The side cannot run this model."""


class ContenderProcess:
    """Starts loading at once. `ask` calls a method of the `Contender`."""

    def __init__(self, side: str, model: str, threads: int) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="torchkiln-bench-", ignore_cleanup_errors=True)
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(theirs, self._scratch.name, side, model, threads)
        )
        self._process.start()
        theirs.close()

    def wait_until_loaded(self) -> None:
        self._receive()

    def ask(self, method: str, *args: Any) -> Any:
        try:
            self._pipe.send((method, args))
        except OSError:
            raise self._died() from None
        return self._receive()

    def close(self) -> None:
        self._pipe.close()  # which ends an idle process cleanly
        self._process.join(EXIT_WAIT_S)
        self._process.kill()
        self._process.join()
        self._scratch.cleanup()

    def _receive(self) -> Any:
        try:
            reply = self._pipe.recv()
        except (EOFError, OSError):
            raise self._died() from None
        if isinstance(reply, ContenderError):
            raise reply
        return reply

    def _died(self) -> ContenderError:
        self._process.join()
        return ContenderError(f"Its process ended with status {self._process.exitcode}.")


def _serve(pipe: Connection, scratch: str, side: str, model: str, threads: int) -> None:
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
    try:
        from torchkiln._bench.contender import Contender

        contender = Contender(side, model, threads)
        pipe.send(None)
        while True:
            method, args = pipe.recv()
            pipe.send(getattr(contender, method)(*args))
    except EOFError:
        return
    except Exception as error:
        pipe.send(ContenderError(f"{type(error).__name__}: {' '.join(str(error).split())[:600]}"))
