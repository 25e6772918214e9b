"""What eager raises on at run time, compiled code raises on too, and stays usable."""

import pytest
import torch
import torch.nn.functional as F

import torchkiln
from tests.frontend.lowering.against_eager import assert_same, randn
from tests.models import Fn
from torchkiln.backend.options import PIPELINES

TABLE = randn(7, 3)
CHECKED = {
    "embedding": lambda table, ids: F.embedding(ids, table),
    "index": lambda table, ids: table[ids],
    "index_select": lambda table, ids: table.index_select(0, ids),
    "gather": lambda table, ids: table.gather(0, ids[:, None]),
    "scatter": lambda table, ids: table.scatter(0, ids[:, None], 1.0),
    "index_put": lambda table, ids: table.index_put((ids,), table[0]),
    "index_fill": lambda table, ids: table.index_fill(0, ids, 1.0),
    "nll_loss": lambda table, ids: F.nll_loss(table.T[:2], ids),
    "multilabel": lambda table, ids: F.multilabel_margin_loss(table[:, 0], F.pad(ids, (0, 5), value=-1)),
    "max_unpool": lambda table, ids: F.max_unpool1d(table[:2, :2], ids.expand(2, 2), 3, output_size=[7]),
    "one_hot": lambda _, ids: F.one_hot(ids, 7),
    "quotient": lambda _, ids: 12 // ids,
    "remainder": lambda _, ids: 12 % ids,
}
GOOD = torch.tensor([1, 6])
model = Fn(lambda table, *ids: [use(table, own) for use, own in zip(CHECKED.values(), ids, strict=True)])


def inputs(name=None, bad=0):
    return TABLE, *(torch.tensor([1, bad]) if each == name else GOOD.clone() for each in CHECKED)


@pytest.fixture(scope="module", params=PIPELINES)
def compiled(request):
    return torchkiln.compile(model, inputs(), pipeline=request.param)


@pytest.mark.parametrize("bad", [7, -8, 2**32 + 1])
@pytest.mark.parametrize("name", list(CHECKED)[:-2])
def test_an_index_out_of_range_is_named(compiled, name, bad):
    with pytest.raises(torchkiln.TorchKilnError, match=f"index {bad} is out of range for size 7"):
        compiled(*inputs(name, bad))
    assert_same(compiled(*inputs()), model(*inputs()))


def test_a_negative_index_counts_from_the_end_only_where_eager_allows(compiled):
    for name in ("index", "index_fill"):
        assert_same(compiled(*inputs(name, -7)), model(*inputs(name, -7)))
    with pytest.raises(torchkiln.TorchKilnError, match="index -1 is out of range"):
        compiled(*inputs("embedding", -1))


@pytest.mark.parametrize("name", ["quotient", "remainder"])
def test_integer_division_by_zero(compiled, name):
    with pytest.raises(torchkiln.TorchKilnError, match="division by zero: 12 is divided by 0"):
        compiled(*inputs(name, 0))


def test_the_lowest_integer_over_minus_one_does_not_trap():
    lowest, divisor = torch.tensor([-(2**63)]), torch.tensor([-1])
    quotient, rest = torchkiln.compile(Fn(lambda n, d: (n // d, n % d)), (lowest, divisor))(lowest, divisor)
    assert (quotient.item(), rest.item()) == (-(2**63), 0)
