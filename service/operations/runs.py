"""Submits, reads and deletes runs, and the diagnoses and artifacts derived from them."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchkiln._diagnosis.report import Diagnosis
from torchkiln._examples.catalogue import EXAMPLES
from torchkiln._schemas.options import RunOptions, parse_options
from torchkiln.service.core.errors import bad_request, not_found
from torchkiln.service.core.schemas import FinishedRun, PageQuery, Run, RunFilter, RunPage, RunRow
from torchkiln.service.core.settings import Settings
from torchkiln.service.jobs.cache import UploadCaches
from torchkiln.service.jobs.handles import JobHandle
from torchkiln.service.jobs.kinds import DIAGNOSIS, RUN
from torchkiln.service.jobs.protocol import CHOSEN_PLAN
from torchkiln.service.jobs.scheduler import DuplicateJob, Scheduler
from torchkiln.service.operations import views
from torchkiln.service.store.files import DamagedFile, StagedFile, Uses
from torchkiln.service.store.listing import list_jobs
from torchkiln.service.store.records import Job, JobRequest, as_posted, pipeline_label
from torchkiln.service.store.reserve import Reserve
from torchkiln.service.store.store import JobStore

_HEX = re.compile(r"[0-9a-f]{32,64}")


@dataclass(frozen=True)
class Upload:
    filename: str
    file: StagedFile


Uploads = Mapping[str, Upload]

# The roles of the files that a run is given, as opposed to those that it makes.
RUN_PARTS = ("model", "inputs", "dataset", "plan")
PRECISION_OPTIONS = {"precision", "plan"}


class Runs:
    def __init__(
        self, store: JobStore, scheduler: Scheduler, caches: UploadCaches, settings: Settings
    ) -> None:
        self._store = store
        self._scheduler = scheduler
        self._caches = caches
        self._settings = settings
        self._reserve = Reserve(settings.data / "torchkiln.reserve")

    def submit(self, files: Uploads, options: RunOptions) -> JobHandle:
        return self._scheduler.submit(*self.prepare(files, options))

    def prepare(self, files: Uploads, options: RunOptions) -> tuple[Job, Uses]:
        """Builds the job for a request, and maps roles to its files."""
        uses: Uses = {role: upload.file for role, upload in files.items()}
        if model := files.get("model"):
            model_id, filename = model.file.sha256, model.filename
            if options.model_id not in (None, model_id):
                raise bad_request(
                    "Both a `model` part and another model's `model_id` came.", "Send only one."
                )
        elif options.model_id is not None:
            uses["model"] = model_id = options.model_id
            filename = self._uploaded(model_id).request.model_filename
        else:
            raise bad_request(
                "Expected a `model` part or the option `model_id`, but neither came.",
                "Post a saved model, as in: curl -F model=@model.pt2 http://127.0.0.1:8000/v1/runs",
            )
        request = JobRequest(options=as_posted(options), model_filename=filename, **_filenames(files))
        return self._new_run(options, request, model_id), uses

    def repeat(self, run_id: str, files: Uploads, changes: RunOptions) -> JobHandle:
        return self._scheduler.submit(*self.prepare_repeat(run_id, files, changes))

    def prepare_repeat(
        self, run_id: str, files: Uploads, changes: RunOptions, *, same_plan: bool = False
    ) -> tuple[Job, Uses]:
        """Builds a job like an earlier run, with the given files and options in place of its own.

        With `same_plan` it does not calibrate or search again, unless something that decides the plan came.
        """
        earlier = self.job(run_id)
        if "model" in files or changes.model_id not in (None, earlier.model_id):
            raise bad_request("Both a stored run and another model came.", "Send only one.")
        uses = self._uploads_of(earlier) | {role: upload.file for role, upload in files.items()}
        kept = {name: value for name, value in earlier.request.options.items() if name != "wait"}
        filenames = _filenames(files)
        if "inputs" in files:
            kept.pop("input_specs", None)
        elif changes.input_specs is not None:
            uses.pop("inputs", None)
            filenames["inputs_filename"] = None
        if "plan" in files or changes.model_fields_set & PRECISION_OPTIONS:
            kept = {name: value for name, value in kept.items() if name not in PRECISION_OPTIONS}
            if "plan" not in files:
                uses.pop("plan", None)
                filenames["plan_filename"] = None
        elif same_plan and "dataset" not in files and "max_error" not in changes.model_fields_set:
            uses |= self._chosen_plan(earlier)
        options = parse_options(kept | as_posted(changes))
        request = earlier.request.model_copy(update={"options": as_posted(options), **filenames})
        return self._new_run(options, request, earlier.model_id), uses

    def submit_example(self, name: str, options: RunOptions) -> JobHandle:
        if name not in EXAMPLES:
            raise not_found(
                f"There is no example named {name!r}.", f"The examples are {', '.join(EXAMPLES)}."
            )
        request = JobRequest(options=as_posted(options), model_filename=EXAMPLES[name].filename, example=name)
        return self._scheduler.submit(self._new_run(options, request, ""), {})

    def get(self, run_id: str) -> Run:
        live = self._scheduler.progress(run_id)  # read first: once it is gone, the row has the outcome
        job = self.job(run_id)
        if job.status != "done":
            return views.unfinished_run(job, live if live and job.status == "running" else job.progress)
        report = json.loads(self._read(self._file(job, "result", "report")))
        return views.finished_run(job, report, diagnosed=bool(self._child(run_id, DIAGNOSIS, "done")))

    def page(self, query: PageQuery) -> RunPage:
        jobs, cursor = list_jobs(self._store.engine, RUN, query, query.limit, query.cursor)
        return RunPage(runs=self._rows(jobs), next=cursor)

    def batches(self, wanted: RunFilter) -> Iterator[list[RunRow]]:
        """Yields every matching run in pages, releasing the connection between them."""
        cursor: str | None = ""
        while cursor is not None:
            jobs, cursor = list_jobs(self._store.engine, RUN, wanted, 200, cursor)
            yield self._rows(jobs)

    def cancel(self, run_id: str) -> Run:
        """Cancels the run if it is still active, and returns it."""
        self._scheduler.cancel(self.job(run_id).id)
        return self.get(run_id)

    def cancel_or_delete(self, run_id: str) -> Run | None:
        """Cancels an active run and returns it, or deletes a finished one and returns None."""
        job = self.job(run_id)
        if job.active:
            return self.cancel(run_id)
        for child in self._store.children(run_id):
            if child.active:
                self._scheduler.cancel(child.id)
        with self._reserve.released():
            self._store.delete(run_id)
        if job.model_id and not self._store.has_file(job.model_id):
            self._caches.forget(job.model_id)
        return None

    def file(self, run_id: str, role: str, what: str) -> tuple[Job, Path]:
        job = self.job(run_id)
        return job, self._file(job, role, what)

    def sample(self, run_id: str, index: int) -> Path:
        """One of the dataset's worst samples, by its place in the dataset."""
        run = self.get(run_id)
        kept = (
            [each.index for each in run.dataset.worst] if isinstance(run, FinishedRun) and run.dataset else []
        )
        if index not in kept:
            hint = f"Only a dataset's worst samples are kept: {', '.join(map(str, kept)) or 'none here'}."
            raise not_found(f"This run has no sample {index}.", hint)
        return self.file(run_id, f"sample.{kept.index(index)}", "sample")[1]

    def diagnose(self, run_id: str) -> JobHandle | None:
        return self.derive(run_id, DIAGNOSIS)

    def derive(self, run_id: str, kind: str) -> JobHandle | None:
        """Starts the run's job of that kind, or joins the one under way. None if one is already stored."""
        run = self.job(run_id)
        if run.status != "done":
            raise bad_request(
                f"The {kind} needs a run that is done, but this one's status is {run.status}.",
                "Wait for it to finish. A failed run's error says where it stopped.",
            )
        inherited = run.model_dump(include={"name", "model_id", "pipeline", "threads", "request"})
        uses = self._uploads_of(run) | self._chosen_plan(run)
        while True:  # another request, to any server, may start one at the same moment
            under_way = self._child(run_id, kind, "queued", "running")
            if under_way and (handle := self._scheduler.handle(under_way.id)):
                return handle
            if ended := self._child(run_id, kind, "done", "failed", "cancelled"):
                if ended.status == "done" and self._is_intact(ended):
                    return None
                self._store.delete(ended.id)
            with suppress(DuplicateJob):
                job = Job(kind=kind, parent_id=run_id, **inherited)
                return self._scheduler.submit(job, uses, only_child=True)

    def diagnosis(self, run_id: str) -> Diagnosis:
        return Diagnosis.model_validate_json(self._read(self.diagnosis_file(run_id, "result")))

    def diagnosis_file(self, run_id: str, role: str) -> Path:
        return self.derived_file(run_id, DIAGNOSIS, role)

    def derived_file(self, run_id: str, kind: str, role: str) -> Path:
        job = self._child(self.job(run_id).id, kind, "done")
        if job is None:
            raise not_found(f"This run has no {kind} yet.", f"POST /v1/runs/{run_id}/{kind} makes one.")
        return self._file(job, role, role)

    def _is_intact(self, child: Job) -> bool:
        made = [sha256 for role, sha256 in self._store.files_of(child.id).items() if role not in RUN_PARTS]
        try:
            return all(self._store.files.path(sha256).exists() for sha256 in made)
        except DamagedFile:
            return False

    def _rows(self, jobs: list[Job]) -> list[RunRow]:
        files = self._store.files_of_each([job.id for job in jobs], RUN_PARTS)
        return [views.row(job, files[job.id]) for job in jobs]

    def _uploads_of(self, run: Job) -> Uses:
        return {role: file for role, file in self._store.files_of(run.id).items() if role in RUN_PARTS}

    def _chosen_plan(self, run: Job) -> Uses:
        """What is built from a run uses its plan, since another search might choose differently."""
        chosen = self._store.files_of(run.id).get(CHOSEN_PLAN)
        return {"plan": chosen} if chosen else {}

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

    def job(self, run_id: str) -> Job:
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
        return self._store.path(sha256, what)

    def _read(self, path: Path) -> bytes:
        with reading_stored():
            return path.read_bytes()


def _filenames(files: Uploads) -> dict[str, Any]:
    return {f"{role}_filename": upload.filename for role, upload in files.items() if role != "model"}


@contextmanager
def reading_stored() -> Iterator[None]:
    """Turns a missing file into a 404: a run may be deleted just before its file is opened."""
    try:
        yield
    except FileNotFoundError:
        raise not_found(
            "The file is no longer stored.",
            "If its run was not deleted just now, `torchkiln verify` lists the files that are missing.",
        ) from None
