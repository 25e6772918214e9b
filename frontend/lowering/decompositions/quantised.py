"""PT2E's operations, and the integer products that torchao calls. torchao's own are composite."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchkiln._torch.quantisation import decomposed

aten = torch.ops.aten


def _number(parameter: Any) -> Any:
    """Eager reads a scale or zero point as a Python number, so its shape and type promote nothing."""
    return parameter.reshape(()).float() if torch.is_tensor(parameter) else parameter


def _levels(steps: Tensor, zero: Any, low: Any, high: Any, dtype: torch.dtype) -> Tensor:
    return (steps.round() + zero).clamp(low, high).to(dtype)  # type: ignore[no-any-return]


def _quantise(x: Tensor, scale: Any, zero: Any, low: Any, high: Any, dtype: torch.dtype) -> Tensor:
    inverse = 1 / (scale.double() if torch.is_tensor(scale) else scale)
    return _levels(x.float() * _number(inverse), _number(zero), _number(low), _number(high), dtype)


def _dequantise(levels: Tensor, scale: Any, zero: Any, *_: Any, out_dtype: torch.dtype | None = None) -> Any:
    return (levels.to(out_dtype or torch.float32) - _number(zero)) * _number(scale)


def _along(axis: int, x: Tensor, parameter: Tensor) -> Tensor:
    return parameter.reshape([-1] + [1] * (x.dim() - 1 - axis % x.dim()))


def _quantise_channels(x: Tensor, scale: Tensor, zero: Tensor, axis: int, *rest: Any) -> Tensor:
    return _levels(x.float() * _along(axis, x, 1 / scale), _along(axis, x, zero), *rest)


def _dequantise_channels(
    levels: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    axis: int,
    *_: Any,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    centred = levels if zero is None else levels - _along(axis, levels, zero)
    return (centred * _along(axis, levels, scale)).to(out_dtype or torch.float32)


def _quantise_tokens(x: Tensor, scale: Tensor, zero: Tensor, *rest: Any) -> Tensor:
    """The zero point is added before rounding."""
    return _levels(x * (1 / scale) + zero, 0, *rest)


def _dequantise_tokens(levels: Tensor, scale: Tensor, zero: Tensor, *rest: Any) -> Tensor:
    return ((levels - zero) * scale).to(rest[-1])


def _in_groups(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def grouped(
        x: Tensor, scale: Tensor, zero: Tensor | None, low: int, high: int, dtype: Any, *rest: Any
    ) -> Any:
        zero = scale.new_zeros((), dtype=torch.int32) if zero is None else zero
        rows, columns = x.reshape(scale.numel(), -1), [each.reshape(-1, 1) for each in (scale, zero)]
        return function(rows, *columns, low, high, dtype, *rest[1:]).reshape(x.shape)

    return grouped


def _range(x: Tensor, *axes: Any) -> tuple[Tensor, Tensor]:
    return x.amin(*axes).clamp(max=0), x.amax(*axes).clamp(min=0)


def _parameters(x: Tensor, low: int, high: int, smallest: float, _: torch.dtype) -> tuple[Tensor, Tensor]:
    least, most = _range(x)
    scale = ((most - least) / float(high - low)).float().clamp(min=smallest).reshape(1)
    return scale.double(), (low - (least / scale).round()).clamp(low, high).long()


def _symmetric_parameters(x: Tensor, low: int, high: int, smallest: float, dtype: torch.dtype) -> Any:
    scale = (x.abs().amax() / ((high - low) / 2)).float().clamp(min=smallest).reshape(1)
    return scale.double(), torch.full([1], 128 if dtype == torch.uint8 else 0)


def _token_parameters(x: Tensor, _: torch.dtype) -> tuple[Tensor, Tensor]:
    least, most = _range(x, -1, True)
    scale = ((most - least) / 255).clamp(min=torch.finfo(torch.float32).eps)
    least, most = least / scale, most / scale
    zero = torch.where((least - 128) + (most + 127) > 0, -128 - least, 127 - most)
    return scale.double(), zero.clamp(-128, 127).round().long()


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    decomposed.quantize_per_tensor: _quantise,
    decomposed.dequantize_per_tensor: _dequantise,
    decomposed.quantize_per_channel: _quantise_channels,
    decomposed.dequantize_per_channel: _dequantise_channels,
    decomposed.quantize_per_token: _quantise_tokens,
    decomposed.dequantize_per_token: _dequantise_tokens,
    decomposed.quantize_per_channel_group: _in_groups(_quantise_tokens),
    decomposed.dequantize_per_channel_group: _in_groups(_dequantise_tokens),
    decomposed.choose_qparams: _parameters,
    decomposed.choose_qparams_symmetric: _symmetric_parameters,
    decomposed.choose_qparams_per_token_asymmetric: _token_parameters,
    decomposed.convert_element_type: lambda x, dtype: x.to(dtype),
    aten._int_mm.default: lambda left, right: left.int() @ right.int(),
}
