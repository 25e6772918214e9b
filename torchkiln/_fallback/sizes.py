"""Symbolic sizes and numbers, as they pass between the parts of a partitioned program."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch

from torchkiln._torch.shapes import SYMPY_INTERP, PythonPrinter
from torchkiln.frontend.program.symbols import Symbolic, defined_by, expression_of, numbers_in

Known = Mapping[sympy.Symbol, Symbolic]  # for each symbol in scope, the number that first showed it
Sizes = dict[str, Any]  # each symbol's value in one call, by name
Formula = Callable[[Sizes], Any]


def formula_of(number: Any) -> Formula:
    if not isinstance(number, Symbolic | sympy.Basic):
        return lambda sizes: number
    code = compile(PythonPrinter().doprint(expression_of(number)), "<size>", "eval")
    scope = dict(SYMPY_INTERP)
    return lambda sizes: eval(code, scope, sizes)


def newly_shown(values: Sequence[Any], known: Known) -> dict[sympy.Symbol, Symbolic]:
    """The new symbols that the values' sizes and numbers give away, in an order that solves for each."""
    found: dict[sympy.Symbol, Symbolic] = {}
    for number in sorted(numbers_in(values), key=lambda number: not number.node.expr.is_Symbol):
        expression = number.node.expr
        unknown = expression.free_symbols - known.keys() - found.keys()
        if len(unknown) == 1 and _solved(expression, *unknown):
            found[unknown.pop()] = number
    return found


def _solved(expression: sympy.Basic, symbol: sympy.Symbol) -> Callable[[Any, Sizes], Any] | None:
    """Gives the symbol's value from the expression's. None unless the expression is linear in it."""
    if defined_by(expression) == symbol:
        return lambda actual, sizes: actual
    if not expression.is_integer:
        return None
    rest, term = expression.as_independent(symbol, as_Add=True)
    if not (term / symbol).is_Integer:
        return None
    factor, offset = int(term / symbol), formula_of(rest)
    return lambda actual, sizes: (actual - offset(sizes)) // factor


class Mismatch(Exception):
    """A value is not what the graph declares. The text says how."""


class Declared:
    """What a graph says of some tensors and numbers. `shown` has the symbols that they define."""

    def __init__(self, values: Sequence[Any], known: Known) -> None:
        self.shown = newly_shown(values, known)
        self._types = [(value.dtype, value.dim()) if torch.is_tensor(value) else None for value in values]
        numbers = [number for value in values for number in _numbers_of(value)]
        expressions = [number.node.expr if isinstance(number, Symbolic) else None for number in numbers]
        self._definitions: list[tuple[str, int, Any]] = [
            (symbol.name, expressions.index(number.node.expr), _solved(number.node.expr, symbol))
            for symbol, number in self.shown.items()
        ]
        self._formulas = [
            (place, formula_of(number))
            for place, (number, expression) in enumerate(zip(numbers, expressions, strict=True))
            if number is not None and (expression is None or expression.free_symbols <= {*known, *self.shown})
        ]

    def read(self, actual: Sequence[Any], sizes: Sizes) -> None:
        """Adds the new symbols to `sizes`, and raises `Mismatch` for what compiled code would misread."""
        for declared, value in zip(self._types, actual, strict=True):
            found = (value.dtype, value.dim()) if torch.is_tensor(value) else None
            if found != declared:
                raise Mismatch(f"{_in_words(found)} where {_in_words(declared)} was expected")
        numbers = [number for value in actual for number in _numbers_of(value)]
        for name, place, solve in self._definitions:
            sizes[name] = solve(numbers[place], sizes)
        for place, formula in self._formulas:
            found_number, wanted = numbers[place], formula(sizes)
            if found_number != wanted and found_number == found_number:  # NaN differs from itself
                raise Mismatch(f"a size or number of {found_number} where {wanted} was expected")


def _numbers_of(value: Any) -> Sequence[Any]:
    if torch.is_tensor(value):
        return () if value.is_nested else value.shape
    return [value if isinstance(value, Symbolic | int | float) else None]


def _in_words(kind: tuple[torch.dtype, int] | None) -> str:
    return f"a {kind[1]}-D tensor of {kind[0]}" if kind else "a value that is no tensor"
