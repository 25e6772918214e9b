"""FX graphs, exported programs and their tracer."""

import threading
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.fx.experimental import proxy_tensor

__all__ = ["proxy_tensor"]

# Export keeps its state in globals.
EXPORT_LOCK = threading.RLock()


def rename_node(node: fx.Node, name: str) -> None:
    node._rename(name)


def share_names(graph: fx.Graph, other: fx.Graph) -> None:
    """Keeps the nodes of `graph` from taking a name that `other` has given out, and the reverse."""
    graph._graph_namespace = other._graph_namespace


def node_numbers_by_line(module: fx.GraphModule) -> dict[int, int | None]:
    """For each line of the generated `forward`, counted from its first, the node that it runs."""
    return module._lineno_map or {}


def filter_recorded_frames(choose: Callable[[traceback.StackSummary], traceback.StackSummary]) -> None:
    """Sets which frames the running tracer records as each node's source."""
    tracer: Any = proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]
    tracer._filter_traceback_frames = choose


def guards_of(program: ExportedProgram) -> tuple[str, ...]:
    """What export assumed about the inputs, as Python expressions."""
    return tuple(program._guards_code)


def with_module(program: ExportedProgram, module: fx.GraphModule) -> ExportedProgram:
    """The same program around another graph."""
    updated: ExportedProgram = program._update(module, program.graph_signature)
    return updated


def traced_node(tensor: torch.Tensor) -> fx.Node | None:
    """The node of the running trace that holds the tensor's value."""
    mode = proxy_tensor.get_proxy_mode()
    slot = mode and proxy_tensor.get_proxy_slot(tensor, mode.tracer, None)
    return slot.proxy.node if slot else None
