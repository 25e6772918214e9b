"""Building for other processors, and judging an existing artifact."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchkiln
from tests.models import Fn
from tests.torchkiln.artifact_models import DYNAMIC, Everything, call
from torchkiln import TorchKilnError
from torchkiln._artifact.loading import Artifact
from torchkiln._cli import main
from torchkiln.backend.runtime.cpu import LEVELS, missing_features
from torchkiln.backend.target import TARGETS, target_name

X = torch.linspace(-2, 2, 7 * 40).view(7, 40)
RUNNABLE = [target_name(level) for level in reversed(LEVELS) if not missing_features(level)]


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(40, 70), nn.GELU(), nn.Linear(70, 3)).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("targets")
    torch.export.save(torch.export.export(network(), (X,)), folder / "model.pt2")
    flags = ["--target", "portable,avx512", "--target", "avx2", "-o", str(folder / "all.kiln")]
    assert main(["build", str(folder / "model.pt2"), *flags]) == 0
    return folder


def verdicts(report):
    return {each.target: each.verdict for each in report.parity.targets}


@pytest.mark.parametrize("stored", [False, True], ids=["new code", "artifact"])
def test_each_target_that_can_run_is_checked_and_the_others_are_named(folder, stored):
    chosen = {"artifact": folder / "all.kiln"} if stored else {"target": TARGETS}
    report = torchkiln.compare(folder / "model.pt2", timing_budget_s=0.01, **chosen)
    assert verdicts(report) == {name: "pass" if name in RUNNABLE else "unchecked" for name in TARGETS}
    assert ("Not checked" in report.parity.reason) == ("avx512" not in RUNNABLE)
    assert report.timing.speedup > 0


def test_an_artifact_takes_the_best_target(folder):
    (version,) = torchkiln.load(folder / "all.kiln")._versions
    assert target_name(version.executable.manifest.level) == RUNNABLE[0]


@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
def test_an_older_processor_runs_its_own_target_and_refuses_a_newer_one(folder, monkeypatch):
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)  # It would force AVX2 on NumPy.
    torchkiln.compile(folder / "model.pt2", target="avx2").save(folder / "avx2.kiln")
    np.save(folder / "x.npy", X)
    script = """
import numpy as np, torchkiln
np.save("y.npy", torchkiln.load("all.kiln")(np.load("x.npy")))
torchkiln.load("avx2.kiln")
"""
    command = ["qemu-x86_64", "-cpu", "Nehalem", sys.executable, "-c", script]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert "built for x86-64-v3, and this processor lacks avx" in done.stderr
    assert_close(torch.from_numpy(np.load(folder / "y.npy")), network()(X))


@pytest.mark.skipif(not shutil.which("objdump"), reason="needs binutils")
def test_each_target_s_code_uses_its_own_registers(folder):
    for code in Artifact(folder / "all.kiln").codes.values():
        (folder / "code.o").write_bytes(code.content)
        text = subprocess.check_output(["objdump", "-d", folder / "code.o"], text=True)
        widest = next(name for name in ("zmm", "ymm", "xmm") if f"%{name}" in text)
        assert widest == {"x86-64-v4": "zmm", "x86-64-v3": "ymm", "x86-64": "xmm"}[code.manifest.level]


@pytest.mark.parametrize(
    "options", [{"target": "arm"}, {"target": []}, {"target": "avx2", "pipeline": "a-b"}]
)
def test_a_target_that_cannot_be_built_is_refused(options):
    with pytest.raises(TorchKilnError, match="target") as raised:
        torchkiln.compile(network(), (X,), **options)
    assert raised.value.code == "invalid_options"


def test_an_artifact_of_other_weights_fails(folder, capsys):
    with pytest.raises(AssertionError, match=r"all\.kiln fails parity"):
        torchkiln.assert_parity(network(1), (X,), artifact=folder / "all.kiln")
    with pytest.raises(TorchKilnError, match=r"artifact does not take a call.*\[7, 40\]"):
        torchkiln.compare(network(), (X[:2],), artifact=folder / "all.kiln")
    torch.export.save(torch.export.export(network(1), (X,)), folder / "other.pt2")
    for name, status in (("model.pt2", 0), ("other.pt2", 1)):
        capsys.readouterr()
        flags = ["--check-artifact", str(folder / "all.kiln"), "--json", "--timing-budget", "0"]
        assert main(["run", str(folder / name), *flags]) == status
        assert "all.kiln" in json.loads(capsys.readouterr().out)["notes"][-1]


def test_an_artifact_s_own_buffers_are_judged(tmp_path):
    args, kwargs = call([0, 1, 2])
    compiled = torchkiln.compile(Everything(), args, example_kwargs=kwargs, dynamic_shapes=DYNAMIC)
    for verdict in ("pass", "fail"):
        compiled.save(path := tmp_path / "model.kiln")
        report = torchkiln.compare(
            Everything(), args, example_kwargs=kwargs, artifact=path, timing_budget_s=0
        )
        assert {each.name: each.verdict for each in report.parity.state} == {
            "counter": "pass",
            "calls": verdict,
        }
        compiled(*args, **kwargs)


def test_nothing_is_built_unless_parity_passes(tmp_path):
    torch.export.save(torch.export.export(Fn(lambda x: x + torch.rand_like(x)), (X,)), tmp_path / "model.pt2")
    command = ["build", str(tmp_path / "model.pt2"), "-o", str(tmp_path / "model.kiln")]
    assert main(command) == 3 and not (tmp_path / "model.kiln").exists()
    assert main([*command, "--allow-inconclusive"]) == 0
    assert torchkiln.load(tmp_path / "model.kiln")(X).shape == X.shape


def test_a_dataset_is_judged_on_every_target_of_an_artifact(tmp_path):
    def compiled(limit):
        model = Fn(lambda x: x.clamp(max=limit))
        return model, torchkiln.compile(model, (X,), dynamic_shapes=([0],), target=TARGETS)

    (model, right), (_, wrong) = compiled(3), compiled(4)
    right.save(tmp_path / "right.kiln")
    # Every target but the best is wrong, and only on the last sample.
    right._bound.instance.siblings = wrong._bound.instance.siblings
    executable = replace(right._bound.build.executable, siblings=wrong._bound.build.executable.siblings)
    right._bound.build = replace(right._bound.build, executable=executable)
    right.save(tmp_path / "wrong.kiln")
    for name, verdict in (("right", "pass"), ("wrong", "fail")):
        dataset, path = iter([(X[:2],), (X[:1],), (X * 2,)]), tmp_path / f"{name}.kiln"
        report = torchkiln.compare(model, (X,), dataset=dataset, artifact=path, timing_budget_s=0)
        assert (report.dataset.samples, report.dataset.failed, verdicts(report)[RUNNABLE[0]]) == (
            3,
            0,
            "pass",
        )
        assert report.parity.verdict == verdicts(report)["portable"] == verdict
    assert "sample 2 fails" in report.parity.reason
