"""Rewrites each product of dequantised tensors to read their integer levels."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import fx

from torchkiln._errors import Code, TorchKilnError
from torchkiln._torch.ops import OpOverload, schema_of
from torchkiln._torch.quantisation import decomposed
from torchkiln._torch.shapes import statically_known_true
from torchkiln.frontend.program import narrow, views
from torchkiln.frontend.program.control import bodies_of
from torchkiln.frontend.program.evaluation import is_random
from torchkiln.frontend.program.program import Weight
from torchkiln.frontend.program.quantisation import MOVES, TORCHAO_DEQUANTISE, qualified_name
from torchkiln.frontend.program.symbols import number_node

aten = torch.ops.aten

_DEQUANTISE = "quantized_decomposed::dequantize_per_"
_CONVOLUTIONS = (aten.conv1d.default, aten.conv2d.default, aten.conv3d.default, aten.convolution.default)


@dataclass(frozen=True)
class _Levels:
    """A dequantised tensor. `grid` counts the scales along each axis; `scale` and `zero` may be numbers."""

    node: fx.Node
    scale: Any
    zero: Any
    limits: tuple[Any, Any]
    grid: tuple[Any, ...]

    def is_shared(self, axes: slice = slice(None)) -> bool:
        return all(statically_known_true(count == 1) for count in self.grid[axes])


def resolve_quantised(graph: fx.Graph, given: Mapping[fx.Node, Weight]) -> dict[fx.Node, Weight]:
    """Gives the weights of the rewritten graph."""
    weights = dict(given)
    for body in [body for node in graph.nodes for body in bodies_of(node)]:
        resolve_quantised(body.graph, {})
    if not any(map(_dequantises, graph.nodes)):
        return weights
    for node in list(graph.nodes):
        with graph.inserting_before(node):
            new = _Rewriter(node, weights).replacement()
        if new:
            node.replace_all_uses_with(new)
            graph.erase_node(node)
    for node in reversed(graph.nodes):
        if not node.users and (_dequantises(node) or views.name_of(node) in MOVES):
            graph.erase_node(node)
    return weights


def _dequantises(node: fx.Node) -> bool:
    return qualified_name(node.target).startswith((_DEQUANTISE, TORCHAO_DEQUANTISE))


def _arguments(node: fx.Node) -> list[Any]:
    assert isinstance(node.target, OpOverload)
    given = views.arguments_by_name(node)
    return [given[each.name] for each in schema_of(node.target).arguments]


def _value(node: fx.Node) -> torch.Tensor:
    value: torch.Tensor = node.meta["val"]
    return value


def _parsed(node: fx.Node) -> _Levels | None:
    levels, *rest = _arguments(node)
    shape, kind = _value(levels).shape, qualified_name(node.target).removeprefix(_DEQUANTISE)
    grid: list[Any] = [1] * len(shape)
    if kind == TORCHAO_DEQUANTISE:
        block, scale, zero, _, low, high, _ = rest
        grid = [size // each for size, each in zip(shape, fx.map_arg(block, _value), strict=True)]
    elif kind == "channel":
        scale, zero, axis, low, high, *_ = rest
        grid[axis] = shape[axis]
    else:
        scale, zero, low, high, *_ = rest
        if kind != "tensor":
            grid = [*shape[:-1], 1 if kind == "token" else _value(scale).numel() // shape[0]]
    has_whole_zero = not isinstance(zero, fx.Node) or not _value(zero).is_floating_point()
    if _value(levels).dtype not in (torch.int8, torch.uint8) or not has_whole_zero:
        return None
    return _Levels(levels, scale, zero or 0, (low, high), tuple(grid))


class _Rewriter:
    """Adds the nodes that take the place of one, with its origin."""

    def __init__(self, node: fx.Node, weights: dict[fx.Node, Weight]) -> None:
        self._node, self._weights = node, weights

    def replacement(self) -> fx.Node | None:
        target = self._node.target
        if not isinstance(target, OpOverload):
            return None
        given = _arguments(self._node)
        result = None
        if target is decomposed.quantize_per_tensor.default:
            return self._same_levels(*given)
        if target is aten.linear.default:
            result = self._linear(given[0], self._levels(given[1]), given[2])
        elif target in (aten.mm.default, aten.matmul.default):
            result = self._linear(given[0], self._transposed(given[1]), None)
        elif target is aten.addmm.default and given[3:] == [1, 1]:
            result = self._linear(given[1], self._transposed(given[2]), given[0])
        elif target in _CONVOLUTIONS:
            result = self._convolution(views.arguments_by_name(self._node))
        elif target is aten.embedding.default:
            result = self._embedding(self._levels(given[0]), given[1])
        return result and self._cast(result, _value(self._node).dtype)

    def _add(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = views.add_like(self._node.graph, self._node, op, *args, **kwargs)
        value = _value(self._node)
        # The sizes are the model's own symbols, on which choosing a kernel would leave guards.
        is_product = op in (narrow.integer_linear, narrow.integer_convolution)
        node.meta["val"] = (
            value.new_empty(value.shape, dtype=torch.float32) if is_product else views.fake_result(node)
        )
        return node

    def _cast(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        return node if _value(node).dtype == dtype else self._add(aten._to_copy.default, node, dtype=dtype)

    def _shaped(self, parameter: Any, shape: Any, dtype: torch.dtype | None = None) -> fx.Node:
        """A scale or zero point as a tensor of this shape."""
        sizes = [number_node(self._node.graph, size) for size in shape]
        if not isinstance(parameter, fx.Node):
            return self._add(aten.full.default, sizes, parameter, dtype=dtype or torch.float32)
        return self._add(aten.reshape.default, self._cast(parameter, dtype) if dtype else parameter, sizes)

    def _levels(self, node: fx.Node) -> _Levels | None:
        """Looks through the operations that can as well be done before dequantising."""
        if _dequantises(node):
            return _parsed(node)
        if views.name_of(node) not in MOVES - {"to"} or is_random(node) or not torch.is_tensor(_value(node)):
            return None
        source = node.all_input_nodes[0]
        inner = self._levels(source) if _value(source).dtype == _value(node).dtype else None
        if inner is None or not inner.is_shared():
            return None
        with node.graph.inserting_before(node):
            moved = _Rewriter(node, self._weights)._add(
                node.target, inner.node, *node.args[1:], **node.kwargs
            )
        return replace(inner, node=moved, grid=(1,) * _value(node).dim())

    def _transposed(self, node: fx.Node) -> _Levels | None:
        """A right factor [K, N] as the weight of a linear layer."""
        if _value(node).dim() != 2:
            return None
        name = views.name_of(node)
        if name in ("t", "numpy_T") or (name == "permute" and list(node.args[1]) == [1, 0]):  # type: ignore[arg-type]
            return self._levels(node.all_input_nodes[0])
        levels = self._levels(node)
        if levels is None or not levels.is_shared(slice(1)):
            return None
        return replace(levels, node=self._add(aten.t.default, levels.node), grid=levels.grid[::-1])

    def _same_levels(
        self, x: fx.Node, scale: float, zero: int, low: int, high: int, dtype: Any
    ) -> fx.Node | None:
        """Quantising again, as PT2E does after pooling and reshaping, changes nothing."""
        levels = self._levels(x) if _value(x).dtype == torch.float32 else None
        if levels and (levels.scale, levels.zero, levels.limits) == (scale, zero, (low, high)):
            return levels.node if _value(levels.node).dtype == dtype else None
        return None

    def _signed(self, weight: _Levels) -> tuple[fx.Node, fx.Node | None]:
        """The weight in int8, and its zero points in the shape of its grid unless all are 0."""
        shift = 128 if _value(weight.node).dtype == torch.uint8 else 0
        zero, levels = weight.zero, weight.node
        if shift:
            levels = self._cast(
                self._add(aten.sub.Tensor, self._cast(levels, torch.int32), shift), torch.int8
            )
        if zero in self._weights and bool((self._weights[zero].read() == shift).all()):
            stored = self._weights[zero]
            self._weights[zero] = replace(
                stored, read=partial(_read_unchanged, stored, shift), is_checked=True
            )
            return levels, None
        if zero == shift:
            return levels, None
        return levels, self._add(aten.sub.Tensor, self._shaped(zero, weight.grid, torch.float32), shift)

    def _narrow_weight(self, weight: _Levels) -> tuple[fx.Node, fx.Node, fx.Node | None, int]:
        """The arguments of `narrow.dequantised_weight`."""
        levels, zero = self._signed(weight)
        is_wide = isinstance(weight.scale, fx.Node) and _value(weight.scale).dtype == torch.float64
        scale = self._shaped(weight.scale, weight.grid, torch.float32 if is_wide else None)
        if weight.is_shared(slice(1)):
            rows = [number_node(self._node.graph, _value(levels).shape[0]), -1]
            scale, zero = (
                self._add(aten.expand.default, scale, rows),
                zero and self._add(aten.expand.default, zero, rows),
            )
        low, high = weight.limits
        fits = isinstance(low, int) and isinstance(high, int) and -8 <= low < high <= 7
        return levels, scale, zero, 4 if fits and _value(weight.node).dtype == torch.int8 else 8

    @staticmethod
    def _has_rows(weight: _Levels) -> bool:
        """Whether it is a matrix in which no scale spans some of the rows alone."""
        shape = _value(weight.node).shape
        return len(shape) == 2 and (
            weight.is_shared(slice(1)) or statically_known_true(weight.grid[0] == shape[0])
        )

    def _embedding(self, weight: _Levels | None, indices: fx.Node) -> fx.Node | None:
        if weight is None or not self._has_rows(weight):
            return None
        *tables, bits = self._narrow_weight(weight)
        rows = [table and self._add(aten.embedding.default, table, indices) for table in tables]
        return self._add(narrow.dequantised_weight, *rows, bits)

    def _linear(self, x: fx.Node, weight: _Levels | None, bias: fx.Node | None) -> fx.Node | None:
        if weight is None or not self._has_rows(weight):
            return None
        levels = self._levels(x) if weight.is_shared(slice(1, None)) else None
        by_row = (*_value(x).shape[:-1], 1)
        if levels is None or not (levels.is_shared() or _equal(levels.grid, by_row)):
            return self._add(narrow.weight_only_linear, x, *self._narrow_weight(weight), bias)
        shape = () if levels.is_shared() else by_row
        scale, zero = (
            self._shaped(levels.scale, shape, torch.float32),
            self._shaped(levels.zero, shape, torch.int32),
        )
        return self._product(narrow.integer_linear, (levels.node, scale, zero), weight, bias)

    def _convolution(self, given: dict[str, Any]) -> fx.Node | None:
        x, weight = self._levels(given["input"]), self._levels(given["weight"])
        if (
            not x
            or not weight
            or given.get("transposed")
            or not x.is_shared()
            or len(x.grid) != len(weight.grid)
        ):
            return None
        is_by_channel = _equal(weight.grid[:1], _value(weight.node).shape[:1])
        if not weight.is_shared(slice(1 if is_by_channel else 0, None)):
            return None
        count, is_fixed = len(x.grid) - 2, isinstance(x.zero, int)
        lists = [list(given[name]) for name in ("stride", "padding", "dilation")]
        geometry = *(each * count if len(each) == 1 else each for each in lists), given["groups"]
        zeros = (None, x.zero) if is_fixed else (self._shaped(x.zero, (), torch.int32), 0)
        operands = x.node, self._shaped(x.scale, (), torch.float32), *zeros
        return self._product(narrow.integer_convolution, operands, weight, given["bias"], *geometry)

    def _product(self, op: Any, x: tuple[Any, ...], weight: _Levels, bias: Any, *geometry: Any) -> fx.Node:
        levels, zero = self._signed(weight)
        scale = self._shaped(weight.scale, weight.grid[:1], torch.float32)
        result = self._add(op, *x, levels, scale, bias, *geometry)
        if zero is None:
            return result
        # The kernels take symmetric weights. Each zero point's share is a product with ones.
        offset = self._add(aten.mul.Tensor, self._shaped(zero, weight.grid[:1]), scale)
        ones = self._add(aten.ones_like.default, levels)
        return self._add(aten.sub.Tensor, result, self._add(op, *x, ones, offset, None, *geometry))


def _equal(first: Any, second: Any) -> bool:
    return all(statically_known_true(a == b) for a, b in zip(first, second, strict=True))


def _read_unchanged(zeros: Weight, expected: int) -> torch.Tensor:
    tensor = zeros.read()
    if not bool((tensor == expected).all()):
        raise TorchKilnError(
            f"The zero points in {zeros.name} were all {expected} at compile time, and have changed.",
            code=Code.WEIGHTS_CHANGED,
            hint="Call torchkiln.compile again.",
        )
    return tensor
