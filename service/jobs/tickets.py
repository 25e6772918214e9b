"""What a server knows of the jobs that it runs or waits for, wherever those run."""

from concurrent.futures import Future
from dataclasses import dataclass, field

from torchkiln._errors import TorchKilnError
from torchkiln.service.jobs.executor import Execution
from torchkiln.service.store.records import Job


@dataclass(eq=False)
class Ticket:
    """A job that has not ended. `ending` gets its error, or None if it was done or cancelled.

    For a job that another server runs, `execution.progress` follows what that server publishes.
    """

    job: Job
    execution: Execution = field(default_factory=Execution)
    ending: Future[TorchKilnError | None] = field(default_factory=Future)

    def __post_init__(self) -> None:
        self.ending.set_running_or_notify_cancel()  # a client that stops waiting cannot cancel it


@dataclass(eq=False)
class Claim:
    """A job that runs here. `published` counts the stages that other servers have been told of."""

    job: Job
    execution: Execution
    request_id: str | None
    published: int = 0
