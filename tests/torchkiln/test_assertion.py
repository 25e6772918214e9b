"""`torchkiln.assert_parity`."""

import pytest
import torch
from torch import nn

import torchkiln
from tests.models import Fn
from tests.torchkiln.planted_faults import wrong_lowering


class Gate(nn.Module):
    def forward(self, x):
        return torch.tanh(x)


MODEL = nn.Sequential(nn.ReLU(), Gate(), nn.Sigmoid())
INPUTS = (torch.linspace(-1, 2, 12),)


def test_a_pass_gives_the_report():
    assert torchkiln.assert_parity(MODEL, INPUTS).parity.verdict == "pass"


def test_a_failure_names_the_operation_its_module_and_its_line():
    with wrong_lowering("1"), pytest.raises(AssertionError) as raised:
        torchkiln.assert_parity(MODEL, INPUTS)
    first_line, details = str(raised.value).split("\n", 1)
    assert "aten.tanh.default in 1" in first_line
    assert f"{__file__}:14: return torch.tanh(x)" in details
    assert isinstance(raised.value, torchkiln.TorchKilnError)
    assert [str(entry.path) for entry in raised.traceback.filter(raised)] == [__file__]


def test_an_inconclusive_verdict_is_no_pass():
    with pytest.raises(AssertionError, match="inconclusive"):
        torchkiln.assert_parity(Fn(lambda x: x + torch.rand_like(x)), INPUTS)
