"""The nodes of a Program's graph that are not ATen operations: branches, loops and their helpers.

Each target is a Python function that does what the node means, so the graph runs once each `Body` is made a
function. A body reads nothing but its placeholders. What goes in and out is tensors and numbers.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
from torch import fx

from torchkiln._torch.graphs import share_names

Function = Callable[..., Sequence[Any]]


@dataclass(frozen=True, eq=False)
class Body:
    """The graph inside a branch or loop. Its nodes' names are unique in the whole program."""

    graph: fx.Graph

    @classmethod
    def within(cls, parent: fx.Graph) -> "Body":
        graph = fx.Graph()
        share_names(graph, parent)
        return cls(graph)

    @property
    def placeholders(self) -> list[fx.Node]:
        return [node for node in self.graph.nodes if node.op == "placeholder"]

    @property
    def results(self) -> tuple[Any, ...]:
        return tuple(self.graph.output_node().args[0])  # type: ignore[arg-type]


def branch(bodies: Sequence[Function], condition: Any, operands: Sequence[Any]) -> Sequence[Any]:
    then, otherwise = bodies
    return then(*operands) if condition else otherwise(*operands)


def loop(bodies: Sequence[Function], carried: Sequence[Any], operands: Sequence[Any]) -> Sequence[Any]:
    """What is carried may change its sizes, but not its rank or dtype."""
    test, step = bodies
    while test(*carried, *operands)[0]:
        carried = step(*carried, *operands)
    return carried


def require(condition: Any, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def renamed(number: Any) -> Any:
    """The same number under a new symbol, of which a body may assume more than the rest of the program."""
    return number


def listed(*tensors: Any) -> None:
    """Says that a copy of these stands for a list that holds them, so none may be changed afterwards."""


def formula(expression: sympy.Basic, symbols: Sequence[sympy.Symbol], numbers: Sequence[Any]) -> Any:
    value = expression.xreplace(dict(zip(symbols, map(sympy.sympify, map(_as_number, numbers)), strict=True)))
    return bool(value) if value.is_Boolean else int(value) if expression.is_integer else float(value)


def _as_number(number: Any) -> Any:
    return int(number) if isinstance(number, bool) else number


def bodies_of(node: fx.Node) -> Sequence[Body]:
    return node.args[0] if node.target is branch or node.target is loop else ()  # type: ignore[return-value]


def every_node(graph: fx.Graph) -> Iterator[fx.Node]:
    """In order, with a branch or loop before the nodes of its bodies."""
    for node in graph.nodes:
        yield node
        for body in bodies_of(node):
            yield from every_node(body.graph)
