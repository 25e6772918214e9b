"""A served model as the service and its client both know it. Imports no torch."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import Field, FiniteFloat

from torchkiln._dtypes import Datatype
from torchkiln._schemas.options import RunOptions
from torchkiln._schemas.precision import Precision
from torchkiln._schemas.report import FrozenModel, Parity, Timing, Verdict

State = Literal["ready", "loading", "asleep", "unloaded", "failed"]

ANY_SIZE = -1


class ServeOptions(RunOptions):
    """The `options` part of a model to serve."""

    check_rate: FiniteFloat = Field(
        default=0, ge=0, le=1, description="The share of live requests that are checked against eager."
    )
    max_batch_size: int = Field(
        default=32, ge=1, le=4096, description="The most rows that requests are joined into. 1 joins none."
    )
    run_id: str | None = Field(
        default=None,
        description="A stored run, whose model, inputs and options are used unless others are posted.",
    )


class TensorSpec(FrozenModel):
    name: str = Field(max_length=500, pattern=r"^[^\x00]*$")
    datatype: Datatype
    shape: tuple[Annotated[int, Field(ge=ANY_SIZE, lt=2**63)], ...] = Field(
        max_length=64, description="-1 is a size that may vary."
    )


class Batching(FrozenModel):
    enabled: bool
    max_batch_size: int = Field(description="The most rows that requests are joined into.")
    reason: str = Field(description="Why requests are not joined, if they are not.")


class RequestLatency(FrozenModel):
    median: float
    p95: float
    p99: float


class Traffic(FrozenModel):
    """What this API process has sent to this version since it started."""

    requests: int = Field(description="Those that were answered with outputs.")
    errors: int
    calls: int = Field(description="Of the model. Fewer than `requests` where they were batched.")
    restarts: int = Field(description="Workers that died or hung.")
    latency_ms: RequestLatency | None = Field(description="Inside the server, over the last 1,024 requests.")


class LiveFinding(FrozenModel):
    at: datetime
    verdict: Verdict
    reason: str


class LiveChecks(FrozenModel):
    """Sampled requests, whose answers were compared with eager's."""

    rate: float
    passed: int
    failed: int
    inconclusive: int
    skipped: int = Field(description="Sampled, but eager was too far behind or could not be run.")
    max_abs_error: float | None
    relative_error: float | None = Field(
        default=None, description="The mean of the last 128, with a lower precision or a budget."
    )
    last_finding: LiveFinding | None = Field(description="The last failure, or else the last other doubt.")


class ServedModel(FrozenModel):
    name: str
    version: str = Field(description="Counts the models that were put under this name, from 1.")
    state: State
    error: str | None = Field(
        default=None, exclude_if=lambda text: text is None, description="Why its state is `failed`."
    )
    created_at: datetime
    run_id: str = Field(description="The run in which it passed parity, which may since have been deleted.")
    run_stored: bool = Field(default=True, description="False once that run has been deleted.")
    model_id: str
    options: dict[str, Any] = Field(description="As they were posted.")
    threads: int
    precision: Precision = "exact"
    max_error: float | None = Field(default=None, description="The budget, which live checks hold it to.")
    relative_error: float | None = Field(default=None, description="What its run found.")
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    smallest_shapes: dict[str, list[int]] = Field(
        default={}, description="For each input, small sizes that the model accepts. Empty if not known yet."
    )
    batching: Batching
    memory_mb: float = Field(description="Of its workers now.")
    traffic: Traffic
    checks: LiveChecks


class NewlyServedModel(ServedModel):
    """With what its run found."""

    parity: Parity
    timing: Timing
    notes: list[str] = Field(default=[], description="What was and was not kept from the version before.")


class ServedModels(FrozenModel):
    models: list[ServedModel]
