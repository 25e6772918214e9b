import pytest
import torch
from torch import fft

import torchkiln
from tests.frontend.lowering.against_eager import randn
from tests.models import Fn
from torchkiln.backend.options import PIPELINES

AUTO = torch.export.Dim.AUTO


def assert_close(actual, expected, tolerance=2e-6):
    """An FFT's error is relative to its largest bin."""
    for found, wanted in zip(actual, expected, strict=True):
        torch.testing.assert_close(found, wanted, rtol=0, atol=tolerance * wanted.abs().max().item())


def check(function, *inputs, tolerance=2e-6, **options):
    assert_close(torchkiln.compile(Fn(function), inputs, **options)(*inputs), function(*inputs), tolerance)


# One stage, each butterfly, a first stage with a large factor, and Bluestein's method.
@pytest.mark.parametrize("lengths", [(1, 2, 13, 400), (512, 1176, 185), (509,)])
def test_any_length(lengths):
    def transforms(x):
        z = torch.complex(x, x.flip(0))
        return [y for n in lengths for y in (fft.rfft(x, n), fft.ifft(z, n), fft.irfft(z, n))]

    check(transforms, randn(3, 600))


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_forms_and_norms_in_float64(pipeline):
    def transforms(x):
        z = fft.fft2(x, norm="ortho")
        return (
            *(z, fft.irfftn(z, (4, 45), (0, 2), "forward"), fft.hfft(z, dim=1), fft.ihfft(x, 48)),
            fft.fftshift(z) * fft.fftfreq(40, 0.5, dtype=x.dtype),
        )

    check(transforms, randn(3, 6, 40, dtype=torch.float64), tolerance=1e-14, pipeline=pipeline)


def test_bins_that_are_real_have_eagers_angle():
    check(lambda x: [fft.rfft(x, n)[:, :: n // 2].angle() for n in (400, 512)], randn(8, 1024))


def test_windows():
    windows = torch.hann_window, torch.hamming_window, torch.blackman_window, torch.bartlett_window
    check(lambda x: [x * window(9, periodic) for window in windows for periodic in (True, False)], randn(9))
    check(lambda x: [x * torch.kaiser_window(9, True, 5.0), x * fft.rfftfreq(16, 0.1)], randn(9))


def test_stft_and_back_with_a_dynamic_batch_and_number_of_frames():
    def round_trip(x):
        options = {"hop_length": 20, "win_length": 50, "window": torch.hann_window(50), "normalized": True}
        spectra = torch.stft(x, 64, return_complex=True, **options)
        return spectra, torch.istft(spectra * 1j, 64, **options)

    compiled = torchkiln.compile(Fn(round_trip), (randn(2, 300),), dynamic_shapes=(({0: AUTO, 1: AUTO},),))
    for x in (randn(2, 300), randn(5, 1013)):
        assert_close(compiled(x), round_trip(x))


def test_istft_fails_where_the_windows_leave_a_gap():
    model = Fn(lambda z, window: torch.istft(z, 8, 8, window=window))
    z = torch.view_as_complex(randn(5, 4, 2))
    with pytest.raises(torchkiln.TorchKilnError, match="windows add up to zero"):
        torchkiln.compile(model, (z, torch.ones(8)))(z, torch.hann_window(8))


def test_a_dynamic_length():
    def filtered(x):
        spectrum = fft.rfft(x, norm="ortho")
        return spectrum, fft.irfft(spectrum * 1j, x.shape[1])

    compiled = torchkiln.compile(Fn(filtered), (randn(2, 100),), dynamic_shapes=(({1: AUTO},),))
    assert "tensor<2x?xf32>" in compiled.ir("tosa")
    for length in (2, 7, 400, 10007):
        assert_close(compiled(randn(2, length)), filtered(randn(2, length)))
