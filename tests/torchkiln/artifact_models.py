"""Models for artifacts. `Everything`, in `version_N.kiln`, has one of everything that they store."""

import collections

import torch
from torch import nn

Pair = collections.namedtuple("Pair", "chosen positive")


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.arange(20.0).view(5, 4) / 8 - 1)
        self.weight = nn.Parameter(torch.arange(12.0).view(3, 4) / 4 - 1)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, batch, counter, *, scale):
        self.calls += 1
        counter += 1
        y = nn.functional.linear(self.table[batch["ids"]] + batch["extra"][0], self.weight) * scale
        chosen = torch.cond(y.sum() > 0, lambda y: y + 1, lambda y: -y, (y,))
        return {"pair": Pair(chosen, y[y > 0]), "rest": [self.calls + 0, y.size(0), None, counter]}


def call(ids, shift=0.0):
    ids = torch.tensor(ids)
    batch = {"ids": ids, "extra": (torch.full((len(ids), 4), shift),)}
    return (batch, torch.zeros(2, dtype=torch.uint8)), {"scale": 0.5}


DYNAMIC = {"batch": [0]}
WORDS, WIDTH = 8203, 128


class Tied(nn.Module):
    """The table is also the head, and one layer is used twice."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.table.weight
        self.layer = nn.Sequential(nn.Linear(WIDTH, 2048), nn.Tanh(), nn.Linear(2048, WIDTH))
        self.to(dtype).requires_grad_(False)

    def forward(self, ids):
        rows = self.table(ids)
        return rows, self.head(self.layer(self.layer(rows)))
