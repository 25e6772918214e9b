"""The sizes that a graph is right for: equal axes, derived axes, ranges and the guards met while tracing."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from torchkiln._errors import bad_input
from torchkiln._torch.shapes import SYMPY_INTERP

_HINT = "Give inputs of a size that the model was captured for, or capture it again for this one."


@dataclass(frozen=True)
class Axis:
    """A dynamic axis of the input at `position`, whose size is the expression `size`."""

    name: str
    position: int
    index: int
    size: sympy.Expr

    def __str__(self) -> str:
        return f"axis {self.index} of '{self.name}'"


@dataclass(frozen=True)
class SizeRules:
    """`conditions` are over the axes' symbols. `guards` are export's, in Python, over `L = scope(inputs)`."""

    axes: tuple[Axis, ...]
    ranges: Mapping[sympy.Expr, tuple[float, float]]
    conditions: tuple[sympy.Basic, ...]
    guards: tuple[str, ...]
    scope: Callable[[Sequence[torch.Tensor]], Mapping[str, Any]]

    def check(self, tensors: Sequence[torch.Tensor]) -> None:
        values = self._solve(tensors)
        for condition in self.conditions:
            if not condition.xreplace(values):
                raise self._broken(self._in_words(condition), tensors)
        scope = (
            {**SYMPY_INTERP, "math": math, "inf": math.inf, "L": self.scope(tensors)} if self.guards else {}
        )
        for guard in self.guards:
            try:
                holds = eval(guard, scope)
            except ZeroDivisionError:
                holds = False
            if not holds:
                raise self._broken(self._guard_in_words(guard, scope, tensors), tensors)

    def small_axes(self, tensors: Sequence[torch.Tensor]) -> tuple[tuple[Axis, int], ...]:
        sized = ((axis, tensors[axis.position].shape[axis.index]) for axis in self.axes)
        return tuple((axis, size) for axis, size in sized if size < 2)

    def _solve(self, tensors: Sequence[torch.Tensor]) -> dict[sympy.Symbol, sympy.Integer]:
        values: dict[sympy.Symbol, sympy.Integer] = {}
        for axis in sorted(
            self.axes, key=lambda axis: (not axis.size.is_Symbol, len(axis.size.free_symbols))
        ):
            size = tensors[axis.position].shape[axis.index]
            expected = sympy.sympify(axis.size.xreplace(values))
            if expected.is_number and expected != size:
                rule = self._in_words(axis.size)
                raise bad_input(
                    f"Expected {axis} to be {expected}, to agree with {rule}, got {size}.",
                    _HINT,
                )
            if len(expected.free_symbols) == 1:
                (symbol,) = expected.free_symbols
                value = _root(expected, symbol, size)
                if value is None:
                    raise bad_input(
                        f"Expected {axis} to be {expected} for a whole {symbol}, got {size}.", _HINT
                    )
                values[symbol] = value
            self._check_range(axis, size)
        return values

    def _check_range(self, axis: Axis, size: int) -> None:
        low, high = self.ranges.get(axis.size, (0, math.inf))
        # Export records 2 as the least size of every axis that it infers, yet admits 0 and 1 itself.
        if low > 2 and size < low:
            raise bad_input(f"Expected {axis} to be at least {low:.0f}, got {size}.", _HINT)
        if size > high:
            raise bad_input(f"Expected {axis} to be at most {high:.0f}, got {size}.", _HINT)

    def _in_words(self, expression: sympy.Basic) -> str:
        names = {
            axis.size: sympy.Symbol(f"{axis.name}.size({axis.index})", integer=True)
            for axis in reversed(self.axes)
            if axis.size.is_Symbol
        }
        return str(expression.xreplace(names))

    def _guard_in_words(self, guard: str, scope: dict[str, Any], tensors: Sequence[torch.Tensor]) -> str:
        names = {id(tensors[axis.position]): axis.name for axis in self.axes}

        def in_words(match: re.Match[str]) -> str:
            return f"{names.get(id(eval(match[1], scope)), match[1])}.size({match[2]})"

        return re.sub(r"(L(?:\[[^]]+]|\.\w+)+?)\.size\(\)\[(\d+)]", in_words, guard)

    def _broken(self, rule: str, tensors: Sequence[torch.Tensor]) -> Exception:
        shapes = {axis.name: list(tensors[axis.position].shape) for axis in self.axes}
        came = " and ".join(f"'{name}' of shape {shape}" for name, shape in shapes.items())
        return bad_input(f"Expected sizes for which {rule}, got {came}.", _HINT)


def _root(expression: sympy.Expr, symbol: sympy.Symbol, size: int) -> sympy.Integer | None:
    if expression.is_Symbol:
        return sympy.Integer(size)
    unknown = sympy.Dummy()  # The symbol itself is declared positive, which would hide a root of 0.
    roots = sympy.solve(expression.xreplace({symbol: unknown}) - size, unknown)
    return next((root for root in roots if root.is_Integer and root >= 0), None)
