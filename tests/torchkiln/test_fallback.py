"""`fallback=True`: what cannot be compiled runs in PyTorch, between compiled stages."""

import copy
import json

import numpy as np
import pytest
import torch
from torch import nn

import torchkiln
from torchkiln import TorchKilnError
from torchkiln._cli import main
from torchkiln.frontend.lowering import rules

aten = torch.ops.aten


@torch.library.custom_op("fallback_tests::cube_root", mutates_args=())
def cube_root(x: torch.Tensor) -> torch.Tensor:
    if x.isnan().any():
        raise ValueError("no NaN, please")
    return torch.from_numpy(np.cbrt(x.numpy()))


@torch.library.custom_op("fallback_tests::above", mutates_args=())
def above(x: torch.Tensor, bound: int) -> tuple[torch.Tensor, torch.Tensor, int]:
    kept = x.numpy()[x.numpy() > bound]
    return torch.from_numpy(kept), torch.from_numpy(-x.numpy()), -len(kept)


@torch.library.custom_op("fallback_tests::accumulate", mutates_args=("total",))
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    total.numpy()[:] += x.numpy().sum(0)


@torch.library.custom_op("fallback_tests::misdescribed", mutates_args=())
def misdescribed(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy().astype(np.int8))


cube_root.register_fake(torch.empty_like)
misdescribed.register_fake(torch.empty_like)


@above.register_fake
def _(x, bound):
    context = torch.library.get_ctx()
    count = context.new_dynamic_size()
    return x.new_empty(count), torch.empty_like(x), -count


class Net(nn.Module):
    def __init__(self, function=lambda self, x: self.second(cube_root(self.first(x).relu())) + x):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.function = nn.Linear(4, 4), nn.Linear(4, 4), function
        self.register_buffer("total", torch.zeros(4))
        self.eval().requires_grad_(False)

    def forward(self, x):
        return self.function(self, x)


def derived_sizes(m, x):
    flat = cube_root(torch.cat([x, x[1:] * 2]).flatten())
    return m.first(flat.view(-1, 4))[: x.shape[0]] * x.shape[0], cube_root(x.new_ones(x.shape[0] * 2))


def sizes_from_data(m, x):
    picked = x[x > -0.5]
    threshold, row = x.mean().item(), x[0].argmin().item() - 4
    kept, negated, count = above(picked * 2, row + 3)
    return kept.exp(), m.first(x)[:, row] * threshold + count, negated + picked, count


def state(m, x):
    accumulate(m.total, m.first(x))
    x.mul_(2)
    return m.total * 2, m.second.bias, cube_root(m.total)


def other_types(m, x):
    narrow = m.first(x).to(torch.float8_e4m3fn)
    values = torch.linalg.eigvals(m.second.weight * x.sum())
    return m.second(narrow.t().float().t()), (values * values).abs().sum(), (x > 0).to(torch.uint16)


def branches_and_loops(m, x):
    def step(count, h):
        return count + 1, m.first(cube_root(h))

    _, h = torch.while_loop(lambda count, h: count < 3, step, (torch.tensor(0), x.contiguous()))
    return torch.cond(x.sum() > 0, lambda h: cube_root(h) + 1, lambda h: m.second(h), (h,))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", [derived_sizes, sizes_from_data, state, other_types, branches_and_loops])
def test_results_are_eagers(function, dynamic):
    model = Net(function)
    reference = copy.deepcopy(model)
    shapes = {"x": [0]} if dynamic else None
    compiled = torchkiln.compile(model, (torch.randn(5, 4),), dynamic_shapes=shapes, fallback=True)
    for rows, shift in zip((5, 9, 3) if dynamic else (5, 5, 5), (0, 1, -1), strict=True):
        x = torch.randn(4, rows).t() + shift
        given = x.clone()
        torch.testing.assert_close(compiled(given), reference(x))
        torch.testing.assert_close(given, x)


def test_it_is_never_the_default_and_the_refusal_mentions_it():
    with pytest.raises(TorchKilnError, match=r"fallback_tests\.cube_root") as caught:
        torchkiln.compile(Net(), (torch.randn(2, 4),))
    assert "fallback=True" in caught.value.hint


