"""Runs one claimed job and records its outcome."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

import sqlalchemy as sa
import structlog

from torchkiln._errors import TorchKilnError
from torchkiln.service.core.errors import explain, is_database_away
from torchkiln.service.core.metrics import Metrics
from torchkiln.service.jobs.executor import Interrupted
from torchkiln.service.jobs.handles import Claim
from torchkiln.service.jobs.launcher import Launcher
from torchkiln.service.store.records import Failure

_log = structlog.get_logger()


class JobRunner:
    def __init__(self, launcher: Launcher, metrics: Metrics, stopping: threading.Event) -> None:
        self._launcher = launcher
        self._store = launcher.store
        self._metrics = metrics
        self._stopping = stopping
        self.typical_s = 2.0

    def run(self, claim: Claim, notify: Callable[[TorchKilnError], None]) -> None:
        """Runs the job. Waiters read the outcome from the store; `notify` is for when that is down."""
        job, execution = claim.job, claim.execution
        execution.started = time.monotonic()
        with structlog.contextvars.bound_contextvars(request_id=claim.request_id, job=job.id, kind=job.kind):
            try:
                if summary := self._launcher.run(job, execution):
                    self._count(claim, "done", verdict=summary.verdict)
            except Interrupted:
                with suppress(sa.exc.DBAPIError):  # the scheduler releases it later, or the lease expires
                    self._store.queue.release(job.id, job.attempts)
            except Exception as fault:
                if is_database_away(fault):  # no fault of the job's: the scheduler queues it again
                    notify(explain(fault, execution.stage))
                else:
                    self._fail(claim, explain(fault, execution.stage), notify)

    def _fail(self, claim: Claim, error: TorchKilnError, notify: Callable[[TorchKilnError], None]) -> None:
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
                notify(error)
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
