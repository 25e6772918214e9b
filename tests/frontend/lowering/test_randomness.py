import math

import pytest
import torch
import torch.nn.functional as F

import torchkiln
from tests.models import Fn

COUNT = 40_000
ONES = torch.ones(COUNT // 4, 4)
DISTRIBUTIONS = {  # a sample, its mean and its variance
    "uniform": (torch.rand_like, 1 / 2, 1 / 12),
    "normal": (torch.randn_like, 0, 1),
    "shifted_normal": (lambda x: torch.normal(x * 3, 2), 3, 4),
    "integers": (lambda x: torch.randint(-2, 4, x.shape), 1 / 2, 35 / 12),
    "bernoulli": (lambda x: torch.bernoulli(x * 0.2), 0.2, 0.16),
    "dropout": (lambda x: F.dropout(x, 0.25), 1, 1 / 3),
    "channel_dropout": (lambda x: F.dropout1d(x[..., None], 0.5), 1, 1),
    "multinomial": (lambda x: torch.multinomial(x[0].cumsum(0) - 1, COUNT, True), 7 / 3, 5 / 9),
    "multinomial_rows": (lambda x: torch.multinomial(x.cumsum(1).repeat(4, 1) - 1, 2)[:, 0], 7 / 3, 5 / 9),
    "permutations": (lambda x: torch.randperm(COUNT).diff() > 0, 1 / 2, 1 / 4),
    "independent_draws": (lambda x: torch.rand_like(x) - torch.rand_like(x), 0, 1 / 6),
}


@pytest.fixture(scope="module")
def compiled():
    return torchkiln.compile(
        Fn(lambda x: {name: draw(x) for name, (draw, *_) in DISTRIBUTIONS.items()}), (ONES,)
    )


def sample(compiled, seed):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return compiled(ONES), compiled(ONES)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_mean_and_variance(compiled, name):
    _, mean, variance = DISTRIBUTIONS[name]
    drawn = sample(compiled, 0)[0][name].double()
    assert drawn.mean().item() == pytest.approx(mean, abs=5 * math.sqrt(variance / COUNT))
    assert drawn.var().item() == pytest.approx(variance, rel=0.05)


def test_each_call_differs_and_a_seed_repeats_them(compiled):
    first, second = (each["uniform"] for each in sample(compiled, 1))
    assert (first != second).float().mean() > 0.99
    assert torch.equal(sample(compiled, 1)[0]["uniform"], first)
