"""Models of the HTTP API's requests and replies, and of records that several packages share."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from torchkiln._errors import TorchKilnError
from torchkiln._schemas.precision import Precision
from torchkiln._schemas.report import ModelFormat, Report, Verdict
from torchkiln._schemas.served import TensorSpec

Status = Literal["queued", "running", "done", "failed", "cancelled"]
SortKey = Literal["created", "name", "max_abs_error", "speedup"]

# No database stores a NUL inside text.
_Text = Annotated[str, Field(max_length=300, pattern=r"^[^\x00]*$")]
MAX_WORKER_TEXT_CHARS = 2000
WorkerText = Annotated[str, Field(max_length=MAX_WORKER_TEXT_CHARS, pattern=r"^[^\x00]*$")]
_ErrorText = Annotated[str | None, Field(exclude_if=lambda text: text is None)]


class Schema(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=())


class Problem(Schema):
    """Every error, on every route."""

    error: str = Field(description="What happened, in a sentence.")
    code: str
    stage: str
    hint: str = Field(description="What to do.")
    id: _ErrorText = Field(
        default=None, description="The stored run that ended in this error, if there is one."
    )

    @classmethod
    def of(cls, error: TorchKilnError, run_id: str | None = None) -> Self:
        hint = error.hint or "See /docs for what the service accepts."
        return cls(error=error.message, code=error.code, stage=error.stage, hint=hint, id=run_id)


class Progress(Schema):
    """A stage that has begun."""

    stage: str
    elapsed_s: float = Field(description="Since the job left the queue.")


class UploadedModel(Schema):
    id: str = Field(description="The file's SHA-256.")
    name: str = Field(description="The run's `name` option, else the file's name.")
    format: ModelFormat | None = Field(default=None, description="Known once the run is done.")


class _RunBase(Schema):
    id: str
    name: str
    created_at: datetime
    finished_at: datetime | None = None
    options: dict[str, Any] = Field(description="As they were posted.")
    model_filename: str
    inputs_filename: str | None = Field(default=None, description="None if no inputs were posted.")
    dataset_filename: str | None = Field(default=None, description="None if no dataset was posted.")
    plan_filename: str | None = Field(default=None, description="None if no `plan` part was posted.")
    example: str | None = Field(default=None, description="The bundled example that this run came from.")
    progress: list[Progress] = []


class UnfinishedRun(_RunBase):
    """A run with no report. If it failed, it has the four fields of an error."""

    status: Literal["queued", "running", "failed", "cancelled"]
    model: UploadedModel
    stage: str | None = Field(default=None, description="The stage that is running, or the one that failed.")
    error: _ErrorText = None
    code: _ErrorText = None
    hint: _ErrorText = None


class FinishedRun(Report, _RunBase):
    """A run that is done, whatever its verdict."""

    status: Literal["done"]
    diagnosed: bool = Field(default=False, description="A stored diagnosis can be read.")


Run = FinishedRun | UnfinishedRun


class RunRow(Schema):
    """A run in a list. The figures are None until it is done, and the times if timing was skipped."""

    id: str
    name: str
    status: Status
    created_at: datetime
    model: UploadedModel
    pipeline: str = Field(description="`tuned`, `reference` or `custom`.")
    threads: int
    verdict: Verdict | None
    max_abs_error: float | None
    speedup: float | None
    compiled_ms: float | None = Field(description="The median.")
    compiled_p05_ms: float | None
    compiled_p95_ms: float | None
    eager_ms: float | None = Field(description="The median.")
    overlapped: bool | None = Field(description="Other work took the cores while timing.")
    precision: Precision = Field(default="exact", description="Until it is done, what was asked for.")
    relative_error: float | None = Field(default=None, description="With a lower precision or a budget.")
    setup: str = Field(
        default="",
        description="Equal for runs that may be compared: the same model, inputs, threads and options. "
        "Runs that were given the same `name` count as the same model.",
    )
    error: _ErrorText = Field(default=None, description="The start of a failed run's error.")


class RunFilter(Schema):
    q: _Text = Field(default="", description="Text in the name, in any case.")
    name: _Text = Field(
        default="", description="The exact name. With `model_id`, it gives one model's history."
    )
    model_id: _Text = ""
    status: Status | None = None
    verdict: Verdict | None = None
    sort: SortKey = Field(default="created", description="Runs that lack the figure come last.")
    order: Literal["asc", "desc"] = "desc"


class PageQuery(RunFilter):
    limit: int = Field(default=50, ge=1, le=1000)
    cursor: str = Field(default="", max_length=4000, description="`next` from the page before.")


class ExportQuery(RunFilter):
    format: Literal["csv", "json"] = "csv"


class RunPage(Schema):
    runs: list[RunRow]
    next: str | None


class Example(Schema):
    name: str
    description: str


class Examples(Schema):
    examples: list[Example]


class Protections(Schema):
    """What holds a worker in, as found by confining one at start."""

    seccomp: bool = Field(description="No network, no new programs, no reaching other processes.")
    landlock: bool = Field(description="No files but the libraries and the job's own.")
    resource_limits: bool = Field(description="Bounded memory, file size and open files.")
    missing: list[str] = Field(default=[], description="Why each inactive protection is so.")


class Health(Schema):
    status: Literal["ok"] = "ok"
    version: str
    auth: bool = Field(description="Routes under /v1 and /v2, and /metrics, need the API key.")
    confinement: Protections
    workers: int
    threads: int
    running: int
    queued: int


class ModelInterface(Schema):
    """A served model's inputs and outputs, and whether its requests can be batched."""

    inputs: list[TensorSpec] = Field(max_length=10_000)
    outputs: list[TensorSpec] = Field(max_length=10_000)
    stateful: bool
    max_rows: int = Field(ge=0, description="Of a batch. 0 if requests may not share a call.")
    rows_lead: bool = Field(default=False, description="The first axis of every output is the batch.")
    why_unbatched: WorkerText = ""
    smallest_shapes: dict[str, list[int]] = Field(default={}, max_length=10_000)
