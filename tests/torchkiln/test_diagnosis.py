import dataclasses

import pytest
import torch
from torch import nn

import torchkiln
from tests import models
from tests.torchkiln.planted_faults import FUSION, wrong_fusion, wrong_lowering
from torchkiln._diagnosis.engine import diagnose_files, diagnose_job
from torchkiln._diagnosis.report import Diagnosis
from torchkiln._run import RunRequest, run_files
from torchkiln._schemas.options import RunOptions
from torchkiln._schemas.report import ModelInfo
from torchkiln.backend.runtime.frame_instance import FrameInstance
from torchkiln.frontend.loading.load import adopt
from torchkiln.frontend.program.structure import Call


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()

    def forward(self, x):
        return self.act(x + self.norm(self.conv(x)))


@models.seeded
def resnet():
    return nn.Sequential(Block(), Block(), Block()), (torch.randn(1, 4, 6, 6),)


def diagnose(model, args, **options):
    """Without the cache, which would keep a planted fault or hide one."""
    model = model if dataclasses.is_dataclass(model) else adopt(model)
    job = RunRequest(model, ModelInfo(id="", name="", format=model.format), Call(args))
    return diagnose_job(job, RunOptions(threads=1, **options))


@pytest.mark.parametrize("make", [resnet, models.transformer])
def test_a_clean_model_reports_none(make):
    model, args = make()
    diagnosis = torchkiln.diagnose(model, args, threads=1)
    assert (diagnosis.first_divergence, diagnosis.verdict, diagnosis.notes) == (None, "pass", [])
    assert not any(node.accumulated.diverges or node.local.diverges for node in diagnosis.nodes)
    last = diagnosis.nodes[-1]
    assert 0 < last.eager_vs_float64.rms < 1e-5
    assert 0 < last.compiled_vs_float64.rms < 1e-5
    assert last.kernel
    assert Diagnosis.model_validate_json(diagnosis.model_dump_json()) == diagnosis
    with pytest.raises(torchkiln.TorchKilnError, match="no failing subgraph"):
        diagnosis.save_subgraph("never.pt2")


@pytest.mark.parametrize(
    ("make", "module"),
    [(resnet, module) for module in ("0.conv", "1.norm", "2.act")]
    + [(models.transformer, module) for module in ("embed", "norm", "feed.2")],
)
def test_a_wrong_lowering_is_located(make, module):
    with wrong_lowering(module):
        diagnosis = diagnose(*make())
    first = diagnosis.first_divergence
    assert (first.module, first.blame, first.step, first.nearer_float64) == (module, "import", None, "eager")
    assert f"self.{module.split('.')[-1 if make is resnet else 0]}(" in first.source
    assert (diagnosis.method, first.subgraph) == ("nodes", [first.node])
    assert [node.node for node in diagnosis.nodes if node.local.diverges] == [first.node]
    assert next(node.node for node in diagnosis.nodes if node.accumulated.diverges) == first.node
    assert diagnosis.nodes[-1].accumulated.diverges


@pytest.mark.parametrize(
    ("make", "root", "node"),
    [
        (resnet, "conv2d", "batch_norm"),
        (resnet, "conv2d_1", "add_1"),
        (resnet, "conv2d_2", "relu_2"),
        (models.transformer, "matmul", "div"),
        (models.transformer, "linear_2", "gelu"),
        (models.transformer, "linear_3", "add_1"),
    ],
)
@pytest.mark.slow
def test_a_wrong_fusion_is_located_at_the_real_kernel_boundaries(make, root, node):
    with wrong_fusion(root, node):
        diagnosis = diagnose(*make())
    first = diagnosis.first_divergence
    assert (first.node, first.blame, first.step) == (node, "optimisation", FUSION)
    assert (first.subgraph[0], first.subgraph[-1]) == (root, node)
    assert diagnosis.method == "kernel_boundaries"
    assert not any(node.local.diverges for node in diagnosis.nodes)
    assert FUSION in diagnosis.summary


