"""A lower precision under `torch.compile` and in artifacts, and the warning of a slow kernel."""

import pytest
import torch
from torch import nn

import torchkiln
from tests import quantised_models
from torchkiln import TorchKilnError
from torchkiln._measure import profile
from torchkiln.backend.peak import Peak


@pytest.fixture
def layers():
    torch.manual_seed(0)
    yield nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 32)).eval(), torch.randn(4, 64)
    torch.compiler.reset()


def by_dynamo(model, x, **options):
    torch.compiler.reset()
    with torch.no_grad():
        return torch.compile(model, backend="torchkiln", options={"threads": 1, **options})(x)


def test_torch_compile_takes_a_precision_and_checks_a_budget(layers):
    model, x = layers
    expected = torchkiln.compile(model, (x,), precision="int8-weights", threads=1)(x)
    assert not torch.allclose(expected, model(x), atol=1e-4)
    torch.testing.assert_close(by_dynamo(model, x, precision="int8-weights", max_error=0.05), expected)
    with pytest.raises(TorchKilnError, match="not within max_error"):
        by_dynamo(model, x, precision="int8-weights", max_error=1e-5)


@pytest.mark.slow
def test_torch_compile_takes_a_saved_plan(layers, tmp_path):
    model, x = layers
    compiled = torchkiln.compile(model, (x,), precision="int8", dataset=[(x,), (2 * x,)], threads=1)
    compiled.plan.save(tmp_path / "plan.json")
    torch.testing.assert_close(by_dynamo(model, x, plan=tmp_path / "plan.json"), compiled(x))
    with pytest.raises(TorchKilnError, match="does not fit"):
        by_dynamo(model[:2], x, plan=compiled.plan)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"precision": "auto", "max_error": 0.01}, "needs a dataset"),
        ({"precision": "int8", "pack_weights": False}, "needs pack_weights"),
    ],
)
def test_torch_compile_refuses_what_it_cannot_do(layers, options, cause):
    with pytest.raises(TorchKilnError, match=cause):
        by_dynamo(*layers, **options)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", quantised_models.EXPORTABLE)
def test_torch_compile_takes_a_quantised_model(name):
    model, (x,) = quantised_models.case(name)
    assert (by_dynamo(model, x) - model(x)).norm() < 0.01 * model(x).norm()


@pytest.mark.parametrize("precision", ["exact", "int8-weights"])
def test_an_artifact_says_which_precision_it_has(layers, precision, tmp_path):
    model, x = layers
    torchkiln.compile(model, (x,), precision=precision, threads=1).save(tmp_path / "model.kiln")
    assert torchkiln.load(tmp_path / "model.kiln").precision == precision


class Sorts(nn.Module):
    def forward(self, x):
        return x.sort().values


@pytest.mark.parametrize(("peak", "is_slow"), [(1e9, True), (1e-9, False)])
def test_a_kernel_far_from_both_peaks_is_named_with_its_line(peak, is_slow, monkeypatch):
    monkeypatch.setattr(profile, "machine_peak", lambda *_: Peak(peak, peak))
    report = torchkiln.compare(Sorts(), (torch.randn(64, 2048),), threads=1, timing_budget_s=0.01)
    warnings = [kernel.warning for kernel in report.profile.kernels if kernel.warning]
    assert bool(warnings) == is_slow
    assert all("return x.sort().values" in each and each in report.notes for each in warnings)
