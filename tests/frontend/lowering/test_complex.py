import pytest
import torch
from torch import nn

import torchkiln
from tests.frontend.lowering.against_eager import INF, lowered, randn
from tests.models import Fn
from torchkiln.backend.options import PIPELINES


def complex_randn(*shape, dtype=torch.float32):
    return torch.view_as_complex(randn(*shape, 2, dtype=dtype))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=2e-5, equal_nan=True)


Z, W, X = complex_randn(3, 4), complex_randn(4), randn(3, 4)


def writes(z, x):
    z = z.clone()
    z.real.mul_(x)
    z.imag[0] = 5
    z.conj()[1].add_(1j)
    torch.view_as_real(z)[2, :, 0] += 1
    return z


CASES = {
    "arithmetic": lambda z, w, x: (z * w + x, 2j - z / w, x / z, x * 1j, z.add(w, alpha=2j), -z.conj()),
    "functions": lambda z, w, x: (z.exp(), z.log(), z.sqrt(), z**2, z**w, z.tanh(), z.sgn(), z.acos()),
    "polar": lambda z, w, x: (z.abs(), z.angle(), torch.polar(x.abs(), x), torch.complex(x, x[0])),
    "views": lambda z, w, x: (z.mH, z[1:, ::2].flatten(), z.view(torch.float32), w.expand(2, 4).roll(1, 1)),
    "joins": lambda z, w, x: (torch.cat([z, x]), torch.where(x > 0, z, 1j), z[x > 0], z[:, [3, 0]]),
    "factories": lambda z, w, x: (torch.ones_like(z), z.new_full([2], 2 - 1j), torch.eye(2, dtype=z.dtype)),
    "reductions": lambda z, w, x: (z.sum(0), z.mean(), z.prod(1), z.var(0), z.norm(), z.cumsum(1)),
    "products": lambda z, w, x: (z @ w, torch.einsum("ij,kj->ik", z, z.conj()), torch.vdot(w, w)),
    "systems": lambda z, w, x: (torch.linalg.solve(z[:, :3], z), torch.linalg.inv(z[:, 1:])),
    "casts": lambda z, w, x: (z.to(torch.complex128), x.cfloat(), z.bool(), z == w, x != 1j),
    "writes": lambda z, w, x: writes(z, x),
}


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_matches_eager(pipeline):
    model = Fn(lambda *inputs: {name: case(*inputs) for name, case in CASES.items()})
    assert_close(torchkiln.compile(model, (Z, W, X), pipeline=pipeline)(Z, W, X), model(Z, W, X))


def test_extreme_values_and_branch_cuts():
    parts = [[-4, 0.0], [-4, -0.0], [0, 0], [1e30, -1e30], [1e-30, 1e-30], [INF, 1]]
    z = torch.view_as_complex(torch.tensor(parts))
    model = Fn(lambda z: tuple(map(torch.view_as_real, (z.sqrt(), z.log(), z[3:5] / z[3:5], z.abs() + 0j))))
    assert_close(torchkiln.compile(model, (z,))(z), model(z))


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("turns", torch.polar(torch.ones(16, 10), randn(16, 10)))
        self.mix = nn.Parameter(complex_randn(10, 3), requires_grad=False)

    def forward(self, x):
        turned = torch.view_as_complex(x.unflatten(-1, (-1, 2))) * self.turns[: x.shape[0]]
        return torch.view_as_real(turned).flatten(-2), turned @ self.mix


@pytest.mark.parametrize("form", ["module", "export", "script"])
def test_weights_and_dynamic_sizes(form):
    model, x, shapes = Rotary(), randn(5, 20), ({0: torch.export.Dim("rows", max=15)},)
    given = {
        "module": lambda: model,
        "export": lambda: torch.export.export(model, (x,), dynamic_shapes=shapes),
        "script": lambda: torch.jit.script(model),
    }[form]()
    compiled = torchkiln.compile(given, (x,), dynamic_shapes=None if form == "export" else shapes)
    for rows in (5, 11):
        assert_close(compiled(randn(rows, 20)), model(randn(rows, 20)))


def test_inputs_may_be_lazily_conjugated_or_changed_in_place():
    model = Fn(lambda z, w: w.mul_(z).sum())
    z, w = (complex_randn(n, dtype=torch.float64)[:5] for n in (5, 6))
    compiled = torchkiln.compile(model, (z, w.clone()))
    ours, eagers = w.clone().conj(), w.clone().conj()
    assert_close(compiled(z.conj(), ours), model(z.conj(), eagers))
    assert_close(ours, eagers)


def test_branches_carry_complex_values():
    model = Fn(lambda z: torch.cond(z.real.sum() > 0, lambda t: t * 1j, lambda t: t.exp(), (z,)).abs() * z)
    compiled = torchkiln.compile(model, (Z,))
    for z in (Z, -Z):
        assert_close(compiled(z), model(z))


def test_a_build_that_falls_back_takes_and_gives_complex_values():
    model = Fn(lambda z, x: torch.linalg.qr(z).R * x.exp())
    assert_close(torchkiln.compile(model, (Z, X), fallback=True)(Z, X), model(Z, X))


def test_any_other_operation_is_refused_by_name():
    with pytest.raises(torchkiln.TorchKilnError, match=r"linalg_qr.*test_complex\.py.*on complex values"):
        lowered(lambda z: torch.linalg.qr(z).R, Z)
