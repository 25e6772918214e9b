"""`compiled.save` and `torchkiln.load`."""

import json
import random
import subprocess
import venv
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from llvmlite import binding
from torch import nn
from torch.export import Dim
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import torchkiln
from tests.models import Fn
from tests.torchkiln.artifact_models import DYNAMIC, Everything, call
from torchkiln import TorchKilnError
from torchkiln.backend.runtime import cpu

ROOT = Path(__file__).parents[2]
# Each was written by the first release of its format, and holds the portable target. Never replace one.
VERSION_1, VERSION_2 = (Path(__file__).with_name(f"version_{number}.kiln") for number in (1, 2))
CALLS = [([0, 4, 2], 1.0), ([1], -9.0), ([3, 3, 0, 1, 2, 4, 4], 0.25)]


def as_numpy(tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().numpy(), tree)


def reloaded(compiled, folder):
    compiled.save(folder / "model.kiln")
    return torchkiln.load(folder / "model.kiln")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    args, kwargs = call([0, 1, 2])
    path = tmp_path_factory.mktemp("artifacts") / "everything.kiln"
    torchkiln.compile(Everything(), args, example_kwargs=kwargs, dynamic_shapes=DYNAMIC).save(path)
    return path


@pytest.mark.parametrize("convert", [as_numpy, lambda tree: tree], ids=["arrays", "tensors"])
@pytest.mark.parametrize("stored", [None, VERSION_1, VERSION_2], ids=["new", "version 1", "version 2"])
def test_it_behaves_as_the_model_does(saved, stored, convert):
    loaded, model = torchkiln.load(stored or saved), Everything()
    for ids, shift in CALLS:
        args, kwargs = convert(call(ids, shift))
        actual = loaded(*args, **kwargs)
        eager_args, _ = call(ids, shift)
        expected = convert(model(*eager_args, **kwargs))
        assert_close(actual, expected)
        assert actual["pair"]._fields == ("chosen", "positive") and actual["rest"][3] is args[1]
        assert type(actual["pair"].chosen) is type(args[1])


def changed(**changes):
    (batch, counter), kwargs = as_numpy(call([0, 1, 2]))
    given = {**batch, "counter": counter, **kwargs, **changes}
    return {"batch": {name: given.pop(name) for name in batch}, **given}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ids": np.array([0, 1, 7])}, "run-time check failed.*7"),
        ({"ids": np.array([0, 1])}, r"axis 0 of 'batch_\w+' to be \d, to agree with batch_\w+.size\(0\)"),
        ({"ids": np.zeros((3, 1), np.int64)}, r"'batch_ids' to have shape \[\*\], got \[3, 1\]"),
        ({"ids": np.zeros(3)}, "'batch_ids' to be int64, got float64"),
        ({"ids": [0, 1, 2]}, "'batch_ids' to be a NumPy array or a tensor, got a list of 3"),
        ({"ids": torch.zeros(3, dtype=torch.int64, device="meta")}, "dense tensor on the CPU"),
        ({"extra": ()}, r"batch\['extra'\]' to be a tuple of 1"),
        ({"scale": 2.0}, "'scale' to be 0.5, got 2.0"),
        ({"other": 1}, r"Expected 3 input\(s\) \(batch, counter, scale\), got 4"),
        ({"counter": np.frombuffer(b"ab", np.uint8)}, "changes 'counter' in place, but it is read-only"),
    ],
)
def test_a_wrong_call_is_explained_and_changes_nothing(saved, changes, message):
    loaded = torchkiln.load(saved)
    with pytest.raises(TorchKilnError, match=message):
        loaded(**changed(**changes))
    assert loaded(**changed())["rest"][0] == 1


def test_arrays_may_have_any_strides_and_byte_order(saved):
    loaded = torchkiln.load(saved)
    awkward = changed(ids=np.array([2, 9, 1, 9, 0], ">i8")[::-2], extra=[np.zeros((4, 3), np.float32).T])
    assert_close(loaded(**awkward)["pair"], loaded(**changed())["pair"])


def test_the_weights_and_buffers_are_those_that_the_compiled_model_holds(tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), torch.randn(6, 4)
    compiled = torchkiln.compile(model, (x,))
    model[0].weight.data.zero_()
    loaded = reloaded(compiled, tmp_path)
    results = []
    for side in (compiled, loaded):
        torch.manual_seed(1)
        results.append([side(x), side(x)])
    assert_close(*results, rtol=0, atol=0)
    assert not np.array_equal(loaded(x.numpy()), loaded(x.numpy()))


def test_export_s_ranges_and_derived_sizes_are_checked(tmp_path):
    half = Dim("half", min=3, max=8)
    examples = torch.ones(4, dtype=torch.bfloat16), torch.ones(9)
    shapes = (({0: half}, {0: 2 * half + 1}),)
    program = torch.export.export(Fn(lambda a, b: a + b.sum()), examples, dynamic_shapes=shapes)
    loaded = reloaded(torchkiln.compile(program, pipeline="reference"), tmp_path)
    assert_close(loaded(torch.ones(8).bfloat16(), torch.ones(17)), torch.full((8,), 18).bfloat16())
    for first, second, message in ((9, 19, "at most 8"), (2, 5, "at least 3"), (4, 8, "to be 9, to agree")):
        with pytest.raises(TorchKilnError, match=message):
            loaded(torch.ones(first).bfloat16(), torch.ones(second))


