"""`torch.cond`, `while_loop`, `map` and `scan`, and the tools that look at such a model."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch.export import Dim

import torchkiln
from tests.frontend.followed import LENGTHS, SIGNS, X, assert_follows
from tests.frontend.interpreted import Interpreted
from torchkiln import TorchKilnError
from torchkiln._bound import BoundModel
from torchkiln.backend.options import PIPELINES
from torchkiln.frontend.program.evaluation import evaluate


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x):
        def step(turn, h):
            sides = (lambda t: self.up(t).relu_()), (lambda t: self.down(t) + torch.tensor([1.0, 2.0, 3.0]))
            return turn + 1, torch.cond(h.sum() > 0, *sides, (h,))

        turns, h = while_loop(lambda turn, _: turn < x[0].abs().sum(), step, (torch.tensor(0), x))
        some = torch.cond(x.shape[0] > 4, lambda t: t[t[:, 0] > 0], lambda t: t[:1].clone(), (x,))
        last, rows = scan(lambda carry, row: (carry / 2 + row, carry * row), torch.zeros(3), x)
        return turns, h, some, last, map_rows(lambda row: row.cos(), rows)


@pytest.fixture(scope="module")
def nested():
    return torch.export.export(Nested(), (X,), dynamic_shapes=({0: Dim.AUTO},))


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_nested_control_flow_follows_each_call(nested, pipeline):
    compiled = torchkiln.compile(nested, pipeline=pipeline)
    assert_follows(compiled, nested.module(), LENGTHS)
    assert "scf.while" in compiled.ir("tosa")


class Guarded(nn.Module):
    def forward(self, x, place):
        return x[place] if place < 4 else x[0] * 0


def test_a_check_in_a_branch_applies_only_there():
    compiled = torchkiln.compile(torch.jit.script(Guarded()), (X, torch.tensor(1)))
    assert_follows(compiled, Guarded(), [(X, torch.tensor(n)) for n in (-4, 3, 9)])
    with pytest.raises(TorchKilnError, match="index -5 is out of range for size 4"):
        compiled(X, torch.tensor(-5))


class Draws(nn.Module):
    def forward(self, count):
        return torch.stack([torch.rand(2) for _ in range(int(count))])


def test_each_turn_draws_other_random_numbers():
    draws = torch.jit.script(Draws())
    assert torchkiln.compile(draws, (torch.tensor(3),))(torch.tensor(5)).unique().numel() == 10
    assert torchkiln.compare(draws, (torch.tensor(3),), timing_budget_s=0).parity.verdict == "inconclusive"


class Samples(nn.Module):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda t: torch.poisson(t), lambda t: t.abs(), (x,))


def test_an_unsupported_operation_in_a_branch_is_named():
    with pytest.raises(TorchKilnError, match=r"aten\.poisson.*test_control_flow\.py"):
        torchkiln.compile(Samples(), (X,))


class Halves(nn.Module):
    def forward(self, x):
        while bool(x + 1 > 1):
            x = x / 2
        return x


def test_float64_takes_the_path_that_eager_took():
    x = torch.tensor(1.0)
    program = Interpreted(torch.jit.script(Halves()), (x,)).program
    assert evaluate(program, [x], float64=True)[0].item() == Halves()(x).item() == 2.0**-24


class Threshold(nn.Module):
    def forward(self, x):
        return x * 2 if x.exp().sum() > 12.5 else -x


@pytest.mark.parametrize(("total", "verdict"), [(12.500001, "inconclusive"), (13.0, "fail")])
def test_the_other_branch_is_excused_only_at_a_near_tie(monkeypatch, total, verdict):
    x = torch.tensor([total]).log()
    wrong = -x if Threshold()(x) > 0 else x * 2
    monkeypatch.setattr(BoundModel, "run", lambda self, tensors: wrong)
    report = torchkiln.compare(torch.jit.script(Threshold()), (x,), timing_budget_s=0)
    assert report.parity.verdict == verdict


class Settles(nn.Module):
    def forward(self, x):
        while bool(x.abs().max() > 0.9):
            x = torch.tanh(x[x != 0] * 0.9)
        return x


def test_a_diagnosis_names_the_operation_and_its_turn():
    x = torch.linspace(0, 3, 200)
    diagnosis = torchkiln.diagnose(torch.jit.script(Settles()), (x,), rtol=0, atol=0)
    assert diagnosis.first_divergence.op == "aten.tanh.default"
    assert diagnosis.first_divergence.node.endswith("_turn_1")
    assert "torch.tanh" in diagnosis.first_divergence.source


def test_a_buffer_may_change_in_a_branch():
    class Counts(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(3))

        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda t: t + self.seen.add_(1), lambda t: t - self.seen, (x,))

    captured, seen = Interpreted(Counts(), (X,)), 0
    for x in SIGNS:
        seen += bool(x.sum() > 0)
        torch.testing.assert_close(captured(x), x + seen if x.sum() > 0 else x - seen)
