"""Takes one claimed job to its ending, and records that."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

import sqlalchemy as sa
import structlog

from torchkiln._errors import TorchKilnError
from torchkiln.service.faults import explain
from torchkiln.service.jobs.attempt import Attempts
from torchkiln.service.jobs.executor import Interrupted
from torchkiln.service.jobs.tickets import Claim
from torchkiln.service.metrics import Metrics
from torchkiln.service.store.database import is_database_away
from torchkiln.service.store.records import Failure

_log = structlog.get_logger()


class Runner:
    def __init__(self, attempts: Attempts, metrics: Metrics, stopping: threading.Event) -> None:
        self._attempts = attempts
        self._store = attempts.store
        self._metrics = metrics
        self._stopping = stopping
        self.typical_s = 2.0

    def run(self, claim: Claim, tell: Callable[[TorchKilnError], None]) -> None:
        """Waiters learn the ending from the store. `tell` is for a failure that it cannot take yet."""
        job, execution = claim.job, claim.execution
        execution.started = time.monotonic()
        with structlog.contextvars.bound_contextvars(request_id=claim.request_id, job=job.id, kind=job.kind):
            try:
                if summary := self._attempts.make(job, execution):
                    self._count(claim, "done", verdict=summary.verdict)
            except Interrupted:
                with suppress(sa.exc.DBAPIError):  # the scheduler finds it, or its lease runs out
                    self._store.queue.release(job.id, job.attempts)
            except Exception as fault:
                if is_database_away(fault):  # no fault of the job's: the scheduler queues it again
                    tell(explain(fault, execution.stage))
                else:
                    self._fail(claim, explain(fault, execution.stage), tell)

    def _fail(self, claim: Claim, error: TorchKilnError, tell: Callable[[TorchKilnError], None]) -> None:
        job, progress = claim.job, claim.execution.progress
        while True:
            try:
                if self._store.finish(
                    job.id, "failed", attempt=job.attempts, progress=progress, problem=Failure.of(error)
                ):
                    self._count(claim, "failed", code=error.code)
                return
            except sa.exc.SQLAlchemyError as fault:
                _log.warning("the failure cannot be recorded yet", cause=type(fault).__name__)
                tell(error)
            if self._stopping.wait(1):
                return

    def _count(
        self, claim: Claim, status: str, *, verdict: str | None = None, code: str | None = None
    ) -> None:
        seconds = time.monotonic() - claim.execution.started
        self.typical_s += (seconds - self.typical_s) / 5
        self._metrics.jobs.labels(claim.job.kind, status).inc()
        self._metrics.job_seconds.labels(claim.job.kind).observe(seconds)
        if verdict:
            self._metrics.verdicts.labels(verdict).inc()
        _log.info("job ended", status=status, verdict=verdict, code=code, seconds=round(seconds, 3))