def test_each_version_is_saved_and_they_share_their_buffers(tmp_path):
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.arange(2.0**18).view(512, 512) % 7)
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            y = x @ self.weight + self.calls
            return -y if x.size(0) == 1 else y * 2 if x.size(0) < 8 else y

    model, sizes = Branching(), (3, 1, 9, 2, 1)
    compiled = torchkiln.compile(Branching(), (torch.ones(3, 512),), dynamic_shapes=([0],))
    assert_close(compiled(torch.ones(9, 512)), model(torch.ones(9, 512)))
    loaded = reloaded(compiled, tmp_path)
    assert_close(*([side(torch.ones(size, 512)) for size in sizes] for side in (loaded, model)))
    with pytest.raises(TorchKilnError, match=r"shape \[\*, 512\], got \[1, 5\]"):
        loaded(torch.ones(1, 5))
    assert len(loaded._versions) > 1


def test_code_from_a_user_s_own_pipeline_is_not_saved(tmp_path):
    compiled = torchkiln.compile(nn.ReLU(), (torch.ones(2),), pipeline="reference")
    build = compiled._bound.build
    compiled._bound.build = replace(build, options=replace(build.options, pipeline="convert-to-llvm"))
    with pytest.raises(TorchKilnError, match="your own pipeline"):
        compiled.save(tmp_path / "model.kiln")


def test_a_model_that_reads_memory_needs_the_example_s_layout(tmp_path):
    model, x = Fn(lambda x: x.as_strided((3,), (1,)) + 0), np.arange(6.0).reshape(2, 3)
    loaded = reloaded(torchkiln.compile(model, (torch.tensor(x),)), tmp_path)
    assert loaded(x).tolist() == [0, 1, 2]
    with pytest.raises(TorchKilnError, match="lies in memory"):
        loaded(np.asfortranarray(x))


def refusal(content, tmp_path):
    (tmp_path / "bad.kiln").write_bytes(content)
    with pytest.raises(TorchKilnError) as raised:
        torchkiln.load(tmp_path / "bad.kiln")
    return raised.value


@pytest.mark.parametrize("stored", [VERSION_1, VERSION_2], ids=["version 1", "version 2"])
def test_a_damaged_file_is_never_run(tmp_path, stored):
    content, chance = stored.read_bytes(), random.Random(0)
    for length in (3, 20, 24, len(content) // 2, len(content) - 1):
        assert "truncated" in refusal(content[:length], tmp_path).message
    for place in (*range(12, 64), *chance.sample(range(len(content)), 50)):
        flipped = bytearray(content)
        flipped[place] ^= 1 << chance.randrange(8)
        assert refusal(flipped, tmp_path).code == "bad_artifact"


def test_other_files_are_told_apart(tmp_path):
    content = VERSION_1.read_bytes()
    assert "not a TorchKiln artifact" in refusal(b"PK\x03\x04" + bytes(99), tmp_path).message
    assert "is empty" in refusal(b"", tmp_path).message
    assert "format version 3" in refusal(content[:8] + b"\x03" + content[9:], tmp_path).message
    with pytest.raises(TorchKilnError, match=r"torchkiln\.load"):
        torchkiln.compile(VERSION_1)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    compiled = torchkiln.compile(nn.ReLU(), (torch.ones(2),))
    (tmp_path / "model.kiln").write_text("old")

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(TorchKilnError, match="cannot be written: No space"):
        compiled.save(tmp_path / "model.kiln")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("model.kiln", "old")]


@pytest.mark.skipif(bool(cpu.missing_features("x86-64-v3")), reason="every processor runs portable code")
def test_a_processor_that_lacks_instructions_is_told_which(saved, monkeypatch):
    features = {**binding.get_host_cpu_features(), "avx2": False, "fma": False}
    monkeypatch.setattr(binding, "get_host_cpu_features", lambda: features)
    cpu.missing_features.cache_clear()
    try:
        with pytest.raises(TorchKilnError, match="lacks avx2, fma"):
            torchkiln.load(saved)
        torchkiln.load(VERSION_1)
    finally:
        cpu.missing_features.cache_clear()


@pytest.mark.slow
def test_the_runtime_package_runs_it_with_neither_torch_nor_torch_mlir(saved, tmp_path):
    venv.create(tmp_path, with_pip=True)
    subprocess.run([tmp_path / "bin/pip", "install", "-q", "--no-compile", ROOT / "runtime"], check=True)
    for words, status, text in (
        (["--version"], 0, "torchkiln-runtime"),
        (["run", saved], 2, "`torchkiln run` needs torch, which is not installed"),
        (["serve"], 2, "is not installed"),
    ):
        done = subprocess.run([tmp_path / "bin/torchkiln", *words], capture_output=True, text=True)
        assert done.returncode == status and text in done.stdout + done.stderr
    script = """
import importlib.util, json, sys, numpy as np, torchkiln
assert not importlib.util.find_spec("torch") and not importlib.util.find_spec("torch_mlir")
torchkiln.Client().close()
batch = {"ids": np.array([0, 4]), "extra": [np.ones((2, 4), np.float32)]}
result = torchkiln.load(sys.argv[1], threads=2)(batch, np.zeros(2, np.uint8), scale=0.5)
print(json.dumps(result["pair"].chosen.tolist()))
"""
    printed = subprocess.check_output([tmp_path / "bin/python", "-I", "-c", script, saved])
    args, kwargs = call([0, 4], 1.0)
    assert_close(torch.tensor(json.loads(printed)), Everything()(*args, **kwargs)["pair"].chosen)
