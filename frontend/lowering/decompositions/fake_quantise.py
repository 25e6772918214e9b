"""Fake quantisation, which rounds floats to the values that a quantised tensor could hold."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchkiln._torch.ops import assert_async
from torchkiln.frontend.lowering.decompositions.precision import in_float32

aten = torch.ops.aten


def _dequantised(level: Tensor, scale: Tensor, zero: Any, low: int, high: int) -> tuple[Tensor, Tensor]:
    """The value of each clamped level, of which NaN's is the lowest, and whether it needed no clamping."""
    clamped = torch.where(level >= low, level.clamp(max=high), low)
    return (clamped - zero) * scale, clamped == level


def _per_tensor(x: Tensor, scale: Any, zero: Any, low: int, high: int) -> tuple[Tensor, Tensor]:
    """Halves round to even before the zero point is added."""
    if isinstance(scale, Tensor):
        scale, zero = scale.float().reshape(()), zero.long().reshape(())
    else:
        scale = torch.full((), scale, dtype=torch.float32)
    wide = x if x.dtype == torch.float64 else x.float()
    level = (wide * scale.reciprocal()).round().float() + zero
    values, inside = _dequantised(level, scale, zero, low, high)
    return values.to(x.dtype), inside


def _if_enabled(
    x: Tensor, scale: Tensor, zero: Tensor, enabled: Tensor, *limits: int
) -> tuple[Tensor, Tensor]:
    values, inside = _per_tensor(x, scale, zero, *limits)
    is_off = enabled.reshape(()) == 0
    return torch.where(is_off, x, values), inside | is_off


def _per_channel(x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int) -> Any:
    """A zero point that is a float is added before rounding."""
    shape = [-1] + [1] * (x.dim() - 1 - axis % x.dim())
    scale, zero = scale.float().reshape(shape), zero.reshape(shape)
    if not zero.is_floating_point():
        assert_async(((zero >= low) & (zero <= high)).all(), "a zero point is outside the range of levels")
    scaled = x * scale.reciprocal()
    level = (scaled + zero).float().round() if zero.is_floating_point() else scaled.round() + zero
    # Eager makes the level an int64, and what is too large for one becomes the lowest.
    level = torch.where(level < 2.0**63, level, -torch.inf).float()
    values, inside = _dequantised(level, scale, zero, low, high)
    return values.to(x.dtype), inside


def _learnable(quantise: Callable[..., Any]) -> Callable[..., Any]:
    """Its zero point is a float parameter, which is first rounded to a level."""

    @in_float32
    def decomposition(x: Tensor, scale: Tensor, zero: Tensor, *options: Any) -> Any:
        *axis, low, high, _ = options
        return quantise(x, scale, zero.round().clamp(low, high).int(), *axis, low, high)[0]

    return decomposition


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.fake_quantize_per_tensor_affine: lambda *args: _per_tensor(*args)[0],
    aten.fake_quantize_per_tensor_affine_cachemask: _per_tensor,
    aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams: _if_enabled,
    aten._fake_quantize_learnable_per_tensor_affine: _learnable(_per_tensor),
    aten.fake_quantize_per_channel_affine: lambda *args: _per_channel(*args)[0],
    aten.fake_quantize_per_channel_affine_cachemask: _per_channel,
    aten._fake_quantize_learnable_per_channel_affine: _learnable(_per_channel),
}
