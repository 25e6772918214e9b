"""The interface between the queue and whatever runs its jobs."""

import socket
import threading
import time
from dataclasses import dataclass, field
from typing import Protocol

from torchkiln._errors import Code, TorchKilnError
from torchkiln.service.jobs.protocol import Task
from torchkiln.service.schemas import Progress, Protections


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


class Resident(Protocol):
    """A confined worker that stays, as a served model's does. A job that is timed never pauses it."""

    @property
    def channel(self) -> socket.socket:
        """A stream to the worker, which is as little to be trusted as any. It ends when the worker does."""

    @property
    def memory_bytes(self) -> int:
        """What the worker used at the last look, beyond the loaded libraries."""

    def stop(self) -> TorchKilnError | None:
        """Returns once the worker is gone. Gives the reason if it had ended by itself. May be repeated."""


class Executor(Protocol):
    def start(self) -> Protections: ...

    def execute(self, task: Task, execution: Execution) -> None:
        """Runs a task in a confined worker, which is gone by the time this returns or raises.

        The results are left in `task.folder.made`, unchecked. Raises `TorchKilnError` or `Interrupted`.
        """

    def reside(self, task: Task, execution: Execution) -> Resident:
        """As `execute`, but only until the worker says that it is ready. Its folder must outlast it."""

    def close(self) -> None: ...


def invalid_reply(finding: str, stage: str) -> TorchKilnError:
    return TorchKilnError(
        f"The worker's reply was refused: {finding}.",
        code=Code.INVALID_WORKER_REPLY,
        stage=stage,
        hint="A model can run code of its own while it loads. Check where this one came from.",
    )
