"""The error that lists a program's unsupported operations."""

from collections.abc import Mapping

import torch
from torch import fx

from torchkiln._errors import Code, TorchKilnError
from torchkiln.frontend.lowering.steps.graph import StepGraph
from torchkiln.frontend.program.program import origin_of

aten = torch.ops.aten

_MEMORY_READERS = (
    *(aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter, aten.resize, aten.resize_as),
    *(aten._reshape_alias, aten._reshape_alias_copy, aten.set),
)


def can_fall_back(node: fx.Node) -> bool:
    """Not if it reads a tensor's memory, which lies otherwise between stages than it did in the model."""
    return getattr(node.target, "overloadpacket", None) not in _MEMORY_READERS


class Refusal(TorchKilnError):
    """`reasons` has the nodes that cannot be compiled, in order. A reason may be empty."""

    def __init__(self, reasons: Mapping[fx.Node, str], steps: StepGraph) -> None:
        lines = dict.fromkeys(
            f"- {origin_of(node)}" + (f" ({reason})" if reason else "") for node, reason in reasons.items()
        )
        count = "1 operation" if len(lines) == 1 else f"{len(lines)} operations"
        hint = (
            "Replace these operations, or move them out of the model. docs/operators.md lists what compiles."
        )
        if all(map(can_fall_back, reasons)):
            hint += " With fallback=True (--fallback), PyTorch runs them between compiled stages."
        super().__init__(
            "\n".join([f"The model has {count} that cannot be compiled:", *lines]),
            code=Code.UNSUPPORTED_OPERATION,
            hint=hint,
        )
        self.reasons, self.steps = reasons, steps
