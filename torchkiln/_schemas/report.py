"""The report of a run. Imports no torch, so the server can validate what a worker sends.

Stored reports must open in every later release: a new field needs a default, and none is renamed.
Every float field is finite. Only a `Value` can be NaN or infinite, and then it is a string.
"""

from collections.abc import Iterable
from typing import Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, computed_field

from torchkiln._schemas.precision import Candidate, LayerReport, Precision, PrecisionPlan

INLINE_ELEMENTS = 10_000

Verdict = Literal["pass", "fail", "inconclusive"]
ModelFormat = Literal["export", "torchscript", "fx", "module"]
Stage = Literal[
    "load", "inputs", "capture", "precision", "import", "compile", "run", "parity", "dataset", "timing"
]
IrStage = Literal["torch", "tosa", "linalg", "llvm"]
Value = StrictBool | StrictInt | float | Literal["NaN", "Infinity", "-Infinity"]

SEVERITY = {"skipped": -1, "pass": 0, "inconclusive": 1, "fail": 2}
IR_STAGES: tuple[IrStage, ...] = get_args(IrStage)


class FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class ModelInfo(FrozenModel):
    id: str = Field(description="The file's SHA-256; empty for a model that was never saved.")
    name: str
    format: ModelFormat


class TensorInfo(FrozenModel):
    name: str
    dtype: str
    shape: list[int]


class Output(TensorInfo):
    key: str | None = Field(
        default=None,
        description="Its place in a result that has named fields.",
        examples=["logits", "hidden_states[2]"],
        exclude_if=lambda key: key is None,
    )
    data: list[Value] | None = Field(
        default=None,
        description="Flat and row-major, a complex number as two; left out above 10,000 elements.",
        exclude_if=lambda data: data is None,
    )


class Histogram(FrozenModel):
    """`counts[i]` values lie from `edges[i]` up to `edges[i + 1]`. Empty if nothing was counted."""

    edges: list[float] = []
    counts: list[int] = []


class Scatter(FrozenModel):
    """Up to 500 finite pairs: an even sample, and the worst."""

    eager: list[float] = []
    compiled: list[float] = []
    mismatched: list[bool] = []


class HeatMap(FrozenModel):
    """The output as a matrix (the last axis across, the others down), in at most 32 x 64 blocks."""

    rows: int
    columns: int
    rows_per_cell: int
    columns_per_cell: int
    max_abs_error: list[list[float]] = Field(description="Each block's largest finite error, row by row.")
    mismatched: list[list[int]] = Field(description="Each block's count of elements outside the tolerance.")


class Element(FrozenModel):
    index: list[int]
    eager: Value
    compiled: Value
    abs_error: Value
    allowed: float
    mismatched: bool


class ErrorSummary(FrozenModel):
    """Small whatever the output's size. Every element is `exact`, `non_finite` or in the histogram."""

    exact: int = Field(description="Finite and equal on both sides.")
    non_finite: int = Field(description="NaN or infinite on either side.")
    histogram: Histogram = Field(
        description="Absolute errors above zero; the edges are powers of ten or of its root."
    )
    scatter: Scatter
    heat_map: HeatMap | None = Field(description="None for an empty output.")
    worst: list[Element] = Field(
        description="Up to 10 that differ, the furthest outside the tolerance first."
    )


class NonFinite(FrozenModel):
    nan: int = 0
    infinite: int = 0


class Float64Errors(FrozenModel):
    """Each side's distance from the same model computed in float64."""

    compiled_rms: float
    compiled_max: float
    eager_rms: float
    eager_max: float


