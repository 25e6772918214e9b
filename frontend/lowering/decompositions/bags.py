"""Embedding bags, as reductions over segments."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchkiln.frontend.lowering.decompositions.precision import in_float32
from torchkiln.frontend.lowering.steps.errors import Unsupported

aten = torch.ops.aten

_SUM, _MEAN, _MAX = range(3)


def _by_offsets(
    x: Tensor, reduce: str, lengths: Tensor | None, offsets: Tensor | None, **options: Any
) -> Any:
    if lengths is None or offsets is not None:
        return NotImplemented
    return aten.segment_reduce(x, reduce, offsets=aten.constant_pad_nd(lengths.cumsum(-1), [1, 0]), **options)


def _embedding_bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    _: bool,
    mode: int,
    __: bool,
    weights: Tensor | None,
    last_offset: bool,
    padding: int | None = None,
) -> tuple[Tensor, None, None, None]:
    if ids.dim() != 1:
        raise Unsupported("its indices are not one-dimensional")
    aten._assert_async((offsets[:1] == 0).all(), "the offsets of an embedding bag must start at 0")
    bounds = offsets if last_offset else torch.cat([offsets, offsets.new_full([1], ids.shape[0])])
    return _pooled(torch.embedding(table, ids), ids, bounds, mode, weights, padding), None, None, None


@in_float32
def _pooled(
    rows: Tensor, ids: Tensor, bounds: Tensor, mode: int, weights: Tensor | None, padding: int | None
) -> Tensor:
    rows = rows if weights is None else rows * weights.unsqueeze(1)
    counts = bounds[1:] - bounds[:-1]
    if padding is not None and padding >= 0:
        is_real = ids != padding
        rows = torch.where(is_real.unsqueeze(1), rows, -math.inf if mode == _MAX else 0)
        counts = aten.segment_reduce(is_real.long(), "sum", offsets=bounds)
    pooled: Tensor = aten.segment_reduce(rows, "max" if mode == _MAX else "sum", offsets=bounds)
    if mode == _MEAN:
        return pooled / counts.clamp(min=1).unsqueeze(1)
    return pooled if mode == _SUM else torch.where(counts.unsqueeze(1) > 0, pooled, 0)


def _padded_embedding_bag(table: Tensor, *args: Any) -> Any:
    *others, padding = args
    others.append(None if padding is None else padding % table.shape[0])
    return _embedding_bag(table, *others)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.segment_reduce: _by_offsets,
    aten.embedding_bag.default: _embedding_bag,
    aten.embedding_bag.padding_idx: _padded_embedding_bag,
    **dict.fromkeys((aten._embedding_bag, aten._embedding_bag_forward_only), _embedding_bag),
}
