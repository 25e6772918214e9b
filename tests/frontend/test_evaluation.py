import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.frontend.interpreted import Interpreted
from tests.models import Fn
from torchkiln._errors import TorchKilnError
from torchkiln.frontend.program.evaluation import evaluate, leaves, random_operations


def in_float64(function, *args):
    return evaluate(Interpreted(Fn(function), args).program, args, float64=True)[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n, real: (x.to(real) + 1e-9) - x,
        lambda x, n, real: x.softmax(0, dtype=real),
        lambda x, n, real: torch.linspace(0, 1, 3, dtype=real) * x,
    ],
)
def test_casts_are_widened(function):
    x, n = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([1, 2, 3])
    result = in_float64(lambda x, n: function(x, n, torch.float32), x, n)
    assert torch.equal(result, function(x.double(), n, torch.float64))


def test_floats_made_from_integers_are_widened():
    n = torch.tensor([1, 2, 3])
    result = in_float64(lambda n: n / 7 + n.sqrt() + torch.full((3,), 0.1) + torch.where(n > 1, 0.1, 0.3), n)
    wide = n.double()
    assert torch.equal(result, wide / 7 + wide.sqrt() + 0.1 + wide.new_tensor([0.3, 0.1, 0.1]))


def test_a_branch_is_widened_too():
    def model(x):
        return torch.cond(x.sum() > 0, lambda t: t.float() / 3, lambda t: t * 2, (x,))

    assert in_float64(model, torch.ones(1)).item() == 1 / 3


def test_reading_bits_has_no_float64():
    with pytest.raises(TorchKilnError, match="cannot run in float64") as raised:
        in_float64(lambda x: x.view(torch.int32), torch.ones(2))
    assert raised.value.code == "no_float64"


@pytest.mark.parametrize(
    ("model", "is_random"),
    [
        (nn.Dropout().eval(), False),
        (nn.Dropout(0.0), False),
        (nn.Dropout(), True),
        (nn.RReLU().eval(), False),
        (nn.GRU(4, 4, 2, dropout=0.5).eval(), False),
        (Fn(lambda x: F.scaled_dot_product_attention(x, x, x)), False),
        (Fn(lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)), True),
        (Fn(lambda x: x + torch.rand_like(x)), True),
        (Fn(lambda x: x.clone().uniform_()), True),
    ],
)
def test_random_operations(model, is_random):
    assert bool(random_operations(Interpreted(model, (torch.ones(2, 3, 4),)).program)) == is_random


def test_leaves_drop_none_and_make_numbers_tensors():
    found = leaves({"a": (torch.ones(2), None), "b": [3, 0.1, True, "text"]})
    assert [(leaf.dtype, leaf.dim()) for leaf in found] == [
        (torch.float32, 1),
        (torch.int64, 0),
        (torch.float64, 0),
        (torch.bool, 0),
    ]
