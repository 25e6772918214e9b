"""Plans as data, and the search that makes one."""

import json

import pytest
import torch
from torch import nn

import torchkiln
from tests import models
from tests.torchkiln.test_precision import QUICK, calls_like, error_of, precisions
from torchkiln._cli import main
from torchkiln._planning import search
from torchkiln._planning.mixes import Cost, best_mix
from torchkiln._planning.trials import MeasuredError, MeasuredSpeed


@pytest.fixture(scope="module")
def calibrated():
    model, (x,) = models.mlp()
    return model, x, torchkiln.compile(model, (x,), precision="int8", dataset=calls_like(x, 8), threads=1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_plan_repeats_the_build_without_the_dataset(calibrated, encoding, tmp_path):
    model, x, compiled = calibrated
    compiled.plan.save(path := tmp_path / "plan.json")
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding=encoding, newline="\r\n")
    again = torchkiln.compile(model, (x,), plan=path, threads=1)
    assert again.plan == compiled.plan and torch.equal(again(x), compiled(x))


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (lambda plan: plan["layers"][0].update(name="other"), "'other', which the model lacks"),
        (lambda plan: plan["layers"].pop(), "lacks the model's layer '2.weight'"),
        (lambda plan: plan["layers"][0].update(shape=[8, 16]), r"\[8, 16\], not \[16, 8\]"),
        (lambda plan: plan["layers"][0].update(input=1), "not calibrated for the layer '0.weight'"),
        (lambda plan: plan["layers"][0].update(input=9), "input 9, but there are 2"),
        (lambda plan: plan["layers"][0].update(precision="int2"), "layers.0.precision.*'int2'"),
        (lambda plan: plan["layers"].append(plan["layers"][0]), "listed twice"),
        (lambda plan: plan["inputs"][0].update(range=[0, 0]), "is empty"),
        (lambda plan: plan.update(version=2), "plan.version"),
    ],
)
def test_a_plan_that_does_not_fit_is_refused(calibrated, edit, said):
    model, x, compiled = calibrated
    edit(plan := compiled.plan.model_dump())
    with pytest.raises(torchkiln.TorchKilnError, match=said):
        torchkiln.compile(model, (x,), plan=plan)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"precision": "fp8"}, "int4-weights"),
        ({"precision": "auto"}, "needs max_error"),
        ({"precision": "auto", "max_error": 0.01}, "needs a dataset"),
        ({"max_error": -1}, "max_error"),
        ({"plan": "absent.json"}, "absent.json cannot be read"),
        ({"plan": __file__}, "not valid JSON"),
        ({"plan": {"precision": "int8"}, "precision": "bfloat16"}, "the plan is for 'int8'"),
        ({"precision": "int8", "dataset": [(torch.ones(2, 8),), (torch.ones(2, 9),)]}, "sample 1"),
    ],
)
def test_options_that_cannot_be_used(options, said):
    with pytest.raises(torchkiln.TorchKilnError, match=said):
        torchkiln.compile(*models.mlp(), **options)


def test_the_command_line_gates_on_the_budget_and_keeps_the_plan(tmp_path, capsys):
    model, (x,) = models.mlp()
    path, plan, dataset = (
        models.save(model, (x,), tmp_path / "m.pt2"),
        tmp_path / "plan.json",
        tmp_path / "d.pt",
    )
    torch.save(calls_like(x, 8), dataset)

    def run(*words):
        return main([*map(str, words), "--threads", "1"]), *capsys.readouterr()

    status, out, _ = run("run", path, "--precision", "int8", "--dataset", dataset, "--save-plan", plan)
    assert status == 3 and "precision int8" in out and "Layers: 2 int8" in out
    status, _, err = run("build", path, "--plan", plan, "-o", tmp_path / "m.kiln")
    assert status == 3 and "--max-error" in err and not (tmp_path / "m.kiln").exists()
    assert run("build", path, "--plan", plan, "--max-error", 1e-5, "-o", tmp_path / "m.kiln")[0] == 1
    assert run("build", path, "--plan", plan, "--max-error", 0.05, "-o", tmp_path / "m.kiln")[0] == 0
    wanted = torchkiln.compile(model, (x,), plan=plan, threads=1)(x)
    assert torch.equal(torch.as_tensor(torchkiln.load(tmp_path / "m.kiln")(x)), wanted)


