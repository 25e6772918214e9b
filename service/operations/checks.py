"""Checks which operations of a model compile. A check runs as a job, and is deleted afterwards."""

from datetime import UTC, datetime, timedelta

from torchkiln._check.report import Check
from torchkiln._schemas.options import RunOptions
from torchkiln.service.core.errors import not_found
from torchkiln.service.core.schemas import RunFilter
from torchkiln.service.jobs.handles import JobHandle
from torchkiln.service.jobs.kinds import CHECK
from torchkiln.service.jobs.scheduler import Scheduler
from torchkiln.service.operations.runs import Runs, Uploads, reading_stored
from torchkiln.service.store.listing import list_jobs
from torchkiln.service.store.store import JobStore

_UNCLAIMED = timedelta(minutes=1)
_MOST_CLEARED = 200


class Checks:
    def __init__(self, store: JobStore, scheduler: Scheduler, runs: Runs) -> None:
        self._store = store
        self._scheduler = scheduler
        self._runs = runs

    def submit(self, files: Uploads, options: RunOptions) -> JobHandle:
        self._clear_unclaimed()
        run, uses = self._runs.prepare(files, options)
        # An empty pipeline keeps it from reading or writing the compile cache.
        return self._scheduler.submit(run.model_copy(update={"kind": CHECK, "pipeline": ""}), uses)

    def result(self, job_id: str) -> Check:
        sha256 = self._store.files_of(job_id).get("result")
        if sha256 is None:
            raise not_found("The check left no result.", "Post it again.")
        with reading_stored():
            return Check.model_validate_json(self._store.path(sha256, "result").read_bytes())

    def discard(self, job_id: str) -> None:
        self._scheduler.cancel(job_id)
        self._store.delete(job_id)

    def _clear_unclaimed(self) -> None:
        """Deletes checks that finished after a restart, when no client was waiting."""
        for job in list_jobs(self._store.engine, CHECK, RunFilter(), _MOST_CLEARED)[0]:
            if job.finished_at and datetime.now(UTC) - job.finished_at > _UNCLAIMED:
                self._store.delete(job.id)
