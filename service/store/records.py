"""Stored job records. To keep old rows readable, a new field needs a default, and none is renamed."""

import json
import uuid
from datetime import UTC, datetime
from typing import Any, Self

from pydantic import BaseModel, Field
from pydantic_core import PydanticSerializationError

from torchkiln._errors import TorchKilnError
from torchkiln._schemas.precision import Precision
from torchkiln._schemas.report import ModelFormat, Verdict
from torchkiln.backend.options import PIPELINES
from torchkiln.service.core.errors import bad_request
from torchkiln.service.core.schemas import Problem, Progress, Schema, Status


class JobRequest(Schema):
    options: dict[str, Any] = Field(default={}, description="Only those that were posted.")
    model_filename: str = ""
    inputs_filename: str | None = None
    dataset_filename: str | None = None
    plan_filename: str | None = None
    example: str | None = None


class Summary(Schema):
    """The part of a result that lists show, filter and sort by."""

    model_format: ModelFormat | None = None
    verdict: Verdict | None = None
    max_abs_error: float | None = None
    speedup: float | None = None
    compiled_ms: float | None = None
    compiled_p05_ms: float | None = None
    compiled_p95_ms: float | None = None
    eager_ms: float | None = None
    overlapped: bool | None = None
    precision: Precision | None = None
    relative_error: float | None = None


class Failure(Problem):
    """A stored error with its HTTP status, so that any server can answer a waiting client."""

    status: int = 422

    @classmethod
    def of(cls, error: TorchKilnError, run_id: str | None = None) -> Self:
        return super().of(error, run_id).model_copy(update={"status": error.status})

    def as_error(self) -> TorchKilnError:
        return TorchKilnError(
            self.error, code=self.code, stage=self.stage, hint=self.hint, status=self.status
        )


class Job(Summary):
    id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    kind: str
    parent_id: str | None = None
    status: Status = "queued"
    attempts: int = 0
    created_at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    finished_at: datetime | None = None
    name: str
    model_id: str = Field(default="", description="Empty for a bundled example until a worker has built it.")
    pipeline: str = "tuned"
    threads: int = 1
    request: JobRequest = JobRequest()
    progress: list[Progress] = Field(default_factory=list)
    problem: Failure | None = None

    @property
    def active(self) -> bool:
        return self.status in ("queued", "running")


def as_posted(options: BaseModel) -> dict[str, Any]:
    try:
        return dict(json.loads(options.model_dump_json(exclude_unset=True)))
    except PydanticSerializationError:
        raise bad_request("The options hold half of a surrogate pair.", "Send valid Unicode.") from None


def pipeline_label(pipeline: str) -> str:
    """What a job's row says of its pipeline: a built-in one's name, or `custom`."""
    return pipeline if pipeline in PIPELINES else "custom"
