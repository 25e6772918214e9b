"""One build, many sizes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import torchkiln
from tests.frontend.lowering.against_eager import assert_same, lowered, randint, randn
from tests.models import Fn, convnet
from torchkiln.backend.options import PIPELINES


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.classifier = convnet()[0]
        self.down = nn.Conv2d(3, 4, 3, 2, 1)
        self.grouped = nn.Conv2d(4, 4, 3, padding=1, groups=2)
        self.norm = nn.GroupNorm(2, 4)
        self.up = nn.ConvTranspose2d(4, 2, 3, 2, 1, 1)

    def forward(self, x):
        small = self.norm(self.grouped(self.down(x)))
        resized = F.interpolate(small, x.shape[2:], mode="bilinear"), F.interpolate(small, scale_factor=2)
        pooled = F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), F.adaptive_avg_pool2d(x, 3)
        return self.classifier(x), self.up(small), resized, pooled, F.pad(x, (1, 2, 0, 1), "reflect")


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(20, 8), nn.Embedding(64, 8)
        self.qkv, self.norm = nn.Linear(8, 24), nn.LayerNorm(8)

    def forward(self, ids):
        batch, length = ids.shape
        x = self.norm(self.tokens(ids) + self.places(torch.arange(length)))
        q, k, v = self.qkv(x).view(batch, length, 3, 2, 4).permute(2, 0, 3, 1, 4)
        x = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        shifted = torch.cat([x[:, 1:], x[:, :1]], 1)
        return x[:, -1] / length**0.5, shifted.flatten(0, 1), x.var(1), ids.cumsum(1), ids.sort(stable=True)


def test_batch_and_image_size():
    model = Images().eval()
    compiled = torchkiln.compile(model, (randn(2, 3, 12, 14),), dynamic_shapes={"x": [0, 2, 3]})
    for shape in (2, 3, 12, 14), (1, 3, 9, 17), (17, 3, 10, 7):
        with torch.no_grad():
            assert_same(compiled(randn(*shape)), model(randn(*shape)))


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_batch_and_length(pipeline):
    model = Sequences().eval()
    compiled = torchkiln.compile(
        model, (randint(0, 20, 2, 5),), dynamic_shapes={"ids": [0, 1]}, pipeline=pipeline
    )
    for shape in (2, 5), (1, 37), (3, 3):
        with torch.no_grad():
            assert_same(compiled(randint(0, 20, *shape)), model(randint(0, 20, *shape)))


def test_a_size_known_only_through_another():
    half = Dim("half", min=2, max=50)
    model = Fn(lambda x: x.view(-1, 2).sum(1))
    program = torch.export.export(model, (randn(8),), dynamic_shapes=(({0: 2 * half},),))
    assert_same(torchkiln.compile(program)(randn(14)), model(randn(14)))


@pytest.mark.parametrize("position", [1, -2])
def test_a_position_past_a_size_of_one_is_an_error(position):
    """Export takes every dynamic size to be at least 2, and leaves no guard here."""
    program = torch.export.export(
        Fn(lambda x: x[position]), (randn(4),), dynamic_shapes=(({0: Dim.DYNAMIC},),)
    )
    compiled = torchkiln.compile(program)
    assert compiled(randn(3)) == randn(3)[position]
    with pytest.raises(torchkiln.TorchKilnError, match="size"):
        compiled(randn(1))


def test_what_tosa_cannot_take_with_dynamic_sizes_goes_direct():
    axes = {"args_0": [0]}
    routes = lowered(lambda x, y: (x[:, 1:], y.tanh()), randn(4, 3), randn(3), dynamic_shapes=axes).routes
    assert routes == {"slice_2": "direct", "tanh": "tosa"}


def attend_to_each(query, cache):
    for keys, values in cache:
        query = F.scaled_dot_product_attention(query, keys, values)
    return query


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_sizes_that_must_be_equal_share_a_symbol_and_are_checked(pipeline):
    def call(*lengths):
        tensors = [randn(1, 2, length, 8) * (n + 1) for n, length in enumerate(lengths)]
        return randn(1, 2, 3, 8), [tensors[:2], tensors[2:]]

    model, axes = Fn(attend_to_each), ((None, [[{2: Dim.DYNAMIC}] * 2] * 2),)
    _, *cache = lowered(model, *call(5, 5, 5, 5), dynamic_shapes=axes).steps.arguments
    assert cache[0].shape == cache[1].shape != cache[2].shape == cache[3].shape
    compiled = torchkiln.compile(model, call(5, 5, 5, 5), dynamic_shapes=axes, pipeline=pipeline)
    assert_same(compiled(*call(4, 4, 9, 9)), model(*call(4, 4, 9, 9)))
    with pytest.raises(torchkiln.TorchKilnError, match="agree"):
        compiled(*call(4, 4, 9, 8))
