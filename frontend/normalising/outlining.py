"""Moves the regions that `marking` recorded into the bodies of branches and loops."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from torchkiln.frontend.program import control, views
from torchkiln.frontend.program.control import Body
from torchkiln.frontend.program.symbols import Symbolic, number_node
from torchkiln.frontend.tracing.marking import MARK, TOP

_TARGETS = {
    "require": control.require,
    "renamed": control.renamed,
    "listed": control.listed,
    "alias": torch.ops.aten.alias.default,
}


@dataclass(eq=False)
class _Region:
    """Both tables are keyed by nodes of the marked graph."""

    graph: fx.Graph
    parent: "_Region | None"
    own: dict[fx.Node, Any] = field(default_factory=dict)
    captured: dict[fx.Node, fx.Node] = field(default_factory=dict)
    carried: list[fx.Node] = field(default_factory=list)

    def visible(self) -> Iterator[fx.Node]:
        yield from self.parent.visible() if self.parent else ()
        yield from list(self.own)

    def sees(self, node: fx.Node) -> bool:
        return node in self.own or bool(self.parent and self.parent.sees(node))


def is_marked(graph: fx.Graph) -> bool:
    return bool(graph.find_nodes(op="call_function", target=MARK))


def outlined(graph: fx.Graph) -> fx.Graph:
    return _Outliner(graph).top.graph


class _Outliner:
    def __init__(self, marked: fx.Graph) -> None:
        self.top = self._region = _Region(fx.Graph(), None)
        self._regions = {TOP: self.top}
        self._writes = any(map(views.mutates, marked.nodes))
        for node in list(marked.nodes):
            if views.mutates(node) and isinstance(target := node.args[0], fx.Node):
                node.replace_all_uses_with(target)  # which it returns, and which later regions can see too
            if node.target is MARK:
                self._follow(node, *node.args)
            elif node.target is operator.getitem and isinstance(self._region.own.get(node.args[0]), list):
                self._region.own[node] = self._region.own[node.args[0]][node.args[1]]
            elif not isinstance(node.meta.get("val"), Symbolic) or self._sees_tensors_of(node):
                self._copy(self._region, node)

    def _sees_tensors_of(self, node: fx.Node) -> bool:
        """The tracer reads a size from the first tensor that had it, which may be in another region."""
        return all(
            self._region.sees(n) for n in node.all_input_nodes if not isinstance(n.meta["val"], Symbolic)
        )

    def _follow(self, node: fx.Node, kind: str, arguments: Sequence[Any]) -> None:
        region = self._region
        if kind == "enter":
            number, parent = arguments
            if number not in self._regions:
                self._regions[number] = _Region(Body.within(self.top.graph).graph, self._regions[parent])
            self._region = self._regions[number]
        elif kind == "carried":
            region.carried = region.own[node] = [_placeholder(region, "carried", v) for v in node.meta["val"]]
        elif kind == "yield":
            region.graph.output(tuple(self._reached(region, arguments)))
        elif kind in ("branch", "loop"):
            self._close(node, getattr(control, kind), *arguments)
        elif kind != "formula":  # A formula is worked out wherever it is used.
            region.own[node] = self._add(region, node, _TARGETS[kind], *self._reached(region, arguments))

    def _close(self, node: fx.Node, target: Any, numbers: Sequence[int], head: Any) -> None:
        """The bodies take what either of them captured, in one order."""
        parts = [self._regions[number] for number in numbers]
        captured = list(dict.fromkeys(source for part in parts for source in part.captured))
        for part in parts:
            for placeholder in reversed([*part.carried, *(self._captured(part, n) for n in captured)]):
                if (first := next(iter(part.graph.nodes))) is not placeholder:
                    first.prepend(placeholder)
        region, bodies = self._region, tuple(Body(part.graph) for part in parts)
        region.own[node] = self._add(region, node, target, bodies, *self._reached(region, (head, captured)))

    def _add(self, region: _Region, like: fx.Node, target: Any, *args: Any) -> fx.Node:
        node = region.graph.call_function(target, args)
        node.meta = dict(like.meta)
        if "origin" in node.meta and target in _NAMES:
            node.meta["origin"] = replace(node.meta["origin"], op=_NAMES[target])
        return node

    def _copy(self, region: _Region, node: fx.Node) -> None:
        region.own[node] = region.graph.node_copy(node, lambda operand: self._reached(region, operand))

    def _reached(self, region: _Region, tree: Any) -> Any:
        return fx.map_arg(tree, lambda node: self._reach(region, node))

    def _reach(self, region: _Region, node: fx.Node) -> Any:
        if not region.sees(node):
            return number_node(
                region.graph, node.meta["val"], region.visible(), lambda n: self._reach(region, n)
            )
        # A view is taken again inside, so that a write there and a read of its base meet in one graph.
        if node not in region.own and self._writes and _is_view(node):
            self._copy(region, node)
        return region.own[node] if node in region.own else self._captured(region, node)

    def _captured(self, region: _Region, node: fx.Node) -> fx.Node:
        if node not in region.captured:
            region.captured[node] = _placeholder(region, "operand", node.meta["val"])
        return region.captured[node]


_NAMES = {control.branch: "prim::If", control.loop: "prim::Loop", control.listed: "A list"}


def _placeholder(region: _Region, name: str, value: Any) -> fx.Node:
    with region.graph.inserting_before(next(iter(region.graph.nodes), None)):
        node = region.graph.placeholder(name)
    node.meta = {"val": value}
    return node


def _is_view(node: fx.Node) -> bool:
    try:
        return views.base_of(node) is not None
    except views.UnknownAliasing:
        return False
