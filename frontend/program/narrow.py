"""Private operations for arithmetic below float32, which precision plans and quantised models share.

Each product is composite, in the form that the backend runs on narrow kernels: its factors are cast just
before it. A level is an integer that stands for the real number `(level - zero) * scale`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchkiln._torch.ops import OpOverload
from torchkiln._torch.shapes import FakeTensor

aten = torch.ops.aten

_library = torch.library.Library("torchkiln", "FRAGMENT")


def composite(schema: str) -> Callable[[Callable[..., Tensor]], OpOverload]:
    """Makes a function the private operation with this schema."""

    def define(function: Callable[..., Tensor]) -> OpOverload:
        op: OpOverload = getattr(torch.ops.torchkiln, _library.define(schema)).default
        _library.impl(op, function, "CompositeImplicitAutograd")
        return op

    return define


def _require_finite(x: Tensor, message: str) -> None:
    if not x.isfinite().all():
        raise RuntimeError(message)


# Levels cannot hold NaN. This is no `assert_async` of `all`, so that its rows are known to be independent.
_library.define("require_finite(Tensor self, str message) -> ()")
REQUIRE_FINITE: OpOverload = torch.ops.torchkiln.require_finite.default
_library.impl(REQUIRE_FINITE, _require_finite, "CompositeExplicitAutograd")


def _unsigned(x: Tensor, zero: Any) -> tuple[Tensor, Any]:
    """Dot-product instructions take uint8 by int8."""
    zero = zero.int() if isinstance(zero, Tensor) else zero
    return (x, zero) if x.dtype == torch.uint8 else ((x.int() + 128).to(torch.uint8), zero + 128)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _rescaled(sums: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    scale = _wide(scale)
    result = sums.to(scale.dtype) * scale
    return result if bias is None else result + bias


@composite(
    "integer_linear(Tensor self, Tensor scale, Tensor zero, Tensor weight, Tensor weight_scale, Tensor? bias)"
    " -> Tensor"
)
def integer_linear(
    x: Tensor, scale: Tensor, zero: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None
) -> Tensor:
    """`linear` of levels, as float32. `scale` and `zero` are single, or one for each row, as [..., 1].

    `x` is uint8 or int8. `weight` is int8 [N, K] with a zero point of 0, and one scale or N.
    """
    x, zero = _unsigned(x, zero)
    sums = _integer_product(torch.matmul, x, weight.t()) - zero * weight.sum(1, dtype=torch.int32)
    return _rescaled(sums, scale * weight_scale, bias)


@composite(
    "integer_convolution(Tensor input, Tensor scale, Tensor? zero, int fixed_zero, Tensor weight,"
    " Tensor weight_scale, Tensor? bias, int[] stride, int[] padding, int[] dilation, int groups) -> Tensor"
)
def integer_convolution(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    fixed_zero: int,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    """A batched convolution of levels, as `integer_linear`. `scale` and `zero` broadcast to the result.

    Without `zero`, the zero point is `fixed_zero`. That is faster, since the padding can hold it.
    """
    by_channel, none = [-1] + [1] * len(stride), [0] * len(stride)

    def convolved(levels: Tensor, fill: int) -> Tensor:
        sides = [amount for amount in reversed(padding) for _ in range(2)]
        padded = aten.constant_pad_nd(levels, sides, fill) if any(padding) else levels
        return _integer_product(
            lambda *both: aten.convolution(*both, None, stride, none, dilation, False, none, groups),
            padded,
            weight,
        )

    x, offset = _unsigned(x, fixed_zero if zero is None else zero)
    if zero is not None:
        sums = convolved(x, 0) - offset * convolved(x.new_ones(1, *x.shape[1:]), 0)
    elif offset:
        sums = convolved(x, offset) - offset * weight.flatten(1).sum(1, dtype=torch.int32).view(by_channel)
    else:
        sums = convolved(x, 0)
    bias = None if bias is None else bias.reshape(by_channel)
    return _rescaled(sums, scale * weight_scale.reshape(by_channel), bias)


def _integer_product(product: Callable[[Tensor, Tensor], Tensor], x: Tensor, weight: Tensor) -> Tensor:
    if isinstance(x, FakeTensor):
        return product(x.int(), weight.int())
    # Eager's integer kernels are slow, or missing with dilation. Float64 holds these sums exactly.
    return product(x.double(), weight.double()).long().int()


@composite("dequantised_weight(Tensor weight, Tensor scale, Tensor? zero, int bits) -> Tensor")
def dequantised_weight(weight: Tensor, scale: Tensor, zero: Tensor | None, bits: int) -> Tensor:
    """Signed levels [..., K] of 4 or 8 bits, held in int8, with a scale and zero [..., G] for each group."""
    scale = _wide(scale)
    # The mask tells the backend that it need only store four bits.
    levels = ((weight + 8) & 15).to(scale.dtype) - 8 if bits == 4 else weight.to(scale.dtype)
    levels = levels.unflatten(-1, (scale.shape[-1], -1))
    centred = levels if zero is None else levels - zero.to(scale.dtype).unsqueeze(-1)
    weights: Tensor = (centred * scale.unsqueeze(-1)).flatten(-2)
    return weights


@composite(
    "weight_only_linear(Tensor self, Tensor weight, Tensor scale, Tensor? zero, int bits, Tensor? bias)"
    " -> Tensor"
)
def weight_only_linear(
    x: Tensor, weight: Tensor, scale: Tensor, zero: Tensor | None, bits: int, bias: Tensor | None
) -> Tensor:
    """`linear` by a `dequantised_weight` [N, K], computed in float32 and given in the type of `x`."""
    wide = _wide(x)
    if scale.shape[1] == 1 and zero is None and bits == 8:
        result = (wide @ weight.to(wide.dtype).t()) * scale.flatten().to(wide.dtype)
    else:
        result = wide @ dequantised_weight(weight, scale, zero, bits).to(wide.dtype).t()
    return (result if bias is None else result + bias).to(x.dtype)
