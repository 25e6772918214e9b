"""The result of a diagnosis. Imports no torch, so the server can validate what a worker sends.

Stored diagnoses must open in every later release: a new field needs a default, and none is renamed.
"""

import os
from pathlib import Path
from typing import Literal

from pydantic import Field, PrivateAttr

from torchkiln._errors import Code, TorchKilnError
from torchkiln._schemas.report import FrozenModel, Verdict

Blame = Literal["import", "optimisation", "rounding", "capture"]
Side = Literal["compiled", "eager", "equal"]


class Place(FrozenModel):
    """An operation of the model."""

    node: str
    op: str
    module: str = Field(description="The dotted path; empty at the top level.")
    source: str = Field(description="`file:line: text`, as far as the model recorded them.")
    file: str = ""
    line: int = 0
    text: str = ""


class Error(FrozenModel):
    """Against eager, over the elements that are finite on both sides."""

    max_abs_error: float
    max_rel_error: float = Field(description="The largest |error| / (|eager| + median non-zero |eager|).")
    mismatched: int = Field(description="Elements outside the tolerance, or not finite on one side only.")
    diverges: bool = Field(description="The verdict that parity would give this value.")


class Distance(FrozenModel):
    """From the same value computed in float64."""

    rms: float
    max: float


class NodeReport(Place):
    dtype: str
    shape: list[int]
    accumulated: Error | None = Field(
        description="With all before it compiled too. None after a random operation, and inside a kernel "
        "if only boundaries count."
    )
    local: Error | None = Field(description="What it adds alone, fed eager's own inputs.")
    compiled_vs_float64: Distance | None = Field(None, description="Of the accumulated value.")
    eager_vs_float64: Distance | None = None
    nearer_float64: Side | None = None
    kernel: str | None = Field(None, description="The kernel that computes it in the real build.")


class Divergence(Place):
    error: Error
    nearer_float64: Side | None = Field(
        description="None for integers, and where there is no float64 result."
    )
    blame: Blame = Field(
        description="import: wrong on the reference pipeline too. optimisation: right there. rounding: no "
        "operation is wrong, but the tolerance is too tight or the model amplifies it. capture: the captured "
        "graph differs from the model even when PyTorch runs it."
    )
    step: str | None = Field(None, description="The optimisation without which the fault goes away.")
    kernel: str | None = None
    subgraph: list[str] = Field([], description="The fewest nodes that still fail; empty if none was found.")


class Diagnosis(FrozenModel):
    summary: str
    verdict: Verdict = Field(description="Parity of the outputs, on the input that was diagnosed.")
    first_divergence: Divergence | None
    nodes: list[NodeReport] = Field(description="Every operation that gives a tensor, in the model's order.")
    method: Literal["nodes", "kernel_boundaries"] = Field(
        "nodes", description="kernel_boundaries: exposing every node hid the fault."
    )
    input: str = Field("given", description="`given`, or the name of the trial or sample that failed.")
    has_subgraph: bool = False
    notes: list[str] = Field([], description="What else was noticed.")
    _subgraph: bytes | None = PrivateAttr(None)

    def save_subgraph(self, path: str | os.PathLike[str]) -> None:
        """Write the smallest failing subgraph, with its inputs, as a `.pt2` that can be run or posted."""
        if self._subgraph is None:
            raise TorchKilnError("This diagnosis holds no failing subgraph.", code=Code.NOT_FOUND)
        Path(path).write_bytes(self._subgraph)
