"""Window functions, and the frequencies of an FFT's bins."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _window(shape: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`shape` takes positions from 0 to 1 across the window, and the window's own parameters."""

    def decomposition(length: int, periodic: bool = True, *parameters: float, dtype: Any, **_: Any) -> Tensor:
        if length <= 1:
            return torch.ones(length, dtype=dtype)
        positions = torch.arange(length, dtype=torch.float64) / (length if periodic else length - 1)
        return shape(positions, *parameters).to(dtype or torch.get_default_dtype())

    return decomposition


def _hamming(x: Tensor, alpha: float = 0.54, beta: float = 0.46) -> Tensor:
    return alpha - beta * torch.cos(x * (2 * math.pi))


def _blackman(x: Tensor) -> Tensor:
    return _hamming(x, 0.42, 0.5) + 0.08 * torch.cos(x * (4 * math.pi))


def _kaiser(x: Tensor, beta: float = 12.0) -> Tensor:
    return torch.i0(beta * (1 - (2 * x - 1).square()).abs().sqrt()) / torch.i0(x.new_full((), beta))


def _frequencies(length: int, spacing: float, dtype: Any, **_: Any) -> Tensor:
    bins = torch.arange(length)
    signed = torch.where(bins * 2 < length, bins, bins - length)
    return signed.to(dtype or torch.get_default_dtype()) * (1 / (length * spacing) if length else 1)


def _onesided_frequencies(length: int, spacing: float, dtype: Any, **_: Any) -> Tensor:
    return torch.arange(length // 2 + 1).to(dtype or torch.get_default_dtype()) / (length * spacing)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.hann_window: _window(lambda x: _hamming(x, 0.5, 0.5)),
    aten.hamming_window: _window(_hamming),
    aten.blackman_window: _window(_blackman),
    aten.bartlett_window: _window(lambda x: 1 - (2 * x - 1).abs()),
    aten.kaiser_window: _window(_kaiser),
    aten.fft_fftfreq: _frequencies,
    aten.fft_rfftfreq: _onesided_frequencies,
}