class OutputParity(FrozenModel):
    name: str
    verdict: Verdict
    reason: str
    elements: int
    mismatched: int = Field(
        description="Elements outside the tolerance; 0 if float64 shows that it is rounding."
    )
    max_abs_error: float = Field(description="Over the elements that are finite on both sides.")
    max_rel_error: float = Field(description="The largest |error| / (|eager| + median non-zero |eager|).")
    rms_error: float
    rtol: float = Field(default=0.0, description="An element may be off by atol + rtol x |eager|.")
    atol: float = 0.0
    eager_non_finite: NonFinite = NonFinite()
    compiled_non_finite: NonFinite = NonFinite()
    float64: Float64Errors | None = Field(
        default=None, description="Computed only when the tolerance is exceeded."
    )
    summary: ErrorSummary | None = Field(
        default=None, description="None if the shapes differ, and past 32 outputs."
    )


class WorstResult(FrozenModel):
    """The one output or state that decides a verdict. An older report lacks the fields that may be None."""

    trial: str | None = Field(description="The trial or sample; None for the given input.")
    name: str
    verdict: Verdict
    max_abs_error: float
    max_rel_error: float
    mismatched: int
    elements: int | None = None
    rtol: float | None = None
    atol: float | None = None


def worst_of(results: Iterable[OutputParity]) -> OutputParity | None:
    return max(results, key=lambda one: (SEVERITY[one.verdict], one.max_rel_error), default=None)


class Trial(FrozenModel):
    """One more input that was tried."""

    name: str = Field(examples=["seed 1", "scaled x100", "zeros"])
    verdict: Verdict | Literal["skipped"] = Field(description="Skipped: eager itself refuses this input.")
    reason: str
    mismatched: int = 0
    max_abs_error: float = 0.0
    max_rel_error: float = 0.0
    relative_error: float | None = Field(default=None, description="With a lower precision or a budget.")
    worst: WorstResult | None = None


class TargetParity(FrozenModel):
    target: str
    verdict: Verdict | Literal["unchecked"] = Field(description="`unchecked` if this machine cannot run it.")
    reason: str


class Parity(FrozenModel):
    verdict: Verdict = Field(description="The worst over outputs and state; a failed trial fails it.")
    reason: str
    max_abs_error: float = Field(default=0.0, description="The largest over `outputs`.")
    max_rel_error: float = 0.0
    relative_error: float | None = Field(default=None, description="With a lower precision or a budget.")
    outputs: list[OutputParity]
    state: list[OutputParity] = Field(default=[], description="Inputs and buffers that the call changed.")
    trials: list[Trial] = []
    worst_trial: str | None = None
    targets: list[TargetParity] = Field(default=[], description="The worst of them gives the other fields.")
    failed_sample: Trial | None = Field(default=None, description="The worst sample that fails, if any does.")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def worst(self) -> WorstResult | None:
        """The result that `reason` is about. None if the compiled model raised, or nothing was compared."""
        own = worst_of([*self.outputs, *self.state])
        if self.verdict != "fail" or (own and own.verdict == "fail"):
            return WorstResult(trial=None, **dict(own)) if own else None
        failed = [each for each in self.trials if each.name == self.worst_trial and each.verdict == "fail"]
        trial = failed[0] if failed else self.failed_sample
        if trial is None or trial.worst or not trial.mismatched:
            return trial.worst if trial else None
        return WorstResult.model_validate(dict(trial) | {"trial": trial.name, "name": ""})


class RelativeError(FrozenModel):
    """Over the samples, each with the largest ‖compiled − eager‖₂ / ‖eager‖₂ among its float outputs."""

    mean: float
    p99: float
    max: float


class CosineSimilarity(FrozenModel):
    """Over the samples, each with the least among its float outputs."""

    mean: float
    min: float


class SampleParity(FrozenModel):
    index: int = Field(description="Its position in the dataset, from 0.")
    name: str = Field(examples=["sample 17", "sample 3 (cats/tom.npz)"])
    verdict: Verdict
    reason: str
    relative_error: float
    inputs: list[TensorInfo]


