"""The discrete Fourier transform of a length known only at run time, as plain loops in float64.

Bluestein's method makes it a convolution with a chirp, which FFTs of radix 2 compute.
"""

import math

import torch

from torchkiln.frontend.lowering.builder.math import cos, sin
from torchkiln.frontend.lowering.builder.routine import Array, Routine
from torchkiln.frontend.lowering.builder.scalars import Scalar
from torchkiln.frontend.lowering.builder.tensors import Builder, Tensor
from torchkiln.frontend.lowering.steps.graph import Size, Value

_Pair = tuple[Scalar, Scalar]


def _at(x: Array, place: Scalar) -> _Pair:
    return x[place, 0], x[place, 1]


def _put(x: Array, place: Scalar, z: tuple[Scalar | float, Scalar | float]) -> None:
    x[place, 0], x[place, 1] = z


def _times(z: _Pair, w: _Pair) -> _Pair:
    return z[0] * w[0] - z[1] * w[1], z[0] * w[1] + z[1] * w[0]


def _conjugate(z: _Pair) -> _Pair:
    return z[0], -z[1]


def _turn(numerator: Scalar, denominator: Scalar, sign: int) -> _Pair:
    angle = numerator.to(torch.float64) / denominator.to(torch.float64) * (2 * math.pi * sign)
    return cos(angle), sin(angle)


def _in_place(r: Routine, x: Array, size: Scalar, roots: Array, *, inverse: bool) -> None:
    """The forward transform leaves its bins in bit-reversed order, and the inverse takes them so."""
    half = r.variable(1 if inverse else size / 2)
    with r.while_(lambda: (half > 0) & (half < size)):
        blocks = size / (half * 2)
        with r.for_(0, blocks) as block, r.for_(0, half.now) as k:
            low = block * half * 2 + k
            root, (a, b), high = _at(roots, k * blocks), _at(x, low), _at(x, low + half)
            c, d = _times(high, _conjugate(root)) if inverse else high
            _put(x, low, (a + c, b + d))
            _put(x, low + half, (a - c, b - d) if inverse else _times((a - c, b - d), root))
        half.set(half * 2 if inverse else half / 2)


def transform(b: Builder, out: Value, signal: Tensor, length: Size, sign: int, scale: Size) -> Tensor:
    """Takes and gives what the `dft` operator does."""
    (*batch, given, width), (bins, parts) = signal.shape, out.shape[-2:]
    r, rows = Routine(b), b.reshape(signal, [math.prod(batch), given, width])
    result = r.zeros([rows.shape[0], bins, parts], out.dtype)
    roots, chirp, response, work = (r.scratch([2 * (given + bins) + 2, 2], torch.float64) for _ in range(4))
    with r.kernel(1):
        size, period = r.variable(1), b.scalar(length).maximum(1)
        with r.while_(lambda: size < b.scalar(given + bins - 1)):
            size.set(size * 2)
        with r.for_(0, size / 2) as k:
            _put(roots, k, _turn(k, size, -1))
        with r.for_(0, b.scalar(given).maximum(b.scalar(bins))) as k:
            _put(chirp, k, _turn(k * k % (period * 2), period * 2, sign))
        with r.for_(0, size.now) as k:
            _put(response, k, (0, 0))
        with r.for_(1 - given, bins) as k:
            _put(response, (k + size) % size, _conjugate(_at(chirp, abs(k))))
        _in_place(r, response, size.now, roots, inverse=False)
        factor = b.scalar(scale, torch.float64) / size.to(torch.float64)
        with r.for_(0, rows.shape[0]) as row:
            with r.for_(0, given) as k:
                real, *imag = (b.load(rows, [row, k, c]).to(torch.float64) for c in range(width))
                _put(work, k, _times((real, imag[0] if imag else real.like(0)), _at(chirp, k)))
            with r.for_(given, size.now) as k:
                _put(work, k, (0, 0))
            _in_place(r, work, size.now, roots, inverse=False)
            with r.for_(0, size.now) as k:
                _put(work, k, _times(_at(work, k), _at(response, k)))
            _in_place(r, work, size.now, roots, inverse=True)
            with r.for_(0, bins) as k:
                for c, part in enumerate(_times(_at(work, k), _at(chirp, k))[:parts]):
                    result[row, k, c] = part * factor
    return b.reshape(result.tensor, out.shape)
