"""The options of a run, and the limits on its size. Imports no torch."""

import difflib
import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    ValidationError,
    field_validator,
    model_validator,
)

from torchkiln._dtypes import DTypeName
from torchkiln._errors import Code, TorchKilnError
from torchkiln._schemas.precision import Precision, PrecisionPlan, read_plan

TrialKind = Literal["seeds", "scaled", "zeros", "extreme"]
TRIAL_KINDS: tuple[TrialKind, ...] = get_args(TrialKind)
TargetName = Literal["avx512", "avx2", "portable"]

_Tolerance = Annotated[FiniteFloat, Field(ge=0)]
_Bound = Annotated[int, Field(ge=-(2**63), lt=2**63)] | FiniteFloat


class StrictModel(BaseModel):
    """A model that refuses unknown fields, and lists the known ones in its error."""

    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, given: Any) -> Any:
        unknown = (
            [str(key) for key in given if key not in cls.model_fields] if isinstance(given, dict) else []
        )
        if not unknown:
            return given
        near = difflib.get_close_matches(unknown[0], cls.model_fields, n=1)
        guess = f" (did you mean {near[0]!r}?)" if near else ""
        raise ValueError(
            f"unknown option {', '.join(map(repr, unknown))}{guess}; "
            f"the known ones are {', '.join(cls.model_fields)}"
        )


class InputSpec(StrictModel):
    """A random input: uniform from `low` to `high` inclusive; floats without them are standard normal."""

    shape: list[Annotated[int, Field(ge=0, lt=2**63)]] = Field(max_length=32)
    dtype: DTypeName | None = Field(
        default=None, description="Default: what the model expects, else float32."
    )
    low: _Bound | None = None
    high: _Bound | None = None

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.low is not None and self.high is not None and self.low > self.high:
            raise ValueError(f"low ({self.low}) is above high ({self.high})")
        return self


class RunOptions(StrictModel):
    """The `options` part of a run."""

    name: str | None = Field(default=None, max_length=200, description="Default: the model's file name.")
    threads: int | None = Field(
        default=None, ge=1, le=1024, description="For both sides. Default: all cores."
    )
    pipeline: str = Field(
        default="tuned",
        description="`tuned`, `reference`, pass text, an `mlir-opt` command line or a schedule.",
    )
    target: list[TargetName] | None = Field(
        default=None,
        min_length=1,
        description="The instruction sets to build for, or just one. Default: this machine's best.",
    )
    rtol: _Tolerance | None = Field(
        default=None, description="If given, rtol and atol alone decide the verdict."
    )
    atol: _Tolerance | None = None
    input_specs: list[InputSpec] | None = Field(
        default=None, description="Random inputs, filled from `seed`."
    )
    seed: int = Field(default=0, ge=0, lt=2**63)
    dynamic_shapes: dict[str, list[int]] | None = Field(
        default=None, description="The dynamic axes of each input."
    )
    model_id: str | None = Field(default=None, description="An earlier upload, in place of the `model` part.")
    timing_budget_s: FiniteFloat = Field(default=0.5, ge=0, le=3600, description="0 skips timing.")
    trials: list[TrialKind] = Field(
        default=[], description="More inputs to try. If one fails, the run fails."
    )
    trial_seeds: int = Field(
        default=3, ge=1, le=100, description="How many random inputs the `seeds` trial tries."
    )
    fallback: bool = Field(default=False, description="Run what cannot be compiled in PyTorch.")
    precision: Precision = Field(default="exact", description="`auto` needs a dataset and `max_error`.")
    max_error: _Tolerance | None = Field(
        default=None, description="Bounds the mean relative error, and then decides the verdict."
    )
    plan: PrecisionPlan | None = Field(default=None, description="An earlier run's, in place of `precision`.")
    wait: bool = True

    @field_validator("target", mode="before", json_schema_input_type=TargetName | list[TargetName] | None)
    @classmethod
    def _list_targets(cls, given: Any) -> Any:
        listed = [given] if isinstance(given, str) else given
        if isinstance(listed, list | tuple) and all(isinstance(each, str) for each in listed):
            return [name.strip() for each in listed for name in each.split(",")]
        return listed

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        if self.target and self.pipeline not in ("tuned", "reference"):
            raise ValueError("target needs the tuned or the reference pipeline")
        return self

    @model_validator(mode="after")
    def _check_precision(self) -> Self:
        _check_agreement(self.precision, self.plan)
        if self.precision == "auto" and self.max_error is None and not self.plan:
            raise ValueError("precision 'auto' needs max_error, such as 0.01 for 1%")
        return self

    @property
    def is_calibrated(self) -> bool:
        """Whether a dataset, if there is one, is read to make the plan."""
        return self.plan is None and self.precision not in ("exact", "bfloat16")

    @field_validator("pipeline")
    @classmethod
    def _check_pipeline(cls, text: str) -> str:
        if text not in ("tuned", "reference") and ("\0" in text or not any(mark in text for mark in "(,-")):
            raise ValueError(f"expected 'tuned', 'reference' or MLIR passes, but got {text!r:.60}")
        return text


