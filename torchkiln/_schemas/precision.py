"""Precision plans, and what a report says of them. Imports no torch."""

import json
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, model_validator

from torchkiln._errors import Code, TorchKilnError
from torchkiln._system.files import replacing

LayerPrecision = Literal["exact", "bfloat16", "int8", "int8-weights", "int4-weights"]
Precision = Literal["exact", "bfloat16", "int8", "int8-weights", "int4-weights", "auto"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)

LEAST_RANGE = 1e-20

_Float32 = Annotated[float, Field(ge=-3e38, le=3e38)]


class _PlanPart(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class InputPlan(_PlanPart):
    """What calibration chose for a layer's input, which is quantised as `(x - mean) / smoothing`."""

    mean: list[_Float32] = Field(description="Of each channel. It also corrects the bias.")
    centred: bool = Field(default=False, description="If not, the mean is not subtracted.")
    smoothing: list[Annotated[float, Field(ge=1e-30, le=1e30)]] | None = None
    range: tuple[Annotated[_Float32, Field(le=0)], Annotated[_Float32, Field(ge=0)]] | None = Field(
        default=None, description="What int8 covers. None: each call measures its own."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.smoothing is not None and len(self.smoothing) != len(self.mean):
            raise ValueError(f"it has {len(self.mean)} means, but {len(self.smoothing)} smoothing factors")
        if self.range and self.range[1] - self.range[0] < LEAST_RANGE:
            raise ValueError(f"its range {list(self.range)} is empty")
        return self


class LayerPlan(_PlanPart):
    name: str = Field(description="Its weight's name, with `#2` and so on for later uses of that weight.")
    shape: list[int] = Field(description="Its weight's.")
    precision: LayerPrecision
    input: int | None = Field(default=None, ge=0, description="Its place in `inputs`, if it was calibrated.")


class PrecisionPlan(_PlanPart):
    """All that it takes to repeat a build at lower precision, with no dataset."""

    version: Literal[1] = 1
    precision: Precision = Field(description="What was asked for. It also covers layers that are not listed.")
    layers: list[LayerPlan] = []
    inputs: list[InputPlan] = []

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len({layer.name for layer in self.layers}) < len(self.layers):
            raise ValueError("a layer is listed twice")
        for layer in self.layers:
            if layer.input is not None and layer.input >= len(self.inputs):
                raise ValueError(
                    f"{layer.name!r} has the input {layer.input}, but there are {len(self.inputs)}"
                )
        return self

    @property
    def is_exact(self) -> bool:
        return all(layer.precision == "exact" for layer in self.layers)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON, to give again as `plan=`."""
        with replacing(path) as file:
            file.write(self.model_dump_json(exclude_none=True).encode())

    def __repr__(self) -> str:
        return f"<precision plan, {self.precision}, {len(self.layers)} layers>"


def read_plan(given: Any) -> Any:
    """The JSON at a path, for the options to check. Anything else is given back."""
    if not isinstance(given, str | os.PathLike):
        return given
    try:
        if isinstance(plan := json.loads(Path(given).read_bytes()), dict):
            return plan
        message, code = f"The plan file {given} must hold a JSON object.", Code.BAD_PLAN
    except OSError as error:
        message, code = f"The plan file {given} cannot be read: {error.strerror}.", Code.MISSING_FILE
    except (ValueError, RecursionError) as error:
        message, code = f"The plan file {given} is not valid JSON: {error}.", Code.BAD_PLAN
    raise TorchKilnError(message, code=code)


class LayerReport(BaseModel):
    """A product with a weight, or an embedding. Only `auto` measures `error` and `saved_ms`."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    name: str
    op: str
    module: str = Field(description="The dotted path; empty at the top level.")
    precision: LayerPrecision
    scales: Literal["dataset", "call"] | None = Field(default=None, description="Of an int8 layer's input.")
    error: float | None = Field(default=None, description="The relative error with this layer alone lowered.")
    saved_ms: float | None = Field(default=None, description="Over one call, against the exact build.")
    reason: str = Field(default="", description="Why it was kept wider than was asked, or than its fastest.")


class Candidate(BaseModel):
    """A build that `auto` tried."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    name: str = Field(examples=["exact", "int8", "mix 1"])
    layers: dict[LayerPrecision, int] = Field(description="How many have each precision.")
    speedup: float = Field(description="Over the exact build.")
    error: float = Field(description="The mean relative error, on samples that calibration did not see.")
    bound: float = Field(description="`error` and a margin for unseen inputs. It must be within the budget.")
    samples: int = Field(description="Those judged. A candidate far over the budget is given up early.")
    within_budget: bool
    chosen: bool = False
