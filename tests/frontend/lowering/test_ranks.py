"""Ties fall as in eager, on every path of the sorts and selections."""

import pytest
import torch

import torchkiln
from tests.frontend.lowering.against_eager import NAN, assert_same, randint, randn
from tests.models import Fn


def ranks(x, y):
    half = y.shape[1] // 2
    tops = x.topk(2, 0), y.topk(half, largest=False), x.topk(3, sorted=False)
    return *tops, x.kthvalue(3), x.median(1), x.nanmedian(1), y.mode(1)


def against_the_median_of_three(length):
    """Musser's sequence, on which each partition splits off two items, so that the heaps take over."""
    half = length // 2
    low = [i + 1 if i % 2 == 0 else half + i for i in range(half)]
    return torch.tensor(low + [2 * (i + 1) for i in range(half)])


@pytest.fixture(scope="module")
def compiled():
    x = randn(4, 30)
    return torchkiln.compile(Fn(ranks), (x, x.long()), dynamic_shapes=(({1: torch.export.Dim.AUTO},) * 2,))


@pytest.mark.parametrize("length", [4, 17, 100, 192, 1001])
@pytest.mark.parametrize("distinct", [1, 3, 40])
def test_ties(compiled, length, distinct):
    y = randint(0, distinct, 4, length)
    x = y.float()
    x[1, ::3], x[2] = NAN, NAN
    assert_same(compiled(x, y), ranks(x, y))


def test_rows_that_defeat_the_pivots(compiled):
    rising = torch.arange(2000)
    y = torch.stack([against_the_median_of_three(2000), rising.minimum(rising.flip(0)), rising, -rising]) // 2
    assert_same(compiled(y.float(), y), ranks(y.float(), y))
