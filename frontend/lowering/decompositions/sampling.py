"""Dropout and random distributions, in terms of `rand` and `randn`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten, prims = torch.ops.aten, torch.ops.prims


def _native_dropout(x: Tensor, probability: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False or probability == 0:
        return x, torch.ones_like(x, dtype=torch.bool)
    kept = torch.rand(x.shape, dtype=torch.float32) >= probability
    return x * kept * (1 / (1 - probability) if probability < 1 else 0), kept


def _dropout(x: Tensor, probability: float, train: bool) -> Tensor:
    return _native_dropout(x, probability, train)[0] if train and probability else x


def _bernoulli(x: Tensor, probability: Any = None, generator: None = None) -> Tensor:
    return (torch.rand(x.shape, dtype=torch.float32) < (x if probability is None else probability)).to(
        x.dtype
    )


def _normal(shape: list[Any], mean: float, std: float, dtype: torch.dtype, **_: Any) -> Tensor:
    return torch.randn(shape, dtype=dtype) * std + mean


def _permutation(count: Any, dtype: torch.dtype | None, **_: Any) -> Tensor:
    return torch.rand(count, dtype=torch.float64).argsort().to(dtype or torch.int64)


def _multinomial(weights: Tensor, count: Any, replacement: bool, generator: None) -> Tensor:
    weights = weights.double()
    totals = weights.cumsum(-1)
    valid = (weights >= 0).all() & totals.isfinite().all() & (totals[..., -1] > 0).all()
    aten._assert_async.msg(valid, "multinomial needs finite weights that are not negative, and not all zero")
    if replacement:
        draws = torch.rand(*weights.shape[:-1], count, dtype=torch.float64) * totals[..., -1:]
        return torch.searchsorted(totals, draws, right=True)
    # Without replacement: the largest of weight / Exponential(1), as in the Gumbel top-k trick.
    return (weights / -torch.rand_like(weights).log()).topk(count).indices


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.dropout: _dropout,
    aten.native_dropout: _native_dropout,
    aten.bernoulli: _bernoulli,
    aten.uniform: lambda x, low, high, generator: torch.rand_like(x) * (high - low) + low,
    aten.normal_functional: lambda x, mean, std, generator: _normal(x.shape, mean, std, x.dtype),
    prims.normal: _normal,
    aten.randperm.default: _permutation,
    aten.multinomial: _multinomial,
}