class BackendOptions(StrictModel):
    """The `options` of `torch.compile`."""

    threads: int | None = Field(default=None, ge=1, le=1024)
    fallback: bool = Field(default=False, description="Run what cannot be compiled in PyTorch.")
    pack_weights: bool = Field(default=True, description="If not, each call reads the weights themselves.")
    precision: Precision = "exact"
    max_error: _Tolerance | None = Field(default=None, description="Checked as each graph compiles.")
    plan: Annotated[PrecisionPlan | None, BeforeValidator(read_plan)] = None

    @model_validator(mode="after")
    def _check_precision(self) -> Self:
        check_uncalibrated(self.precision, self.plan)
        if not self.pack_weights and (self.plan or self.precision != "exact"):
            raise ValueError("a lower precision needs pack_weights")
        return self


def check_uncalibrated(precision: Precision, plan: PrecisionPlan | None) -> None:
    """For where no dataset can be given."""
    _check_agreement(precision, plan)
    if precision == "auto" and not plan:
        raise ValueError("precision 'auto' needs a dataset: search with a run, and give its plan here")


def _check_agreement(precision: Precision, plan: PrecisionPlan | None) -> None:
    if plan and precision not in ("exact", plan.precision):
        raise ValueError(f"precision is {precision!r}, but the plan is for {plan.precision!r}")


_Options = TypeVar("_Options", bound=BaseModel)


def parse_options(given: str | bytes | dict[str, Any] | None) -> RunOptions:
    return parse_into(RunOptions, given)


def parse_into(kind: type[_Options], given: str | bytes | dict[str, Any] | None) -> _Options:
    """Options from JSON text or a dict; nothing or blank text gives the defaults."""
    fields: Any = {} if given is None else given
    if isinstance(given, str | bytes):
        try:
            text = given.removeprefix("\ufeff") if isinstance(given, str) else given
            fields = json.loads(text) if text.strip() else {}
        except (ValueError, RecursionError) as error:
            raise _bad_options(f"The options are not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise _bad_options(f"The options must be a JSON object, but a {type(fields).__name__} came.")
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        problems = []
        for problem in error.errors()[:5]:
            place = ".".join(map(str, problem["loc"]))
            message = problem["msg"].removeprefix("Value error, ")
            came = (
                "" if problem["type"] in ("value_error", "missing") else f", but got {problem['input']!r:.60}"
            )
            problems.append(f"{place}: {message}{came}" if place else message)
        raise _bad_options(f"The options cannot be used: {'; '.join(problems)}.") from None


def _bad_options(message: str) -> TorchKilnError:
    return TorchKilnError(
        message,
        code=Code.INVALID_OPTIONS,
        hint='Send an object such as {"threads": 1, "timing_budget_s": 2}.',
    )


@dataclass(frozen=True)
class Limits:
    """What a run may read and compile. Each field is the setting TORCHKILN_<FIELD>; None is no limit."""

    max_unpacked_mb: float | None = None
    max_tensor_mb: float | None = None
    max_graph_nodes: int | None = None
    max_json_depth: int | None = 64

    def check_unpacked(self, what: str, size_bytes: int) -> None:
        self._check("max_unpacked_mb", size_bytes / 2**20, f"{what} unpacks to {size_bytes / 2**20:,.1f} MB")

    def check_tensor(self, what: str, size_bytes: int) -> None:
        self._check("max_tensor_mb", size_bytes / 2**20, f"{what} takes {size_bytes / 2**20:,.1f} MB")

    def check_graph(self, nodes: int) -> None:
        self._check("max_graph_nodes", nodes, f"The model has {nodes:,} operations")

    def check_json_depth(self, what: str, depth: int) -> None:
        self._check("max_json_depth", depth, f"{what} is nested {depth:,} levels deep")

    def _check(self, field: str, amount: float, finding: str) -> None:
        limit = getattr(self, field)
        if limit is not None and amount > limit:
            setting = f"TORCHKILN_{field.upper()}"
            raise TorchKilnError(
                f"{finding}, over the limit of {limit:g} set by {setting}.",
                code=Code.LIMIT_EXCEEDED,
                stage="load",
                hint=f"Send something smaller, or raise {setting} on the server.",
            )
