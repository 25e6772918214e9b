"""Finds what depends on how tensors lie in memory, which compiled code does not keep."""

import functools
from collections.abc import Iterable

import torch
from torch import fx

from torchkiln._torch import pytree
from torchkiln.frontend.program import views
from torchkiln.frontend.program.control import every_node
from torchkiln.frontend.program.views import name_of

aten = torch.ops.aten

# These give a view where the strides allow it, and else a copy.
_VIEW_OR_COPY = {"contiguous", "flatten", "ravel", "reshape", "reshape_as"}
_ALWAYS_CONTIGUOUS = {"addmm", "bmm", "contiguous", "embedding", "layer_norm", "linear", "mm", "softmax"}


def layout_sources(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """The placeholders whose strides may affect those of `nodes`."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += () if name_of(node) in _ALWAYS_CONTIGUOUS else node.all_input_nodes
    return {node for node in found if node.op == "placeholder"}


def _is_view_or_copy(node: fx.Node) -> bool:
    return name_of(node) in _VIEW_OR_COPY or (name_of(node) == "to" and "memory_format" in node.kwargs)


def layout_readers(graph: fx.Graph) -> list[fx.Node]:
    """The nodes whose effect depends on their operand's strides."""
    return [*_observable_copies(graph), *filter(_picks_pixels_by_layout, graph.nodes)]


def _picks_pixels_by_layout(node: fx.Node) -> bool:
    """Eager's kernels for the two layouts round a fractional scale differently."""
    scales = [scale for scale in pytree.tree_leaves(node.args[1:]) if isinstance(scale, float)]
    return "upsample_nearest" in name_of(node) and not all(scale.is_integer() for scale in scales)


def _observable_copies(graph: fx.Graph) -> list[fx.Node]:
    """The nodes that are a view or a copy by their operand's strides, where a later write shows which."""
    order = {node: index for index, node in enumerate(graph.nodes)}
    writes = [(order[node], target) for node in graph.nodes for target in views.written_operands(node)]

    @functools.cache
    def parent(node: fx.Node) -> fx.Node | None:
        if _is_view_or_copy(node) or views.mutates(node):
            return next(iter(views.written_operands(node) or node.all_input_nodes), None)
        try:
            return views.base_of(node)
        except views.UnknownAliasing:
            return node.all_input_nodes[0]

    def aliases(node: fx.Node) -> set[fx.Node]:
        return {node}.union(*(aliases(user) for user in node.users if parent(user) is node))

    def is_observable(node: fx.Node) -> bool:
        root = node
        while above := parent(root):
            root = above
        copied = aliases(node)
        original = aliases(root) - copied
        for time, target in writes:
            others = original if target in copied else copied if target in original else set()
            is_read = any(order[user] > time for other in others for user in other.users)
            if time > order[node] and (is_read or (root in others and root.op == "placeholder")):
                return True
        return False

    last_write = max((time for time, _ in writes), default=0)
    return [n for n in graph.nodes if order[n] < last_write and _is_view_or_copy(n) and is_observable(n)]


def drop_idle_contiguous(graph: fx.Graph) -> None:
    """Tracing records each `contiguous` for `layout_readers` to see, even where it copies nothing."""
    for node in list(every_node(graph)):
        if node.target is aten.contiguous.default and name_of(alias := node.all_input_nodes[0]) == "alias":
            operand = alias.all_input_nodes[0]
            node.replace_input_with(alias, operand)
            if views.share_memory(node.meta["val"], operand.meta["val"]):
                node.replace_all_uses_with(operand)
