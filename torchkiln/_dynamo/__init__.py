"""`torch.compile(model, backend="torchkiln")`, which PyTorch finds by this package's entry point.

Dynamo's graph --operands, outputs--> replay --lookup (or build)--> variant --watched weights--> a call
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from torchkiln._dynamo.graph import CompiledGraph


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Sequence[Any]]:
    """`mode` chooses among Inductor's settings, and means nothing here.

    Compiling waits for the first call. Dynamo would wrap an error raised here in one of its own, or hide
    it and run the graph in eager.
    """
    return CompiledGraph(module, example_inputs, options or {}).__call__