class DatasetParity(FrozenModel):
    samples: int
    failed: int
    inconclusive: int
    relative_error: RelativeError
    histogram: Histogram = Field(description="The samples' relative errors above zero.")
    top1_agreement: float | None = Field(
        description="The share of rows of the first float output whose largest score is in eager's place."
    )
    cosine_similarity: CosineSimilarity | None
    worst: list[SampleParity] = Field(description="Up to 5: failures first, then by relative error.")


class Latency(FrozenModel):
    """Of one whole Python call, in milliseconds."""

    median: float
    p05: float
    p95: float
    histogram: Histogram = Field(
        default=Histogram(), description="The ends also hold the outliers beyond them."
    )


class StageTime(FrozenModel):
    stage: str
    seconds: float


class Timing(FrozenModel):
    """`speedup` and both latencies are None when timing was skipped."""

    threads: int
    compile_s: float
    cached: bool
    speedup: float | None = Field(default=None, description="Eager's median over the compiled median.")
    samples: int = Field(default=0, description="Calls timed on each side.")
    compiled_ms: Latency | None = None
    eager_ms: Latency | None = None
    compile_stages: list[StageTime] = Field(default=[], description="In order; they add up to `compile_s`.")
    overlapped: bool = Field(default=False, description="Other work took the cores while timing.")
    cpu: str = ""


class Lowering(FrozenModel):
    tosa: int = Field(description="Operations that went through TOSA.")
    direct: int = Field(description="Operations that went directly to Linalg.")
    eager: int = Field(default=0, description="Operations that ran in PyTorch, by `fallback`.")
    kernels: int = Field(description="Kernel calls made.")
    plain_loops: int = Field(description="Kernel calls that no schedule matched.")


class Layer(FrozenModel):
    """An operation of the model."""

    node: str
    op: str
    module: str = Field(description="The dotted path; empty at the top level.")
    source: str = Field(description="file:line, or empty.")


class FallbackOperation(FrozenModel):
    """An operation that ran in PyTorch. Its times are None when timing was skipped."""

    node: str
    op: str
    module: str = Field(description="The dotted path; empty at the top level.")
    source: str = Field(description="file:line: text, or empty.")
    reason: str = Field(description="Why it was not compiled.")
    ms: float | None = Field(default=None, description="Its total over one call.")
    share_of_time: float | None = None


class KernelTime(FrozenModel):
    name: str
    kind: str
    ms: float
    share_of_time: float
    gflops: float
    gigabytes_per_second: float
    bound: Literal["compute", "memory"] = Field(description="Which of the two peaks it comes nearer to.")
    share_of_peak: float = Field(description="Of that peak. Above 1 for data that stays in cache.")
    layers: list[Layer]
    warning: str = Field(default="", description="If it takes over 10% of the time, under 5% of peak.")


class Profile(FrozenModel):
    peak_gflops: float
    peak_gigabytes_per_second: float
    kernels: list[KernelTime] = Field(description="In the order in which they run.")


class Report(FrozenModel):
    """A finished run. The service adds its `id` and `status`."""

    model: ModelInfo
    inputs: list[TensorInfo] = []
    outputs: list[Output]
    eager_outputs: list[Output]
    parity: Parity
    dataset: DatasetParity | None = None
    precision: Precision = Field(default="exact", description="`exact` also where no layer was lowered.")
    max_error: float | None = Field(default=None, description="The budget that decided the verdict.")
    relative_error: float | None = Field(
        default=None,
        description="The dataset's mean, or else the input's; with a lower precision or a budget.",
    )
    layers: list[LayerReport] = Field(default=[], description="Empty unless a precision was asked for.")
    candidates: list[Candidate] = Field(default=[], description="What `auto` tried.")
    plan: PrecisionPlan | None = Field(default=None, description="Give it as `plan` to repeat this build.")
    timing: Timing
    lowering: Lowering
    fallback: list[FallbackOperation] = Field(default=[], description="What `lowering.eager` counts.")
    profile: Profile | None = Field(
        default=None, description="None without timing, and on the reference pipeline."
    )
    notes: list[str] = []
