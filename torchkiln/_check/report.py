"""The report of a check. Imports no torch, so the server can validate what a worker sends."""

from typing import Literal

from pydantic import Field

from torchkiln._schemas.report import FrozenModel, ModelInfo

Route = Literal["tosa", "direct", "none", "unsupported"]


class Operation(FrozenModel):
    node: str = Field(description="Its name in the captured graph. Empty if the model could not be captured.")
    op: str
    module: str = Field(description="The dotted path; empty for the root.")
    source: str = Field(description="File, line and text, where the model file records them.")
    route: Route = Field(description="`none`: it needs no code of its own.")
    reason: str = Field("", description="Why it is unsupported.")


class RouteCounts(FrozenModel):
    """`tosa` and `direct` are as in a run's `lowering`."""

    tosa: int
    direct: int
    unsupported: int


class Check(FrozenModel):
    model: ModelInfo
    supported: bool = Field(description="Whether every operation compiles.")
    lowering: RouteCounts
    unsupported: list[Operation]
    operations: list[Operation] = Field(description="All of them, in the model's order.")
    notes: list[str]
