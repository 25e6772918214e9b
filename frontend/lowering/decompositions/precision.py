"""Decorators that run a decomposition in a wider type, as eager's fused kernels do."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torchkiln.frontend.lowering.steps.dtypes import widened
from torchkiln.frontend.lowering.steps.graph import leaves, map_leaves


def in_float32(decomposition: Callable[..., Any]) -> Callable[..., Any]:
    """Widen the half-precision arguments, and round each float result once, to the first tensor's type."""

    def widen(leaf: Any) -> Any:
        narrow = isinstance(leaf, torch.Tensor) and widened(leaf.dtype) != leaf.dtype
        return leaf.float() if narrow else leaf

    @functools.wraps(decomposition)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        dtype = next(leaf.dtype for leaf in leaves(args) if isinstance(leaf, torch.Tensor))
        results = decomposition(*map_leaves(widen, args), **map_leaves(widen, kwargs))
        if widened(dtype) == dtype:
            return results
        return map_leaves(lambda leaf: leaf.to(dtype) if isinstance(leaf, torch.Tensor) else leaf, results)

    return wrapped


def in_float64(decomposition: Callable[..., Any]) -> Callable[..., Any]:
    """Runs in float64: for chains of factorisations and solves, which magnify each rounding."""

    def convert(tree: Any, dtype: torch.dtype) -> Any:
        return map_leaves(lambda x: x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x, tree)

    @functools.wraps(decomposition)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return convert(decomposition(*convert(args, torch.float64), **kwargs), args[0].dtype)

    return wrapped
