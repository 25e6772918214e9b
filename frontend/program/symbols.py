"""The symbols in sizes and numbers: those of the inputs' dynamic sizes, and those read from data."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import sympy
import torch
from torch import fx

from torchkiln._torch.shapes import SymT, symbol_is_type
from torchkiln.frontend.program import control

Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool


def from_data(symbol: sympy.Symbol) -> bool:
    """Whether it has no value until the program runs, even given the inputs' sizes."""
    return bool(symbol_is_type(symbol, (SymT.UNBACKED_INT, SymT.UNBACKED_FLOAT)))


def expression_of(number: Any) -> sympy.Basic:
    return number.node.expr if isinstance(number, Symbolic) else sympy.sympify(number)


def numbers_in(value: Any) -> Iterator[Symbolic]:
    """A symbolic number itself, the symbolic sizes of a tensor, or those of a list of either."""
    if isinstance(value, Symbolic):
        yield value
    elif isinstance(value, torch.Tensor | list | tuple):
        for item in value.shape if isinstance(value, torch.Tensor) else value:
            yield from numbers_in(item)


def symbols_in(value: Any) -> set[sympy.Symbol]:
    return {symbol for number in numbers_in(value) for symbol in number.node.expr.free_symbols}


def defined_by(expression: Any) -> sympy.Symbol | None:
    """The symbol whose value a number gives away. A truth value read from a tensor is `Eq(symbol, 1)`."""
    if isinstance(expression, sympy.Eq) and expression.rhs == 1:
        expression = expression.lhs
    return expression if isinstance(expression, sympy.Symbol) else None


def number_node(
    graph: fx.Graph,
    number: Any,
    nodes: Iterable[fx.Node] | None = None,
    reach: Callable[[fx.Node], fx.Node] = lambda node: node,
) -> Any:
    """Adds a node that works `number` out from the first of `nodes` (or the graph's) to show each symbol."""
    if not isinstance(number, Symbolic):
        return number
    expression, found = number.node.expr, {}

    def add(value: Any, target: Any, *args: Any) -> fx.Node:
        node = graph.call_function(target, args)
        node.meta = {"val": value}
        return node

    for node in list(graph.nodes) if nodes is None else nodes:
        value = node.meta.get("val")
        for axis, shown in enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]:
            symbol = defined_by(shown.node.expr) if isinstance(shown, Symbolic) else None
            if symbol in expression.free_symbols and symbol not in found:
                source = reach(node)
                found[symbol] = (
                    source if axis is None else add(shown, torch.ops.aten.sym_size.int, source, axis)
                )
    return add(number, control.formula, expression, tuple(found), tuple(found.values()))
