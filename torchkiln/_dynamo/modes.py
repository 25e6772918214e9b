"""Gradient mode, as a graph needs it and leaves it."""

from dataclasses import dataclass

import torch
from torch import fx

from torchkiln._dynamo.values import is_written, value_of
from torchkiln._errors import Code, TorchKilnError
from torchkiln._torch.ops import INFERENCE_MODE_SWITCHES, set_grad_enabled

# Compiled code is the same in every mode.
SWITCHES = (set_grad_enabled, *INFERENCE_MODE_SWITCHES)


@dataclass(frozen=True)
class Gradients:
    """`enabled_after` is the mode that the graph sets and does not restore, if any."""

    needed: bool
    enabled_after: bool | None

    @classmethod
    def of(cls, graph: fx.Graph) -> "Gradients":
        """Dynamo guards on the present mode, so this holds for every call."""
        before = torch.is_grad_enabled()
        settings = [bool(node.args[0]) for node in graph.nodes if node.target is set_grad_enabled]
        changed = [node for node in graph.find_nodes(op="placeholder") if is_written(node)]
        values = [
            *(
                value
                for value in map(value_of, graph.output_node().all_input_nodes)
                if torch.is_tensor(value)
            ),
            *map(value_of, changed),
        ]
        # A parameter, or a view of one that was taken without gradients, requires them but has no history.
        needed = (before or any(settings)) and any(v.requires_grad and not v.is_leaf for v in values)
        return cls(needed, settings[-1] if settings and settings[-1] != before else None)


def gradients_refused() -> TorchKilnError:
    return TorchKilnError(
        "This call needs gradients, and TorchKiln compiles inference only: an input or a parameter requires "
        "grad, and gradient mode is on.",
        code=Code.NEEDS_GRADIENTS,
        hint="Call it inside torch.no_grad() or torch.inference_mode(). To train, call the model itself.",
    )
