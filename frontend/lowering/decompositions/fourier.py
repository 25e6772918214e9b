"""FFTs of any length and rank, and the short-time transform, in terms of the `dft` operator."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchkiln.frontend.lowering.steps.fourier import DFT, cheapest_radices, stages_cost

aten = torch.ops.aten

_FORWARD, _INVERSE = -1, 1
# What Bluestein's method spends outside its stages, in the units of `stages_cost`.
_CHIRP_COST = 20


def _in_stages(x: Tensor, radices: Any, bins: Any, sign: int, scale: Any = 1.0, real: bool = False) -> Tensor:
    signal = torch.view_as_real(x) if x.is_complex() else x.unsqueeze(-1)
    result: Tensor = DFT(signal, radices, bins, 1 if real else 2, sign, scale)
    return result.squeeze(-1) if real else torch.view_as_complex(result)


def _transform(x: Tensor, length: Any, bins: Any, sign: int, scale: Any = 1.0, real: bool = False) -> Tensor:
    """The first `bins` of the transform of the last axis, padded to `length`; if `real`, their real parts."""
    if isinstance(length, int):
        filled = 0.5 if real or not x.is_complex() else 1
        radices, padded = cheapest_radices(length, filled), _smooth_length(x.shape[-1] + bins - 1)
        by_chirp = (2 * stages_cost(cheapest_radices(padded)) + _CHIRP_COST) * padded
        if stages_cost(radices, filled) * length <= by_chirp:
            return _in_stages(x, radices, bins, sign, scale, real)
        z = _bluestein(x, length, bins, sign, scale)
    else:
        z = _in_stages(x, [length], bins, sign, scale)
    if real:
        return z.real
    return z if x.is_complex() else _with_real_ends(z, length)


def _with_real_ends(z: Tensor, length: Any) -> Tensor:
    """Drops the imaginary part of each bin that is its own mirror image. Its sign would decide an angle."""
    return torch.complex(z.real, torch.where(_is_own_mirror(z, length), 0, z.imag))


def _is_own_mirror(z: Tensor, length: Any) -> Tensor:
    doubled = torch.arange(z.shape[-1]) * 2
    return (doubled == 0) | (doubled == length)  # type: ignore[no-any-return]


def _smooth_length(least: int) -> int:
    """The cheapest length from `least` up that has small factors."""
    options = [odd << (-(-least // odd) - 1).bit_length() for odd in (1, 3, 5, 7, 9)]
    return min(options, key=lambda length: (stages_cost(cheapest_radices(length)) + _CHIRP_COST / 2) * length)


def _bluestein(x: Tensor, length: int, bins: int, sign: int, scale: float) -> Tensor:
    """A transform as a convolution with a chirp, which transforms of any longer length can compute."""

    def chirp(positions: Tensor, sign: int) -> Tensor:
        # Reduced as integers, so that a long transform loses no accuracy.
        angle = (positions * positions % (2 * length)).double() * (math.pi * sign / length)
        return torch.complex(angle.cos(), angle.sin()).to(x.dtype.to_complex())

    size = _smooth_length(x.shape[-1] + bins - 1)
    radices, positions = cheapest_radices(size), torch.arange(size)
    kernel = chirp(torch.where(positions < bins, positions, size - positions), -sign)
    response = _in_stages(kernel, radices, size, _FORWARD, scale / size)
    spectrum = _in_stages(x * chirp(positions[: x.shape[-1]], sign), radices, size, _FORWARD)
    return _in_stages(spectrum * response, radices, bins, _INVERSE) * chirp(positions[:bins], sign)


def _scale(normalisation: int, length: Any) -> Any:
    return 1.0 if normalisation == 0 else 1 / (torch.sym_sqrt(length) if normalisation == 1 else length)


def _complex_to_complex(z: Tensor, axes: list[int], normalisation: int, forward: bool) -> Tensor:
    for axis in sorted(axes, reverse=True):
        length = z.shape[axis]
        sign, scale = _FORWARD if forward else _INVERSE, _scale(normalisation, length)
        z = _transform(z.movedim(axis, -1), length, length, sign, scale).movedim(-1, axis)
    return z


def _real_to_complex(x: Tensor, axes: list[int], normalisation: int, onesided: bool) -> Tensor:
    *others, axis = axes
    length = x.shape[axis]
    bins = length // 2 + 1 if onesided else length
    z = _transform(x.movedim(axis, -1), length, bins, _FORWARD, _scale(normalisation, length))
    return _complex_to_complex(z.movedim(-1, axis), others, normalisation, forward=True)


def _complex_to_real(z: Tensor, axes: list[int], normalisation: int, length: Any) -> Tensor:
    *others, axis = axes
    z = _complex_to_complex(z, others, normalisation, forward=False).movedim(axis, -1)
    z = z.narrow(-1, 0, length // 2 + 1)
    # Each bin stands for its mirror image too.
    weights = torch.where(_is_own_mirror(z, length), 1, 2).to(z.real.dtype)
    weighted = _with_real_ends(torch.complex(z.real * weights, z.imag * weights), length)
    return _transform(weighted, length, length, _INVERSE, _scale(normalisation, length), True).movedim(
        -1, axis
    )


def _whole_window(window: Tensor | None, width: int | None, size: int, dtype: torch.dtype) -> Tensor:
    """The window, centred in a frame of `size`."""
    window = torch.ones(width or size, dtype=dtype.to_real()) if window is None else window
    before = (size - window.shape[0]) // 2
    return pad(window, [before, size - window.shape[0] - before])


def _stft(
    x: Tensor,
    size: int,
    hop: int | None,
    width: int | None,
    window: Tensor | None,
    normalised: bool,
    onesided: bool | None,
    as_complex: bool | None,
    align_to_window: bool | None,
) -> Tensor:
    is_complex = x.is_complex() or (window is not None and window.is_complex())
    if align_to_window:
        before = (size - (width or size)) // 2
        x = pad(x, [before, before])
    frames = x.unfold(-1, size, hop or size // 4)
    if window is not None or (width or size) != size:
        frames = frames * _whole_window(window, width, size, x.dtype)
    bins = size // 2 + 1 if onesided or (onesided is None and not is_complex) else size
    spectra = _transform(frames, size, bins, _FORWARD, _scale(normalised, size)).mT
    return spectra if as_complex or (as_complex is None and is_complex) else torch.view_as_real(spectra)


def _centred_stft(
    x: Tensor, size: int, hop: Any, width: Any, window: Any, centre: bool, mode: str, *options: Any
) -> Tensor:
    if centre:
        x = pad(x.unsqueeze(-2), [size // 2] * 2, mode).squeeze(-2)
    return _stft(x, size, hop, width, window, *options)


def _overlap_add(frames: Tensor, hop: int) -> Tensor:
    """Cuts each frame into hops, and adds the hops that fall on one place."""
    *_, count, size = frames.shape
    pieces = -(-size // hop)
    padded = pad(frames, [0, pieces * hop - size, pieces - 1, pieces - 1])
    places = count + pieces - 1
    terms = [padded.narrow(-2, pieces - 1 - n, places).narrow(-1, n * hop, hop) for n in range(pieces)]
    return sum(terms[1:], terms[0]).flatten(-2).narrow(-1, 0, size + hop * (count - 1))


def _istft(
    z: Tensor,
    size: int,
    hop: int | None,
    width: int | None,
    window: Tensor | None,
    centre: bool,
    normalised: bool,
    onesided: bool | None,
    length: int | None,
    as_complex: bool,
) -> Tensor:
    hop, norm = hop or size // 4, "ortho" if normalised else None
    window = _whole_window(window, width, size, z.dtype)
    frames = (torch.fft.ifft if as_complex else torch.fft.irfft)(z.mT, size, norm=norm)
    signal = _overlap_add(frames * window, hop)
    envelope = _overlap_add((window * window).expand(z.shape[-1], size), hop)
    start = size // 2 if centre else 0
    end = signal.shape[-1] - start if length is None else start + length
    signal, envelope = signal[..., start:end], envelope[start:end]
    aten._assert_async.msg(
        ~(envelope.abs() < 1e-11).any(), "istft: the windows add up to zero somewhere, so it has no inverse"
    )
    return pad(signal / envelope, [0, end - start - signal.shape[-1]])


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten._fft_c2c.default: _complex_to_complex,
    aten._fft_r2c.default: _real_to_complex,
    aten._fft_c2r.default: _complex_to_real,
    aten.stft.default: _stft,
    aten.stft.center: _centred_stft,
    aten.istft: _istft,
}
