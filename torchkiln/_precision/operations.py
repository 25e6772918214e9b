"""The private operations that a lowered layer is made of, written in PyTorch.

Those on weights alone are hoisted into preparation, so `refresh()` quantises the new weights.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchkiln._torch.ops import OpOverload
from torchkiln.frontend.program import narrow

aten = torch.ops.aten

LEVELS = 255
# The step of a row of zeros. Its reciprocal is finite.
_LEAST_STEP = 1e-30


def _operation(function: Callable[..., Any]) -> OpOverload:
    schema = torch.library.infer_schema(function, mutates_args=(), op_name=function.__name__)
    return narrow.composite(schema)(function)


def _along(vector: Tensor, rank: int) -> Tensor:
    """The vector as the first of `rank` axes."""
    return vector.reshape([-1] + [1] * (rank - 1))


def _by_input(weight: Tensor, vector: Tensor, groups: int) -> Tensor:
    """The weight times one number for each input channel."""
    if groups > 1:
        vector = vector.view(groups, 1, -1).expand(-1, weight.shape[0] // groups, -1)
    return weight * vector.reshape([-1, weight.shape[1]] + [1] * (weight.dim() - 2))


def _plus(x: Tensor, addend: Tensor | None) -> Tensor:
    return x if addend is None else x + addend.float()


def _convolved(x: Tensor, weight: Tensor, *geometry: Any) -> Tensor:
    stride, padding, dilation, groups = geometry
    result: Tensor = aten.convolution(
        x, weight, None, stride, padding, dilation, False, [0] * len(stride), groups
    )
    return result


@_operation
def fold_batch_norm(
    weight: Tensor,
    bias: Tensor | None,
    gamma: Tensor | None,
    beta: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    epsilon: float,
) -> tuple[Tensor, Tensor]:
    gain = (variance.float() + epsilon).rsqrt()
    gain = gain if gamma is None else gain * gamma.float()
    shift = _plus(-mean.float(), bias) * gain
    return weight.float() * _along(gain, weight.dim()), _plus(shift, beta)


@_operation
def smooth_weight(weight: Tensor, smoothing: Tensor, groups: int) -> Tensor:
    return _by_input(weight.float(), smoothing, groups)


@_operation
def int8_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Levels, and a scale [N, 1] for each output."""
    weight = weight.float()
    scale = (weight.abs().amax(list(range(1, weight.dim()))) / 127).clamp(min=_LEAST_STEP)
    return (weight / _along(scale, weight.dim())).round().to(torch.int8), scale.unsqueeze(1)


@_operation
def int4_weight(weight: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    """Levels, and a scale [N, G] for each group. Its sign gives the level -8 to the largest magnitude."""
    groups = weight.float().unflatten(1, (-1, group_size))
    low, high = groups.amin(-1), groups.amax(-1)
    step = (torch.maximum(high, -low) / 8).clamp(min=_LEAST_STEP)
    scale = torch.where(high > -low, -step, step).bfloat16()
    levels = (groups / scale.float().unsqueeze(-1)).round().clamp(-8, 7)
    return levels.to(torch.int8).flatten(1), scale


@_operation
def corrected_bias(
    bias: Tensor | None,
    weight: Tensor,
    levels: Tensor,
    scale: Tensor,
    mean: Tensor,
    seen_mean: Tensor | None,
    groups: int,
) -> Tensor:
    """Adds what `weight` makes of the mean input, less what its levels make of the mean that they see."""
    missing = _by_input(weight.float(), mean, groups).flatten(1)
    if seen_mean is not None:
        terms = _by_input(levels.float(), seen_mean, groups).reshape(*scale.shape, -1)
        missing = missing - (terms * scale.float().unsqueeze(-1)).flatten(1)
    return _plus(missing.sum(1), bias)


@_operation
def normalise_input(x: Tensor, factor: Tensor, offset: Tensor | None) -> Tensor:
    return _plus(x.float() * factor, offset)


@_operation
def quantise_input(x: Tensor, factor: Tensor, offset: Tensor | None) -> Tensor:
    return _plus(x.float() * factor, offset).round().clamp(0, LEVELS).to(torch.uint8)


@_operation
def dequantise_input(levels: Tensor, scale: Tensor, zero: int, result: torch.dtype) -> Tensor:
    return ((levels.float() - zero if zero else levels.float()) * scale).to(result)


@_operation
def dynamic_linear(x: Tensor, levels: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    """Each row has its own range, so that its result does not depend on the rest of the batch."""
    x = x.float()
    low, high = x.amin(-1, True).clamp(max=0), x.amax(-1, True).clamp(min=0)
    step = (high / LEVELS - low / LEVELS).clamp(min=_LEAST_STEP)
    factor = step.reciprocal()
    zero = (-low * factor).round()
    result: Tensor = narrow.integer_linear(quantise_input(x, factor, zero), step, zero, levels, scale, bias)
    return result


@_operation
def dynamic_convolution(
    x: Tensor,
    levels: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    is_signed: bool,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    """Each sample has its own range. Its zero point is fixed, so that the padding can hold it."""
    x, zero = x.float(), 128 * is_signed
    step = (x.abs().amax(list(range(1, x.dim())), True) / (LEVELS - zero)).clamp(min=_LEAST_STEP)
    quantised = (x * step.reciprocal() + zero).round().clamp(0, LEVELS).to(torch.uint8)
    result: Tensor = narrow.integer_convolution(
        quantised, step, None, zero, levels, scale, bias, stride, padding, dilation, groups
    )
    return result


@_operation
def bfloat16_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _plus(x.bfloat16().float() @ weight.bfloat16().float().t(), bias)


@_operation
def bfloat16_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    sums = _convolved(x.bfloat16().float(), weight.bfloat16().float(), stride, padding, dilation, groups)
    return sums if bias is None else sums + _along(bias.float(), x.dim() - 1)


@_operation
def weight_only_convolution(
    x: Tensor,
    levels: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    sums = _convolved(x.float(), levels.float(), stride, padding, dilation, groups)
    sums = sums * _along(scale, x.dim() - 1)
    return sums if bias is None else sums + _along(bias.float(), x.dim() - 1)


@_operation
def weight_only_embedding(indices: Tensor, levels: Tensor, scale: Tensor, bits: int) -> Tensor:
    """It reads the same levels as a tied linear layer, whose packed copy then serves both."""
    if bits == 8:
        return torch.embedding(levels, indices).float() * torch.embedding(scale, indices)
    return torch.embedding(narrow.dequantised_weight(levels, scale, None, bits), indices)
