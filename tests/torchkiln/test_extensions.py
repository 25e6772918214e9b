"""Code that uses a dot instruction runs where the processor has it, and is refused elsewhere."""

import shutil
import subprocess

import numpy as np
import pytest
import torch
from llvmlite import binding

import torchkiln
from tests.backend.builds import Function
from torchkiln import TorchKilnError
from torchkiln._cli import main
from torchkiln.backend.runtime import cpu
from torchkiln.backend.target import find_target

VNNI = next((name for name in find_target().extensions if name.endswith("vnni")), None)
X = torch.arange(64, dtype=torch.uint8).view(2, 32) * 4
MODEL = Function(lambda w, x: x.int() @ w.int(), torch.arange(-128, 128, dtype=torch.int8).view(32, 8))

pytestmark = pytest.mark.skipif(VNNI is None, reason="needs VNNI")


def test_an_artifact_is_refused_without_its_extension_unless_its_target_was_named(tmp_path, monkeypatch):
    torchkiln.compile(MODEL, (X,)).save(tmp_path / "host.kiln")
    torchkiln.compile(MODEL, (X,), target=find_target().name).save(tmp_path / "named.kiln")
    assert torch.equal(torchkiln.load(tmp_path / "host.kiln")(X), MODEL(X))
    features = {**binding.get_host_cpu_features(), VNNI: False}
    monkeypatch.setattr(binding, "get_host_cpu_features", lambda: features)
    cpu.missing_features.cache_clear()
    try:
        with pytest.raises(TorchKilnError, match=f"lacks {VNNI}"):
            torchkiln.load(tmp_path / "host.kiln")
        assert torch.equal(torchkiln.load(tmp_path / "named.kiln")(X), MODEL(X))
    finally:
        cpu.missing_features.cache_clear()


@pytest.mark.slow
@pytest.mark.skipif(
    not (shutil.which("gcc") and shutil.which("qemu-x86_64")), reason="needs gcc and qemu-user"
)
def test_the_c_runtime_checks_the_extension(tmp_path):
    torch.export.save(torch.export.export(MODEL, (X,)), tmp_path / "model.pt2")
    assert main(["build", str(tmp_path / "model.pt2"), "--c", str(tmp_path / "c")]) == 0
    subprocess.run(["make", "-s", "-C", tmp_path / "c", "CFLAGS=-Wall -Wextra -Werror"], check=True)
    X.numpy().tofile(tmp_path / "x")
    command = ["c/example", "x", "y"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert np.fromfile(tmp_path / "y", np.int32).tolist() == MODEL(X).flatten().tolist()
    older = subprocess.run(
        ["qemu-x86_64", "-cpu", "Haswell", *command], cwd=tmp_path, capture_output=True, text=True
    )
    assert older.returncode and f"needs {VNNI}" in older.stderr
