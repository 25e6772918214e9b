"""A worker's main function: reads the task, confines itself, runs the task and reports the outcome."""

import errno
import os
import resource
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torchkiln._errors import Code, TorchKilnError
from torchkiln.service.core.schemas import Protections
from torchkiln.service.jobs import protocol
from torchkiln.service.worker.confine import confine
from torchkiln.service.worker.tasks import TASKS, inputs_are_data

_CHANNEL = 3
_SIGNS: dict[str, protocol.Exhausted] = {
    "can't allocate memory": protocol.Exhausted(resource="memory"),  # PyTorch's allocator
    "std::bad_alloc": protocol.Exhausted(resource="memory"),
    os.strerror(errno.ENOMEM): protocol.Exhausted(resource="memory"),
    os.strerror(errno.EFBIG): protocol.Exhausted(resource="scratch"),
    os.strerror(errno.ENOSPC): protocol.Exhausted(resource="disk"),
    os.strerror(errno.EDQUOT): protocol.Exhausted(resource="disk"),
}


class _ServerChannel:
    """The worker's end of the channel."""

    def __init__(self) -> None:
        self._incoming = open(_CHANNEL, "rb", closefd=False)  # noqa: SIM115
        self._outgoing = open(_CHANNEL, "wb", closefd=False)  # noqa: SIM115
        self.stage = "start"
        self.persistent = False

    def receive_task(self) -> protocol.Task:
        return protocol.Task.model_validate_json(self._incoming.readline())

    def send(self, reply: protocol.Reply) -> None:
        self._outgoing.write(reply.model_dump_json().encode() + b"\n")
        self._outgoing.flush()

    def begin(self, stage: str) -> None:
        self.stage = stage
        self.send(protocol.StageBegan(stage=stage))

    @contextmanager
    def lease(self) -> Iterator[None]:
        self.send(protocol.Lease(wanted=True))
        self._incoming.readline()
        try:
            yield
        finally:
            self.send(protocol.Lease(wanted=False))

    def ready(self) -> int:
        self.send(protocol.Ready())
        self.persistent = True
        os.read(_CHANNEL, 1)  # unbuffered, since a request may follow at once
        return _CHANNEL


def work(channel: int, libraries: list[Path], promised: Protections) -> None:
    os.dup2(channel, _CHANNEL)
    os.closerange(_CHANNEL + 1, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
    server = _ServerChannel()
    task = server.receive_task()
    try:
        _enter(task, libraries, promised)
        server.send(protocol.Confined(inputs_are_data=inputs_are_data(task)))
        TASKS[task.kind](task, server)
        if not server.persistent:
            server.send(protocol.Done())
    except BaseException as error:  # a pickle can raise SystemExit
        if server.persistent:
            traceback.print_exception(error)  # the server quotes the end of the log
        else:
            server.send(_exhaustion(error) or _failure(error, server.stage))


def _enter(task: protocol.Task, libraries: list[Path], promised: Protections) -> None:
    folder = task.folder
    log = os.open(folder.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    os.chdir(folder.scratch)
    os.environ["HOME"] = os.environ["TMPDIR"] = tempfile.tempdir = str(folder.scratch)
    active = confine(
        [*libraries, *folder.given.iterdir()],
        folder.scratch,
        memory_bytes=task.memory_bytes,
        file_bytes=task.scratch_bytes,
        threads=task.threads,
    )
    if len(active.missing) > len(promised.missing):
        raise RuntimeError(f"the worker could not confine itself: {'; '.join(active.missing)}")


def _exhaustion(error: BaseException) -> protocol.Exhausted | None:
    """Finds a lack of memory or disk anywhere in the chain of causes, which other errors may wrap."""
    causes: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in causes:
        causes.append(cause)
        cause = cause.__cause__ or cause.__context__
    if any(isinstance(cause, MemoryError) for cause in causes):
        return protocol.Exhausted(resource="memory")
    return next((reply for sign, reply in _SIGNS.items() if any(sign in str(each) for each in causes)), None)


def _failure(error: BaseException, stage: str) -> protocol.Failed:
    if not isinstance(error, TorchKilnError):
        place = traceback.extract_tb(error.__traceback__)[-1]
        error = TorchKilnError(
            f"The stage {stage} raised {type(error).__name__}: {error} "
            f"(at {Path(place.filename).name}:{place.lineno}).",
            code=Code.JOB_FAILED,
            stage=stage,
            hint="If the model runs in eager PyTorch, this is a fault in TorchKiln: please report it.",
        )
    return protocol.Failed(
        error=_sendable(error.message),
        code=error.code,
        stage=error.stage,
        hint=_sendable(error.hint),
        status=400 if error.status == 400 else 413 if error.status == 413 else 422,
    )


def _sendable(text: str) -> str:
    return text.encode(errors="replace").decode()[: protocol.MAX_ERROR_CHARS]
