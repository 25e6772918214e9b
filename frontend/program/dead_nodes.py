"""Removes the nodes that neither feed a result nor check anything."""

from collections.abc import Sequence

import sympy
import torch
from torch import fx

from torchkiln.frontend.program import control
from torchkiln.frontend.program.symbols import expression_of, symbols_in

aten = torch.ops.aten


def remove_dead_nodes(graph: fx.Graph, keep: Sequence[fx.Node]) -> None:
    for node in reversed(graph.nodes):
        for body in control.bodies_of(node):
            remove_dead_nodes(body.graph, body.placeholders)
        if not node.users and node.op != "output" and not _has_effect(node) and node not in keep:
            graph.erase_node(node)


def _has_effect(node: fx.Node) -> bool:
    if bodies := control.bodies_of(node):
        return any(_has_effect(inner) for body in bodies for inner in body.graph.nodes)
    if node.target is aten._assert_scalar.default:
        return not _is_needless(node)
    is_check = node.op == "call_function" and "assert" in str(node.target)
    # An unknown operation stays, to be refused by name: it may act through a side effect.
    is_foreign = getattr(node.target, "namespace", "aten") not in ("aten", "prims")
    return is_check or is_foreign or node.target in (control.require, control.renamed)


def _is_needless(assertion: fx.Node) -> bool:
    """Export asserts the range of every number that it reads from data."""
    asserted = assertion.args[0].meta["val"] if isinstance(assertion.args[0], fx.Node) else assertion.args[0]
    if not isinstance(asserted, torch.SymBool):
        return bool(asserted)
    condition, symbols = asserted.node.expr, symbols_in(asserted)
    if len(symbols) != 1:
        return bool(condition == sympy.true)
    (symbol,) = symbols
    if condition.has(sympy.Piecewise):  # A truth value, as 0 or 1.
        bounds = asserted.node.shape_env.var_to_range[symbol]
        return (bounds.lower, bounds.upper) == (0, 1) and all(condition.subs(symbol, n) for n in (0, 1))
    # It bounds a masked_select by its input's size, although the mask may broadcast that.
    return isinstance(condition, sympy.Le) and any(
        symbol in symbols_in(node.meta["val"])
        and condition.rhs == expression_of(node.all_input_nodes[0].meta["val"].numel())
        for node in assertion.graph.find_nodes(op="call_function", target=aten.masked_select.default)
    )
