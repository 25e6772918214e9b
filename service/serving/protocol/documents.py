"""The metadata, configuration and statistics documents of the protocol and Triton's extensions."""

from collections.abc import Iterable
from typing import Any, Literal, Self

from pydantic import Field

from torchkiln._schemas.served import TensorSpec
from torchkiln.service.core.schemas import Schema
from torchkiln.service.serving.deployment import Deployment
from torchkiln.service.serving.statistics import Total

PLATFORM = "torchkiln"

IndexState = Literal["READY", "LOADING", "UNAVAILABLE"]
# A model that is asleep takes requests, so it is ready.
_INDEX_STATES: dict[str, IndexState] = {"ready": "READY", "asleep": "READY", "loading": "LOADING"}


class ServerLive(Schema):
    live: bool = True


class ServerReady(Schema):
    ready: bool = True


class ModelReady(Schema):
    name: str
    ready: bool = True


class ServerMetadata(Schema):
    name: str = PLATFORM
    version: str
    extensions: tuple[str, ...] = (
        "binary_tensor_data",
        "model_repository",
        "model_configuration",
        "statistics",
    )


class ModelMetadata(Schema):
    name: str
    versions: list[str]
    platform: str = PLATFORM
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]

    @classmethod
    def of(cls, model: Deployment) -> Self:
        record, interface = model.record, model.interface
        return cls(
            name=record.name,
            versions=[str(record.version)],
            inputs=interface.inputs,
            outputs=interface.outputs,
        )


class ConfiguredTensor(Schema):
    name: str
    data_type: str
    dims: tuple[int, ...]

    @classmethod
    def of(cls, spec: TensorSpec, *, batched: bool) -> Self:
        return cls(name=spec.name, data_type=f"TYPE_{spec.datatype}", dims=spec.shape[batched:])


class ModelConfig(Schema):
    name: str
    platform: str = PLATFORM
    backend: str = PLATFORM
    max_batch_size: int = Field(description="If it is not 0, `dims` leave out the batch, which comes first.")
    input: list[ConfiguredTensor]
    output: list[ConfiguredTensor]

    @classmethod
    def of(cls, model: Deployment) -> Self:
        inputs, outputs = model.interface.inputs, model.interface.outputs
        batched = model.max_rows > 1 and model.interface.rows_lead
        return cls(
            name=model.record.name,
            max_batch_size=model.max_rows if batched else 0,
            input=[ConfiguredTensor.of(spec, batched=batched) for spec in inputs],
            output=[ConfiguredTensor.of(spec, batched=batched) for spec in outputs],
        )


class IndexEntry(Schema):
    name: str
    version: str
    state: IndexState
    reason: str

    @classmethod
    def of(cls, model: Deployment) -> Self:
        state, failure = model.state, model.worker.failure
        return cls(
            name=model.record.name,
            version=str(model.record.version),
            state=_INDEX_STATES.get(state, "UNAVAILABLE"),
            reason="unloaded" if state == "unloaded" else failure.message if failure else "",
        )


def index_of(models: Iterable[Deployment], *, only_ready: bool) -> list[IndexEntry]:
    return [entry for entry in map(IndexEntry.of, models) if entry.state == "READY" or not only_ready]


class Duration(Schema):
    count: int
    ns: int

    @classmethod
    def of(cls, total: Total) -> Self:
        return cls(count=total.count, ns=round(total.seconds * 1e9))


class BatchStatistics(Schema):
    batch_size: int
    compute_input: Duration
    compute_infer: Duration
    compute_output: Duration

    @classmethod
    def of(cls, rows: int, total: Total) -> Self:
        copying = Duration(count=total.count, ns=0)
        return cls(
            batch_size=rows, compute_input=copying, compute_infer=Duration.of(total), compute_output=copying
        )


class MemoryUsage(Schema):
    type: str = "CPU"
    id: int = 0
    byte_size: int


class ModelStatistics(Schema):
    name: str
    version: str
    last_inference: int = Field(description="Milliseconds since 1970, or 0.")
    inference_count: int = Field(description="Rows, where the model is batched, and else requests.")
    execution_count: int = Field(description="Calls of the model.")
    inference_stats: dict[str, Duration]
    batch_stats: list[BatchStatistics]
    memory_usage: list[MemoryUsage]
    response_stats: dict[str, Any] = Field(default={}, description="Empty: a request has one response.")

    @classmethod
    def of(cls, model: Deployment) -> Self:
        figures = model.statistics
        totals = {
            "success": figures.answered,
            "fail": figures.failed,
            "queue": figures.waited,
            "compute_input": Total(figures.computed.count),  # tensors are used where they arrive
            "compute_infer": figures.computed,
            "compute_output": Total(figures.computed.count),
            "cache_hit": Total(),  # there is no cache of responses
            "cache_miss": Total(),
        }
        return cls(
            name=model.record.name,
            version=str(model.record.version),
            last_inference=round(figures.last_request_at * 1000),
            inference_count=sum(rows * total.count for rows, total in figures.batches.items()),
            execution_count=figures.calls,
            inference_stats={name: Duration.of(total) for name, total in totals.items()},
            batch_stats=[BatchStatistics.of(rows, figures.batches[rows]) for rows in sorted(figures.batches)],
            memory_usage=[MemoryUsage(byte_size=model.memory_bytes)],
        )


class AllStatistics(Schema):
    model_stats: list[ModelStatistics]
