"""One attempt at a job: lay out its folder, execute it, check what it made and store that."""

from dataclasses import dataclass
from pathlib import Path

from torchkiln._options import RunOptions
from torchkiln.service.jobs.cache import UploadCaches
from torchkiln.service.jobs.executor import Execution, Executor
from torchkiln.service.jobs.folders import job_folder
from torchkiln.service.jobs.kinds import collect
from torchkiln.service.jobs.protocol import JobFolder, Task
from torchkiln.service.settings import MB, Settings
from torchkiln.service.store.records import Job, Summary
from torchkiln.service.store.store import Store


@dataclass(frozen=True)
class Attempts:
    store: Store
    executor: Executor
    caches: UploadCaches
    work: Path
    settings: Settings

    def make(self, job: Job, execution: Execution) -> Summary | None:
        """Records a success and gives its summary (None: a cancellation came first), or raises."""
        uses = self.store.files_of(job.id)
        given = {role: self.store.files.path(sha256) for role, sha256 in uses.items()}
        with job_folder(self.work, given) as folder:
            if job.model_id:
                self.caches.lend(job.model_id, uses.get("inputs"), folder.cache)
            self.executor.execute(self._task(job, folder), execution)
            summary, made = collect(job, folder.made)
            model_id = job.model_id or made["model"].sha256
            self.caches.keep(
                model_id, None if execution.inputs_are_data else uses.get("inputs"), folder.cache
            )
            won = self.store.finish(job.id, "done", progress=execution.progress, summary=summary, made=made)
        return summary if won else None

    def _task(self, job: Job, folder: JobFolder) -> Task:
        return Task(
            kind=job.kind,
            folder=folder,
            options=RunOptions.model_validate(job.request.options | {"threads": job.threads}),
            threads=job.threads,
            model_filename=job.request.model_filename,
            example=None if job.model_id else job.request.example,
            limits=self.settings.limits,
            memory_bytes=int(self.settings.job_memory_mb * MB),
            scratch_bytes=int(self.settings.max_scratch_mb * MB),
        )
