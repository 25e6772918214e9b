"""Small seeded models for tests: `model, args = mlp()`, and `save(model, args, path, "export")`."""

import functools

import torch
from torch import nn

FORMATS = ("export", "torchscript", "fx")


class Fn(nn.Module):
    """A stateless module around a function."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def seeded(build):
    @functools.wraps(build)
    def build_seeded():
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model, args = build()
        return model.eval(), args

    return build_seeded


@seeded
def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)), (torch.randn(2, 8),)


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.norm = nn.BatchNorm2d(8)
        self.conv = nn.Conv2d(8, 8, 3, padding=1)
        self.pool = nn.MaxPool2d(2)
        self.head = nn.Linear(8, 5)
        self.norm.running_mean.normal_(0, 0.1)
        self.norm.running_var.uniform_(0.8, 1.2)

    def forward(self, image):
        x = self.pool(self.norm(self.stem(image)).relu())
        x = (x + self.conv(x)).relu()
        return self.head(x.mean((2, 3)))


@seeded
def convnet():
    return ConvNet(), (torch.randn(2, 3, 12, 12),)


class Transformer(nn.Module):
    """One encoder layer over token ids below 50, with a padding mask."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 16)
        self.qkv = nn.Linear(16, 48)
        self.out = nn.Linear(16, 16)
        self.norm = nn.LayerNorm(16)
        self.feed = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))

    def forward(self, ids, mask):
        x = self.embed(ids)
        heads = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        scores = heads[0] @ heads[1].transpose(-1, -2) / 8**0.5
        weights = scores.masked_fill(mask[:, None, None, :] == 0, -1e9).softmax(-1)
        x = self.norm(x + self.out((weights @ heads[2]).transpose(1, 2).flatten(2)))
        return x + self.feed(x)


@seeded
def transformer():
    return Transformer(), (torch.randint(0, 50, (1, 7)), torch.tensor([[1, 1, 1, 1, 1, 0, 0]]))


class TwoInputs(nn.Module):
    def forward(self, x, y):
        return {"sum": x + 2 * y, "parts": (x * y, None)}


@seeded
def two_inputs():
    return TwoInputs(), (torch.randn(2, 3), torch.randn(2, 3))


def save(model, args, path, form="export"):
    """Write `model` in one of FORMATS, and return the path."""
    if form == "export":
        torch.export.save(torch.export.export(model, args), path)
    elif form == "torchscript":
        torch.jit.save(torch.jit.trace(model, args, strict=False), path)
    else:
        torch.save(torch.fx.symbolic_trace(model), path)
    return path
