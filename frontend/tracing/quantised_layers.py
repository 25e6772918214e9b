"""The operators of `torch.ops.quantized`, each as a float operation between dequantising and quantising.

`normalising/quantised.py` then makes integer products of the linear layers and convolutions. Arguments have
the names of PyTorch's schemas, since layers pass some by name.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torchkiln._torch import pytree
from torchkiln._torch.quantisation import decomposed
from torchkiln.frontend.program.quantisation import dynamic_parameters
from torchkiln.frontend.tracing.packed_weights import PackedWeights
from torchkiln.frontend.tracing.quantiser import Quantised, Quantiser

Layer = Callable[..., Any]


def _requantised(function: Callable[..., Tensor], place: int | None = None) -> Layer:
    """A layer that takes its result's scale and zero point last, or at `place`."""

    def layer(*args: Any, **kwargs: Any) -> Any:
        names = [
            name for name in ("scale", "zero_point", "output_scale", "output_zero_point") if name in kwargs
        ]
        start = len(args) - 2 + len(names) if place is None else place
        scale, zero = *args[start : start + 2 - len(names)], *map(kwargs.pop, names)
        operands = (*args[:start], *args[start + 2 - len(names) :]), kwargs
        first = pytree.tree_leaves(operands)[0]
        if not isinstance(first, Quantised):
            return NotImplemented
        args, kwargs = pytree.tree_map_only(Quantised, Quantised.real, operands)
        output = first.quantiser if scale is None else Quantiser(scale, zero, first.quantiser.dtype)
        return output(function(*args, **kwargs))

    return layer


def _with_relu(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *args, **kwargs: function(*args, **kwargs).relu()


def _weight(packed: PackedWeights) -> Tensor:
    if packed.scale is None:
        return packed.values.float()
    parameters = packed.scale, packed.zero, packed.axis
    weight: Tensor = decomposed.dequantize_per_channel(packed.values, *parameters, -128, 127, torch.int8)
    return weight


def _linear(x: Tensor, packed: PackedWeights) -> Tensor:
    return functional.linear(x, _weight(packed), packed.bias)


def _dynamic_linear(x: Tensor, packed: PackedWeights, reduce_range: bool = False) -> Tensor:
    return _linear(Quantiser(*dynamic_parameters(x, reduce_range))(x).real(), packed)


def _convolution(x: Tensor, packed: PackedWeights, *_: Any, transposed: bool = False) -> Tensor:
    """Files from before PyTorch 1.6 give the geometry again, and eager ignores it."""
    if x.dim() < packed.values.dim():
        return _convolution(x.unsqueeze(2), packed, transposed=transposed).squeeze(2)
    geometry = packed.stride, packed.padding, packed.dilation, transposed, packed.output_padding
    return torch.convolution(x, _weight(packed), packed.bias, *geometry, packed.groups)


def _transposed(x: Tensor, packed: PackedWeights) -> Tensor:
    return _convolution(x, packed, transposed=True)


def _convolution_and_sum(x: Tensor, addend: Tensor, packed: PackedWeights) -> Tensor:
    return _convolution(x, packed) + addend


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Tensor, var: Tensor, eps: float) -> Tensor:
    return functional.batch_norm(x, mean, var, weight, bias, eps=eps)


def _instance_norm(x: Tensor, weight: Any, bias: Any, eps: float) -> Tensor:
    return functional.group_norm(x, x.shape[1], weight, bias, eps)


def _rows(table: PackedWeights, indices: Tensor, pruned_weights: bool = False) -> Any:
    if pruned_weights or table.scale is None or table.zero is None:
        return NotImplemented
    parts = table.values, table.scale.unsqueeze(1), table.zero.unsqueeze(1)
    levels, scale, zero = (functional.embedding(indices, part) for part in parts)
    return (levels.float() - zero) * scale


def _bags(table: PackedWeights, indices: Tensor, offsets: Tensor | None, *options: Any) -> Any:
    """Eager sums each bag, whatever the mode."""
    _, _, is_pruned, weights, mapping, include_last_offset = options
    if is_pruned or mapping is not None:
        return NotImplemented
    rows = _rows(table, indices)
    rows = rows if weights is None else rows * weights.unsqueeze(-1)
    if offsets is None:
        return rows.sum(1)
    positions = torch.arange(rows.shape[0], dtype=offsets.dtype)
    return functional.embedding_bag(
        positions, rows, offsets, mode="sum", include_last_offset=include_last_offset
    )


