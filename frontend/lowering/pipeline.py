"""Lowers a program: decomposes it into steps, then emits them as MLIR."""

from dataclasses import dataclass
from typing import Literal

import torch

from torchkiln.frontend.lowering.decompose.program import decompose
from torchkiln.frontend.lowering.emit.module import emit_module
from torchkiln.frontend.lowering.steps.graph import StepGraph
from torchkiln.frontend.lowering.steps.refusal import Refusal
from torchkiln.frontend.program.control import every_node
from torchkiln.frontend.program.program import Program, fresh_seed


@dataclass(frozen=True)
class Lowered:
    """A program as MLIR. `routes` gives "tosa" or "direct" for each operation, by FX node name.

    An operation is "tosa" only if all its steps are. One that needs no code, such as dropout in evaluation
    mode, has no route.
    """

    mlir: str
    torch_mlir: str  # the same module, before torch-mlir converted its Torch operations
    routes: dict[str, str]
    steps: StepGraph

    @property
    def tosa(self) -> int:
        return sum(route == "tosa" for route in self.routes.values())

    @property
    def direct(self) -> int:
        return len(self.routes) - self.tosa

    def seeds(self) -> list[torch.Tensor]:
        """The arguments that follow the inputs and the state: a fresh seed, if the model is random."""
        return [fresh_seed()] if self.steps.seed else []

    def ir(self, stage: Literal["torch", "tosa"]) -> str:
        return self.torch_mlir if stage == "torch" else self.mlir


def lower(program: Program) -> Lowered:
    """Lowers the program, or raises one error that lists every unsupported operation."""
    steps = decompose(program)
    emitted = emit_module(steps)
    if emitted.refusals:
        refused = (node for node in every_node(program.graph) if node in emitted.refusals)
        raise Refusal({node: emitted.refusals[node] for node in refused}, steps)
    return Lowered(emitted.tosa_text, emitted.torch_text, emitted.routes, steps)