@pytest.mark.parametrize("pipeline", ["tuned", "reference"])
def test_the_report_names_each_operation_and_its_share(pipeline):
    x = torch.randn(2, 4)
    report = torchkiln.compare(Net(), (x,), fallback=True, pipeline=pipeline, timing_budget_s=0.01)
    assert report.parity.verdict == "pass"
    assert (report.lowering.eager, report.lowering.tosa + report.lowering.direct) == (1, 4)
    (operation,) = report.fallback
    assert operation.op == "fallback_tests.cube_root.default"
    assert "test_fallback.py" in operation.source
    assert 0 < operation.share_of_time < 1
    assert sum(kernel.share_of_time for kernel in report.profile.kernels) == pytest.approx(1)


def test_a_build_holds_a_snapshot_and_makes_no_artifact(tmp_path):
    model, x = Net(lambda m, x: m.first(x) + cube_root(m.second.bias)), torch.randn(2, 4)
    compiled, before = torchkiln.compile(model, (x,), fallback=True), model(x)
    for parameter in model.parameters():
        parameter.add_(1)
    with torch.autocast("cpu"):
        torch.testing.assert_close(compiled._bound(x), before)
    compiled.refresh()
    torch.testing.assert_close(compiled(x), model(x))
    assert "linalg" in compiled.ir("linalg")
    with pytest.raises(TorchKilnError, match=r"No artifact.*cube_root"):
        compiled.save(tmp_path / "model.kiln")
    assert not list(tmp_path.iterdir())


def test_a_model_that_compiles_whole_still_makes_an_artifact(tmp_path):
    model, x = Net(lambda m, x: m.first(x)), torch.randn(2, 4)
    torchkiln.compile(model, (x,), fallback=True).save(tmp_path / "model.kiln")
    torch.testing.assert_close(torchkiln.load(tmp_path / "model.kiln")(x), model(x))


def test_what_pytorch_raises_names_the_operation():
    compiled = torchkiln.compile(Net(lambda m, x: cube_root(x)), (torch.ones(2),), fallback=True)
    with pytest.raises(TorchKilnError, match=r"cube_root.*no NaN, please"):
        compiled(torch.full([2], torch.nan))
    assert compiled(torch.full([2], 8.0)).tolist() == [2, 2]


def test_a_result_unlike_its_description_never_reaches_compiled_code():
    compiled = torchkiln.compile(Net(lambda m, x: misdescribed(x) + 1), (torch.ones(64),), fallback=True)
    with pytest.raises(TorchKilnError, match=r"misdescribed.*int8 where .*float32"):
        compiled(torch.ones(64))


def test_a_bug_is_not_hidden(monkeypatch):
    monkeypatch.setitem(rules.RULES, aten.cumsum.default, lambda *_: 1 / 0)
    with pytest.raises(TorchKilnError) as caught:
        torchkiln.compile(Net(lambda m, x: cube_root(x).cumsum(0)), (torch.ones(3),), fallback=True)
    assert caught.value.code == "internal_error"


def test_torch_compile_takes_the_option():
    model = Net()
    compiled = torch.compile(model, backend="torchkiln", options={"fallback": True}, dynamic=True)
    for rows in (3, 6):
        x = torch.randn(rows, 4)
        torch.testing.assert_close(compiled(x), model(x))


def test_a_diagnosis_takes_the_option():
    diagnosis = torchkiln.diagnose(Net(), (torch.randn(2, 4),), fallback=True)
    assert (diagnosis.verdict, diagnosis.first_divergence, len(diagnosis.nodes)) == ("pass", None, 5)


def test_the_command_line_takes_the_flag(tmp_path, capsys):
    model = Net(lambda m, x: torch.linalg.eigvals(m.first(x)).abs().sum())
    torch.export.save(torch.export.export(model, (torch.randn(4, 4),)), tmp_path / "model.pt2")
    assert main(["run", str(tmp_path / "model.pt2"), "--fallback", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["fallback"][0]["op"] == "aten.linalg_eigvals.default"
    assert report["lowering"]["eager"] == len(report["fallback"])
