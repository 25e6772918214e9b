"""Linear layers, attention and other operations on pairs of rows."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchkiln._torch.shapes import assume
from torchkiln.frontend.lowering.decompositions.normalisation import softmax_parts
from torchkiln.frontend.lowering.decompositions.precision import in_float32

aten = torch.ops.aten


@in_float32
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = x @ weight.t()
    return product if bias is None else product + bias


@in_float32
def _add_product(addend: Tensor, left: Tensor, right: Tensor, beta: Any, alpha: Any) -> Tensor:
    if not left.is_floating_point():
        beta, alpha = int(beta), int(alpha)
    product = left @ right if alpha == 1 else (left @ right) * alpha
    if beta == 0:  # the addend is then ignored, NaN and all
        return product
    return product + (addend if beta == 1 else addend * beta)


def _add_batch_of_products(addend: Tensor, left: Tensor, right: Tensor, beta: Any, alpha: Any) -> Tensor:
    return addend.addmm(left.transpose(0, 1).flatten(1), right.flatten(0, 1), beta=beta, alpha=alpha)


@in_float32
def _bilinear(first: Tensor, second: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = (
        (first @ weight.transpose(0, 1).flatten(1)).unflatten(-1, weight.shape[::2]) * second[..., None, :]
    ).sum(-1, dtype=first.dtype)
    return product if bias is None else product + bias  # type: ignore[no-any-return]


def _distances(first: Tensor, second: Tensor, power: float, _: int | None) -> Any:
    return _lengths(first.unsqueeze(-2) - second.unsqueeze(-3), power)


def _distances_within(x: Tensor, power: float) -> Any:
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1)
    return _lengths(x[first] - x[second], power)


def _lengths(differences: Tensor, power: float) -> Any:
    return differences.sum(-1) if 0 in differences.shape else torch.linalg.vector_norm(differences, power, -1)


def _share_heads(x: Tensor, heads: int) -> Tensor:
    *batch, own, length, width = x.shape
    return (
        x
        if own == heads
        else x.unsqueeze(-3).expand(*batch, own, heads // own, length, width).flatten(-4, -3)
    )


@in_float32
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = _share_heads(key, query.shape[-3]), _share_heads(value, query.shape[-3])
    factor = 1 / torch.sym_sqrt(query.shape[-1]) if scale is None else scale
    assume(key.shape[-2] == value.shape[-2])
    scores = (query @ key.transpose(-1, -2)) * factor
    if causal:
        rows, columns = map(torch.arange, scores.shape[-2:])
        scores = scores.masked_fill(columns > rows.unsqueeze(1), -math.inf)
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = torch.where(mask, scores.new_zeros(()), -math.inf)
        scores = scores + mask
    # The result is smaller than the scores, so it is the one to be scaled.
    powers, inverse = softmax_parts(scores, -1)
    return (torch.dropout(powers, dropout, train=True) @ value) * inverse


def _flash_attention(
    query: Tensor, key: Tensor, value: Tensor, dropout: float, causal: bool, attn_mask: Any, scale: Any
) -> tuple[Tensor, None]:
    return _attention(query, key, value, attn_mask, dropout, causal, scale, enable_gqa=True), None


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.linear: _linear,
    **dict.fromkeys((aten.addmm.default, aten.baddbmm.default, aten.addmv.default), _add_product),
    aten.addbmm.default: _add_batch_of_products,
    aten.bilinear: _bilinear,
    aten._pdist_forward: _distances_within,
    aten._cdist_forward: _distances,
    aten.scaled_dot_product_attention: _attention,
    aten._scaled_dot_product_flash_attention_for_cpu: _flash_attention,
}
