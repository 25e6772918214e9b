"""Recurrent layers, packed sequences and embedding bags: loops whose length the code does not fix."""

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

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


class Tagger(nn.Module):
    def __init__(self, layer, is_sorted):
        super().__init__()
        self.layer, self.is_sorted = layer, is_sorted

    def forward(self, x, lengths):
        packed, state = self.layer(rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=self.is_sorted))
        padded, found = rnn.pad_packed_sequence(packed, batch_first=True, padding_value=-1.0)
        return padded, found, state, packed.data


@pytest.mark.parametrize(
    ("name", "form", "is_dynamic"),
    [("lstm", "module", True), ("gru", "script", True), ("rnn", "trace", False)],
)
def test_each_row_of_a_packed_sequence_runs_for_its_own_length(name, form, is_dynamic):
    torch.manual_seed(0)
    model = Tagger(LAYERS[name](), is_sorted=False).eval().requires_grad_(False)
    example = randn(3, 5, 11), torch.tensor([2, 5, 3])
    given = {
        "module": lambda m: m,
        "script": torch.jit.script,
        "trace": lambda m: torch.jit.trace(m, example),
    }
    shapes = {"x": [0, 1], "lengths": [0]} if is_dynamic else None
    compiled = torchkiln.compile(given[form](model), example, dynamic_shapes=shapes)
    calls = [(5, [2, 5, 3]), (5, [4, 1, 2]), (5, [1, 1, 1])]
    for steps, lengths in calls + [(9, [7, 9, 1, 2, 8]), (4, [3]), (1, [1, 1])] * is_dynamic:
        x = randn(len(lengths), steps, 11)
        for row, length in zip(x, lengths, strict=True):
            row[length:] = torch.nan
        torch.testing.assert_close(compiled(x, torch.tensor(lengths)), model(x, torch.tensor(lengths)))


class Resumed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.head = nn.LSTM(11, 6, bidirectional=True), nn.Linear(12, 2)

    def forward(self, x, lengths, hidden, cell):
        packed, (hidden, _) = self.layer(rnn.pack_padded_sequence(x, lengths.cpu()), (hidden, cell))
        return self.head(rnn.pad_packed_sequence(packed, total_length=6)[0]), hidden


@pytest.mark.parametrize("prepare", [lambda model: model, torch.jit.script])
def test_sorted_lengths_with_an_initial_state_and_a_total_length(prepare):
    model = Resumed().eval().requires_grad_(False)
    x, state = randn(8, 3, 11), randn(2, 2, 3, 6).unbind()
    compiled = torchkiln.compile(prepare(model), (x, torch.tensor([5, 3, 2]), *state))
    lengths = torch.tensor([6, 6, 1])
    torch.testing.assert_close(compiled(x, lengths, *state), model(x, lengths, *state))
    for lengths in ([2, 3, 1], [3, 2, 0], [9, 2, 1], [7, 2, 1]):
        with pytest.raises(torchkiln.TorchKilnError, match="check failed"):
            compiled(x, torch.tensor(lengths), *state)


class OfList(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.RNN(11, 4, nonlinearity="relu")

    def forward(self, first, second):
        packed, last = self.layer(rnn.pack_sequence([first, second], enforce_sorted=False))
        return rnn.pad_packed_sequence(packed)[0], last


def test_a_list_of_sequences_may_change_which_is_longest():
    model = OfList().eval().requires_grad_(False)
    compiled = torchkiln.compile(
        model, (randn(3, 11), randn(5, 11)), dynamic_shapes={"first": [0], "second": [0]}
    )
    for lengths in ((3, 5), (7, 2)):
        inputs = [randn(length, 11) for length in lengths]
        torch.testing.assert_close(compiled(*inputs), model(*inputs))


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
