"""States what capture assumed about sizes as a contract's rules, which need no PyTorch to check."""

import ast
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from torchkiln._torch.shapes import FloorDiv, PythonPrinter
from torchkiln.frontend.calling.contract import Shape, SmallSizes
from torchkiln.frontend.calling.sizes import size_name
from torchkiln.frontend.program.symbols import expression_of

aten = torch.ops.aten
_LARGEST_SIZE = 2**63 - 2


class InputSizes:
    """The inputs' symbolic shapes. `values` gives each symbol in terms of the sizes that a call brings."""

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        self.shapes = [tuple(map(expression_of, value.shape)) for value in inputs]
        self.values: dict[sympy.Symbol, sympy.Expr] = {}
        self.examples: dict[sympy.Symbol, int] = {}
        axes = [
            (_size(index, axis), size, value.shape[axis].node.hint)  # type: ignore[attr-defined]
            for index, (value, shape) in enumerate(zip(inputs, self.shapes, strict=True))
            for axis, size in enumerate(shape)
            if not size.is_number
        ]
        axes.sort(key=lambda axis: (not axis[1].is_Symbol, len(axis[1].free_symbols)))
        self._solvable: list[sympy.Basic] = []
        for given, size, example in axes:
            if len(unknown := size.free_symbols - self.values.keys()) == 1:
                (symbol,) = unknown
                step, start = sympy.Poly(size, symbol).all_coeffs()
                self.values[symbol] = FloorDiv(given - start, step).xreplace(self.values)
                if not size.is_Symbol:
                    remainder = sympy.Mod(given - start, step).xreplace(self.values)
                    self._solvable += [sympy.Eq(remainder, 0), self.values[symbol] >= 0]
                self.examples[symbol] = int(example or 2) if size.is_Symbol else 2
        self._axes = [(given, size) for given, size, _ in axes]

    def solve(self, shapes: Sequence[Shape]) -> dict[sympy.Symbol, sympy.Expr]:
        given = {_size(i, a): sympy.Integer(n) for i, shape in enumerate(shapes) for a, n in enumerate(shape)}
        return {symbol: value.xreplace(given) for symbol, value in self.values.items()}

    def given(self, small: SmallSizes) -> dict[sympy.Symbol, sympy.Expr]:
        """`values`, with these sizes filled in."""
        known = {_size(index, axis): sympy.Integer(size) for index, axis, size in small}
        return {symbol: value.xreplace(known) for symbol, value in self.values.items()}

    def axis_rules(self, ranges: Mapping[sympy.Expr, Any]) -> Iterator[str]:
        """Axes that are equal or derived from one another, and their ranges."""
        yield from self.rules(self._solvable)
        for given, size in self._axes:
            wanted = size.xreplace(self.values)
            if size.free_symbols <= self.values.keys() and not wanted.has(given):
                yield f"{given} == {PythonPrinter().doprint(wanted)}"
            span = ranges.get(size)
            # Export records 2 as the least size of every axis that it infers, yet admits 0 and 1 itself.
            if span and float(span.lower) > 2:
                yield f"{given} >= {span.lower}"
            if span and float(span.upper) < _LARGEST_SIZE:
                yield f"{given} <= {span.upper}"

    def rules(self, conditions: Iterable[sympy.Basic]) -> list[str]:
        named = (condition.xreplace(self.values) for condition in conditions)
        return [PythonPrinter().doprint(each) for each in named if each not in (True, sympy.true)]

    def guard_rules(
        self, guards: Sequence[str], scope_of: Callable[[Sequence[Any]], Mapping[str, Any]]
    ) -> list[str]:
        """Export writes its guards in Python, over the arguments in `L`."""
        if not guards:
            return []
        stand_ins = [
            _Sized(tuple(size if size.is_number else _size(i, axis) for axis, size in enumerate(shape)))
            for i, shape in enumerate(self.shapes)
        ]
        naming = _NamingSizes(scope_of(stand_ins))
        return [ast.unparse(naming.visit(ast.parse(guard, mode="eval"))) for guard in guards]


def take_conditions(graph: fx.Graph, symbols: Iterable[sympy.Symbol]) -> list[sympy.Basic]:
    """Removes what the graph asserts about `symbols` alone, and gives it with what the graph assumes."""
    known, conditions = set(symbols), []
    for node in list(graph.nodes):
        if node.target is aten._assert_scalar.default:
            asserted = node.args[0].meta["val"] if isinstance(node.args[0], fx.Node) else node.args[0]
            condition = expression_of(asserted if isinstance(asserted, torch.SymBool) else bool(asserted))
            if condition.free_symbols <= known:
                conditions.append(condition)
                graph.erase_node(node)
        elif getattr(node.target, "overloadpacket", None) is aten.squeeze:
            # The graph kept this axis, and eager would drop it at size 1.
            shape = node.args[0].meta["val"].shape
            chosen = node.args[1] if len(node.args) > 1 else range(len(shape))
            axes = [chosen] if isinstance(chosen, int) else chosen
            sizes = [expression_of(shape[axis]) for axis in axes if shape]
            conditions += [sympy.Ne(s, 1) for s in sizes if not s.is_number and s.free_symbols <= known]
    return conditions


def _size(index: int, axis: int) -> sympy.Symbol:
    return sympy.Symbol(size_name(index, axis), integer=True)


@dataclass(frozen=True)
class _Sized:
    """Stands for an input in a guard."""

    shape: tuple[Any, ...]

    def size(self) -> tuple[Any, ...]:
        return self.shape

    def stride(self) -> tuple[Any, ...]:
        return tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))

    def storage_offset(self) -> int:
        return 0


class _NamingSizes(ast.NodeTransformer):
    """Turns a path such as `L['x'].size()[0]` into what it leads to."""

    def __init__(self, scope: Mapping[str, Any]) -> None:
        self._scope = scope

    def visit(self, node: ast.AST) -> Any:
        root = node
        while isinstance(root, ast.Subscript | ast.Attribute | ast.Call):
            root = root.func if isinstance(root, ast.Call) else root.value
        if not (isinstance(root, ast.Name) and root.id == "L"):
            return self.generic_visit(node)
        return ast.parse(repr(eval(ast.unparse(node), {"L": self._scope})), mode="eval").body
