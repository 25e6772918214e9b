"""Whole runs. A fault is planted by giving eager one model and the compiler another."""

import dataclasses

import pytest
import torch
from torch import nn

import torchkiln
from tests import models
from tests.models import Fn
from torchkiln._bound import BoundModel
from torchkiln._run import RunRequest, run_job
from torchkiln._schemas.options import TRIAL_KINDS, parse_options
from torchkiln._schemas.report import ModelInfo, Parity, Report
from torchkiln.frontend.loading.load import adopt
from torchkiln.frontend.program.structure import Call

X = torch.linspace(-2, 2, 12).reshape(3, 4)


def compare(model, *args, **options):
    return torchkiln.compare(model, args, timing_budget_s=0, **options)


def misconverted(eager, converted, *args, **options):
    model = dataclasses.replace(adopt(Fn(converted)), eager=eager)
    job = RunRequest(model, ModelInfo(id="", name="faulty", format="module"), Call(args))
    return run_job(job, parse_options({"timing_budget_s": 0} | options)).report.parity


@pytest.fixture
def miscompile(monkeypatch):
    """Changes what the native code returns, and nothing else."""
    run = BoundModel.run
    return lambda fault: monkeypatch.setattr(
        BoundModel, "run", lambda self, tensors: fault(run(self, tensors))
    )


def test_a_report_is_complete_and_survives_json():
    model, args = models.mlp()
    threads = torch.get_num_threads()
    report = torchkiln.compare(model, args, threads=1, timing_budget_s=0.05)
    assert torch.get_num_threads() == threads
    assert Report.model_validate_json(report.model_dump_json()) == report
    assert report.parity.verdict == "pass"
    assert report.eager_outputs[0].data == model(*args).flatten().tolist()
    assert report.outputs[0].data == pytest.approx(report.eager_outputs[0].data, abs=1e-6)
    timing = report.timing
    assert timing.threads == 1 and timing.samples >= 5
    assert timing.speedup == timing.eager_ms.median / timing.compiled_ms.median
    assert timing.compile_s == pytest.approx(sum(stage.seconds for stage in timing.compile_stages))
    assert report.lowering.tosa == 3


def test_the_profile_names_the_layers_of_each_kernel():
    report = torchkiln.compare(*models.mlp(), timing_budget_s=0.01)
    kernels = report.profile.kernels
    assert len(kernels) == report.lowering.kernels
    assert sum(kernel.share_of_time for kernel in kernels) == pytest.approx(1)
    assert {layer.module for kernel in kernels for layer in kernel.layers} == {"0", "1", "2"}
    flops = sum(kernel.gflops * kernel.ms * 1e6 for kernel in kernels)
    products = 2 * 2 * (8 * 16 + 16 * 4)
    assert products <= round(flops) <= products + 2 * 2 * (16 + 4)  # with the biases and the ReLU


def test_outputs_say_where_they_lie_in_the_result():
    report = compare(Fn(lambda x: (x + 1, {"a": {"b": x * 2}, "none": None, "states": [x - 1, x - 2]})), X)
    assert [output.key for output in report.outputs] == [None, "[1].a.b", "[1].states[0]", "[1].states[1]"]
    assert compare(Fn(lambda x: {"logits": -x}), X).eager_outputs[0].key == "logits"


def test_other_weights_come_from_the_cache():
    first, second = (nn.Linear(4, 11) for _ in range(2))
    assert not compare(first, X).timing.cached
    report = compare(second, X)
    assert (report.timing.cached, report.parity.verdict) == (True, "pass")
    assert (report.timing.speedup, report.timing.samples, report.profile) == (None, 0, None)


def test_code_is_tuned_for_the_threads_that_were_asked_for():
    model = nn.Linear(4, 13)
    assert [compare(model, X, threads=count).timing.cached for count in (1, 3, 1)] == [False, False, True]


def test_a_fault_in_the_native_code_fails(miscompile):
    miscompile(lambda result: result * 1.001)
    model, args = models.mlp()
    parity = compare(model, *args).parity
    assert parity.verdict == "fail"
    assert "as far from float64" in parity.reason
    assert compare(model, *args, rtol=0.01).parity.verdict == "pass"


