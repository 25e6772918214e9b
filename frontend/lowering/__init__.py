"""From a captured program to the MLIR that the backend compiles.

Program --decompose--> steps --+-- tosa.py allows it: Torch dialect --torch-mlir--> TOSA
                               +-- otherwise: its rule in rules/ -----------------> Linalg
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import fx

from torchkiln._errors import Code, TorchKilnError
from torchkiln.frontend.lowering.decompose import decompose
from torchkiln.frontend.lowering.emit import emit_module, torch_text
from torchkiln.frontend.lowering.steps import Decomposed
from torchkiln.frontend.program.control import every_node
from torchkiln.frontend.program.program import Program, origin_of

__all__ = ["Lowered", "lower"]


@dataclass(frozen=True)
class Lowered:
    """`routes` gives "tosa" or "direct" for each of the model's operations, by FX node name.

    An operation is "tosa" only if all its steps are. One that needs no code, such as dropout in evaluation
    mode, has no route.
    """

    mlir: str
    routes: dict[str, str]
    _decomposed: Decomposed

    @property
    def tosa(self) -> int:
        return sum(route == "tosa" for route in self.routes.values())

    @property
    def direct(self) -> int:
        return len(self.routes) - self.tosa

    def seeds(self) -> list[torch.Tensor]:
        """The arguments after the inputs and the state, for one call: a new seed if the model is random."""
        return [torch.randint(2**62, (), device="cpu")] if self._decomposed.seed else []

    def ir(self, stage: Literal["torch", "tosa"]) -> str:
        return torch_text(self._decomposed) if stage == "torch" else self.mlir


def lower(program: Program) -> Lowered:
    """Raises one error that lists every operation that cannot be compiled."""
    decomposed = decompose(program)
    emitted = emit_module(decomposed)
    if emitted.refusals:
        raise _unsupported(
            [(node, emitted.refusals[node]) for node in every_node(program.graph) if node in emitted.refusals]
        )
    return Lowered(emitted.text, emitted.routes, decomposed)


def _unsupported(refusals: list[tuple[fx.Node, str]]) -> TorchKilnError:
    lines = dict.fromkeys(
        f"- {origin_of(node)}" + (f" ({reason})" if reason else "") for node, reason in refusals
    )
    count = "1 operation" if len(lines) == 1 else f"{len(lines)} operations"
    hint = "Replace these operations, or move them out of the model. docs/operators.md lists what compiles."
    return TorchKilnError(
        "\n".join([f"The model has {count} that cannot be compiled:", *lines]),
        code=Code.UNSUPPORTED_OPERATION,
        hint=hint,
    )
