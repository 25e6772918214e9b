"""Submits, reads and deletes lowerings."""

import re
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field

from torchkiln._examples.catalogue import EXAMPLES
from torchkiln._workbench.journal import RESULT, TRACE, JournalReader
from torchkiln._workbench.options import LoweringOptions
from torchkiln._workbench.report import LoweringReport
from torchkiln.service.core.errors import bad_request, not_found
from torchkiln.service.core.schemas import Problem, RunFilter, Schema, Status
from torchkiln.service.core.settings import Settings
from torchkiln.service.jobs.handles import JobHandle
from torchkiln.service.jobs.kinds import LOWERING
from torchkiln.service.jobs.scheduler import Scheduler
from torchkiln.service.operations.runs import PRECISION_OPTIONS, Uploads, reading_stored
from torchkiln.service.store.files import StagedFile, Uses
from torchkiln.service.store.listing import list_jobs
from torchkiln.service.store.records import Job, JobRequest, as_posted
from torchkiln.service.store.store import JobStore


class LoweringRow(Schema):
    id: str
    status: Status = Field(description="A pipeline that fails still leaves a lowering that is `done`.")
    name: str
    created_at: datetime


class LoweringPage(Schema):
    lowerings: list[LoweringRow]
    next: str | None


class StoredLowering(LoweringReport, LoweringRow):
    model_config = ConfigDict(title="Lowering")

    options: dict[str, Any] = Field(description="As they were posted.")
    source_filename: str
    inputs_filename: str | None
    plan_filename: str | None = None
    has_weights: bool = Field(description="It holds a model's weights, which `resume` would lend.")
    problem: Problem | None = Field(None, description="Why it failed.", exclude_if=lambda each: each is None)


class Lowerings:
    def __init__(self, store: JobStore, scheduler: Scheduler, settings: Settings) -> None:
        self._store = store
        self._scheduler = scheduler
        self._settings = settings

    def submit(self, files: Uploads, options: LoweringOptions) -> JobHandle:
        source, inputs, plan = map(files.get, ("source", "inputs", "plan"))
        earlier = self._job(options.resume) if options.resume is not None else None
        uses = self._inherited(earlier) if earlier else {}
        request = earlier.request if earlier else JobRequest()
        changes: dict[str, Any] = {"options": as_posted(options), "example": options.example}
        if source and options.example:
            raise bad_request("Both a `source` part and the option `example` came.", "Send only one.")
        if source:
            uses["source"], changes["model_filename"] = source.file, source.filename
        elif options.example is not None:
            uses, changes["model_filename"] = {}, _example_filename(options.example)
        elif "source" not in uses:
            raise bad_request(
                "Expected a `source` part, but none came.",
                "Post MLIR or a saved model, as in: curl -F source=@add.mlir http://127.0.0.1:8000/v1/lowerings",
            )
        if inputs:
            uses["inputs"], changes["inputs_filename"] = inputs.file, inputs.filename
        elif options.input_specs is not None:
            uses.pop("inputs", None)
            changes["inputs_filename"] = None
        if plan:
            uses["plan"], changes["plan_filename"] = plan.file, plan.filename
        elif options.model_fields_set & PRECISION_OPTIONS:
            uses.pop("plan", None)
            changes["plan_filename"] = None
        else:  # The weights of a resumed model depend on its precision.
            changes["options"] |= {
                key: request.options[key] for key in PRECISION_OPTIONS & request.options.keys()
            }
        request = request.model_copy(update=changes)
        file = uses.get("source", "")
        job = Job(
            kind=LOWERING,
            name=(options.name or request.model_filename).replace("\0", "\ufffd"),
            model_id=file.sha256 if isinstance(file, StagedFile) else file,
            threads=options.threads or self._settings.threads,
            request=request,
        )
        return self._scheduler.submit(job, uses)

    def get(self, lowering_id: str) -> StoredLowering:
        job = self._job(lowering_id)
        report = self._report(job).model_dump() if job.status == "done" else {}
        facts = job.model_dump(include={*LoweringRow.model_fields, "problem"})
        facts["source_filename"] = job.request.model_filename
        facts["has_weights"] = report.get("source_format") == "model" or "weights" in self._store.files_of(
            job.id
        )
        return StoredLowering.model_validate(report | facts | job.request.model_dump())

    def page(self, limit: int, cursor: str) -> LoweringPage:
        jobs, following = list_jobs(self._store.engine, LOWERING, RunFilter(), limit, cursor)
        rows = [LoweringRow(**job.model_dump(include={*LoweringRow.model_fields})) for job in jobs]
        return LoweringPage(lowerings=rows, next=following)

    def cancel(self, lowering_id: str) -> StoredLowering:
        self._scheduler.cancel(self._job(lowering_id).id)
        return self.get(lowering_id)

    def cancel_or_delete(self, lowering_id: str) -> StoredLowering | None:
        if self._job(lowering_id).active:
            return self.cancel(lowering_id)
        self._store.delete(lowering_id)
        return None

    def trace(self, lowering_id: str) -> JournalReader:
        job = self._job(lowering_id)
        return JournalReader(self._file(job, TRACE), self._report(job))

    def file(self, lowering_id: str, role: str) -> tuple[Job, Path]:
        job = self._job(lowering_id)
        return job, self._file(job, "model" if role == "source" and job.request.example else role)

    def _inherited(self, earlier: Job) -> Uses:
        """The files that a resumed lowering takes over. An example's source has the role `model`."""
        files = self._store.files_of(earlier.id)
        uses: Uses = {role: files[role] for role in ("source", "inputs", "weights", "plan") if role in files}
        if "model" in files:
            uses["source"] = files["model"]
        if earlier.status == "done" and self._report(earlier).source_format == "model":
            uses["weights"] = uses["source"]
        return uses

    def _report(self, job: Job) -> LoweringReport:
        with reading_stored():
            return LoweringReport.model_validate_json(self._file(job, RESULT).read_bytes())

    def _job(self, lowering_id: str) -> Job:
        job = self._store.get(lowering_id) if re.fullmatch(r"[0-9a-f]{32}", lowering_id) else None
        if job is None or job.kind != LOWERING:
            message = f"There is no lowering with the id {lowering_id[:80]!r}."
            raise not_found(message, "GET /v1/lowerings lists them.")
        return job

    def _file(self, job: Job, role: str) -> Path:
        sha256 = self._store.files_of(job.id).get(role)
        if sha256 is None:
            hint = "Ask again once it is done." if job.active else "GET the lowering to see what it has."
            raise not_found(f"This lowering has no {role}; its status is {job.status}.", hint)
        return self._store.path(sha256, role)


def _example_filename(name: str) -> str:
    if name not in EXAMPLES:
        raise not_found(f"There is no bundled model named {name[:80]!r}.", f"They are {', '.join(EXAMPLES)}.")
    return EXAMPLES[name].filename
