"""Extracts a run of a graph's nodes as a Program of its own, which takes and gives only tensors."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from torchkiln._fallback.sizes import Known
from torchkiln._torch.shapes import FakeTensorMode
from torchkiln.frontend.lowering.steps.graph import plain
from torchkiln.frontend.program import control
from torchkiln.frontend.program.program import Program, Weight
from torchkiln.frontend.program.signature import Signature
from torchkiln.frontend.program.symbols import Symbolic, expression_of, from_data, symbols_in

aten = torch.ops.aten


@dataclass(frozen=True, eq=False)
class Stage:
    """Nodes that are compiled together.

    After its `weights`, the program takes `inputs`, an empty tensor whose first size is each of `sizes`,
    and a 0-d tensor for each of `numbers`. It gives `outputs`, then a 0-d tensor for each of `defines`.
    """

    program: Program
    originals: Mapping[fx.Node, fx.Node]
    weights: tuple[fx.Node, ...]
    inputs: tuple[fx.Node, ...]
    sizes: tuple[sympy.Symbol, ...]
    numbers: tuple[sympy.Symbol, ...]
    outputs: tuple[fx.Node, ...]
    defines: tuple[sympy.Symbol, ...]


def is_number(node: fx.Node) -> bool:
    """A number's expression says all about it, so it passes between parts as its symbols."""
    return isinstance(node.meta.get("val"), Symbolic | int | float)


def symbols_used(node: fx.Node) -> set[sympy.Symbol]:
    inner = (each for body in control.bodies_of(node) for each in control.every_node(body.graph))
    return symbols_in([each.meta.get("val") for each in (node, *node.all_input_nodes, *inner)])


def dtype_of(symbol: sympy.Symbol) -> torch.dtype:
    return torch.int64 if symbol.is_integer else torch.float64


def extract_stage(
    nodes: Sequence[fx.Node],
    outputs: Sequence[fx.Node],
    defines: Sequence[sympy.Symbol],
    weights: Mapping[fx.Node, Weight],
    known: Known,
) -> Stage:
    inside = set(nodes)
    sources = dict.fromkeys(
        source for node in nodes for source in node.all_input_nodes if source not in inside
    )
    constant = [source for source in sources if source in weights]
    inputs = [source for source in sources if source not in weights and not is_number(source)]
    sizes, numbers = _passed_symbols(set().union(*map(symbols_used, nodes)) & known.keys(), inputs)

    graph = fx.Graph()

    def add(
        value: Any, kind: str, target: Any, *args: Any, name: str | None = None, **kwargs: Any
    ) -> fx.Node:
        node = graph.create_node(kind, target, args, kwargs, name)
        node.meta = {"val": value}
        return node

    copies: dict[fx.Node, Any] = {source: plain(source.meta.get("val")) for source in sources}
    for source in (*constant, *inputs):
        copies[source] = add(source.meta["val"], "placeholder", f"from_{source.name}")
    for symbol in sizes:
        symbols = known[symbol].node.shape_env
        with FakeTensorMode(shape_env=symbols), symbols.suppress_guards():
            size = symbols.create_symintnode(symbol, hint=None)
            add(torch.empty_strided((size, 0), (1, 1)), "placeholder", f"size_{symbol}")
    for symbol, holder in [(each, add(_scalar(each), "placeholder", f"number_{each}")) for each in numbers]:
        add(symbol, "call_function", aten.item.default, holder, name=f"read_{symbol}")
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    written = [
        add(_scalar(s), "call_function", aten.scalar_tensor.default, s, name=f"give_{s}", dtype=dtype_of(s))
        for s in defines
    ]
    graph.output((*(copies[node] for node in outputs), *written))

    signature = Signature((), (), lambda args, kwargs: args, lambda results, tensors: results)
    return Stage(
        Program(graph, tuple(weights[source] for source in constant), (), signature),
        {copies[node]: node for node in nodes},
        tuple(constant),
        tuple(inputs),
        tuple(sizes),
        tuple(numbers),
        tuple(outputs),
        tuple(defines),
    )


def _passed_symbols(
    used: Collection[sympy.Symbol], inputs: Sequence[fx.Node]
) -> tuple[list[sympy.Symbol], list[sympy.Symbol]]:
    """The symbols that no input shows: those that must come as sizes, and those that may be any number."""
    shapes = [expression_of(size) for node in inputs for size in node.meta["val"].shape]
    in_shapes = symbols_in([node.meta["val"] for node in inputs])
    missing = sorted((symbol for symbol in used if symbol not in shapes), key=str)
    sizes = [symbol for symbol in missing if symbol in in_shapes or not from_data(symbol)]
    return sizes, [symbol for symbol in missing if symbol not in sizes]


def _scalar(symbol: sympy.Symbol) -> torch.Tensor:
    return torch.empty((), dtype=dtype_of(symbol), device="meta")
