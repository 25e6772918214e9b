"""The report of a lowering. Imports no torch.

It is stored: a new field needs a default, and none is renamed.
"""

from typing import Any, Literal

from pydantic import Field

from torchkiln._schemas.report import FrozenModel, Latency, Output, OutputParity, Verdict

Extra = Literal["llvm-ir", "assembly", "resumable"]


def _absent(description: str) -> Any:
    return Field(default=None, description=description, exclude_if=lambda value: value is None)


class StepInfo(FrozenModel):
    index: int = Field(description="Step 0 is the source.")
    name: str
    changed: bool
    seconds: float
    ops: dict[str, int] = Field(
        description="Operations by dialect. `nest` counts the tuned pipeline's loop nests."
    )


class LeftoverInfo(FrozenModel):
    """Operations of one name that did not reach LLVM."""

    op: str
    count: int
    locations: list[str] = Field(description="The first few.")
    lowered_by: str | None


class KernelSummary(FrozenModel):
    name: str
    kind: str
    nodes: list[str]


class SourceLine(FrozenModel):
    location: str = Field(description="`12` in MLIR, `model.py:12` in a model.")
    text: str
    nodes: list[str]


class Counts(FrozenModel):
    kernels: int = Field(description="Kernel calls made, or loop nests where there are no kernels.")
    plain_loops: int
    once_per_weights: int = Field(
        description="Kernels that run when the weights are bound, not on each call."
    )


class Comparison(FrozenModel):
    """Parity with the `reference` pipeline, which takes the place of eager."""

    verdict: Verdict
    outputs: list[OutputParity]


class Times(FrozenModel):
    threads: int
    samples: int
    compiled_ms: Latency
    reference_ms: Latency | None = None
    overlapped: bool = Field(default=False, description="Other work took the cores while timing.")


class LoweringReport(FrozenModel):
    source_format: Literal["mlir", "model"] = "mlir"
    source_ops: dict[str, int] = Field(default={})
    notes: list[str] = Field(default=[], description="Each repair, and each reason for stopping.")
    steps: list[StepInfo] = Field(default=[])
    failure: str | None = _absent("The step that failed or crashed, and why.")
    leftovers: list[LeftoverInfo] = Field(default=[])
    suggested_pipeline: str | None = _absent("Checked to compile, and to agree with `reference`.")
    outputs: list[Output] | None = _absent("If there were inputs, and the pipeline reached LLVM.")
    parity: Comparison | None = _absent("For a pipeline or schedule of your own.")
    timing: Times | None = _absent("If it ran.")
    lowering: Counts | None = _absent("If it reached LLVM.")
    kernels: list[KernelSummary] = Field(default=[])
    lines: list[SourceLine] = Field(default=[])
    extras: list[Extra] = Field(default=[], description="The texts that it has beside its steps.")
