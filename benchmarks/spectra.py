"""FFTs, complex arithmetic and sparse products, timed beside eager.

python -m benchmarks.spectra [NAME...] [--threads N]
"""

import warnings
from collections.abc import Callable

import torch
from torch import fft, nn

import torchkiln
from benchmarks.harness import median_seconds, parse_names


class Work(nn.Module):
    """A function of an input and of some buffers."""

    def __init__(self, function: Callable[..., torch.Tensor], example: torch.Tensor, *buffers: torch.Tensor):
        super().__init__()
        self.function, self.example = function, example
        for number, buffer in enumerate(buffers):
            self.register_buffer(f"buffer_{number}", buffer)

    def forward(self, x):
        return self.function(x, *self.buffers())


def _complex(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.complex64)


def _log_mel(x, window, bands):
    powers = torch.stft(x, 400, 160, window=window, return_complex=True).abs() ** 2
    return (bands @ powers).clamp(min=1e-10).log10()


def _masked(x, window, mask):
    return torch.istft(
        torch.stft(x, 512, 128, window=window, return_complex=True) * mask, 512, 128, window=window
    )


def _rotary(x, turns):
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns).flatten(-2)


def _adjacency(nodes: int, edges: int) -> torch.Tensor:
    return torch.sparse_coo_tensor(
        torch.randint(nodes, (2, edges)), torch.rand(edges), (nodes, nodes)
    ).coalesce()


WORK: dict[str, Callable[[], Work]] = {
    "rfft_1x512": lambda: Work(fft.rfft, torch.randn(1, 512)),
    "rfft_256x400": lambda: Work(fft.rfft, torch.randn(256, 400)),
    "rfft_256x1024": lambda: Work(fft.rfft, torch.randn(256, 1024)),
    "rfft_1x16000": lambda: Work(fft.rfft, torch.randn(1, 16000)),
    "irfft_256x512": lambda: Work(fft.irfft, _complex(256, 257)),
    "fft_256x512": lambda: Work(fft.fft, _complex(256, 512)),
    "fft_64x1009": lambda: Work(fft.fft, _complex(64, 1009)),
    "fft_1x65536": lambda: Work(fft.fft, _complex(1, 65536)),
    "filter_32x64x64": lambda: Work(
        lambda x, gains: fft.irfft2(fft.rfft2(x) * gains), torch.randn(32, 64, 64), _complex(64, 33)
    ),
    "log_mel_10s": lambda: Work(
        _log_mel, torch.randn(1, 160000), torch.hann_window(400), torch.rand(80, 201)
    ),
    "stft_mask_istft": lambda: Work(
        _masked, torch.randn(1, 64000), torch.hann_window(512), torch.rand(257, 1)
    ),
    "rotary_8x256x64": lambda: Work(_rotary, torch.randn(8, 256, 64), _complex(256, 32)),
    "csr_10000x64": lambda: Work(
        lambda x, a: a @ x, torch.randn(10000, 64), _adjacency(10000, 100000).to_sparse_csr()
    ),
    "coo_10000x64": lambda: Work(lambda x, a: a @ x, torch.randn(10000, 64), _adjacency(10000, 100000)),
}


def main() -> None:
    warnings.filterwarnings("ignore", "Sparse")
    names = parse_names(__doc__, WORK)
    print("| Work | Compiled (ms) | Eager's time over it |\n|---|--:|--:|")
    for name in names:
        torch.manual_seed(0)
        model = WORK[name]()
        x, compiled = model.example, torchkiln.compile(model, (model.example,))
        expected = model(x)
        torch.testing.assert_close(compiled(x), expected, rtol=0, atol=1e-5 * expected.abs().max().item())
        ours, eager = median_seconds((compiled, model), (x,), 0.5)
        print(f"| {name} | {ours * 1e3:.3g} | {eager / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
