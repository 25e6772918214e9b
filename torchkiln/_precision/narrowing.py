"""One layer at a lower precision, as calls of private operations: in a graph, or on real tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import fx

from torchkiln._precision import operations as ops
from torchkiln._precision.layers import WeightedLayer
from torchkiln._schemas.precision import InputPlan, LayerPrecision
from torchkiln.frontend.program import narrow
from torchkiln.frontend.program.views import arguments_by_name, name_of

aten = torch.ops.aten

_NEVER_NEGATIVE = ("relu", "relu6", "sigmoid")
MAX_POOLS = ("max_pool1d", "max_pool2d", "max_pool3d")


class Emitter(Protocol):
    """Its values are nodes of a new graph, or tensors."""

    def value(self, node: fx.Node) -> Any: ...

    def constant(self, name: str, tensor: torch.Tensor) -> Any: ...

    def on_weights(self, op: Any, *args: Any) -> Any:
        """An operation on weights alone. Equal calls give the same value."""

    def call(self, op: Any, *args: Any, like: fx.Node, dtype: torch.dtype) -> Any:
        """An operation whose result has the shape of `like`."""


@dataclass(frozen=True)
class LayerChoice:
    layer: WeightedLayer
    precision: LayerPrecision
    input: InputPlan | None = None

    @property
    def is_static(self) -> bool:
        """Whether its input is quantised to a range that calibration chose."""
        return self.precision == "int8" and self.input is not None and self.input.range is not None


@dataclass(frozen=True)
class InputScales:
    """An input's real value is `(level - zero) * step * smoothing + shift`."""

    name: str
    mean: torch.Tensor
    smoothing: torch.Tensor | None
    shift: torch.Tensor | None
    step: float
    zero: int
    shape: list[int]  # in which a vector of channels broadcasts to the input

    @classmethod
    def of(cls, choice: LayerChoice) -> "InputScales":
        plan, layer = choice.input, choice.layer
        assert plan is not None
        low, high = plan.range if plan.range and choice.is_static else (0.0, float(ops.LEVELS))
        step, mean = (high - low) / ops.LEVELS, _vector(plan.mean)
        smoothing = _vector(plan.smoothing) if plan.smoothing else None
        shape = [-1] + [1] * (len(layer.shape) - 2)
        return cls(
            layer.name, mean, smoothing, mean if plan.centred else None, step, round(-low / step), shape
        )

    @property
    def steps(self) -> torch.Tensor:
        return _vector(self.step) if self.smoothing is None else (self.smoothing * self.step).view(self.shape)

    def factor_and_offset(self, emitter: Emitter) -> tuple[Any, Any]:
        """A level is `x * factor + offset`, rounded."""
        factor = self.steps.reciprocal()
        offset = _vector(self.zero) if self.shift is None else self.zero - self.shift * factor
        return (
            emitter.constant(f"{self.name}:factor", factor),
            emitter.constant(f"{self.name}:offset", offset) if self.zero or self.shift is not None else None,
        )


def _vector(numbers: Any) -> torch.Tensor:
    return torch.tensor(numbers, dtype=torch.float32, device="cpu")


def quantised_input(emitter: Emitter, choice: LayerChoice, x: fx.Node) -> Any:
    factor, offset = InputScales.of(choice).factor_and_offset(emitter)
    return emitter.call(ops.quantise_input, emitter.value(x), factor, offset, like=x, dtype=torch.uint8)


def narrowed(emitter: Emitter, choice: LayerChoice, levels_of_input: Any = None) -> Any:
    """The value of `layer.result`. A static layer quantises its input, unless the levels are given."""
    layer = choice.layer

    def product(op: Any, *args: Any) -> Any:
        dtype = layer.result.meta["val"].dtype
        result = emitter.call(op, *args, *layer.geometry, like=layer.result, dtype=torch.float32)
        if dtype == torch.float32:
            return result
        return emitter.call(aten.to.dtype, result, dtype, like=layer.result, dtype=dtype)

    weight, bias = exact_weight_and_bias(emitter, layer)
    if choice.precision == "bfloat16":
        op = ops.bfloat16_convolution if layer.geometry else ops.bfloat16_linear
        return product(op, emitter.value(layer.x), weight, bias)
    scales = InputScales.of(choice) if choice.input else None
    levels, scale, bias = _quantised(emitter, choice, scales, weight, bias)
    if choice.is_static:
        assert scales is not None
        x = quantised_input(emitter, choice, layer.x) if levels_of_input is None else levels_of_input
        return _static(emitter, layer, scales, product, x, levels, scale, bias)
    x, bits = _normalised(emitter, layer, scales), 4 if choice.precision == "int4-weights" else 8
    if layer.kind == "embedding":
        return product(ops.weight_only_embedding, x, levels, scale, bits)
    if choice.precision != "int8":
        if layer.geometry:
            return product(ops.weight_only_convolution, x, levels, scale, bias)
        return product(narrow.weight_only_linear, x, levels, scale, None, bits, bias)
    scale = emitter.on_weights(aten.squeeze.dim, scale, 1)
    if layer.geometry:
        return product(ops.dynamic_convolution, x, levels, scale, bias, _may_be_negative(layer.x))
    return product(ops.dynamic_linear, x, levels, scale, bias)


