import pytest
import torch
from torch import linalg

import torchkiln
from tests.frontend.lowering.against_eager import NAN, assert_same, outcome_of, randn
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
    "least_squares": (
        lambda a, b: [tuple(linalg.lstsq(a, b, driver=driver)) for driver in (None, "gels", "gelsd")],
        TALL,
        randn(2, 5, 2).double(),
    ),
    "least_squares_of_low_rank": (
        lambda a, b: [linalg.lstsq(x, b[: len(x)], driver="gelsd")[:3] for x in (a, a.T)],
        TALL[0, :, [0, 1, 0]],
        randn(5).double(),
    ),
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


def assert_orthonormal(columns):
    product = columns.mT @ columns
    torch.testing.assert_close(product, torch.eye(product.shape[-1], dtype=product.dtype).expand_as(product))


@pytest.mark.parametrize("full", [True, False])
def test_svd_is_valid_at_any_shape_and_rank(full):
    sizes = {1: torch.export.Dim.AUTO, 2: torch.export.Dim.AUTO}
    model = Fn(lambda x, wide: (tuple(linalg.svd(x, full)), tuple(linalg.svd(wide, full))))
    wide = TALL.mT.float()
    compiled = torchkiln.compile(model, (TALL, wide), dynamic_shapes=((sizes, None),))
    for given in (TALL, TALL.mT, TALL[..., :1] @ TALL[:, :1], TALL * 0):
        for x, (u, values, vh) in zip((given, wide), compiled(given, wide), strict=True):
            assert (u.shape, vh.shape) == tuple(part.shape for part in linalg.svd(x, full)[::2])
            torch.testing.assert_close(values, linalg.svdvals(x))
            torch.testing.assert_close(u[..., :3] * values[:, None] @ vh[:, :3], x)
            assert_orthonormal(u)
            assert_orthonormal(vh.mT)


def test_eigh_is_valid_with_repeated_values():
    compiled = torchkiln.compile(Fn(lambda x: tuple(linalg.eigh(x))), (POSITIVE,))
    for x in (POSITIVE, torch.ones_like(POSITIVE), SQUARE + SQUARE.mT):
        values, vectors = compiled(x.tril())
        torch.testing.assert_close(values, linalg.eigvalsh(x))
        torch.testing.assert_close(x @ vectors, vectors * values[:, None])
        assert_orthonormal(vectors)


def test_parity_allows_for_the_signs_of_vectors():
    model = Fn(lambda x, a: (*linalg.svd(x), *linalg.eigh(a)))
    torchkiln.assert_parity(model, (TALL.float(), POSITIVE.float()))