def test_the_mix_spends_its_error_where_that_saves_the_most():
    costs = {
        "cheap": {"exact": Cost(4, 0), "bfloat16": Cost(2, 0.1), "int8": Cost(1, 0.6)},
        "touchy": {"exact": Cost(4, 0), "bfloat16": Cost(2, 0.7), "int8": Cost(1, 5)},
        "slower": {"exact": Cost(1, 0), "int8": Cost(2, 0)},
    }
    assert best_mix(costs, 0.05) == dict.fromkeys(costs, "exact")
    assert best_mix(costs, 0.8) == {"cheap": "bfloat16", "touchy": "bfloat16", "slower": "exact"}
    assert best_mix(costs, 1) == {"cheap": "int8", "touchy": "bfloat16", "slower": "exact"}


def test_the_margin_grows_with_the_spread_and_for_few_samples():
    steady, spread, few = (
        MeasuredError.of(each, len(each)) for each in ([1.0] * 64, [0.0, 2.0] * 32, [1.0] * 2)
    )
    assert steady.mean == spread.mean == few.mean == 1
    assert 1 < steady.bound < few.bound and steady.bound < spread.bound


class Touchy(nn.Module):
    """`guilty` takes the small difference of two large numbers."""

    def __init__(self):
        super().__init__()
        self.first, self.guilty, self.last = nn.Linear(32, 32), nn.Linear(64, 32), nn.Linear(32, 32)
        with torch.no_grad():
            self.guilty.weight[:, 32:] += 50 * (large := torch.randn(32, 32))
            self.guilty.weight[:, :32] -= 50 * large

    def forward(self, x):
        x = self.first(x)
        return self.last(self.guilty(torch.cat([x, x], -1)))


@pytest.fixture
def steady_clock(monkeypatch):
    """No test may depend on a time, so here a layer's time is its number of bits."""
    bits = {"exact": 32, "bfloat16": 16, "int8": 8}

    def measure_speed(exact, candidate, *_):
        seconds = {layer.name: bits[layer.precision] for layer in candidate.build.layers}
        exact_s, total = 32 * len(seconds), sum(seconds.values())
        return MeasuredSpeed(exact_s / total, exact_s, {name: each / total for name, each in seconds.items()})

    monkeypatch.setattr(search, "measure_speed", measure_speed)


def test_auto_keeps_the_guilty_layer_wide_and_the_budget_holds_on_unseen_inputs(steady_clock):
    torch.manual_seed(0)
    model, calls = Touchy(), calls_like(torch.empty(32, 32), 40)
    report = torchkiln.compare(model, precision="auto", dataset=calls[:32], max_error=0.03, **QUICK)
    assert (report.precision, report.parity.verdict, report.dataset.samples) == ("auto", "pass", 32)
    assert precisions(report) == ["int8", "exact", "int8"]
    first, guilty, _ = report.layers
    assert 0 < first.error < 0.03 and first.saved_ms > 0 and "As int8 it alone adds" in guilty.reason
    outcomes = {each.name: (each.within_budget, each.chosen) for each in report.candidates}
    assert outcomes == {
        "exact": (True, False),
        "mix 1": (True, True),
        "int8": (False, False),
        "bfloat16": (False, False),
    }
    again = torchkiln.compile(model, calls[0], plan=report.plan, threads=1)
    assert all(1e-4 < error_of(again, model, *args) < 0.03 for args in calls[32:])


def test_auto_gives_float32_and_says_so_if_nothing_else_meets_the_budget(steady_clock):
    torch.manual_seed(0)
    model, calls = Touchy().first, calls_like(torch.empty(32, 32), 8)
    report = torchkiln.compare(model, precision="auto", dataset=calls, max_error=1e-5, **QUICK)
    assert (report.precision, report.parity.verdict, precisions(report)) == ("exact", "pass", ["exact"])
    assert "float32 is kept" in report.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"pipeline": "reference"}, {"dynamic_shapes": {"image": [0]}}])
def test_auto_by_the_real_clock_meets_its_budget(options):
    model, (x,) = models.convnet()
    report = torchkiln.compare(
        model, precision="auto", dataset=calls_like(x, 16), max_error=0.01, **options, **QUICK
    )
    (chosen,) = (each for each in report.candidates if each.chosen)
    assert report.parity.verdict == "pass" and chosen.bound <= 0.01
    assert chosen.speedup == max(each.speedup for each in report.candidates if each.within_budget)
