"""Converts stored jobs to the API's models."""

from typing import Any

from torchkiln.service.core.schemas import FinishedRun, Progress, RunRow, UnfinishedRun, UploadedModel
from torchkiln.service.store.records import Job, Summary

_ROW_ERROR_CHARS = 300


def finished_run(job: Job, report: dict[str, Any], *, diagnosed: bool) -> FinishedRun:
    """A run with its report. The job's fields override the untrusted worker's."""
    return FinishedRun.model_validate(report | _common(job) | {"diagnosed": diagnosed})


def unfinished_run(job: Job, progress: list[Progress]) -> UnfinishedRun:
    stage = {"stage": progress[-1].stage if progress else None}
    failure = job.problem.model_dump() if job.problem else {}
    return UnfinishedRun.model_validate(stage | failure | _common(job) | {"progress": progress})


def row(job: Job) -> RunRow:
    return RunRow(
        **job.model_dump(include={*Summary.model_fields, *RunRow.model_fields}),
        model=_model(job),
        error=job.problem.error[:_ROW_ERROR_CHARS] if job.problem else None,
    )


def _common(job: Job) -> dict[str, Any]:
    facts = job.model_dump(include={"id", "status", "name", "created_at", "finished_at", "progress"})
    return facts | job.request.model_dump() | {"model": _model(job).model_dump()}


def _model(job: Job) -> UploadedModel:
    return UploadedModel(id=job.model_id, name=job.name, format=job.model_format)
