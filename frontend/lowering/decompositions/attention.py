"""Linear layers and attention, in terms of `matmul`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear

from torchkiln.frontend.lowering.decompositions.normalisation import safe_softmax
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
    scores = (query @ key.transpose(-1, -2)) * (
        1 / torch.sym_sqrt(query.shape[-1]) if scale is None else scale
    )
    if causal:
        scores = scores + scores.new_full(scores.shape[-2:], -math.inf).triu(1)
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = torch.where(mask, scores.new_zeros(()), -math.inf)
        scores = scores + mask
    return torch.dropout(safe_softmax(scores, -1), dropout, train=True) @ value


def _flash_attention(
    query: Tensor, key: Tensor, value: Tensor, dropout: float, causal: bool, attn_mask: Any, scale: Any
) -> tuple[Tensor, None]:
    return _attention(query, key, value, attn_mask, dropout, causal, scale, enable_gqa=True), None


def _multi_head_attention(
    query: Tensor, key: Tensor, value: Tensor, _: int, heads: int, *parameters: Any
) -> tuple[Tensor, Tensor | None]:
    """The fused form in a traced or scripted `nn.MultiheadAttention`. True in the mask hides a key."""
    weight, bias, out_weight, out_bias, mask, need_weights, average_weights, mask_type = parameters
    projections = zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    query, key, value = (linear(*each).unflatten(-1, (heads, -1)).transpose(1, 2) for each in projections)
    scores = (query @ key.transpose(-1, -2)) * query.shape[-1] ** -0.5
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == 1 else mask).bool(), -math.inf)
    weights = scores.softmax(-1)
    result = linear((weights @ value).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, (weights.mean(1) if average_weights else weights) if need_weights else None


def _encoder_layer(x: Tensor, width: int, heads: int, *args: Any) -> Tensor:
    """The fused form that a traced or scripted `nn.TransformerEncoderLayer` holds."""
    attention, (use_gelu, norm_first, epsilon), (mask, mask_type) = args[:4], args[4:7], args[15:]
    norms, expand, contract = (args[7:9], args[9:11]), args[11:13], args[13:15]

    def attend(x: Tensor) -> Tensor:
        return _multi_head_attention(x, x, x, width, heads, *attention, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return linear((gelu if use_gelu else torch.relu)(linear(x, *expand)), *contract)

    for block, norm in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            x = x + block(aten.layer_norm(x, [width], *norm, epsilon))
        else:
            x = aten.layer_norm(x + block(x), [width], *norm, epsilon)
    return x


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.linear: _linear,
    **dict.fromkeys((aten.addmm.default, aten.baddbmm.default, aten.addmv.default), _add_product),
    aten.scaled_dot_product_attention: _attention,
    aten._scaled_dot_product_flash_attention_for_cpu: _flash_attention,
    aten._native_multi_head_attention: _multi_head_attention,
    aten._transformer_encoder_layer_fwd: _encoder_layer,
}
