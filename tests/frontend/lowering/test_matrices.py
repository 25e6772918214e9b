import pytest
import torch
from torch import linalg

import torchkiln
from tests.frontend.lowering.against_eager import NAN, assert_same, lowered, outcome_of, randn
from tests.models import Fn

TALL = randn(2, 5, 3, dtype=torch.float64)
SQUARE = randn(2, 4, 4, dtype=torch.float64)
POSITIVE = SQUARE @ SQUARE.mT + torch.eye(4)

CASES = {
    "lu": (lambda x: (linalg.lu(x), linalg.lu_factor(x.mT)), TALL),
    "determinants": (lambda x: (x.det(), x[0].slogdet()), SQUARE),
    "solutions": (lambda a, b: (a.inverse(), linalg.solve(a, b, left=False)), SQUARE, randn(3, 4).double()),
    "cholesky": (lambda a: linalg.cholesky(a, upper=True), POSITIVE),
    "qr": (lambda x: linalg.qr(x, "complete"), TALL),
    "spectra": (lambda x, a: (linalg.svdvals(x), linalg.pinv(x.mT), linalg.eigvalsh(a)), TALL, SQUARE),
    "exponential": (linalg.matrix_exp, SQUARE * 3),
}
outcome = outcome_of(CASES)


@pytest.mark.parametrize("name", CASES)
def test_matches_eager(outcome, name):
    outcome.check(name)


def test_a_matrix_that_eager_rejects_is_an_error_at_any_size():
    model = Fn(lambda a, b, c: (linalg.inv(a), linalg.cholesky(b), linalg.svdvals(c)))
    sizes = {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
    compiled = torchkiln.compile(model, (POSITIVE[0],) * 3, dynamic_shapes=((sizes,) * 3,))
    good = POSITIVE[1, :3, :3]
    assert_same(compiled(good, good, good), model(good, good, good))
    for inputs, said in [
        ((torch.ones_like(good), good, good), "singular: its pivot 2 is zero"),
        ((good, -good, good), "not positive definite: its leading minor of order 1"),
        ((good, good, good * NAN), "NaN"),
    ]:
        with pytest.raises(torchkiln.TorchKilnError, match=said):
            compiled(*inputs)


@pytest.mark.parametrize("function", [linalg.svd, linalg.eigh])
def test_vectors_with_arbitrary_signs_are_refused(function):
    with pytest.raises(torchkiln.TorchKilnError, match="signs of its vectors"):
        lowered(function, SQUARE)
