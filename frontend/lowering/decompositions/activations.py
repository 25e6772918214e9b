"""Elementwise functions made of simpler ones."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchkiln.frontend.lowering.decompositions.precision import in_float32

aten = torch.ops.aten


@in_float32
def _gelu(x: Tensor, approximate: str) -> Tensor:
    if approximate == "tanh":
        return x * 0.5 * (torch.tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (torch.erf(x * math.sqrt(0.5)) + 1)


@in_float32
def _power(x: Tensor, exponent: Any) -> Any:
    """The exponents for which eager has a formula of its own, which differs from `pow` at -0.0 and -inf."""
    formulas: dict[float, Callable[[], Tensor]] = {
        2: lambda: x * x,
        3: lambda: x * x * x,
        0.5: x.sqrt,
        -0.5: x.rsqrt,
        -1: x.reciprocal,
        -2: lambda: (x * x).reciprocal(),
    }
    if x.is_floating_point() and isinstance(exponent, int | float) and exponent in formulas:
        return formulas[exponent]()
    return NotImplemented


def _hard_tanh(x: Tensor, low: float, high: float) -> Tensor:
    if x.is_floating_point():
        return x.clamp(low, high)
    limits = torch.iinfo(x.dtype)
    return x.clamp(max(int(low), limits.min), min(int(high), limits.max))


def _is_close(x: Tensor, y: Tensor, relative: float, absolute: float, equal_nan: bool) -> Tensor:
    same = (x == y) | (x.isnan() & y.isnan()) if equal_nan else x == y
    if relative == absolute == 0:
        return same
    error = ((x - y) if x.is_floating_point() else (x.float() - y.float())).abs()
    return same | (error.isfinite() & (error <= absolute + (y * relative).abs()))


def _randomised_relu(x: Tensor, lower: float, upper: float, training: bool, _: None) -> Tensor:
    slope = torch.rand_like(x) * (upper - lower) + lower if training else (lower + upper) / 2
    return torch.where(x > 0, x, x * slope)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.gelu: _gelu,
    aten.silu: in_float32(lambda x: x * x.sigmoid()),
    aten.hardtanh: _hard_tanh,
    aten.relu6: lambda x: x.clamp(0, 6),
    aten.clamp_min: lambda x, low: x.clamp(min=low),
    aten.clamp_max: lambda x, high: x.clamp(max=high),
    aten.hardsigmoid: in_float32(lambda x: (x + 3).clamp(0, 6) / 6),
    aten.hardswish: in_float32(lambda x: x * (x + 3).clamp(0, 6) / 6),
    aten.leaky_relu: in_float32(lambda x, slope: torch.where(x > 0, x, x * slope)),
    aten.rrelu: _randomised_relu,
    aten.isclose: _is_close,
    aten.rsub: lambda x, other, alpha=1: aten.sub.Tensor(other, x, alpha=alpha),
    aten.pow.Tensor_Scalar: _power,
}