def test_a_wrong_fusion_is_located_where_kernel_boundaries_cannot_be_seen(monkeypatch):
    monkeypatch.setattr(FrameInstance, "trace", lambda *_: iter(()))
    with wrong_fusion("conv2d_1", "add_1"):
        first = diagnose(*resnet()).first_divergence
    assert first.subgraph == ["conv2d_1", "batch_norm_1", "add_1"]


def test_a_boundary_that_only_looks_wrong_is_passed_over(monkeypatch):
    trace = FrameInstance.trace

    def misreported(instance, *arrays):
        for kernel, values in trace(instance, *arrays):
            yield kernel, {name: value + (name == "embedding") for name, value in values.items()}

    monkeypatch.setattr(FrameInstance, "trace", misreported)
    with wrong_lowering("norm"):
        assert diagnose(*models.transformer()).first_divergence.module == "norm"


def test_the_subgraph_fails_again_and_passes_once_the_fault_is_gone(tmp_path):
    options, subgraph = RunOptions(threads=1, timing_budget_s=0), tmp_path / "subgraph.pt2"
    with wrong_lowering("1.conv"):
        whole = diagnose_files(models.save(*resnet(), tmp_path / "model.pt2"), None, options)
        whole.save_subgraph(subgraph)
        again = diagnose_files(subgraph, None, options)
    assert len(again.nodes) == 1
    assert again.first_divergence.error == whole.first_divergence.error
    assert again.first_divergence.source == whole.first_divergence.source
    assert run_files(subgraph, None, options).report.parity.verdict == "pass"


class Elementary(nn.Module):
    def forward(self, x):
        values, _ = (-x).sort()
        return values.exp().sum(-1)


def test_a_tolerance_that_forbids_rounding_is_told_from_a_fault():
    torch.manual_seed(0)
    diagnosis = diagnose(Elementary(), (torch.randn(20, 300),), rtol=0, atol=0)
    assert diagnosis.first_divergence.op in ("aten.exp.default", "aten.sum.dim_IntList")
    assert diagnosis.first_divergence.blame == "rounding"
    assert [node.op for node in diagnosis.nodes[:2]] == ["aten.neg.default", "aten.sort.default"]


def test_a_loose_tolerance_forgives_a_fault():
    with wrong_lowering("2.act"):
        assert diagnose(*resnet(), rtol=0.1).first_divergence is None


def test_a_fault_that_only_a_trial_shows_is_diagnosed_on_that_trial():
    model, args = nn.Sequential(nn.Tanh(), nn.ReLU()), (-torch.rand(50),)
    with wrong_lowering("0"):
        masked, tried = diagnose(model, args), diagnose(model, args, trials=["seeds"])
    assert masked.first_divergence is None
    assert "the outputs do not show it" in masked.notes[0]
    assert (tried.first_divergence.module, tried.input != "given") == ("0", True)


def test_a_graph_that_differs_from_the_model_is_blamed_on_capture():
    model = dataclasses.replace(adopt(nn.Tanh()), eager=torch.sin)
    first = diagnose(model, (torch.linspace(1, 2, 5),)).first_divergence
    assert (first.blame, first.op) == ("capture", "aten.tanh.default")


def test_dynamic_sizes_and_changed_state_are_diagnosed():
    def model(x, total):
        total += x.view(x.size(0) * 2, -1).sum(0) / x.size(0)
        return x

    args = (torch.randn(3, 4), torch.ones(2))
    diagnosis = torchkiln.diagnose(models.Fn(model), args, dynamic_shapes={"args_0": [0]}, threads=1)
    assert [node.shape for node in diagnosis.nodes] == [[6, 2], [2], [2], [2]]
    assert diagnosis.first_divergence is None
    assert args[1].tolist() == [1, 1]


def test_what_follows_a_random_operation_is_compared_alone():
    diagnosis = diagnose(models.Fn(lambda x: (x.exp() + torch.rand_like(x)).tanh()), (torch.ones(4),))
    assert (diagnosis.first_divergence, diagnosis.notes) == (None, [])
    compared = [(node.accumulated is not None, node.local is not None) for node in diagnosis.nodes]
    assert compared == [(True, True), (False, False), (False, True), (False, True)]