def exact_weight_and_bias(emitter: Emitter, layer: WeightedLayer) -> tuple[Any, Any]:
    """With the outputs first, and any batch norm folded in."""
    weight, bias = emitter.value(layer.weight), layer.bias and emitter.value(layer.bias)
    if layer.is_transposed:
        weight = emitter.on_weights(aten.t.default, weight)
    if layer.norm is None:
        return weight, bias
    given = arguments_by_name(layer.norm)
    names = "weight", "bias", "running_mean", "running_var"
    statistics = [given[name] and emitter.value(given[name]) for name in names]
    weight, bias = emitter.on_weights(ops.fold_batch_norm, weight, bias, *statistics, given["eps"])
    return weight, bias


def _quantised(
    emitter: Emitter, choice: LayerChoice, scales: InputScales | None, weight: Any, bias: Any
) -> tuple[Any, Any, Any]:
    """The weight's levels and scale, and the bias that goes with them."""
    layer, smoothed = choice.layer, weight
    if scales and scales.smoothing is not None:
        smoothing = emitter.constant(f"{layer.name}:smoothing", scales.smoothing)
        smoothed = emitter.on_weights(ops.smooth_weight, weight, smoothing, layer.groups)
    if choice.precision == "int4-weights":
        levels, scale = emitter.on_weights(ops.int4_weight, smoothed, layer.int4_group_size)
    else:
        levels, scale = emitter.on_weights(ops.int8_weight, smoothed)
    if scales:
        mean, seen = emitter.constant(f"{layer.name}:mean", scales.mean), None
        if scales.shift is None:
            seen_mean = scales.mean if scales.smoothing is None else scales.mean / scales.smoothing
            seen = emitter.constant(f"{layer.name}:seen_mean", seen_mean)
        bias = emitter.on_weights(ops.corrected_bias, bias, weight, levels, scale, mean, seen, layer.groups)
    return levels, scale, bias


def _static(
    emitter: Emitter,
    layer: WeightedLayer,
    scales: InputScales,
    product: Callable[..., Any],
    x: Any,
    levels: Any,
    scale: Any,
    bias: Any,
) -> Any:
    step = emitter.constant(f"{layer.name}:step", _vector(scales.step))
    scale = emitter.on_weights(aten.squeeze.dim, scale, 1)
    if layer.geometry:
        return product(narrow.integer_convolution, x, step, None, scales.zero, levels, scale, bias)
    zero = emitter.constant(f"{layer.name}:zero", torch.tensor(scales.zero, dtype=torch.int32, device="cpu"))
    return product(narrow.integer_linear, x, step, zero, levels, scale, bias)


def _normalised(emitter: Emitter, layer: WeightedLayer, scales: InputScales | None) -> Any:
    """The input in float32, centred and smoothed."""
    x = emitter.value(layer.x)
    if scales and (scales.smoothing is not None or scales.shift is not None):
        factor, offset = scales.factor_and_offset(emitter)
        return emitter.call(ops.normalise_input, x, factor, offset, like=layer.x, dtype=torch.float32)
    if layer.kind != "embedding" and layer.x.meta["val"].dtype != torch.float32:
        return emitter.call(aten.to.dtype, x, torch.float32, like=layer.x, dtype=torch.float32)
    return x


def _may_be_negative(node: fx.Node) -> bool:
    if name_of(node) in MAX_POOLS:
        return _may_be_negative(node.all_input_nodes[0])
    if name_of(node) == "hardtanh":
        return bool(arguments_by_name(node)["min_val"] != 0)
    return name_of(node) not in _NEVER_NEGATIVE
