"""Dynamo's graphs are found in the cache before they are captured, and share their packed weights."""

import gc
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torchkiln
from torchkiln import _build
from torchkiln.backend.runtime import frame_code, sharing

X = torch.linspace(-2, 2, 24).view(4, 6)


@pytest.fixture(autouse=True)
def captures(monkeypatch, tmp_path):
    made, capture = [], _build.capture
    monkeypatch.setenv("TORCHKILN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(_build, "capture", lambda *a, **k: made.append(1) or capture(*a, **k))
    with torch.no_grad():
        yield made


def restarted(model, **settings):
    torch.compiler.reset()
    return torch.compile(model, backend="torchkiln", fullgraph=True, **settings)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 3)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        x[0] = 1
        return self.linear(x) * torch.tensor([1.0, -2.0, 3.0]) + self.calls, x.size(0) * 2, x.t()


def test_a_hit_takes_other_weights_and_sizes_and_still_writes_in_place(captures):
    restarted(Counting(), dynamic=True)(X.clone())
    captures.clear()
    ours, theirs = Counting(), Counting()
    theirs.load_state_dict(ours.state_dict())
    compiled = restarted(ours, dynamic=True)
    for rows in (7, 3):
        x = torch.randn(rows, 6)
        same = x.clone()
        assert_close(compiled(x), theirs(same))
        assert_close((x, ours.calls), (same, theirs.calls))
    assert not captures


def test_a_hit_draws_fresh_random_numbers(captures):
    first, second = (restarted(torch.rand_like)(X) for _ in range(2))
    assert len(captures) == 1
    assert not torch.equal(first, second)


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda x, value: x.new_ones(()) / (x.abs() * value), (0.0, -0.0)),
        (lambda x, value: x.long() + value, (1, 1.0)),
        (lambda x, value: x + torch.tensor([value] * 6), (1, 2)),
        (lambda x, value: F.gelu(x * 3, approximate=value), ("none", "tanh")),
        (lambda x, value: x[value], (slice(0, 2), slice(1, 3))),
        (lambda x, value: value(x), (torch.sin, torch.cos)),
    ],
)
def test_graphs_that_differ_in_one_argument_are_told_apart(function, values):
    for value in values:
        assert_close(restarted(function, dynamic=False)(X, value), function(X, value))


def test_the_default_dtype_and_autocast_are_in_the_key():
    def product(x):
        return x @ x.t(), torch.ones(2)

    assert_close(restarted(product)(X), product(X))
    with torch.autocast("cpu"):
        assert_close(restarted(product)(X), product(X))
    torch.set_default_dtype(torch.float64)
    try:
        assert_close(restarted(product)(X), product(X))
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_function_whose_body_is_not_in_the_graph_is_captured_each_time(captures):
    factors = [2]

    @torch.compiler.allow_in_graph
    def scale(x):
        return x * factors[-1]

    for factor in (2, 3):
        factors.append(factor)
        assert_close(restarted(lambda x: scale(x) + 1)(X), X * factor + 1)
    assert len(captures) == 2


def test_code_is_not_taken_for_sizes_that_it_refuses(captures):
    def pooled(x):
        return F.max_pool1d(x[None], 2)[..., :3].squeeze(2)

    for columns in (12, 4, 12, 4):
        x = torch.randn(5, columns)
        assert_close(restarted(pooled, dynamic=True)(x), pooled(x))
    assert len(captures) == 2


def test_a_hit_keeps_its_checks():
    table = nn.Embedding(5, 3)
    restarted(table)(torch.tensor([1, 2]))
    with pytest.raises(torchkiln.TorchKilnError, match="index 7"):
        restarted(table)(torch.tensor([1, 7]))


@pytest.mark.slow
def test_a_hit_in_a_new_process_imports_no_compiler():
    script = (
        "import sys, torch\n"
        "model = torch.nn.Linear(6, 3).requires_grad_(False)\n"
        "x = torch.randn(4, 6)\n"
        "torch.testing.assert_close(torch.compile(model, backend='torchkiln', dynamic=True)(x), model(x))\n"
        "print('torch_mlir' in sys.modules)"
    )
    runs = [subprocess.check_output([sys.executable, "-c", script], text=True).strip() for _ in range(2)]
    assert runs == ["True", "False"]


def test_graphs_of_one_model_share_packed_weights_until_those_change(monkeypatch):
    large = []

    def noting(block, cuts):
        pieces = sharing.shared_pieces(block, cuts)
        large.append([piece.ctypes.data for piece in pieces if piece.size >= 4 * 256 * 256])
        return pieces

    monkeypatch.setattr(frame_code, "shared_pieces", noting)
    model = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256))
    compiled = restarted(model, dynamic=True)
    inputs = torch.randn(5, 256), torch.randn(2, 3, 256), torch.randn(1, 256)
    for x in inputs:
        assert_close(compiled(x), model(x))
    assert len(large[0]) == 2
    assert large == [large[0]] * 3
    model[2].weight[100, 101] += 1
    for x in inputs:
        assert_close(compiled(x), model(x))
    assert large[3][0] == large[0][0]
    assert large[3][1] != large[0][1]


def test_pieces_are_shared_only_if_every_bit_is_equal_and_go_with_their_users():
    before = len(sharing._pieces)
    first, second = np.zeros((2, 1 << 20), np.uint8)
    first[:] = second[:] = np.random.default_rng(0).integers(0, 256, 1 << 20)
    second[-2] ^= 1
    one, other = (sharing.shared_pieces(block, [1 << 19]) for block in (first, second))
    assert other[0] is one[0]
    assert (np.concatenate(other) == second).all()
    del one, other
    gc.collect()
    assert len(sharing._pieces) <= before
