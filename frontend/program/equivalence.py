"""Value numbering, to tell whether two graphs, or two parts of one, compute the same."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from torchkiln.frontend.calling.contract import Tree
from torchkiln.frontend.program import control, views
from torchkiln.frontend.program.program import Program
from torchkiln.frontend.program.symbols import Symbolic, expression_of, from_data

# Where these keep the dtype and the shape, they change nothing.
_CASTS = {*views.IDENTITIES, "_to_copy", "clone", "expand", "reshape", "slice", "view"} - {
    "dropout",
    "feature_dropout",
}


class ValueNumbering:
    """Nodes that apply the same operation to the same operands get the same number, in any graph."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def fingerprint(
        self,
        program: Program,
        inputs: Sequence[fx.Node],
        results: Sequence[Tree],
        sizes: Mapping[sympy.Symbol, sympy.Expr],
    ) -> Hashable:
        """Of `results`, as a function of `inputs` and the weights. `sizes` replaces symbols."""
        named: dict[fx.Node, Hashable] = {node: ("input", index) for index, node in enumerate(inputs)}
        for node, weight in zip(program.placeholders, program.weights, strict=False):
            # A constant in the model's code is lifted under a new name each time.
            named[node] = repr(weight.read().tolist()) if "lifted_tensor" in weight.name else weight.name
        values = self._values(program.graph, named, sizes)
        return tuple(
            values[program.results[leaf.index]] if leaf.kind in ("result", "number") else repr(leaf)
            for leaf in results
        )

    def _values(
        self, graph: fx.Graph, named: Mapping[fx.Node, Hashable], sizes: Mapping[sympy.Symbol, sympy.Expr]
    ) -> dict[fx.Node, Any]:
        values: dict[fx.Node, Any] = {}

        def type_of(node: fx.Node) -> Hashable:
            value = node.meta["val"]
            return value.dtype, *(expression_of(size).xreplace(sizes) for size in value.shape)

        def body_key(body: control.Body) -> Hashable:
            inner = {node: ("operand", index) for index, node in enumerate(body.placeholders)}
            return str(self._values(body.graph, inner, sizes)[body.graph.output_node()])

        for node in graph.nodes:
            value, name = node.meta.get("val"), views.name_of(node)
            if isinstance(value, Symbolic) and not any(map(from_data, expression_of(value).free_symbols)):
                values[node] = expression_of(value).xreplace(sizes)  # It prints as a plain number would.
            elif node in named or node.op == "placeholder":
                values[node] = self._number(named.get(node, node))
            elif (
                name in _CASTS
                and torch.is_tensor(value)
                and type_of(node) == type_of(node.all_input_nodes[0])
            ):
                values[node] = values[node.all_input_nodes[0]]
            else:
                args = list(node.args)
                if name.startswith("new_") or name.endswith(("_like", "_as")):  # These read only its type.
                    place = int(name.endswith("_as"))
                    args[place] = str(type_of(args[place]))
                if bodies := control.bodies_of(node):
                    args[0] = str([*map(body_key, bodies)])
                values[node] = self._number((node.target, repr(fx.map_arg((args, node.kwargs), values.get))))
        return values

    def _number(self, key: Hashable) -> str:
        return f"%{self._numbers.setdefault(key, len(self._numbers))}"
