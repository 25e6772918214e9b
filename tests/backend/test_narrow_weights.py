"""Narrow weights are packed narrow, tied embeddings included, and give what their wide values would."""

import pytest
import torch
from torch.export import Dim

from tests.backend.builds import Function, Lowered

ROWS, DEPTH, GROUP = 1024, 64, 32


def by_channel(levels, scales):
    return levels.float() * scales


def in_groups(levels, scales):
    return (((levels & 15).float() - 8).unflatten(-1, (-1, GROUP)) * scales.float()[..., None]).flatten(-2)


def forms():
    """For each: how its weights are widened, those weights, and the bits that one element should take."""
    torch.manual_seed(0)
    levels, wide = torch.randint(-128, 128, (ROWS, DEPTH), dtype=torch.int8), torch.randn(ROWS, DEPTH)
    return {
        "float16": (torch.Tensor.float, [wide.half()], 16),
        "bfloat16": (torch.Tensor.float, [wide.bfloat16()], 16),
        "int8": (by_channel, [levels, torch.rand(ROWS, 1)], 8 + 32 / DEPTH),
        "int4": (in_groups, [levels, torch.rand(ROWS, DEPTH // GROUP).half()], 4 + 16 / GROUP),
    }


@pytest.mark.parametrize(
    "target", [None, *(pytest.param(name, marks=pytest.mark.slow) for name in ("avx2", "portable"))]
)
@pytest.mark.parametrize("form", forms())
def test_a_tied_table_is_stored_once_and_narrow(form, target):
    widen, weights, bits = forms()[form]

    def tied(*arguments):
        *table, ids = arguments
        return widen(*(part[ids] for part in table)) @ widen(*table).t()

    ids = torch.randint(ROWS, (1, 21))
    lowered = Lowered(Function(tied, *weights), [ids], (({1: Dim.DYNAMIC},),))
    executable = lowered.build(target=target)
    assert executable.manifest.constant_bytes == pytest.approx(ROWS * DEPTH * bits / 8, rel=0.01)
    model = lowered.model(executable, 2)
    for length in (1, 2, 21):
        wanted = tied(*weights, ids[:, :length])
        torch.testing.assert_close(model(ids[:, :length]), wanted, rtol=0, atol=1e-5 * wanted.abs().max())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_model_keeps_its_weights_narrow(dtype):
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(32, 32, 3, padding=1), torch.nn.Flatten(), torch.nn.Linear(32 * 36, 32)
    model, x = torch.nn.Sequential(*layers).to(dtype), torch.randn(2, 32, 6, 6, dtype=dtype)
    lowered = Lowered(model, [x])
    executable = lowered.build()
    assert executable.manifest.constant_bytes < 1.1 * sum(weight.nbytes for weight in model.parameters())
    torch.testing.assert_close(lowered.model(executable, 1)(x), model(x), rtol=0, atol=torch.finfo(dtype).eps)


def test_nibbles_in_groups_that_fill_no_word_are_stored_as_bytes():
    def product(levels, scales, x):
        return x @ ((levels & 15).float().view(32, 5, 6) * scales).flatten(1).t()

    torch.manual_seed(0)
    weights, x = (torch.randint(256, (32, 30), dtype=torch.uint8), torch.rand(32, 5, 1)), torch.randn(9, 30)
    lowered = Lowered(Function(product, *weights), [x])
    executable = lowered.build()
    assert executable.manifest.constant_bytes == sum(weight.nbytes for weight in weights)
    torch.testing.assert_close(lowered.model(executable, 1)(x), product(*weights, x), rtol=1e-5, atol=1e-4)
