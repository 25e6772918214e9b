"""Models with branches, loops and sizes that depend on data, timed beside the same work in eager Python.

python -m benchmarks.control_flow [NAME...] [--threads N]
"""

import torch
from torch import nn

import torchkiln
from benchmarks.harness import median_seconds, parse_names


def _convolutions() -> nn.Module:
    return nn.Sequential(*(each for _ in range(3) for each in (nn.Conv2d(64, 64, 3, padding=1), nn.ReLU())))


class Branch(nn.Module):
    """Three convolutions, in either arm of an `if` on the data."""

    def __init__(self):
        super().__init__()
        self.bright, self.dark = _convolutions(), _convolutions()
        self.example = torch.randn(1, 64, 56, 56)

    def forward(self, x):
        return self.bright(x) if bool(x.mean() > 0) else self.dark(x)


class SmallSteps(nn.Module):
    """A `while` on the data, of 1,000 steps on 16 numbers."""

    def __init__(self):
        super().__init__()
        self.example = torch.zeros(16)

    def forward(self, x):
        while bool(x.sum() < 16_000):
            x = x + 1
        return x


class RowLoop(nn.Module):
    """A `for` over 1,000 rows, each a small layer of the row before, written into one tensor."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)
        self.example = torch.randn(1000, 64)

    def forward(self, x):
        rows = x.clone()
        for i in range(1, x.size(0)):
            rows[i] = torch.tanh(self.layer(rows[i - 1]) + x[i])
        return rows


class Masked(nn.Module):
    """Two layers on the half of 2,048 rows that a mask picks."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))
        self.example = torch.randn(2048, 256)

    def forward(self, x):
        return self.layers(x[x[:, 0] > 0])


MODELS = {"branch": Branch, "small_steps": SmallSteps, "rows": RowLoop, "masked": Masked}


def main() -> None:
    names = parse_names(__doc__, MODELS)
    print("| Model | Compiled (ms) | Eager's time over it |\n|---|--:|--:|")
    with torch.no_grad():
        for name in names:
            torch.manual_seed(0)
            model = MODELS[name]().eval()
            x = model.example
            compiled = torchkiln.compile(torch.jit.script(model), (x,))
            torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-4)
            ours, eager = median_seconds((compiled, model), (x,), 1.5)
            print(f"| {model.__doc__.rstrip('.')} | {ours * 1e3:.3g} | {eager / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
