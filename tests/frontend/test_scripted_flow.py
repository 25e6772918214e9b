import copy

import pytest
import torch
from torch import nn

import torchkiln
from tests.frontend.followed import LENGTHS, ROWS, SIGNS, X, assert_follows
from tests.frontend.interpreted import Interpreted, saved_script
from tests.frontend.scripted_models import MODELS
from tests.models import Fn
from torchkiln import TorchKilnError
from torchkiln.frontend.program.control import every_node


@pytest.mark.parametrize("name", MODELS)
def test_one_build_follows_every_input(name, tmp_path):
    kind, calls, dynamic_shapes = MODELS[name]
    model = kind()
    path = saved_script(torch.jit.script(model), tmp_path)
    compiled = torchkiln.compile(path, (calls[0].clone(),), dynamic_shapes=dynamic_shapes)
    assert_follows(compiled, model, calls)


class Nested(nn.Module):
    def __init__(self, *counts):
        super().__init__()
        self.outer, self.middle, self.inner = counts

    def forward(self, x):
        for i in range(self.outer):
            for _ in range(self.middle):
                for _ in range(self.inner):
                    x = torch.tanh(x) + 0.1
            x = x * (i + 2)
        return x


@pytest.mark.parametrize("counts", [(1, 100, 100), (200, 200, 200), (16, 16, 16)], ids=str)
def test_a_nest_of_constant_loops_is_not_unrolled_whole(counts):
    program = Interpreted(torch.jit.script(Nested(*counts)), (X,)).program
    assert sum(node.target is torch.ops.aten.tanh.default for node in every_node(program.graph)) <= 64


@pytest.mark.parametrize(("counts", "has_loop"), [((3, 4, 5), False), ((5, 4, 20), True)], ids=str)
def test_a_nest_of_constant_loops_gives_eagers_result(counts, has_loop):
    compiled = torchkiln.compile(torch.jit.script(Nested(*counts)), (X,))
    assert ("scf.while" in compiled.ir("tosa")) == has_loop
    assert_follows(compiled, Nested(*counts), [X])


class Raises(nn.Module):
    def forward(self, x):
        assert bool((x > -5).all()), "too low"
        if x.min() > 0:
            if x.max() > 2:
                raise ValueError("all positive")
            x = x * 2
        if x.max() < 0:
            return x.view(5, 7)
        return x + 1


def test_a_raise_fails_only_the_calls_that_reach_it():
    compiled = torchkiln.compile(torch.jit.script(Raises()), (X,))
    for message, x in [
        (r"too low' at .*test_scripted_flow\.py:\d+: assert", X - 9),
        ("all positive", X.abs()),
        (r"invalid for input of size 12.*x\.view\(5, 7\)", -X.abs()),
    ]:
        with pytest.raises(TorchKilnError, match=message):
            compiled(x)
    assert_follows(compiled, Raises(), [X, -X])


class TwoRanks(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            return x.sum()
        return x


class ListsWhatItChanges(nn.Module):
    def forward(self, x):
        total, seen = torch.zeros(3), []
        for row in x[x[:, 0] > 0]:
            total += row
            seen.append(total)
        return torch.stack(seen)


class ReturnsAList(nn.Module):
    def forward(self, x):
        return x[x > 0].unbind(0)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (TwoRanks, r"if x\.sum\(\) > 0: leaves a 0-d float32 tensor on one path and a 2-d"),
        (ListsWhatItChanges, r"total \+= row changes a tensor in place"),
        (ReturnsAList, r"unbind\(0\) returns a list whose length depends on the data"),
    ],
)
def test_what_cannot_be_followed_is_refused_with_its_line(model, message):
    with pytest.raises(TorchKilnError, match=message) as raised:
        Interpreted(torch.jit.script(model()), (X,))
    assert raised.value.code == "unsupported_operation"


class PlainPython(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, x):
        return self.layer(x) if x.sum() > 0 else x


class PlainPythonOnSizes(nn.Module):
    def forward(self, x):
        for i in range(x.size(0)):
            x = x + i
        return x


@pytest.mark.parametrize("model", [PlainPython(), PlainPythonOnSizes()])
def test_a_module_with_python_control_flow_is_scripted(model):
    assert_follows(Interpreted(model, (X,), None, ROWS), model, LENGTHS)


def test_a_scripted_module_keeps_its_own_weights():
    model = PlainPython()
    captured = Interpreted(model, (X,))
    model.layer.weight = nn.Parameter(copy.deepcopy(model.layer.weight) + 1)
    assert_follows(captured, model, SIGNS)


def test_a_python_branch_that_cannot_be_scripted_is_refused():
    with pytest.raises(TorchKilnError, match=r"if x\.sum\(\) > 0 else -x.*depends on the values") as raised:
        Interpreted(Fn(lambda x: x if x.sum() > 0 else -x), (X,))
    assert "torch.cond" in raised.value.hint
