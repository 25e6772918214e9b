"""A model whose last layer cannot take a lower precision, and a dataset for it."""

import numpy as np
import torch
from torch import nn

from tests import models


class Sensitive(nn.Module):
    """Its result is a small difference of two large products, which rounding either would swamp."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(256, 768), nn.GELU(), nn.Linear(768, 256))
        self.head = nn.Linear(256, 16)
        with torch.no_grad():
            self.head.weight[8:] = self.head.weight[:8] + 1e-3 * torch.randn(8, 256)
            self.head.bias.zero_()

    def forward(self, x):
        first, second = self.head(self.body(x)).chunk(2, -1)
        return first - second


def saved(folder):
    """The paths of the model and of its dataset."""
    torch.manual_seed(0)
    model = models.save(Sensitive().eval(), (torch.randn(32, 256),), folder / "sensitive.pt2")
    np.savez(folder / "dataset.npz", x=torch.randn(12, 32, 256).numpy())
    return model, folder / "dataset.npz"
