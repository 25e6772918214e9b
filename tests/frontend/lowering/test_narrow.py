"""The private operations on levels, against float64 arithmetic on the numbers that they stand for."""

import pytest
import torch
from torch.nn import functional as F

from tests.frontend.lowering.against_eager import assert_same, outcome_of, randint, randn
from torchkiln.frontend.program import narrow

UNSIGNED, SIGNED = randint(0, 256, 5, 64, dtype=torch.uint8), randint(-128, 128, 5, 64, dtype=torch.int8)
IMAGE = randint(0, 256, 2, 6, 7, 7, dtype=torch.uint8)
MATRIX, FILTERS = (
    randint(-128, 128, 4, 64, dtype=torch.int8),
    randint(-128, 128, 4, 3, 3, 3, dtype=torch.int8),
)
NIBBLES = randint(-8, 8, 4, 64, dtype=torch.int8)
SCALE, CHANNELS, ROWS, GROUPS, BIAS = (
    torch.tensor(0.02),
    randn(4).abs(),
    randn(5, 1).abs(),
    randn(4, 2),
    randn(4),
)
GEOMETRY = [2, 1], [1, 2], [1, 2], 2


def linear(x, scale, zero):
    case = narrow.integer_linear, x, scale, zero, MATRIX, CHANNELS, BIAS
    return case, F.linear((x.double() - zero) * scale, MATRIX.double() * CHANNELS[:, None], BIAS.double())


def convolution(x, zero, is_fixed):
    def run(x, scale, given, *rest):
        return narrow.integer_convolution(x, scale, None if is_fixed else given, zero, *rest, *GEOMETRY)

    weight = FILTERS.double() * CHANNELS.view(-1, 1, 1, 1)
    exact = F.conv2d((x.double() - zero) * SCALE, weight, BIAS.double(), *GEOMETRY)
    return (run, x, SCALE, torch.tensor(zero), FILTERS, CHANNELS, BIAS), exact


def weight_only(levels, scale, zero, bits):
    def run(x, levels, scale, *zero):
        return narrow.weight_only_linear(x, levels, scale, zero[0] if zero else None, bits, None)

    size, x = 64 // scale.shape[1], randn(5, 64)
    centred = levels.double() - (0 if zero is None else zero.repeat_interleave(size, 1))
    exact = F.linear(x.double(), centred * scale.repeat_interleave(size, 1))
    return (run, x, levels, scale, *([] if zero is None else [zero])), exact


TABLE = {
    "unsigned": linear(UNSIGNED, SCALE, torch.tensor(7)),
    "signed_rows": linear(SIGNED, ROWS, randint(-9, 9, 5, 1)),
    "no_zero": convolution(IMAGE, 0, True),
    "fixed_zero": convolution(IMAGE, 200, True),
    "signed_image": convolution(IMAGE.to(torch.int8), -3, True),
    "computed_zero": convolution(IMAGE, 200, False),
    "channels": weight_only(MATRIX, CHANNELS[:, None], None, 8),
    "groups": weight_only(MATRIX, GROUPS, randint(-5, 5, 4, 2, dtype=torch.int8), 8),
    "nibbles": weight_only(NIBBLES, GROUPS.bfloat16(), None, 4),
}
outcome = outcome_of({name: case for name, (case, _) in TABLE.items()})


@pytest.mark.parametrize("name", TABLE)
def test_an_operation_on_levels(outcome, name):
    assert_same(outcome.expected[name], TABLE[name][1].float())
    assert_same(outcome.actual[name], TABLE[name][1].float())
