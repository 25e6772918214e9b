"""Seeded programs that write through views, called several times on inputs of other strides and sizes."""

import copy
import random

import torch
from torch import nn

import torchkiln
from torchkiln import TorchKilnError


def _views(rng, x):
    first, second = rng.randrange(x.dim()), rng.randrange(x.dim())
    start, step = rng.choice([0, 1, -2]), rng.choice([1, 1, 2])
    return [
        lambda x: x.transpose(first, second),
        lambda x: x.movedim(first, second),
        lambda x: x[(slice(None),) * first + (slice(start, None, step),)],
        lambda x: x[(slice(None),) * first + (slice(None, -1),)],
        lambda x: x.select(first, start),
        lambda x: x.narrow(first, 1, 1),
        lambda x: x.unsqueeze(first),
        lambda x: x[:, None].squeeze(1),
        lambda x: x.diagonal(step - 1, first, second),
        lambda x: x.unfold(first, step, step + abs(start)),
        lambda x: x.expand(2, *x.shape)[start],
        lambda x: x.chunk(2, -1)[-1],
        lambda x: x.split([1, x.size(-1) - 1], -1)[step - 1],
        lambda x: x.unbind(-1)[start],
        lambda x: x.tensor_split(2, -1)[0],
        lambda x: x.unflatten(-1, (2, -1)),
        lambda x: x.mT,
        lambda x: x.detach(),
        lambda x: x.data,
        # A view or a copy, by the strides.
        lambda x: x.contiguous(),
        lambda x: x.reshape(-1),
        lambda x: x.flatten(first),
        lambda x: x.ravel(),
        lambda x: x.to(torch.float32),
        # A copy, in its operand's layout.
        lambda x: x + 1,
        lambda x: x.clone(),
        lambda x: x.flip(first),
    ]


def _writes(rng):
    number = rng.randint(2, 5)

    def assign(x):
        x[..., :1] = number

    return [
        lambda x: x.add_(number),
        lambda x: x.neg_(),
        lambda x: x.fill_(number),
        lambda x: x.clamp_(-number, number),
        lambda x: x.copy_(x * 2),
        lambda x: x.masked_fill_(x > 0, number),
        lambda x: x.cumsum_(-1),
        lambda x: torch.sub(x * 2, number, out=x),
        assign,
    ]


class Writes(nn.Module):
    """Each step takes one of the tensors so far. The first two are the input and a buffer."""

    def __init__(self, rng, example):
        super().__init__()
        self.register_buffer("kept", torch.arange(24.0).view(4, 6))
        self.steps, tensors = [], [example.clone(), self.kept.clone()]
        while len(self.steps) < 8:
            source = rng.choice([*range(len(tensors)), *[len(tensors) - 1] * len(tensors), 0])
            is_write = len(self.steps) in (3, 6) or rng.random() < 0.15
            step = rng.choice(_writes(rng) if is_write else _views(rng, tensors[source]))
            try:
                result = step(tensors[source])
            except (RuntimeError, IndexError):
                continue
            if is_write or (0 < result.dim() < 5 and result.numel()):
                self.steps.append((source, step, is_write))
                tensors += [] if is_write else [result]

    def forward(self, x):
        tensors = [x, self.kept]
        for source, step, is_write in self.steps:
            result = step(tensors[source])
            tensors += [] if is_write else [result]
        return [tensor * 1 for tensor in tensors]


def _input(seed, rows, layout):
    values = torch.randint(-9, 10, (rows, 4, 6), generator=torch.Generator().manual_seed(seed)).float()
    if layout == "gaps":
        return values.repeat(1, 1, 2)[..., ::2].copy_(values)
    return values.permute(2, 0, 1).contiguous().permute(1, 2, 0) if layout == "permuted" else values


def check(seed, compile=torchkiln.compile):
    """Raises if a result, the input afterwards or the buffer is not eager's. Gives the refusals."""
    rng = random.Random(seed)
    is_dynamic, layouts = seed % 2, ["dense", "permuted", "gaps"]
    first = 5, rng.choice(layouts)
    model = Writes(rng, _input(seed, *first))
    eager, refusals = copy.deepcopy(model), []
    compiled = compile(model, (_input(seed, *first),), dynamic_shapes=([0],) if is_dynamic else None)
    others = [(rows if is_dynamic else 5, rng.choice(layouts)) for rows in rng.sample([0, 1, 2, 3, 6], 3)]
    for number, call in enumerate([first, *others]):
        ours, theirs, before = _input(seed + number, *call), _input(seed + number, *call), eager.kept.clone()
        try:
            expected = eager(theirs)
            actual = compiled(ours)
        except (RuntimeError, IndexError, TorchKilnError) as error:
            eager.kept.copy_(before)
            refusals += [error.message] if isinstance(error, TorchKilnError) else []
        else:
            torch.testing.assert_close((actual, ours), (expected, theirs), rtol=0, atol=0)
    return refusals