def _plus_number(x: Quantised, number: Any) -> Any:
    """The zero point moves. If that takes it out of range, the scale grows."""
    scale, zero, (low, high) = x.quantiser.scale, x.quantiser.zero, x.quantiser.limits
    if any(map(torch.is_tensor, (number, scale, zero))):
        return NotImplemented
    steps = round(number / scale)
    moved = zero - steps
    if low <= moved <= high:
        return Quantised(x.levels.clone(), Quantiser(scale, moved, x.quantiser.dtype))
    wider = scale * (max(moved, high) - min(moved, low)) / (high - low)
    return Quantiser(wider, low if moved < low else high, x.quantiser.dtype)(x.real() + steps * scale)


def _times_number(x: Quantised, number: Any) -> Any:
    """The scale changes, and the levels are mirrored if the number is negative."""
    scale, zero, (low, high) = x.quantiser.scale, x.quantiser.zero, x.quantiser.limits
    if torch.is_tensor(number):
        return NotImplemented
    if number == 0:
        return Quantised(torch.zeros_like(x.levels), Quantiser(1.0, 0, x.quantiser.dtype))
    levels, zero = (x.levels.clone(), zero) if number > 0 else (~x.levels, low + high - zero)
    return Quantised(levels, Quantiser(scale * abs(number), zero, x.quantiser.dtype))


def _binary(on_tensors: Layer, with_number: Layer) -> Layer:
    def layer(first: Any, second: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            return on_tensors(first, second, *args, **kwargs)
        return with_number(first, second) if isinstance(first, Quantised) else with_number(second, first)

    return layer


def _then_relu(layer: Layer) -> Layer:
    def fused(*args: Any) -> Any:
        result = layer(*args)
        return result if result is NotImplemented else result.quantiser(result.real().relu())

    return fused


_FUSING_RELU: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _convolution),
    **dict.fromkeys(("batch_norm", "batch_norm1d", "batch_norm2d", "batch_norm3d"), _batch_norm),
    "linear": _linear,
    "conv2d_add": _convolution_and_sum,
    "cat": torch.cat,
}
_QUANTISED_RESULTS: dict[str, Callable[..., Tensor]] = {
    **_FUSING_RELU,
    **{f"{name}_relu": _with_relu(function) for name, function in _FUSING_RELU.items()},
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"), _transposed),
    "linear_tanh": lambda *args: _linear(*args).tanh(),
    "matmul": torch.matmul,
    "hardswish": functional.hardswish,
    "leaky_relu": lambda x, slope, inplace: functional.leaky_relu(x, slope),
    "sigmoid": torch.sigmoid,
    "softmax": torch.softmax,
    "layer_norm": functional.layer_norm,
    "group_norm": functional.group_norm,
    "instance_norm": _instance_norm,
}
LAYERS: dict[str, Layer] = {
    **{name: _requantised(function) for name, function in _QUANTISED_RESULTS.items()},
    "linear_leaky_relu": _requantised(lambda x, w, slope: functional.leaky_relu(_linear(x, w), slope), 2),
    "elu": _requantised(torch.ops.aten.elu, 1),
    "celu": _requantised(functional.celu, 1),
    "add": _binary(_requantised(torch.add), _plus_number),
    "add_relu": _binary(_requantised(_with_relu(torch.add)), _then_relu(_plus_number)),
    "add_scalar": _plus_number,
    "mul": _binary(_requantised(torch.mul), _times_number),
    "mul_relu": _binary(_requantised(_with_relu(torch.mul)), _then_relu(_times_number)),
    "mul_scalar": _times_number,
    "linear_dynamic": _dynamic_linear,
    "linear_relu_dynamic": _with_relu(_dynamic_linear),
    "linear_dynamic_fp16": _linear,
    "linear_relu_dynamic_fp16": _with_relu(_linear),
    "embedding_byte": _rows,
    **dict.fromkeys(("embedding_bag_byte", "embedding_bag_4bit"), _bags),
}
