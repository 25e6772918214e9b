"""How a branch or loop body sees the variables around it.

PyTorch keeps one store of facts about sizes, and what it learnt on one path (that a selection is not empty,
that a size is 4) it would hold true on all. So a body gets new symbols for the sizes in question.
"""

from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from typing import Any

import sympy
import torch

from torchkiln._torch.shapes import ValueRanges
from torchkiln.frontend.program.symbols import Symbolic, expression_of, from_data, symbols_in
from torchkiln.frontend.torchscript.abstract_values import AbstractValue, Invariant, Joiner, is_constant
from torchkiln.frontend.torchscript.values import RuntimeOptional, ScriptInstance, StackedItems, Uninitialised
from torchkiln.frontend.torchscript.wrapped_numbers import WrappedNumber
from torchkiln.frontend.tracing.marking import Marker

Container = list[Any] | dict[Any, Any]


class OuterVariables:
    """Every object that a body can reach. `containers` are the lists and dicts that it can change."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.objects: dict[int, Any] = {}
        waiting = list(roots)
        while waiting:
            if id(value := waiting.pop()) not in self.objects:
                self.objects[id(value)] = value
                waiting += _parts(value)
        self.containers: list[Container] = [
            value for value in self.objects.values() if isinstance(value, list | dict)
        ]

    def contents(self) -> tuple[Container, ...]:
        return tuple(container.copy() for container in self.containers)

    def fill(self, contents: Iterable[Any]) -> None:
        for container, content in zip(self.containers, contents, strict=True):
            container.clear()
            container.update(content) if isinstance(container, dict) else container.extend(content)

    def symbols(self) -> list[sympy.Symbol]:
        leaves = [value for value in self.objects.values() if isinstance(value, torch.Tensor | Symbolic)]
        return sorted((symbol for symbol in symbols_in(leaves) if symbol.is_integer), key=str)


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict):
        yield from value.values() if isinstance(value, dict) else value
    elif isinstance(value, ScriptInstance | WrappedNumber):
        yield value.attributes if isinstance(value, ScriptInstance) else vars(value)
    elif isinstance(value, StackedItems | RuntimeOptional):
        yield from vars(value).values()


class RegionScope:
    """Maps outer values into a region. The inputs' sizes keep their symbols unless `rename_inputs`."""

    def __init__(self, marker: Marker, around: OuterVariables, *, rename_inputs: bool = False) -> None:
        self._marker, self._around = marker, around
        self._known = set(marker.sizes.var_to_range)
        renamed = [symbol for symbol in around.symbols() if rename_inputs or from_data(symbol)]
        self._names = {symbol: self._renamed(symbol) for symbol in renamed}
        self._inner: dict[int, Any] = {}
        self._outer: dict[int, Any] = {}
        for value in around.objects.values():  # now, since a later use may be in a region within this one
            self.inward(value)

    def _renamed(self, symbol: sympy.Symbol) -> sympy.Symbol:
        sizes = self._marker.sizes
        outer, bounds = self._marker.number(symbol), sizes.var_to_range[symbol]
        if not from_data(symbol) and bounds.lower <= 2:  # which export assumes, although 0 and 1 are admitted
            bounds = ValueRanges(0, bounds.upper)
        inner = sizes.create_unbacked_symint()
        sizes.var_to_range[inner.node.expr] = bounds
        self._marker.mark("renamed", outer, gives=inner)
        return inner.node.expr

    def inward_size(self, size: sympy.Basic) -> sympy.Basic:
        return self._marker.sizes.replace(size).xreplace(self._names)

    def outward_size(self, number: Any) -> sympy.Basic | None:
        """A size in the outer symbols, or None if only the region knows it."""
        size = expression_of(number).xreplace({inner: outer for outer, inner in self._names.items()})
        return size if size.free_symbols <= self._known else None

    def inward(self, value: Any) -> Any:
        """The value as the region sees it. A list or dict stays the same object."""
        if id(value) not in self._inner:
            inner = self._translated(value)
            self._inner[id(value)] = inner, value
            if not is_constant(inner):
                self._outer[id(inner)] = value
        return self._inner[id(value)][0]

    def _translated(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self.inward, value))
        if isinstance(value, StackedItems | RuntimeOptional):
            return replace(
                value, **{part.name: self.inward(getattr(value, part.name)) for part in fields(value)}
            )
        if not isinstance(value, torch.Tensor | Symbolic) or symbols_in(value).isdisjoint(self._names):
            return value
        if not isinstance(value, torch.Tensor):
            return self._marker.number(self.inward_size(expression_of(value)), value)
        sizes = [self.inward_size(expression_of(size)) for size in value.shape]
        return self._marker.mark("alias", value, gives=self._marker.fake(sizes, value.dtype))

    def described(self, value: Any) -> AbstractValue:
        """The abstract value of a result of the region, in the outer symbols."""
        if isinstance(value, Uninitialised):
            return value
        if is_constant(value) or isinstance(value, torch.dtype) or id(value) in self._outer:
            return Invariant(self._outer.get(id(value), value))
        return Joiner(self._marker).of(value, self.described, self.outward_size)
