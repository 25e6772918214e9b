"""Matrix products and convolutions, each as one reduction with affine maps."""

from collections.abc import Callable
from typing import Any

import torch

from torchkiln.frontend.lowering.builder.scalars import Scalar
from torchkiln.frontend.lowering.builder.tensors import Builder, Index, Tensor, aligned
from torchkiln.frontend.lowering.steps.dtypes import widened
from torchkiln.frontend.lowering.steps.graph import Value
from torchkiln.frontend.lowering.steps.sizes import floor_divide

aten = torch.ops.aten


def _matmul(b: Builder, out: Value, left: Tensor, right: Tensor) -> Tensor:
    """A matrix product. Either side may be a vector, and batch axes broadcast."""
    wide = widened(out.dtype)
    left, right = b.cast(left, wide), b.cast(right, wide)

    def product(index: Index, inner: Index) -> Scalar:
        batch = list(index)
        column = [batch.pop()] if right.rank > 1 else []
        row = [batch.pop()] if left.rank > 1 else []
        first = b.load(left, aligned(left.shape[:-2], batch) + row + inner)
        return first * b.load(right, aligned(right.shape[:-2], batch) + inner + column)

    return b.reduce(out.shape, wide, left.shape[-1:], product)


def _convolution(
    b: Builder,
    out: Value,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    _: list[int],
    groups: int,
) -> Tensor:
    assert not transposed, "its decomposition makes it ordinary convolutions"
    wide = widened(out.dtype)
    padded, weight = b.pad(b.cast(x, wide), [0, 0, *padding], [0, 0, *padding], 0), b.cast(weight, wide)
    batch, channels, *places = out.shape
    inputs, outputs = weight.shape[1], floor_divide(channels, groups)
    # The result's channels take two axes only where there are several groups, each with several channels.
    split = [channels] if 1 in (groups, outputs) else [groups, outputs]

    def product(index: Index, inner: Index) -> Scalar:
        sample, *channel = index[: 1 + len(split)]
        group = 0 if groups == 1 else channel[0]
        filter_ = channel[0] * outputs + channel[1] if len(channel) == 2 else channel[0]
        depth, *taps = inner if inputs != 1 else [0, *inner]
        window = zip(index[1 + len(split) :], stride, taps, dilation, strict=True)
        source = [
            sample,
            group * inputs + depth,
            *(place * step + tap * gap for place, step, tap, gap in window),
        ]
        return b.load(padded, source) * b.load(weight, [filter_, depth, *taps])

    extents = weight.shape[1:] if inputs != 1 else weight.shape[2:]
    result = b.reshape(b.reduce([batch, *split, *places], wide, extents, product), out.shape)
    if bias is None:
        return result
    return b.tabulate(
        out.shape, out.dtype, lambda index: b.load(result, index) + b.load(bias, index[1:2]).to(wide)
    )


_PRODUCTS = (aten.matmul, aten.mm.default, aten.bmm.default, aten.mv, aten.dot, aten.vdot)

RULES: dict[Any, Callable[..., Any]] = {aten.convolution: _convolution}
RULES.update(dict.fromkeys(_PRODUCTS, _matmul))
