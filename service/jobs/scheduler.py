"""The bounded job queue. A job is in the database before it is acknowledged, and always ends.

The database is the queue, and every server on it claims jobs from there. One thread reconciles it with what
this server runs and waits for: at once after a local change, and otherwise by polling.
"""

import math
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait

import sqlalchemy as sa
import structlog

from torchkiln._errors import Code, TorchKilnError
from torchkiln.service.core.errors import explain, is_disk_full, is_read_only, stopping
from torchkiln.service.core.metrics import Metrics
from torchkiln.service.core.periodic import Periodic
from torchkiln.service.core.schemas import Progress
from torchkiln.service.jobs.executor import Execution
from torchkiln.service.jobs.handles import Claim, JobHandle
from torchkiln.service.jobs.launcher import Launcher
from torchkiln.service.jobs.runner import JobRunner
from torchkiln.service.store.files import StagedFile
from torchkiln.service.store.queue import QueueState
from torchkiln.service.store.records import Failure, Job
from torchkiln.service.store.store import has_sibling

# A job that was running each time a server died may be what killed it.
MAX_ATTEMPTS = 3

_POLL_S = 0.2
_POLL_ALONE_S = 1.0  # only to notice that another server has come


class DuplicateJob(Exception):
    """The job's parent already has a child of this kind, active or done."""


