"""Recurrent layers and embedding bags: loops whose length the code does not fix."""

import pytest
import torch
from torch import nn

import torchkiln
from tests.frontend.lowering.against_eager import randint, randn

LAYERS = {
    "lstm": lambda: nn.LSTM(11, 40, 2, bidirectional=True, proj_size=9),
    "gru": lambda: nn.GRU(11, 70, batch_first=True),
    "rnn": lambda: nn.RNN(11, 3, bias=False),
}


@pytest.mark.parametrize(("name", "pipeline"), [*((name, "tuned") for name in LAYERS), ("gru", "reference")])
def test_one_build_of_a_recurrent_layer_serves_any_length(name, pipeline):
    torch.manual_seed(0)
    layer = LAYERS[name]().eval().requires_grad_(False)
    options = {"dynamic_shapes": {"input": [0, 1]}, "threads": 2, "pipeline": pipeline}
    compiled = torchkiln.compile(layer, (randn(5, 3, 11),), **options)
    for shape in ((5, 3), (1, 1), (38, 2), (2, 17)):
        torch.testing.assert_close(compiled(randn(*shape, 11)), layer(randn(*shape, 11)))


def test_a_long_sequence_is_one_tuned_loop():
    report = torchkiln.compare(nn.LSTM(8, 16).eval(), (randn(500, 2, 8),), timing_budget_s=0)
    assert report.parity.verdict == "pass"
    assert report.lowering.kernels < 12
    assert report.lowering.plain_loops == 0


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        settings = [
            {"mode": mode, "padding_idx": pad} for mode in ("sum", "mean", "max") for pad in (None, 3)
        ]
        self.tables = nn.ModuleList(nn.EmbeddingBag(9, 70, **each) for each in settings)

    def forward(self, ids, offsets, weights):
        return [table(ids, offsets) for table in self.tables], self.tables[0](ids, offsets, weights)


@pytest.fixture(scope="module")
def bags():
    model = Bags().requires_grad_(False)
    example = randint(0, 9, 12), torch.tensor([0, 4, 7]), randn(12)
    return model, torchkiln.compile(
        model, example, dynamic_shapes={"ids": [0], "offsets": [0], "weights": [0]}
    )


@pytest.mark.parametrize("offsets", [[0, 4, 7], [0, 0, 1, 30, 30], [0, 29]])
def test_bags_may_be_of_any_size(bags, offsets):
    model, compiled = bags
    inputs = randint(0, 9, 30), torch.tensor(offsets), randn(30)
    torch.testing.assert_close(compiled(*inputs), model(*inputs))


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 5, 2], "5 comes before 2"),
        ([0, 2, 99], "offset 99 is out of range for size 8"),
        ([1, 2], "start at 0"),
    ],
)
def test_bad_offsets_are_named(bags, offsets, message):
    with pytest.raises(torchkiln.TorchKilnError, match=message):
        bags[1](randint(0, 9, 8), torch.tensor(offsets), randn(8))
