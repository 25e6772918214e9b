"""Submits, reads and deletes runs, and the diagnoses and artifacts derived from them."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from torchkiln._diagnosis.report import Diagnosis
from torchkiln._examples.catalogue import EXAMPLES
from torchkiln._schemas.options import RunOptions
from torchkiln.service.core.errors import bad_request, not_found
from torchkiln.service.core.schemas import PageQuery, Run, RunFilter, RunPage, RunRow
from torchkiln.service.core.settings import Settings
from torchkiln.service.jobs.cache import UploadCaches
from torchkiln.service.jobs.handles import JobHandle
from torchkiln.service.jobs.kinds import DIAGNOSIS, RUN
from torchkiln.service.jobs.scheduler import DuplicateJob, Scheduler
from torchkiln.service.operations import views
from torchkiln.service.store.files import StagedFile
from torchkiln.service.store.listing import list_jobs
from torchkiln.service.store.records import Job, JobRequest, as_posted, pipeline_label
from torchkiln.service.store.reserve import Reserve
from torchkiln.service.store.store import JobStore

_HEX = re.compile(r"[0-9a-f]{32,64}")


@dataclass(frozen=True)
class Upload:
    filename: str
    file: StagedFile


class Runs:
    def __init__(
        self, store: JobStore, scheduler: Scheduler, caches: UploadCaches, settings: Settings
    ) -> None:
        self._store = store
        self._scheduler = scheduler
        self._caches = caches
        self._settings = settings
        self._reserve = Reserve(settings.data / "torchkiln.reserve")

    def submit(self, model: Upload | None, inputs: Upload | None, options: RunOptions) -> JobHandle:
        return self._scheduler.submit(*self.prepare(model, inputs, options))

    def prepare(
        self, model: Upload | None, inputs: Upload | None, options: RunOptions
    ) -> tuple[Job, dict[str, StagedFile | str]]:
        """Builds the job for a request, and maps roles to its files."""
        uses: dict[str, StagedFile | str] = {"inputs": inputs.file} if inputs else {}
        if model and options.model_id not in (None, model.file.sha256):
            raise bad_request("Both a `model` part and another model's `model_id` came.", "Send only one.")
        if model:
            model_id, filename, uses["model"] = model.file.sha256, model.filename, model.file
        elif options.model_id is not None:
            uses["model"] = model_id = options.model_id
            filename = self._uploaded(model_id).request.model_filename
        else:
            raise bad_request(
                "Expected a `model` part or the option `model_id`, but neither came.",
                "Post a saved model, as in: curl -F model=@model.pt2 http://127.0.0.1:8000/v1/runs",
            )
        request = JobRequest(
            options=as_posted(options),
            model_filename=filename,
            inputs_filename=inputs.filename if inputs else None,
        )
        return self._new_run(options, request, model_id), uses

    def submit_example(self, name: str, options: RunOptions) -> JobHandle:
        if name not in EXAMPLES:
            raise not_found(
                f"There is no example named {name!r}.", f"The examples are {', '.join(EXAMPLES)}."
            )
        request = JobRequest(options=as_posted(options), model_filename=EXAMPLES[name].filename, example=name)
        return self._scheduler.submit(self._new_run(options, request, ""), {})

    def get(self, run_id: str) -> Run:
        live = self._scheduler.progress(run_id)  # read first: once it is gone, the row has the outcome
        job = self._job(run_id)
        if job.status != "done":
            return views.unfinished_run(job, live if live and job.status == "running" else job.progress)
        report = json.loads(self._read(self._file(job, "result", "report")))
        return views.finished_run(job, report, diagnosed=bool(self._child(run_id, DIAGNOSIS, "done")))

    def page(self, query: PageQuery) -> RunPage:
        jobs, cursor = list_jobs(self._store.engine, RUN, query, query.limit, query.cursor)
        return RunPage(runs=[views.row(job) for job in jobs], next=cursor)

    def batches(self, wanted: RunFilter) -> Iterator[list[RunRow]]:
        """Yields every matching run in pages, releasing the connection between them."""
        cursor: str | None = ""
        while cursor is not None:
            jobs, cursor = list_jobs(self._store.engine, RUN, wanted, 200, cursor)
            yield [views.row(job) for job in jobs]

    def cancel_or_delete(self, run_id: str) -> Run | None:
        """Cancels an active run and returns it, or deletes a finished one and returns None."""
        job = self._job(run_id)
        if job.active:
            self._scheduler.cancel(run_id)
            return self.get(run_id)
        for child in self._store.children(run_id):
            if child.active:
                self._scheduler.cancel(child.id)
        with self._reserve.released():
            self._store.delete(run_id)
        if job.model_id and not self._store.has_file(job.model_id):
            self._caches.forget(job.model_id)
        return None

    def file(self, run_id: str, role: str, what: str) -> tuple[Job, Path]:
        job = self._job(run_id)
        return job, self._file(job, role, what)

    def diagnose(self, run_id: str) -> JobHandle | None:
        return self.derive(run_id, DIAGNOSIS)

    def derive(self, run_id: str, kind: str) -> JobHandle | None:
        """Starts the run's job of that kind, or joins the one under way. None if one is already stored."""
        run = self._job(run_id)
        if run.status != "done":
            raise bad_request(
                f"The {kind} needs a run that is done, but this one's status is {run.status}.",
                "Wait for it to finish. A failed run's error says where it stopped.",
            )
        inherited = run.model_dump(include={"name", "model_id", "pipeline", "threads", "request"})
        uses = {
            role: file for role, file in self._store.files_of(run_id).items() if role in ("model", "inputs")
        }
        while True:  # another request, to any server, may start one at the same moment
            under_way = self._child(run_id, kind, "queued", "running")
            if under_way and (handle := self._scheduler.handle(under_way.id)):
                return handle
            if self._child(run_id, kind, "done"):
                return None
            if failed := self._child(run_id, kind, "failed", "cancelled"):
                self._store.delete(failed.id)
            with suppress(DuplicateJob):
                job = Job(kind=kind, parent_id=run_id, **inherited)
                return self._scheduler.submit(job, uses, only_child=True)

    def diagnosis(self, run_id: str) -> Diagnosis:
        return Diagnosis.model_validate_json(self._read(self.diagnosis_file(run_id, "result")))

    def diagnosis_file(self, run_id: str, role: str) -> Path:
        return self.derived_file(run_id, DIAGNOSIS, role)

    def derived_file(self, run_id: str, kind: str, role: str) -> Path:
        job = self._child(self._job(run_id).id, kind, "done")
        if job is None:
            raise not_found(f"This run has no {kind} yet.", f"POST /v1/runs/{run_id}/{kind} makes one.")
        return self._file(job, role, role)

    def _child(self, run_id: str, kind: str, *statuses: str) -> Job | None:
        children = self._store.children(run_id)
        return next((job for job in children if job.kind == kind and job.status in statuses), None)

    def _new_run(self, options: RunOptions, request: JobRequest, model_id: str) -> Job:
        return Job(
            kind=RUN,
            name=(options.name or request.model_filename).replace("\0", "\ufffd"),
            model_id=model_id,
            pipeline=pipeline_label(options.pipeline),
            threads=options.threads or self._settings.threads,
            request=request,
        )

    def _job(self, run_id: str) -> Job:
        job = self._store.get(run_id) if _HEX.fullmatch(run_id) else None
        if job is None or job.kind != RUN:
            raise not_found(f"There is no run with the id {run_id[:80]!r}.", "GET /v1/runs lists the runs.")
        return job

    def _uploaded(self, model_id: str) -> Job:
        job = self._store.first_with_model(RUN, model_id) if _HEX.fullmatch(model_id) else None
        if job is None:
            hint = "Use `model.id` from a run that is still stored, or post the file again."
            raise not_found(f"There is no stored model with the id {model_id[:80]!r}.", hint)
        return job

    def _file(self, job: Job, role: str, what: str) -> Path:
        sha256 = self._store.files_of(job.id).get(role)
        if sha256 is None:
            hint = "Ask again once it is done." if job.active else f"GET the {job.kind} to see what it has."
            raise not_found(f"This {job.kind} has no {what}; its status is {job.status}.", hint)
        return self._store.files.path(sha256)

    def _read(self, path: Path) -> bytes:
        with reading_stored():
            return path.read_bytes()


@contextmanager
def reading_stored() -> Iterator[None]:
    """Turns a missing file into a 404: a run may be deleted just before its file is opened."""
    try:
        yield
    except FileNotFoundError:
        raise not_found("The file is no longer stored.", "The run was probably deleted just now.") from None
