"""Sizes, positions and numbers that are read from tensors."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchkiln
from tests.frontend.followed import LENGTHS, ROWS, SIGNS, X, assert_follows
from tests.frontend.interpreted import Interpreted
from tests.models import Fn
from torchkiln import TorchKilnError
from torchkiln.backend.options import PIPELINES


def masks(x):
    kept, changed = x[x > 0], x.clone()
    changed[x > 0] = kept.sqrt()
    rows = x[x[:, 0] > 0]
    return changed, kept.softmax(0), kept[:2], rows @ x.t(), torch.where(x > 0), x[0].masked_select(x > 0)


def counts(ids):
    distinct = ids.unique(return_inverse=True, return_counts=True)
    runs = ids.unique_consecutive(return_counts=True)
    return distinct, runs, ids.repeat_interleave(ids), ids.bincount(), F.one_hot(ids)


def numbers(x, count):
    n = count.item()
    return x[:n], x[1:n:2], x[n:], x * x.sum().item(), n + 1, (x.sum() > 0).item()


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_masks_select_any_number_of_elements(pipeline):
    assert_follows(torchkiln.compile(Fn(masks), (X,), dynamic_shapes=ROWS, pipeline=pipeline), masks, LENGTHS)


def test_counts_give_sizes():
    ids = torch.tensor([3, 1, 3, 0, 1, 1])
    compiled = torchkiln.compile(Fn(counts), (ids,))
    assert_follows(compiled, counts, [ids, ids * 0, ids.flip(0) + 2])
    with pytest.raises(TorchKilnError, match="negative"):
        compiled(-ids)


def test_a_number_from_a_tensor_bounds_a_slice():
    calls = [(X, torch.tensor(n)) for n in (2, 0, 9, -1, -9)]
    assert_follows(torchkiln.compile(Fn(numbers), calls[0]), numbers, calls)


def checked(x, given):
    row, size, divisor, first, second, most = given.tolist()
    torch._check(most <= 3)
    selected = x[x > 1]
    parts = x.split([first, second])
    return x[row], torch.zeros(size), 7 // divisor, parts, selected.max(), x[:, 0][x[:, 0] > 0] + x[0]


@pytest.fixture(scope="module")
def compiled_checks():
    return torchkiln.compile(Fn(checked), (X, torch.tensor([0, 1, 1, 1, 3, 0])))


@pytest.mark.parametrize(
    ("x", "given", "message"),
    [
        (X, [4, 1, 1, 1, 3, 0], "index 4 is out of range for size 4"),
        (X, [0, -2, 1, 1, 3, 0], "-2"),
        (X, [0, 1, 0, 1, 3, 0], "division of 7 by zero"),
        (X, [0, 1, 1, 2, 3, 0], "5 against 4"),
        (X, [0, 1, 1, 1, 3, 8], "8 against 3"),
        (X / 2, [0, 1, 1, 1, 3, 0], "max needs at least one element"),
        (X.abs(), [0, 1, 1, 1, 3, 0], r"4 .* 3"),
    ],
)
def test_what_eager_raises_on_is_an_error(compiled_checks, x, given, message):
    with pytest.raises(TorchKilnError, match=message):
        compiled_checks(x, torch.tensor(given))
    assert_follows(compiled_checks, checked, [(X, torch.tensor([-4, 0, -2, 4, 0, 3]))])


def test_a_squeeze_that_would_change_the_rank_is_an_error():
    compiled = torchkiln.compile(Fn(lambda x: x.nonzero().squeeze()), (X[0],))
    assert compiled(X[0]).tolist() == [0, 1, 2]
    with pytest.raises(TorchKilnError, match="squeeze would drop an axis"):
        compiled(torch.eye(3)[0])


class Selects(nn.Module):
    def forward(self, x):
        mask = x[:, 0] > 0
        return x[mask], torch.arange(mask.sum()), x[mask.sum() - 1], x[: mask.sum()]


@pytest.mark.parametrize(
    "convert", [torch.jit.script, torch.fx.symbolic_trace, lambda model: torch.jit.trace(model, X)]
)
def test_every_form_keeps_such_sizes(convert):
    assert_follows(Interpreted(convert(Selects()), (X,)), Selects(), SIGNS)
