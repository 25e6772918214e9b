"""Random numbers: a hash of the call's seed, the operation and the element's position.

They have eager's distributions, but not its sequence.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from torchkiln.frontend.lowering.builder.scalars import Scalar
from torchkiln.frontend.lowering.builder.tensors import Builder, Index, Tensor, flat_position
from torchkiln.frontend.lowering.steps.dtypes import widened
from torchkiln.frontend.lowering.steps.graph import Value

aten = torch.ops.aten

_GOLDEN_RATIO = 0x9E3779B97F4A7C15


def _mix(bits: Scalar) -> Scalar:
    """The output function of SplitMix64."""
    bits = (bits ^ bits.apply("arith.shrui", 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits.apply("arith.shrui", 27)) * 0x94D049BB133111EB
    return bits ^ bits.apply("arith.shrui", 31)


def _bits(b: Builder, out: Value, index: Index) -> Scalar:
    """64 random bits. Each use gives a stream of its own."""
    assert b.seed is not None
    stream = _mix(b.load(b.seed, []) + next(b.random_streams) * _GOLDEN_RATIO)
    return _mix(stream + b.scalar(flat_position(index, out.shape)) * _GOLDEN_RATIO)


def _fraction(bits: Scalar, dtype: torch.dtype) -> Scalar:
    """A number in [0, 1), with no more digits than `dtype` holds, so that it never rounds up to 1."""
    digits = 1 - round(math.log2(torch.finfo(dtype).eps))
    return bits.apply("arith.shrui", 64 - digits).to(widened(dtype)) * 2.0**-digits


def _uniform(b: Builder, out: Value, *_: Any, **__: Any) -> Tensor:
    return b.tabulate(out.shape, out.dtype, lambda index: _fraction(_bits(b, out, index), out.dtype))


def _normal(b: Builder, out: Value, *_: Any, **__: Any) -> Tensor:
    """Standard normal numbers, by the Box-Muller transform."""

    def element(index: Index) -> Scalar:
        first, second = (_fraction(_bits(b, out, index), widened(out.dtype)) for _ in range(2))
        radius = ((1 - first).apply("math.log") * -2).apply("math.sqrt")
        return radius * (second * math.tau).apply("math.cos")

    return b.tabulate(out.shape, out.dtype, element)


def _integers(b: Builder, out: Value, low: Any, high: Any) -> Tensor:
    return b.tabulate(
        out.shape,
        out.dtype,
        lambda i: _bits(b, out, i).apply("arith.remui", b.scalar(high - low)) + b.scalar(low),
    )


RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.rand.default, aten.rand_like.default), _uniform),
    **dict.fromkeys((aten.randn.default, aten.randn_like.default), _normal),
    aten.randint.default: lambda b, out, high, _: _integers(b, out, 0, high),
    aten.randint.low: lambda b, out, low, high, _: _integers(b, out, low, high),
    aten.randint_like.default: lambda b, out, _, high: _integers(b, out, 0, high),
    aten.randint_like.low_dtype: lambda b, out, _, low, high: _integers(b, out, low, high),
}
