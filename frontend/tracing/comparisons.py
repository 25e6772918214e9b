"""Records the comparisons of sizes that export decides by assuming that no dynamic size is 0 or 1.

It takes `if x.size(0) == 1` to be false, and leaves no guard.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from torchkiln._torch.shapes import statically_known_true
from torchkiln.frontend.program import origins
from torchkiln.frontend.program.symbols import expression_of, symbols_in

_RELATIONS = {"__eq__": "==", "__ne__": "!=", "__lt__": "<", "__le__": "<=", "__gt__": ">", "__ge__": ">="}
_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}
# If the result is simply the first operand, or the second, this was assumed of that one and the other.
_EXTREMES = {"__sym_max__": ">=", "__sym_min__": "<="}


@dataclass(frozen=True)
class SizeComparison:
    """`left relation right` was taken to hold. It is kept in parts, since sympy would simplify it to true."""

    left: Any
    relation: str
    right: Any

    @property
    def symbols(self) -> set[sympy.Symbol]:
        return symbols_in([self.left, self.right])

    def condition(self, values: dict[sympy.Symbol, sympy.Expr]) -> sympy.Basic:
        """In terms of `values`. True if it involves a size that comes from data, which has its own checks."""
        if self.symbols - values.keys():
            return sympy.true
        return sympy.Rel(
            *(expression_of(side).xreplace(values) for side in (self.left, self.right)), self.relation
        )


@contextlib.contextmanager
def recording_comparisons() -> Iterator[list[SizeComparison]]:
    """Only those in the model's own code count. Hold the export lock."""
    found: list[SizeComparison] = []

    def recording(name: str, method: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        @functools.wraps(method)
        def recorded(left: Any, right: Any) -> Any:
            result = method(left, right)
            if result is not NotImplemented and origins.is_model_code(sys._getframe(1)):
                found.extend(_assumed(name, left, right, result))
            return result

        return recorded

    stock = {
        (kind, name): vars(kind)[name]
        for kind in (torch.SymInt, torch.SymFloat)
        for name in (*_RELATIONS, *_EXTREMES)
    }
    try:
        for (kind, name), method in stock.items():
            setattr(kind, name, recording(name, method))
        yield found
    finally:
        for (kind, name), method in stock.items():
            setattr(kind, name, method)


def _assumed(name: str, left: Any, right: Any, result: Any) -> Iterator[SizeComparison]:
    if name in _EXTREMES:
        for chosen, other in ((left, right), (right, left)):
            if expression_of(result) == expression_of(chosen):
                yield SizeComparison(chosen, _EXTREMES[name], other)
    elif statically_known_true(result):
        yield SizeComparison(left, _RELATIONS[name], right)
    elif statically_known_true(torch.sym_not(result)):
        yield SizeComparison(left, _OPPOSITES[_RELATIONS[name]], right)