def test_a_fault_in_conversion_is_not_excused_by_its_own_float64():
    assert misconverted(lambda x: x * 3, lambda x: x * 3.01, X).verdict == "fail"


def test_rounding_that_eager_shares_passes(miscompile):
    """Eager loses three digits to cancellation, and the compiled side here loses none."""
    miscompile(lambda result: X * 1)
    parity = compare(Fn(lambda x: (x + 30_000) - 30_000), X).parity
    assert parity.verdict == "pass"
    assert parity.outputs[0].float64.eager_max > 1e-4 > parity.outputs[0].float64.compiled_max


def test_a_change_of_an_input_that_the_compiler_missed_fails():
    parity = misconverted(lambda x: x.add_(1) * 2, lambda x: (x + 1) * 2, X)
    assert [parity.outputs[0].verdict, parity.state[0].verdict, parity.verdict] == ["pass", "fail", "fail"]


def test_a_missing_output_fails():
    assert misconverted(lambda x: (x + 1, x), lambda x: (x + 1,), X).verdict == "fail"


@pytest.mark.parametrize(
    ("row", "verdict"), [([1.0, 5.0, 5.000001], "inconclusive"), ([1.0, 5.0, 5.1], "fail")]
)
def test_an_argmax_that_differs_is_excused_only_by_a_near_tie(miscompile, row, verdict):
    miscompile(lambda index: index - 1)
    assert compare(Fn(lambda x: (x * 3).argmax()), torch.tensor(row)).parity.verdict == verdict


def test_a_real_tie_broken_the_wrong_way_fails(miscompile):
    miscompile(lambda index: index + 1)
    assert compare(Fn(lambda x: x[1:].argmax()), torch.tensor([9.0, 5.5, 5.5])).parity.verdict == "fail"


@pytest.mark.parametrize("function", [lambda x: x[:0] + 1, lambda x: x * float("nan")])
def test_nothing_to_compare_is_inconclusive(function):
    parity = compare(Fn(function), X).parity
    assert (parity.verdict, "nothing to compare" in parity.reason) == ("inconclusive", True)


def test_a_model_in_training_mode_runs_as_it_is_and_is_left_unchanged():
    model = nn.BatchNorm1d(4)
    report = torchkiln.compare(model, (X,), timing_budget_s=0.01)
    assert report.parity.verdict == "pass"
    assert {one.name for one in report.parity.state} >= {"running_mean", "running_var"}
    assert any("eval()" in note for note in report.notes)
    assert model.running_mean.count_nonzero() == model.num_batches_tracked == 0


def test_dropout_in_training_mode_is_inconclusive():
    report = torchkiln.compare(nn.Dropout(), (torch.ones(200),), timing_budget_s=0.01)
    assert (report.parity.verdict, "random" in report.parity.reason) == ("inconclusive", True)
    assert set(report.outputs[0].data) == {0, 2}
    assert any("eval()" in note for note in report.notes)


def test_trials_pass_on_a_clean_model():
    model, args = models.transformer()
    parity = compare(model, *args, trials=TRIAL_KINDS).parity
    assert {trial.verdict for trial in parity.trials} == {parity.verdict} == {"pass"}


def test_a_trial_finds_what_the_example_hides():
    parity = misconverted(torch.relu, lambda x: x.clamp(0, 6), X, trials=["zeros", "scaled"])
    assert [trial.verdict for trial in parity.trials] == ["pass", "fail", "pass"]
    assert (parity.outputs[0].verdict, parity.verdict, parity.worst_trial) == ("pass", "fail", "scaled x100")
    worst = parity.worst
    assert (worst.trial, worst.name, worst.max_abs_error, worst.elements) == (
        "scaled x100",
        "output_0",
        194,
        12,
    )
    stored_earlier = parity.model_dump(exclude={"worst": True, "trials": {"__all__": {"worst"}}})
    assert Parity(**stored_earlier).worst == worst.model_copy(
        update={"name": ""} | dict.fromkeys(["elements", "rtol", "atol"])
    )


def test_a_trial_that_eager_refuses_is_skipped():
    parity = compare(Fn(lambda n: 12 // n), torch.tensor([3, 4]), trials=["zeros"]).parity
    assert (parity.verdict, parity.trials[0].verdict) == ("pass", "skipped")
