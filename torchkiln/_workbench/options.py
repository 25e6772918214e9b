"""The options of a lowering. Imports no torch."""

from typing import Literal, Self, get_args

from pydantic import Field, FiniteFloat, model_validator

from torchkiln._schemas.options import InputSpec, StrictModel, check_uncalibrated
from torchkiln._schemas.precision import Precision, PrecisionPlan

StopStage = Literal["torch", "tosa", "linalg", "loops", "llvm"]
STAGES: tuple[StopStage, ...] = get_args(StopStage)


class LoweringOptions(StrictModel):
    """The `options` part of a lowering."""

    name: str | None = Field(default=None, max_length=200, description="Default: the source's file name.")
    pipeline: str = Field(
        default="tuned",
        description="`tuned`, `reference`, `builtin.module(...)` text, or an `mlir-opt` command line.",
    )
    schedule: str | None = Field(default=None, description="A transform-dialect script.")
    to: StopStage | None = Field(
        default=None, description="Stop here, and keep the IR in a form that resumes."
    )
    entry: str | None = Field(
        default=None, max_length=200, description="Default: main, forward or the first."
    )
    resume: str | None = Field(
        default=None,
        description="An earlier lowering. It lends its model's weights, and any part that is not posted.",
    )
    example: str | None = Field(default=None, description="A bundled model, in place of the `source` part.")
    input_specs: list[InputSpec] | None = Field(
        default=None, description="Random inputs, filled from `seed`."
    )
    seed: int = Field(default=0, ge=0, lt=2**63)
    dynamic_shapes: dict[str, list[int]] | None = Field(
        default=None, description="The dynamic axes of each input of a model."
    )
    precision: Precision = Field(default="exact", description="Of a model. Nothing is calibrated.")
    plan: PrecisionPlan | None = Field(default=None, description="A run's, in place of `precision`.")
    threads: int | None = Field(default=None, ge=1, le=1024, description="Default: all cores.")
    timing_budget_s: FiniteFloat = Field(default=0.2, ge=0, le=3600, description="0 skips timing.")
    wait: bool = True

    @model_validator(mode="after")
    def _check_precision(self) -> Self:
        check_uncalibrated(self.precision, self.plan)
        return self
