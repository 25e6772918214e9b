"""The interface between the queue and whatever runs its jobs."""

import socket
import threading
import time
from dataclasses import dataclass, field
from typing import Protocol

from torchkiln._errors import Code, TorchKilnError
from torchkiln.service.core.schemas import Progress, Protections
from torchkiln.service.jobs.protocol import Task


@dataclass
class Execution:
    """One attempt at a job. The queue sets `interrupt`; the executor fills in the rest."""

    interrupt: threading.Event = field(default_factory=threading.Event)
    progress: list[Progress] = field(default_factory=list)
    inputs_are_data: bool = False
    started: float = 0.0

    @property
    def stage(self) -> str:
        return self.progress[-1].stage if self.progress else "start"

    def begin(self, stage: str) -> None:
        self.progress.append(Progress(stage=stage, elapsed_s=round(time.monotonic() - self.started, 4)))


class Interrupted(Exception):
    """The job was cancelled, or the server is stopping."""


class PersistentWorker(Protocol):
    """A long-lived confined worker, as for a served model. Timed jobs never pause it."""

    @property
    def channel(self) -> socket.socket:
        """The socket to the worker, which is untrusted. It closes when the worker exits."""

    @property
    def memory_bytes(self) -> int:
        """The worker's memory at the last check, beyond the loaded libraries."""

    def stop(self) -> TorchKilnError | None:
        """Kills the worker and waits. Returns the reason if it had already exited. Idempotent."""


class Executor(Protocol):
    def start(self) -> Protections: ...

    def execute(self, task: Task, execution: Execution) -> None:
        """Runs a task in a confined worker, which is gone by the time this returns or raises.

        The results are left in `task.folder.made`, unchecked. Raises `TorchKilnError` or `Interrupted`.
        """

    def start_persistent(self, task: Task, execution: Execution) -> PersistentWorker:
        """Like `execute`, but returns once the worker is ready. Its folder must outlive it."""

    def close(self) -> None: ...


def invalid_reply(finding: str, stage: str) -> TorchKilnError:
    return TorchKilnError(
        f"The worker's reply was refused: {finding}.",
        code=Code.INVALID_WORKER_REPLY,
        stage=stage,
        hint="A model can run code of its own while it loads. Check where this one came from.",
    )
