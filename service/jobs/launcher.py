"""Starts workers for jobs: prepares the folder, executes the task, then checks and stores the results."""

import hashlib
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from torchkiln._errors import Code, TorchKilnError
from torchkiln._schemas.options import RunOptions
from torchkiln._workbench.options import LoweringOptions
from torchkiln.backend.options import PIPELINES
from torchkiln.service.core.settings import MB, Settings
from torchkiln.service.jobs.cache import UploadCaches
from torchkiln.service.jobs.executor import Execution, Executor, PersistentWorker
from torchkiln.service.jobs.folders import job_folder
from torchkiln.service.jobs.kinds import LOWERING, collect
from torchkiln.service.jobs.lowering import keep_steps
from torchkiln.service.jobs.protocol import JobFolder, Task
from torchkiln.service.store.records import Job, Summary
from torchkiln.service.store.store import JobStore


@dataclass(frozen=True)
class Launcher:
    store: JobStore
    executor: Executor
    caches: UploadCaches
    work: Path
    settings: Settings

    def run(self, job: Job, execution: Execution) -> Summary | None:
        """Runs one attempt and stores its result. Returns None if the claim on the job was lost."""
        uses = self.store.files_of(job.id)
        with self._folder(job, uses) as folder:
            try:
                self.executor.execute(self._task(job, folder), execution)
            except TorchKilnError as error:
                if job.kind != LOWERING or not keep_steps(folder.made, error):
                    raise
            summary, made = collect(job, folder.made)
            model_id = job.model_id or made["model"].sha256
            if _uses_cache(job):
                inputs = None if execution.inputs_are_data else _inputs_id(uses)
                self.caches.save(model_id, inputs, folder.cache)
            won = self.store.finish(
                job.id, "done", attempt=job.attempts, progress=execution.progress, summary=summary, made=made
            )
        return summary if won else None

    def start_persistent(self, job: Job, uses: Mapping[str, str], execution: Execution) -> PersistentWorker:
        """Starts a long-lived worker. `job` need not be stored; `uses` maps roles to hashes."""
        with ExitStack() as cleanup:
            folder = cleanup.enter_context(self._folder(job, uses))
            return _WorkerWithFolder(
                self.executor.start_persistent(self._task(job, folder), execution), cleanup.pop_all()
            )

    @contextmanager
    def _folder(self, job: Job, uses: Mapping[str, str]) -> Iterator[JobFolder]:
        given = {role: self.store.path(sha256, role) for role, sha256 in uses.items()}
        if missing := [role for role, path in given.items() if not path.exists()]:
            raise TorchKilnError(
                f"The file store no longer has this job's {missing[0]}.",
                code=Code.FILE_MISSING,
                hint="Post it again. If files were moved, check TORCHKILN_FILES_URL.",
            )
        with job_folder(self.work, given) as folder:
            if job.model_id and _uses_cache(job):
                self.caches.restore(job.model_id, _inputs_id(uses), folder.cache)
            yield folder

    def _task(self, job: Job, folder: JobFolder) -> Task:
        options = job.request.options | {"threads": job.threads}
        return Task(
            kind=job.kind,
            folder=folder,
            options=RunOptions() if job.kind == LOWERING else RunOptions.model_validate(options),
            lowering=LoweringOptions.model_validate(options) if job.kind == LOWERING else None,
            threads=job.threads,
            model_filename=job.request.model_filename,
            example=None if job.model_id else job.request.example,
            limits=self.settings.limits,
            memory_bytes=int(self.settings.job_memory_mb * MB),
            scratch_bytes=int(self.settings.max_scratch_mb * MB),
            timeout_s=self.settings.job_timeout_s,
        )


def _inputs_id(uses: Mapping[str, str]) -> str | None:
    """Identifies all that a job reads besides its model."""
    if "dataset" not in uses:
        return uses.get("inputs")
    return hashlib.sha256((uses.get("inputs", "") + uses["dataset"]).encode()).hexdigest()


def _uses_cache(job: Job) -> bool:
    """False for a user's own pipeline, which can put any code in the worker."""
    return job.kind != LOWERING and job.pipeline in PIPELINES


@dataclass(frozen=True)
class _WorkerWithFolder:
    """A persistent worker whose job folder is removed when it stops."""

    persistent: PersistentWorker
    folder: ExitStack

    @property
    def channel(self) -> socket.socket:
        return self.persistent.channel

    @property
    def memory_bytes(self) -> int:
        return self.persistent.memory_bytes

    def stop(self) -> TorchKilnError | None:
        with self.folder:
            return self.persistent.stop()