class Scheduler:
    def __init__(self, launcher: Launcher, metrics: Metrics) -> None:
        self._store = launcher.store
        self._settings = launcher.settings
        self._metrics = metrics
        self._stopping = threading.Event()
        self._runner = JobRunner(launcher, metrics, self._stopping)
        self._pool = ThreadPoolExecutor(self._settings.workers, "job")
        self._poller = Periodic("scheduler", self._poll, _POLL_ALONE_S)
        self._lock = threading.RLock()
        self._handles: dict[str, JobHandle] = {}
        self._claims: dict[str, Claim] = {}
        self._seen = QueueState()

    def start(self) -> None:
        """Starts polling, and at once claims waiting jobs, such as those left by an earlier process."""
        self._poller.run_once()
        self._poller.start()

    def check_room(self) -> None:
        """Refuses early if the queue was full at the last poll. `submit` checks again."""
        if self._stopping.is_set():
            raise stopping("The server is stopping, and takes no more jobs.")
        self._check_depth(self._seen)

    def submit(
        self,
        job: Job,
        uses: Mapping[str, StagedFile | str],
        *,
        only_child: bool = False,
        also: Callable[[sa.Connection], None] | None = None,
    ) -> JobHandle:
        """Stores and queues a job. With `only_child`, may raise `DuplicateJob`."""

        def admit(connection: sa.Connection) -> None:
            if only_child and has_sibling(connection, job):
                raise DuplicateJob
            self._check_depth(self._store.queue.state(connection))

        self.check_room()
        request_id = structlog.contextvars.get_contextvars().get("request_id")
        self._store.add(job, uses, request_id=request_id, admit=admit, also=also)
        return self._follow(job)

    def handle(self, job_id: str) -> JobHandle | None:
        """The handle of an active job, or None if it has ended. May read the database."""
        if handle := self._handles.get(job_id):
            return handle
        job = self._store.get(job_id) if job_id.isalnum() else None
        return self._follow(job) if job and job.active else None

    def progress(self, job_id: str) -> list[Progress] | None:
        """The live progress of a job that runs here, which is ahead of the store's."""
        claim = self._claims.get(job_id)
        return list(claim.execution.progress) if claim else None

    def cancel(self, job_id: str) -> None:
        """Cancels a job and waits for its worker to die, unless another server runs it."""
        handle = self.handle(job_id)
        if handle and self._store.finish(job_id, "cancelled", progress=self.progress(job_id)):
            self._metrics.jobs.labels(handle.job.kind, "cancelled").inc()
        self._poller.wake()
        wait([handle.outcome] if handle else [], timeout=10)

    def counts(self) -> tuple[int, int]:
        """The jobs running here, and those queued for any server. Never blocks."""
        claims, entries = self._claims.copy(), self._seen.entries
        return len(claims), sum(not (each.server_id or job_id in claims) for job_id, each in entries.items())

    def retry_after_s(self) -> int:
        """About how long until a place in the queue is free."""
        return max(1, math.ceil(self._runner.typical_s / self._workers(self._seen)))

    def stop(self) -> None:
        """Kills the workers. Their jobs stay queued, for another server or the next start."""
        self._stopping.set()
        self._poller.stop()
        with self._lock:
            self._interrupt_all()
        self._pool.shutdown()
        for job_id in list(self._handles):
            self._end(job_id, _resumes())

    def _workers(self, state: QueueState) -> int:
        return self._settings.workers + sum(state.peers.values())

    def _check_depth(self, state: QueueState) -> None:
        if len(state.entries) >= self._workers(state) + self._settings.max_queue:
            finding = "The queue is full"
            raise self._settings.exceeded("max_queue", finding, code=Code.QUEUE_FULL)

    def _follow(self, job: Job) -> JobHandle:
        with self._lock:
            handle = self._handles.setdefault(job.id, JobHandle(job, Execution(progress=list(job.progress))))
            if self._stopping.is_set():
                self._end(job.id, _resumes())
        self._poller.run_once()
        return handle

    def _poll(self) -> float:
        with self._lock:
            if self._stopping.is_set():
                return _POLL_ALONE_S
            if self._cut_off():
                self._interrupt_all()  # before another server starts the same jobs
            with self._store.engine.connect() as connection:
                self._seen = state = self._store.queue.state(connection)
            try:
                self._sync_claims(state)
                for job_id in self._handles.keys() - self._claims.keys():
                    self._sync_handle(job_id, state)
                self._take_jobs(state)
            except sa.exc.DBAPIError as fault:
                if is_disk_full(fault) or is_read_only(fault.orig):  # no job can start, perhaps for hours
                    for job_id in self._handles.keys() - self._claims.keys():
                        self._end(job_id, explain(fault, "queue"))
                raise
        return _POLL_S if state.peers else _POLL_ALONE_S

    def _sync_claims(self, state: QueueState) -> None:
        own = self._store.membership.server.id
        ours = {job_id: entry for job_id, entry in state.entries.items() if entry.server_id == own}
        for job_id, claim in self._claims.items():
            progress = list(claim.execution.progress)
            if job_id not in ours:  # cancelled, or taken over
                claim.execution.interrupt.set()
            elif state.peers and len(progress) > claim.published:
                self._store.queue.publish(claim.job, progress)
                claim.published = len(progress)
        for job_id in ours.keys() - self._claims.keys():  # not released earlier, as the database was down
            self._store.queue.release(job_id, ours[job_id].attempts)

    def _sync_handle(self, job_id: str, state: QueueState) -> None:
        if job_id in state.entries and not state.entries[job_id].server_id:
            return
        job = self._store.get(job_id)
        if job and job.active:
            self._handles[job_id].execution.progress = job.progress
        elif job_id not in state.entries:  # else its client's next job could find the queue still full
            self._end(job_id, job.problem.as_error() if job and job.problem else None)

    def _take_jobs(self, state: QueueState) -> None:
        for job_id, entry in state.entries.items():
            if entry.server_id or job_id in self._claims:
                continue
            if entry.attempts >= MAX_ATTEMPTS:
                self._store.finish(job_id, "failed", problem=Failure.of(_abandoned(entry.attempts)))
            elif self._may_claim() and (job := self._store.queue.claim(job_id)):
                self._start(Claim(job, Execution(), entry.request_id))

    def _may_claim(self) -> bool:
        return len(self._claims) < self._settings.workers and not self._cut_off()

    def _cut_off(self) -> bool:
        return bool(self._seen.peers) and self._store.membership.lease_expiring

    def _start(self, claim: Claim) -> None:
        self._claims[claim.job.id] = claim
        self._handles.setdefault(claim.job.id, JobHandle(claim.job)).execution = claim.execution
        self._pool.submit(self._run, claim)

    def _run(self, claim: Claim) -> None:
        try:
            self._runner.run(claim, lambda error: self._end(claim.job.id, error))
        finally:
            with self._lock:
                del self._claims[claim.job.id]
            self._poller.wake()

    def _interrupt_all(self) -> None:
        for claim in self._claims.values():
            claim.execution.interrupt.set()

    def _end(self, job_id: str, error: TorchKilnError | None) -> None:
        with self._lock:
            if handle := self._handles.pop(job_id, None):
                handle.outcome.set_result(error)


def _resumes() -> TorchKilnError:
    return stopping("The server is stopping. The job is stored, and resumes with it or on another.")


def _abandoned(attempts: int) -> TorchKilnError:
    return TorchKilnError(
        f"The server was killed each of the {attempts} times that it ran this job.",
        code=Code.INTERRUPTED,
        hint="Post it again. If the server dies again, lower TORCHKILN_JOB_MEMORY_MB or --workers.",
    )
