"""What the optimisations make of common layers, and that none of them is needed for a right answer."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.backend.builds import Function, Lowered, assert_same
from tests.backend.layer_families import batch_norm
from torchkiln.backend.compiler import OPTIMISATIONS


def kinds(module, *inputs):
    lowered = Lowered(module, inputs)
    executable = lowered.build()
    with torch.no_grad():
        assert_same(lowered.run(executable, inputs), [module(*inputs)])
    return [kernel.kind for kernel in executable.kernels]


def test_a_layer_with_its_neighbours_is_one_kernel():
    def layer(weight, bias, x, residual):
        return nn.functional.gelu(nn.functional.linear(x, weight, bias)) + residual

    module = Function(layer, torch.randn(40, 24), torch.randn(40))
    assert kinds(module, torch.randn(3, 7, 24), torch.randn(3, 7, 40)) == ["contraction"]


def test_convolutions_need_no_transposes_or_padding_copies_between_them():
    layers = [nn.Conv2d(3, 8, 1), batch_norm(8), nn.ReLU(), nn.Conv2d(8, 8, 5, padding=2), batch_norm(8)]
    assert kinds(nn.Sequential(*layers), torch.randn(1, 3, 9, 9)) == ["contraction", "contraction"]


def test_a_rotary_embedding_is_written_straight_into_the_longer_cache():
    def step(cache, x, cos, sin):
        return torch.cat([cache, x * cos + torch.cat([-x[..., 16:], x[..., :16]], -1) * sin], 1)

    inputs = torch.randn(3, 900, 32), torch.randn(3, 2, 32), torch.randn(2, 32), torch.randn(2, 32)
    lowered = Lowered(Function(step), inputs)
    executable = lowered.build(disabled=["fuse-chunks"])
    assert_same(lowered.run(executable, inputs), [step(*inputs)])
    assert [kernel.kind for kernel in executable.kernels] == ["elementwise"] * 3


def test_a_long_contraction_is_added_up_in_parts():
    assert kinds(nn.Linear(8192, 24), torch.randn(64, 8192)) == ["contraction", "elementwise"]


@pytest.mark.parametrize("value", [float("inf"), float("nan"), 3e38])
def test_winograd_keeps_what_is_not_finite_in_its_place(value):
    module = nn.Conv2d(32, 32, 3, padding=1).requires_grad_(False)
    x = torch.randn(1, 32, 24, 24)
    lowered = Lowered(module, [x])
    executable = lowered.build()
    assert "winograd" in [kernel.kind for kernel in executable.kernels]
    instance = executable.bind(lowered.weights, 1)
    spoiled = x.clone()
    spoiled[0, 3, 5, 5:7] = value
    (got,), expected = instance(spoiled.numpy()), module(spoiled).numpy()
    np.testing.assert_array_equal(np.isnan(got), np.isnan(expected))
    np.testing.assert_array_equal(np.isinf(got), np.isinf(expected))
    assert_same([got[..., 8:, :]], [expected[..., 8:, :]])
    assert_same(instance(x.numpy()), [module(x)])


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(2, 5, 1), batch_norm(5), nn.ReLU(), nn.Conv2d(5, 3, 3, padding=1))
        self.head = nn.Linear(6, 7)

    def forward(self, x):
        return self.head(self.body(x)).softmax(-1)


def test_any_optimisation_can_be_left_out():
    module, x = Mixed().requires_grad_(False), torch.randn(1, 2, 5, 6)
    lowered = Lowered(module, [x])
    code = {}
    for disabled in ((), *((name,) for name in OPTIMISATIONS), OPTIMISATIONS):
        executable = lowered.build(disabled=disabled)
        assert set(OPTIMISATIONS) - set(lowered.steps) == set(disabled)
        assert_same(lowered.run(executable, [x]), [module(x)], f"without {disabled}:")
        code[disabled] = executable.ir("llvm")
    # The others find nothing in so small a model, and fusion makes up for share-borders.
    assert [name for name in OPTIMISATIONS if code[name,] != code[()]] == [
        "find-constants",
        "fuse-elementwise",
        "fuse-epilogues",
        "fold-scales",
        "pack-operands",
        "hoist-expressions",
        "fuse-chunks",
        "vectorise",
    ]


def test_trace_gives_the_values_that_kernels_store():
    module, x = Mixed().requires_grad_(False), torch.randn(1, 2, 5, 6)
    lowered = Lowered(module, [x])
    steps = lowered.build().bind(lowered.weights, 1).trace(x.numpy())
    stored = {node: value for _, values in steps for node, value in values.items()}
    assert_same([stored["relu"], stored["softmax"]], [module.body[:3](x), module(x)])


@pytest.mark.parametrize("pipeline", ["tuned", "reference"])
def test_a_long_sum_stays_accurate(pipeline):
    x = torch.full((3_000_000,), 0.1)
    lowered = Lowered(Function(torch.sum), [x])
    assert_same(lowered.run(lowered.build(pipeline), [x]), [x.double().sum().float()])
