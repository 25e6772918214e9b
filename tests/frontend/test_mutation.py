import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import ExportedProgram

from tests.frontend.interpreted import Interpreted, saved_script
from tests.models import Fn
from torchkiln._errors import TorchKilnError


def is_functional(captured):
    return not any(
        getattr(node.target, "_schema", None) and node.target._schema.is_mutable
        for node in captured.operations
    )


def test_ordinary_in_place_operations_need_no_second_trace(monkeypatch):
    def model(x, counter):
        y = F.dropout(F.relu(x * 2, inplace=True), training=False, inplace=True)
        y += x
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            counter += 1
        y[:, 0] = 5
        y[1:, ::2].mul_(x[1:, ::2])
        return y.view(-1).clamp_(max=1)

    monkeypatch.delattr(ExportedProgram, "run_decompositions")
    captured = Interpreted(Fn(model), (torch.randn(2, 3), torch.tensor(0)))
    assert is_functional(captured)
    captured.check(torch.randn(2, 3), torch.tensor(4))


STEPS = [
    lambda a, b: a + b.sum(),
    lambda a, b: a.clone(),
    lambda a, b: a.t(),
    lambda a, b: a[1:] if len(a) > 1 else a,
    lambda a, b: a[..., ::2],
    lambda a, b: a[-1] if a.dim() > 1 else a[None],
    lambda a, b: a.chunk(2)[-1],
    lambda a, b: a.reshape(-1),
    lambda a, b: a.contiguous(),
    lambda a, b: a.type_as(b),
    lambda a, b: a.detach(),
    lambda a, b: F.dropout(a, training=False),
    lambda a, b: a.add_(b.sum()),
    lambda a, b: a.relu_(),
    lambda a, b: a.mul_(-2),
    lambda a, b: a.gt_(0),
    lambda a, b: a.copy_(b.mean().double()),
    lambda a, b: a.masked_fill_(a > 0, 3),
]


@pytest.mark.parametrize("seed", range(30))
def test_random_views_and_writes_match_eager(seed):
    def model(x):
        choose, values = random.Random(seed), [x, x * 2]
        for _ in range(7):
            values.append(choose.choice(STEPS)(choose.choice(values[-3:]), choose.choice(values)))
        return [value * 1 for value in (values[-1], choose.choice(values))]

    captured = Interpreted(Fn(model), (torch.randn(3, 4),))
    assert is_functional(captured)
    captured.check(torch.randn(3, 4, generator=torch.Generator().manual_seed(seed)))


def test_a_write_through_an_idle_dropout_reaches_the_input():
    def model(x):
        return F.dropout(x.chunk(2)[1], training=False).add_(1) * 2

    Interpreted(Fn(model), (torch.ones(4),)).check(torch.randn(4))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3))
        self.register_buffer("last", torch.zeros(3))

    def forward(self, x):
        before = self.last * 1
        self.total.add_(x)
        self.last = x * self.total
        return before + self.total


@pytest.mark.parametrize("form", ["module", "export", "functional export", "script"])
def test_buffers_carry_over_between_calls(tmp_path, form):
    args = (torch.randn(3),)
    source = {
        "module": Counter,
        "export": lambda: torch.export.export(Counter(), args),
        "functional export": lambda: torch.export.export(Counter(), args).run_decompositions(),
        "script": lambda: saved_script(torch.jit.script(Counter()), tmp_path),
    }[form]()
    captured, eager = Interpreted(source, args), Counter()
    assert {weight.name for weight in captured.program.state} == {"total", "last"}
    for _ in range(3):
        x = torch.randn(3)
        expected = eager(x)
        torch.testing.assert_close(captured(x), expected)
        torch.testing.assert_close(captured.model.eager(x), expected)


def test_a_changed_input_is_returned_itself_and_may_not_overlap_another():
    captured = Interpreted(Fn(lambda a, b: (a.add_(1), b * 2)), (torch.ones(2), torch.ones(2)))
    memory = torch.zeros(4)
    first = memory[:2]
    assert captured(first, memory[2:])[0] is first
    with pytest.raises(TorchKilnError, match="shares its memory"):
        captured(first, memory[1:3])


def test_autocast_becomes_casts():
    def model(x):
        with torch.autocast("cpu", torch.bfloat16):
            return x @ x

    Interpreted(Fn(model), (torch.randn(3, 3),)).check(torch.randn(3, 3))
