"""FX graphs, exported programs and their tracer."""

import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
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


def record_sources(choose: Callable[[FrameType], traceback.FrameSummary | None]) -> None:
    """Makes the running tracer record, as each node's source, what `choose` finds from the running frame.

    Its own way summarises the whole stack first, which takes a tenth of an export's time.
    """
    tracer: Any = proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]
    create_node, tracer.record_stack_traces = tracer.create_node, False

    def with_source(*args: Any, **kwargs: Any) -> fx.Node:
        node: fx.Node = create_node(*args, **kwargs)
        if not node.stack_trace and (frame := choose(sys._getframe())):
            node.stack_trace = (
                f'File "{frame.filename}", line {frame.lineno}, in {frame.name}\n    {frame.line}'
            )
        return node

    tracer.create_node = with_source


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
