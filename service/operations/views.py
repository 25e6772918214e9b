"""Converts stored jobs to the API's models."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from torchkiln._schemas.options import RunOptions
from torchkiln.service.core.schemas import FinishedRun, Progress, RunRow, UnfinishedRun, UploadedModel
from torchkiln.service.store.records import Job, Summary

_ROW_ERROR_CHARS = 300
_NOT_SETUP = {"name", "wait", "model_id", "timing_budget_s", "threads"}


def finished_run(job: Job, report: dict[str, Any], *, diagnosed: bool) -> FinishedRun:
    """A run with its report. The job's fields override the untrusted worker's."""
    return FinishedRun.model_validate(report | _common(job) | {"diagnosed": diagnosed})


def unfinished_run(job: Job, progress: list[Progress]) -> UnfinishedRun:
    stage = {"stage": progress[-1].stage if progress else None}
    failure = job.problem.model_dump() if job.problem else {}
    return UnfinishedRun.model_validate(stage | failure | _common(job) | {"progress": progress})


def row(job: Job, files: Mapping[str, str]) -> RunRow:
    return RunRow(
        **job.model_dump(include={*Summary.model_fields, *RunRow.model_fields} - {"precision"}),
        precision=job.precision or job.request.options.get("precision", "exact"),
        model=_model(job),
        setup=_setup(job, files),
        error=job.problem.error[:_ROW_ERROR_CHARS] if job.problem else None,
    )


def _setup(job: Job, files: Mapping[str, str]) -> str:
    """Runs that the user gave one name are versions of one model, whatever their files."""
    request = job.request
    named = job.name != request.model_filename
    model = ["name", job.name] if named else ["file", request.example or job.model_id]
    options = RunOptions.model_validate(request.options).model_dump(exclude=_NOT_SETUP, exclude_defaults=True)
    data = {role: sha256 for role, sha256 in files.items() if role != "model"}
    return hashlib.sha256(
        json.dumps([model, job.threads, options, data], sort_keys=True).encode()
    ).hexdigest()[:16]


def _common(job: Job) -> dict[str, Any]:
    facts = job.model_dump(include={"id", "status", "name", "created_at", "finished_at", "progress"})
    return facts | job.request.model_dump() | {"model": _model(job).model_dump()}


def _model(job: Job) -> UploadedModel:
    return UploadedModel(id=job.model_id, name=job.name, format=job.model_format)
