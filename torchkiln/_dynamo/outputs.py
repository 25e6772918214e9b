"""Gives a graph's outputs the strides and the shared memory that they have in eager.

The code after a graph relies on both, and compiled code makes only new, contiguous tensors. So it computes
each output's base, with the axes in their order in memory, and the output is a view of that or of an input.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from torchkiln._dynamo.values import base_of, expression, value_of

_Reader = Callable[[Sequence[Any]], int]
_REMEMBERED_SIZES = 256


@dataclass(frozen=True)
class CompiledResult:
    """A result of the compiled code: `value`, with its axes in `order` if it is a tensor."""

    value: Any
    order: tuple[int, ...] | None = None


@dataclass(frozen=True)
class _Output:
    """An argument or a result as it is, or its view with this `geometry`: offset, sizes, then strides.

    With neither, it is the one number in `geometry`.
    """

    argument: int | None = None
    result: int | None = None
    geometry: tuple[sympy.Expr, ...] = ()
    dtype: torch.dtype | None = None


class Outputs:
    def __init__(self, graph: fx.Graph, examples: Sequence[Any]) -> None:
        placeholders = graph.find_nodes(op="placeholder")
        self._arguments = {node: index for index, node in enumerate(placeholders)}
        readers = _symbol_readers(placeholders)
        self._hints = {symbol: sympy.Integer(_hint(read(examples))) for symbol, read in readers.items()}
        self.computed: list[CompiledResult] = []
        self._outputs = [self._describe(value) for value in graph.output_node().args[0]]  # type: ignore[union-attr]
        self._symbols = list({s for out in self._outputs for part in out.geometry for s in part.free_symbols})
        self._readers = [readers[symbol] for symbol in self._symbols]
        self._as_computed = self._outputs == [_Output(result=index) for index in range(len(self.computed))]
        self._geometries = functools.lru_cache(_REMEMBERED_SIZES)(self._evaluate)

    def rebuild(self, results: Sequence[Any], arguments: Sequence[Any]) -> Sequence[Any]:
        if self._as_computed:
            return results
        geometries = self._geometries(tuple(read(arguments) for read in self._readers))
        rebuilt: list[Any] = []
        for output, geometry in zip(self._outputs, geometries, strict=True):
            if output.argument is None and output.result is None:
                rebuilt.append(geometry[0])
                continue
            base = results[output.result] if output.result is not None else arguments[output.argument or 0]
            rebuilt.append(_view(base, output.dtype, *geometry) if geometry else base)
        return rebuilt

    def _evaluate(self, sizes: tuple[int, ...]) -> list[list[int]]:
        values = dict(zip(self._symbols, map(sympy.Integer, sizes), strict=True))
        return [[int(part.xreplace(values)) for part in output.geometry] for output in self._outputs]

    def _describe(self, node: Any) -> _Output:
        value = value_of(node)
        if isinstance(value, torch.SymInt) and self._are_known([expression(value)]):
            return _Output(geometry=(expression(value),))
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            return _Output(result=self._compute(CompiledResult(node)))
        base = base_of(node)
        whole = value_of(base)
        start = expression(whole.storage_offset()) * whole.element_size() // value.element_size()
        geometry = (expression(value.storage_offset()) - start, *_sizes_and_strides(value))
        if base in self._arguments and value is whole:
            return _Output(self._arguments[base])
        if base in self._arguments and self._are_known(geometry):
            return _Output(self._arguments[base], None, geometry, value.dtype)
        order = None if base in self._arguments else self._order_in_memory(whole)
        if order is None or not self._are_known(geometry):  # Its sizes depend on data.
            return _Output(result=self._compute(CompiledResult(node, tuple(range(value.dim())))))
        result = self._compute(CompiledResult(base, order))
        sizes = self._hinted(_sizes_and_strides(value))
        if value is whole and sizes[value.dim() :] == _contiguous_strides(sizes[: value.dim()]):
            return _Output(result=result)
        return _Output(None, result, geometry, value.dtype)

    def _compute(self, wanted: CompiledResult) -> int:
        if wanted not in self.computed or not isinstance(wanted.value, fx.Node):
            self.computed.append(wanted)
            return len(self.computed) - 1
        return self.computed.index(wanted)

    def _order_in_memory(self, tensor: torch.Tensor) -> tuple[int, ...] | None:
        """None unless it fills its memory, each element once."""
        geometry = (expression(tensor.storage_offset()), *_sizes_and_strides(tensor))
        if not self._are_known(geometry):
            return None
        offset, *rest = self._hinted(geometry)
        shape, strides = rest[: tensor.dim()], rest[tensor.dim() :]
        long_axes = [axis for axis, size in enumerate(shape) if size > 1]
        ranked = sorted(long_axes, key=lambda axis: -strides[axis])
        if offset or [strides[a] for a in ranked] != _contiguous_strides([shape[a] for a in ranked]):
            return None if math.prod(shape) else tuple(range(len(shape)))
        moved = dict(zip(long_axes, ranked, strict=True))
        return tuple(moved.get(axis, axis) for axis in range(len(shape)))

    def _are_known(self, parts: Sequence[sympy.Expr]) -> bool:
        return all(part.free_symbols <= self._hints.keys() for part in parts)

    def _hinted(self, parts: Sequence[sympy.Expr]) -> list[int]:
        return [int(part.xreplace(self._hints)) for part in parts]


def _sizes_and_strides(tensor: torch.Tensor) -> list[sympy.Expr]:
    return [expression(size) for size in (*tensor.shape, *tensor.stride())]


def _contiguous_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape))]


def _hint(size: int | torch.SymInt) -> int:
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def _symbol_readers(placeholders: Sequence[fx.Node]) -> dict[sympy.Symbol, _Reader]:
    """How to read each symbol's value from a call's arguments."""
    readers: dict[sympy.Expr, _Reader] = {}
    for index, value in enumerate(map(value_of, placeholders)):
        if isinstance(value, torch.SymInt):
            readers[expression(value)] = functools.partial(_read, index, None)
        elif isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
            for place, size in enumerate(_sizes_and_strides(value)):
                readers.setdefault(size, functools.partial(_read, index, place))
    return {symbol: read for symbol, read in readers.items() if symbol.is_Symbol}


def _read(index: int, place: int | None, arguments: Sequence[Any]) -> Any:
    argument = arguments[index]
    return argument if place is None else (*argument.shape, *argument.stride())[place]


def _view(base: torch.Tensor, dtype: torch.dtype | None, offset: int, *rest: int) -> torch.Tensor:
    shape, strides = rest[: len(rest) // 2], rest[len(rest) // 2 :]
    if dtype == base.dtype:
        return base.as_strided(shape, strides, base.storage_offset() + offset)
    view = base.new_empty(0, dtype=dtype)
    start = base.storage_offset() * base.element_size() // view.element_size()
    return view.set_(base.untyped_storage(), start + offset, shape, strides)
