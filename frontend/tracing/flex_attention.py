"""Traces `flex_attention` as ordinary operations on the whole matrix of scores.

As in eager, a block mask acts through its `mask_mod` alone, and no block is skipped.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchkiln._torch.attention import FLEX_ATTENTION, safe_softmax


class _IndexingByTensors(TorchFunctionMode):
    """`bias[head]` would ask for its 0-d index as a Python number, which it is not under `vmap`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            given = args[1] if isinstance(args[1], tuple) else (args[1],)
            if all(isinstance(index, Tensor | int) for index in given):
                indices = [i if isinstance(i, Tensor) else torch.full((), i) for i in given]
                return torch.ops.aten.index.Tensor(args[0], indices)
        return func(*args, **(kwargs or {}))


def _at_every_position(function: Callable[..., Tensor], shape: Sequence[Any], *scores: Tensor) -> Tensor:
    """`function(*score, batch, head, query, key)` takes 0-d tensors."""
    for axis in reversed(range(len(shape))):
        mapped = [0 if place == axis else None for place in range(len(shape))]
        function = torch.vmap(function, in_dims=(*[0] * len(scores), *mapped))
    with _IndexingByTensors():
        return function(*scores, *map(torch.arange, shape))


def _per_query_head(x: Tensor, query: Tensor) -> Tensor:
    batch, heads = query.shape[:2]
    return x.unsqueeze(2).expand(batch, -1, heads // x.shape[1], -1, -1).flatten(1, 2)


def _attention(
    _: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: Any,
    score_captures: Sequence[Any] = (),
    mask_captures: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """Also gives each row's log-sum-exp and its largest score, both to the base 2."""
    wide = torch.promote_types(query.dtype, torch.float32)
    key, value = _per_query_head(key, query), _per_query_head(value, query)
    scores = (query.to(wide) @ key.to(wide).mT * scale).to(wide)
    shape = scores.shape
    visible = _at_every_position(lambda *place: block_mask[-1](*place, *mask_captures), shape)
    scores = _at_every_position(lambda *given: score_mod(*given, *score_captures), shape, scores)
    scores = torch.where(visible, scores, torch.scalar_tensor(-math.inf, dtype=wide))
    result = safe_softmax(scores, -1).to(query.dtype) @ value.to(query.dtype)
    return result, scores.logsumexp(-1) / math.log(2), scores.amax(-1) / math.log(2)


FLEX = {FLEX_ATTENTION: _attention}
