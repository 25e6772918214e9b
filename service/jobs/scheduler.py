"""The bounded queue. A job is in the database before it is acknowledged, and always gets an ending."""

import math
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field

import sqlalchemy as sa
import structlog

from torchkiln._errors import TorchKilnError
from torchkiln.service.faults import explain
from torchkiln.service.jobs.attempt import Attempts
from torchkiln.service.jobs.executor import Execution, Interrupted
from torchkiln.service.metrics import Metrics
from torchkiln.service.schemas import Problem
from torchkiln.service.store.files import StagedFile
from torchkiln.service.store.records import Job

# A job that was running each time the server died may be what killed it.
MAX_ATTEMPTS = 3

_log = structlog.get_logger()


@dataclass(eq=False)
class Ticket:
    """A job that has not ended. `ending` gets its error, or None if it was done or cancelled."""

    job: Job
    execution: Execution = field(default_factory=Execution)
    ending: Future[TorchKilnError | None] = field(default_factory=Future)
    request_id: str | None = field(
        default_factory=lambda: structlog.contextvars.get_contextvars().get("request_id")
    )
    started: bool = False

    def __post_init__(self) -> None:
        self.ending.set_running_or_notify_cancel()  # a client that stops waiting cannot cancel it


class Scheduler:
    def __init__(self, attempts: Attempts, metrics: Metrics) -> None:
        self._attempts = attempts
        self._store = attempts.store
        self._settings = attempts.settings
        self._metrics = metrics
        self._pool = ThreadPoolExecutor(self._settings.workers, "job")
        self._tickets: dict[str, Ticket] = {}
        self._lock = threading.RLock()
        self._stopping = threading.Event()
        self._typical_s = 2.0

    def recover(self) -> None:
        """Takes up what an earlier process accepted and did not finish."""
        for job in self._store.unfinished():
            if job.attempts >= MAX_ATTEMPTS:
                self._store.finish(job.id, "failed", problem=Problem.of(_abandoned(job)))
                continue
            if job.status == "running":
                self._store.requeue(job.id, job.attempts)
            self._enqueue(Ticket(job))

    def check_room(self) -> None:
        if self._stopping.is_set():
            raise _stopped("The server is stopping, and takes no more jobs.")
        if len(self._tickets) >= self._settings.workers + self._settings.max_queue:
            finding = "The queue is full"
            raise self._settings.exceeded("max_queue", finding, code="queue_full", stage="queue", status=429)

    def submit(self, job: Job, uses: Mapping[str, StagedFile | str]) -> Ticket:
        with self._lock:
            self.check_room()
            self._store.add(job, uses)
            return self._enqueue(Ticket(job))

    def ticket(self, job_id: str) -> Ticket | None:
        return self._tickets.get(job_id)

    def cancel(self, job_id: str) -> None:
        """Returns once the job's worker is dead."""
        with self._lock:
            ticket = self.ticket(job_id)
            progress = list(ticket.execution.progress) if ticket else []
            if self._store.finish(job_id, "cancelled", progress=progress) and ticket:
                self._metrics.jobs.labels(ticket.job.kind, "cancelled").inc()
            if ticket is None:
                return
            ticket.execution.interrupt.set()
            if not ticket.started:
                self._end(ticket, None)
        wait([ticket.ending], timeout=10)

    def counts(self) -> tuple[int, int]:
        """Running and queued. Takes no lock, so that it never waits for the disk."""
        tickets = list(self._tickets.values())
        running = sum(ticket.started for ticket in tickets)
        return running, len(tickets) - running

    def retry_after_s(self) -> int:
        """About how long until a place in the queue is free."""
        return max(1, math.ceil(self._typical_s / self._settings.workers))

    def stop(self) -> None:
        """Kills the workers. Their jobs stay queued for the next start."""
        with self._lock:
            self._stopping.set()
            for ticket in self._tickets.values():
                ticket.execution.interrupt.set()
        self._pool.shutdown(cancel_futures=True)
        for ticket in list(self._tickets.values()):
            self._end(ticket, _stopped("The server is stopping. The job is stored, and resumes with it."))

    def _enqueue(self, ticket: Ticket) -> Ticket:
        self._tickets[ticket.job.id] = ticket
        self._pool.submit(self._run, ticket)
        return ticket

    def _run(self, ticket: Ticket) -> None:
        job, execution = ticket.job, ticket.execution
        with self._lock:
            if execution.interrupt.is_set():
                return
            ticket.started = True
        execution.started = time.monotonic()
        with structlog.contextvars.bound_contextvars(request_id=ticket.request_id, job=job.id, kind=job.kind):
            try:
                if self._store.claim(job.id) and (summary := self._attempts.make(job, execution)):
                    self._count(ticket, "done", verdict=summary.verdict)
                self._end(ticket, None)
            except Interrupted:
                if not self._stopping.is_set():
                    self._end(ticket, None)
                    return
                with suppress(sa.exc.DBAPIError):
                    self._store.requeue(job.id, job.attempts)  # a clean stop costs the job no attempt
            except Exception as fault:
                self._fail(ticket, explain(fault, execution.stage))

    def _fail(self, ticket: Ticket, error: TorchKilnError) -> None:
        self._count(ticket, "failed", code=error.code)
        while True:
            try:
                progress = ticket.execution.progress
                self._store.finish(ticket.job.id, "failed", progress=progress, problem=Problem.of(error))
                return
            except sa.exc.SQLAlchemyError as fault:
                _log.warning("the failure cannot be recorded yet", cause=type(fault).__name__)
            finally:
                self._end(ticket, error)
            if self._stopping.wait(1):
                return

    def _count(
        self, ticket: Ticket, status: str, *, verdict: str | None = None, code: str | None = None
    ) -> None:
        seconds = time.monotonic() - ticket.execution.started
        self._typical_s += (seconds - self._typical_s) / 5
        self._metrics.jobs.labels(ticket.job.kind, status).inc()
        self._metrics.job_seconds.labels(ticket.job.kind).observe(seconds)
        if verdict:
            self._metrics.verdicts.labels(verdict).inc()
        _log.info("job ended", status=status, verdict=verdict, code=code, seconds=round(seconds, 3))

    def _end(self, ticket: Ticket, error: TorchKilnError | None) -> None:
        with self._lock:
            if self._tickets.pop(ticket.job.id, None):
                ticket.ending.set_result(error)


def _stopped(message: str) -> TorchKilnError:
    return TorchKilnError(
        message, code="stopping", stage="queue", hint="Ask again once it is back.", status=503
    )


def _abandoned(job: Job) -> TorchKilnError:
    return TorchKilnError(
        f"The server was killed each of the {job.attempts} times that it ran this job.",
        code="interrupted",
        stage="queue",
        hint="Post it again. If the server dies again, lower TORCHKILN_JOB_MEMORY_MB or --workers.",
    )
