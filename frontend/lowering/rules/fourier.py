"""The discrete Fourier transform, by Stockham's form of the mixed-radix FFT.

A stage of radix r joins r transforms of length L into one of length L r. The first is a contraction with a
matrix, which reads the signal however it lies and leaves a vector of bins side by side. The others are
butterflies, whose vectors run along those bins. Between stages, a tensor is [..., transform, part, bin].
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch_mlir import ir

from torchkiln.frontend.lowering.builder.math import cases, cos, sin
from torchkiln.frontend.lowering.builder.scalars import Scalar, where
from torchkiln.frontend.lowering.builder.tensors import Builder, Index, Tensor
from torchkiln.frontend.lowering.rules.algorithms import bluestein
from torchkiln.frontend.lowering.steps.fourier import DFT
from torchkiln.frontend.lowering.steps.graph import Size, Value
from torchkiln.frontend.lowering.steps.sizes import floor_divide


class _Complex(NamedTuple):
    real: Scalar
    imag: Scalar

    def plus(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real + other.real, self.imag + other.imag)

    def minus(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real - other.real, self.imag - other.imag)

    def scaled(self, factor: float) -> "_Complex":
        return _Complex(self.real * factor, self.imag * factor)

    def times(self, real: Scalar, imag: Scalar) -> "_Complex":
        return _Complex(
            self.real.apply("math.fma", real, -(self.imag * imag)),
            self.real.apply("math.fma", imag, self.imag * real),
        )

    def plus_and_minus_i(self, other: "_Complex", sign: int) -> tuple["_Complex", "_Complex"]:
        """`self + sign * i * other`, and `self - sign * i * other`."""
        up = _Complex(self.real - other.imag, self.imag + other.real)
        down = _Complex(self.real + other.imag, self.imag - other.real)
        return (up, down) if sign > 0 else (down, up)


def _butterfly(x: Sequence[_Complex], sign: int) -> list[_Complex]:
    """The transform of a few elements."""
    count, half = len(x), len(x) // 2
    if count % 2:
        return _odd_butterfly(x, sign)
    pairs = []
    for k, (even, odd) in enumerate(zip(_butterfly(x[::2], sign), _butterfly(x[1::2], sign), strict=True)):
        if 4 * k == count:
            pairs.append(even.plus_and_minus_i(odd, sign))
            continue
        angle = sign * math.pi * k / half
        turned = odd.times(odd.real.like(math.cos(angle)), odd.real.like(math.sin(angle))) if k else odd
        pairs.append((even.plus(turned), even.minus(turned)))
    return [low for low, _ in pairs] + [high for _, high in pairs]


def _odd_butterfly(x: Sequence[_Complex], sign: int) -> list[_Complex]:
    """Opposite bins share their sum of cosines and their sum of sines."""
    count, terms = len(x), range(1, len(x) // 2 + 1)
    sums, differences = [x[j].plus(x[-j]) for j in terms], [x[j].minus(x[-j]) for j in terms]
    bins = [functools.reduce(_Complex.plus, sums, x[0])] * count
    for k in terms:
        angles = [2 * math.pi * j * k / count for j in terms]
        cosines = functools.reduce(_Complex.plus, map(_Complex.scaled, sums, map(math.cos, angles)), x[0])
        sines = functools.reduce(_Complex.plus, map(_Complex.scaled, differences, map(math.sin, angles)))
        bins[k], bins[-k] = cosines.plus_and_minus_i(sines, sign)
    return bins


def _root(b: Builder, powers: Sequence[Size], order: Size, sign: int, quarter_turns: Size) -> Scalar:
    """The real part of a root of unity, after more turns of -1 to 1 right angles. It is exact at those."""
    period = b.scalar(order)
    power = functools.reduce(operator.mul, map(b.scalar, powers)) % period
    quarters = power * (4 * sign) + b.scalar(quarter_turns + 8) * period
    quadrant = (quarters / period) & 3
    angle = (quarters % period).to(torch.float64) / period.to(torch.float64) * (math.pi / 2)
    size = where((quadrant & 1).eq(0), cos(angle), sin(angle))
    return where(quadrant.eq(1) | quadrant.eq(2), -size, size)


def _first_stage(
    b: Builder, signal: Tensor, radix: Size, count: Size, bins: Size, parts: int, sign: int, scale: Any
) -> Tensor:
    """`count` transforms, each of every `count`-th element."""
    *batch, given, width = signal.shape
    depth = floor_divide(given + count - 1, count)
    padded = b.pad(signal, [0] * signal.rank, [*[0] * len(batch), depth * count - given, 0], 0)

    def factor(index: Index) -> Scalar:
        j, source, target, k = index
        return _root(b, [j, k], radix, sign, source - target) * b.scalar(scale, torch.float64)

    def product(index: Index, inner: Index) -> Scalar:
        (*row, transform, part, k), (j, source) = index, inner
        return b.load(padded, [*row, j * count + transform, source]) * b.load(matrix, [*inner, part, k])

    matrix = b.tabulate([depth, width, parts, bins], signal.dtype, factor)
    return b.reduce([*batch, count, parts, bins], signal.dtype, [depth, width], product)


def _later_stage(
    b: Builder, x: Tensor, radix: int, kept: int, parts: int, sign: int, is_real: bool
) -> Tensor:
    """Computes `kept` of each butterfly's results. If the signal `is_real`, its middle bin is made so."""
    *batch, before, _, length = x.shape
    count = floor_divide(before, radix)
    twiddles = b.tabulate(
        [radix, 2, length], x.dtype, lambda i: _root(b, [i[0], i[2]], length * radix, sign, -i[1])
    )

    def element(index: Index) -> Scalar:
        *row, transform, part, which, k = index
        inputs = []
        for j in range(radix):
            z = _Complex(*(b.load(x, [*row, j * count + transform, c, k]) for c in (0, 1)))
            inputs.append(z.times(*(b.load(twiddles, [j, c, k]) for c in (0, 1))) if j else z)
        results = _butterfly(inputs, sign)[:kept]
        if is_real and radix % 2 and length % 2 == 0 and radix // 2 < kept:
            real, imag = results[radix // 2]  # With an even radix, its twiddle factors are exact already.
            results[radix // 2] = _Complex(real, where(b.scalar(k).eq(length // 2), 0, imag))
        return _chosen(
            b.scalar(part), [_chosen(b.scalar(which), [z[c] for z in results]) for c in range(parts)]
        )

    joined = b.tabulate([*batch, count, parts, kept, length], x.dtype, element)
    # The backend then computes each butterfly once, and not once for each of its results.
    if not joined.empty:
        axes = [joined.rank - 3, joined.rank - 2]
        joined.value.owner.attributes["torchkiln.unrolled"] = ir.DenseI64ArrayAttr.get(axes)
    return b.reshape(joined, [*batch, count, parts, kept * length])


def _chosen(position: Scalar, options: Sequence[Scalar]) -> Scalar:
    return cases(*((position.eq(n), option) for n, option in enumerate(options[:-1])), otherwise=options[-1])


def _dft(
    b: Builder, out: Value, signal: Tensor, radices: list[Size], bins: Size, parts: int, sign: int, scale: Any
) -> Tensor:
    if out.empty:
        return b.empty(out.shape, out.dtype)
    first, *later = radices
    if not isinstance(first, int):
        return bluestein.transform(b, out, signal, first, sign, scale)
    if not later:
        x = _first_stage(b, signal, first, 1, bins, parts, sign, scale)
    else:
        x = _first_stage(b, signal, first, math.prod(later), first, 2, sign, scale)
        for radix in later[:-1]:
            x = _later_stage(b, x, radix, radix, 2, sign, is_real=False)
        kept = math.ceil(bins / x.shape[-1])
        x = _later_stage(b, x, later[-1], kept, parts, sign, is_real=signal.shape[-1] == 1)
    return b.tabulate(out.shape, out.dtype, lambda i: b.load(x, [*i[:-2], 0, i[-1], i[-2]]))


RULES: dict[Any, Callable[..., Any]] = {DFT: _dft}
