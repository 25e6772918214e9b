"""In-memory state of the jobs that this server runs or waits for."""

from concurrent.futures import Future
from dataclasses import dataclass, field

from torchkiln._errors import TorchKilnError
from torchkiln.service.jobs.executor import Execution
from torchkiln.service.store.records import Job


@dataclass(eq=False)
class JobHandle:
    """An active job. `outcome` resolves to its error, or to None if it was done or cancelled.

    For a job that another server runs, `execution.progress` follows what that server publishes.
    """

    job: Job
    execution: Execution = field(default_factory=Execution)
    outcome: Future[TorchKilnError | None] = field(default_factory=Future)

    def __post_init__(self) -> None:
        self.outcome.set_running_or_notify_cancel()  # a client that stops waiting cannot cancel it


@dataclass(eq=False)
class Claim:
    """A job that runs on this server. `published` counts the stages written to the database."""

    job: Job
    execution: Execution
    request_id: str | None
    published: int = 0
