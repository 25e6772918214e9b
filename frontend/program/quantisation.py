"""The operations by which a quantised model rounds to integer levels and reads them back.

A program keeps PT2E's and torchao's own. They are known by name, since torchao need not be installed.
"""

from typing import Any

import torch
from torch import Tensor

from torchkiln._torch.ops import OpOverload
from torchkiln._torch.quantisation import decomposed
from torchkiln._torch.shapes import statically_known_true

# These only move or select elements, so they can work on levels.
MOVES = frozenset(
    {
        *("view", "view_as", "_unsafe_view", "reshape", "reshape_as", "flatten", "unflatten", "squeeze"),
        *("unsqueeze", "permute", "transpose", "t", "T", "mT", "movedim", "expand", "expand_as", "repeat"),
        *("__getitem__", "select", "slice", "narrow", "index", "index_select", "flip"),
        *("chunk", "split", "split_with_sizes", "unbind", "channel_shuffle", "pixel_shuffle"),
        *("pixel_unshuffle", "alias", "clone", "contiguous", "detach", "data", "to", "cpu"),
        *("dropout", "dropout_", "dropout2d", "feature_dropout", "max_pool1d", "max_pool2d", "max_pool3d"),
    }
)
# Each rounds its first argument to integer levels, or to the floats that those stand for.
QUANTISERS = frozenset(
    {
        *(f"quantized_decomposed::quantize_per_{each}" for each in ("tensor", "channel", "token")),
        *("quantized_decomposed::quantize_per_channel_group", "torchao::quantize_affine"),
        *(f"aten::fake_quantize_per_{each}_affine" for each in ("tensor", "channel")),
    }
)
# Each gives a scale, and a zero point that it has rounded.
RANGE_FINDERS = frozenset(
    {
        *("quantized_decomposed::choose_qparams", "torchao::choose_qparams_affine"),
        "quantized_decomposed::choose_qparams_per_token_asymmetric",
    }
)
TORCHAO_DEQUANTISE = "torchao::dequantize_affine"
REFUSAL_HINT = "Leave that layer out when you quantise the model. docs/quantised.md lists what compiles."

_SMALLEST_DYNAMIC_SCALE = 6.1e-5  # ATen's SMALL_SCALE_THRESHOLD


def qualified_name(target: Any) -> str:
    """`namespace::name`, without the overload. It is empty for what is not an operator."""
    return target.name().partition(".")[0] if isinstance(target, OpOverload) else ""


def stays_whole(target: Any) -> bool:
    """Whether a trace must record this operator, and not its body."""
    name = qualified_name(target)
    return name.startswith("quantized_decomposed::") or name in (
        *QUANTISERS,
        *RANGE_FINDERS,
        TORCHAO_DEQUANTISE,
    )


def dynamic_parameters(x: Tensor, reduce_range: bool) -> tuple[Tensor, Tensor]:
    """The scale and zero point with which a dynamically quantised layer reads its input."""
    x = x.new_zeros(1) if statically_known_true(x.numel() == 0) else x
    highest = 127 if reduce_range and torch.backends.quantized.engine != "qnnpack" else 255
    scale, zero = decomposed.choose_qparams.tensor(x, 0, highest, _SMALLEST_DYNAMIC_SCALE, torch.uint8)
    return scale, zero
