"""One attempt at a job: lay out its folder, execute it, check what it made and store that."""

from dataclasses import dataclass
from pathlib import Path

from torchkiln._errors import TorchKilnError
from torchkiln._options import RunOptions
from torchkiln._workbench.options import LoweringOptions
from torchkiln.backend.options import PIPELINES
from torchkiln.service.jobs.cache import UploadCaches
from torchkiln.service.jobs.executor import Execution, Executor
from torchkiln.service.jobs.folders import job_folder
from torchkiln.service.jobs.kinds import LOWERING, collect
from torchkiln.service.jobs.lowering import keep_steps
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
        # A user's own pipeline can put any code in the worker, so that job has no part in the model's cache.
        cached = job.kind != LOWERING and job.pipeline in PIPELINES
        with job_folder(self.work, given) as folder:
            if job.model_id and cached:
                self.caches.lend(job.model_id, uses.get("inputs"), folder.cache)
            try:
                self.executor.execute(self._task(job, folder), execution)
            except TorchKilnError as error:
                if job.kind != LOWERING or not keep_steps(folder.made, error):
                    raise
            summary, made = collect(job, folder.made)
            model_id = job.model_id or made["model"].sha256
            if cached:
                inputs = None if execution.inputs_are_data else uses.get("inputs")
                self.caches.keep(model_id, inputs, folder.cache)
            won = self.store.finish(job.id, "done", progress=execution.progress, summary=summary, made=made)
        return summary if won else None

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
        )
