"""Decompositions of the fast paths of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`.

TorchScript records each as one native operation, which PyTorch has no decomposition for.
"""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from torchkiln._torch.ops import assert_async
from torchkiln.frontend.tracing.padded_encoders import padded_only_at_the_end

_KEY_PADDING_MASK = 1


@dataclass(frozen=True)
class NestedBatch:
    """Stands for the nested tensor in which `nn.TransformerEncoder` holds rows without their padding."""

    rows: Tensor
    padding: Tensor


def pack(rows: Tensor, kept: Tensor, mask_check: bool) -> NestedBatch:
    message = "a scripted or traced TransformerEncoder needs each row's padding at its end"
    assert_async(padded_only_at_the_end(~kept), message)
    return NestedBatch(rows, ~kept)


def unpack(packed: NestedBatch, filler: float, size: list[int] | None) -> Tensor:
    return packed.rows.masked_fill(packed.padding[..., None], filler)


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None,
    need_weights: bool,
    average_weights: bool,
    mask_type: int | None,
) -> tuple[Tensor, Tensor | None]:
    projections = zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
    q, k, v = (
        F.linear(*parts).unflatten(-1, (heads, width // heads)).transpose(1, 2) for parts in projections
    )
    scores = (q * (width // heads) ** -0.5) @ k.transpose(-1, -2)
    if mask is not None:
        # The native kernel reads any mask as booleans, even one of floats.
        hidden = mask[:, None, None] if mask_type == _KEY_PADDING_MASK and mask.dim() == 2 else mask
        scores = scores.masked_fill(hidden.bool(), float("-inf"))
    weights = scores.softmax(-1)
    result = F.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, (weights.mean(1) if average_weights else weights) if need_weights else None


def encoder_layer(x: Tensor | NestedBatch, *rest: Any) -> Tensor | NestedBatch:
    if isinstance(x, NestedBatch):
        arguments: Any = (*rest[:-2], x.padding, _KEY_PADDING_MASK)
        return NestedBatch(_encoder_layer(x.rows, *arguments), x.padding)
    return _encoder_layer(x, *rest)


def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    scale_1: Tensor,
    shift_1: Tensor,
    scale_2: Tensor,
    shift_2: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None,
    mask_type: int | None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        weights = (qkv_weight, qkv_bias, out_weight, out_bias)
        return multi_head_attention(x, x, x, width, heads, *weights, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear(
            (F.gelu if use_gelu else F.relu)(F.linear(x, up_weight, up_bias)), down_weight, down_bias
        )

    for block, scale, shift in ((attend, scale_1, shift_1), (feed_forward, scale_2, shift_2)):
        if norm_first:
            x = x + block(F.layer_norm(x, (width,), scale, shift, eps))
        else:
            x = F.layer_norm(x + block(x), (width,), scale, shift, eps)
    return x
