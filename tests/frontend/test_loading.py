import json
import pickle
import random
import sys
import types
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from tests import models
from tests.frontend.interpreted import Interpreted
from torchkiln._errors import TorchKilnError
from torchkiln.frontend.loading.load import adopt, load
from torchkiln.frontend.program.program import origin_of


@pytest.mark.parametrize("form", models.FORMATS)
@pytest.mark.parametrize("make", [models.convnet, models.transformer])
def test_the_content_decides_the_format(tmp_path, make, form):
    model, args = make()
    path = models.save(model, args, tmp_path / "model.pt2", form).rename(tmp_path / "model.onnx")
    loaded = Interpreted(path, args)
    assert loaded.model.format == form
    torch.testing.assert_close(loaded.model.eager(*args), model(*args))
    torch.testing.assert_close(loaded(*args), model(*args))
    assert loaded.model.arguments[0].dtype == args[0].dtype
    assert loaded.program.notes == ()


def test_an_archive_keeps_its_examples_and_a_trace_only_their_types(tmp_path):
    model, args = models.transformer()
    torch.testing.assert_close(load(models.save(model, args, tmp_path / "model.pt2")).examples.args, args)
    traced = load(models.save(model, (args[0], args[1].bool()), tmp_path / "model.pt", "torchscript"))
    assert traced.examples is None
    assert [argument.dtype for argument in traced.arguments] == [torch.int64, torch.bool]


@pytest.mark.parametrize("form", ["module", *models.FORMATS])
def test_operations_keep_their_module_and_line(tmp_path, form):
    model, args = models.convnet()
    source = model if form == "module" else models.save(model, args, tmp_path / "model.pt2", form)
    origins = [origin_of(node) for node in Interpreted(source, args).operations]
    assert [origin.module for origin in origins if "conv" in origin.op] == ["stem", "conv"]
    last = origins[-1]
    assert last.generated == (form == "fx")
    if form == "fx":
        assert last.text == "head = self.head(mean)"
    else:
        assert last.file == models.__file__
        assert last.line == models.ConvNet.forward.__code__.co_firstlineno + 3


def test_fx_lines_are_the_users_where_they_were_recorded():
    model, args = models.convnet()
    tracer = torch.fx.Tracer()
    tracer.record_stack_traces = True
    module = torch.fx.GraphModule(model, tracer.trace(model))
    last = origin_of(Interpreted(module, args).operations[-1])
    assert (last.file, last.text, last.generated) == (
        models.__file__,
        "return self.head(x.mean((2, 3)))",
        False,
    )


def test_a_line_in_a_helper_function_is_the_innermost():
    def helper(x):
        return x.tanh()

    (node,) = Interpreted(models.Fn(helper), (torch.ones(2),)).operations
    assert origin_of(node).text == "return x.tanh()"


@pytest.mark.parametrize("form", models.FORMATS)
def test_training_mode_runs_as_saved_with_a_hint(tmp_path, form):
    model, args = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), (torch.randn(5, 3),)
    loaded = Interpreted(models.save(model.train(), args, tmp_path / "model.pt2", form), args)
    loaded.check(*args)
    assert "eval()" in loaded.program.notes[0]
    torch.testing.assert_close(loaded.state, [weight.read() for weight in loaded.program.state])


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return self.linear(x) + torch.arange(x.size(1), device=torch.device("cpu"))


def as_if_saved_on_a_gpu(path):
    """Rewrites every device in the file, as no GPU is at hand."""
    moved = path.with_suffix(".gpu")
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(moved, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            if name.endswith(".json"):
                hook = lambda entry: {"type": "cuda", "index": 0} if entry.get("type") == "cpu" else entry  # noqa: E731
                data = json.dumps(json.loads(data, object_hook=hook))
            elif name.endswith(".pkl"):
                data = data.replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:0").replace(
                    b"'cpu'", b"'mps'"
                )
            elif name.endswith(".py"):
                data = data.replace(b'"cpu"', b'"cuda:0"')
            new.writestr(name, data)
    return moved


@pytest.mark.parametrize("form", models.FORMATS)
def test_a_model_saved_on_a_gpu_loads_on_the_cpu(tmp_path, form):
    model, args = Positions(), (torch.randn(2, 4),)
    path = as_if_saved_on_a_gpu(models.save(model, args, tmp_path / "model.pt2", form))
    assert b"cuda" in path.read_bytes()
    loaded = Interpreted(path, args)
    torch.testing.assert_close(loaded.model.eager(*args), model(*args))
    torch.testing.assert_close(loaded(*args), model(*args))


def truncated(path):
    data = models.save(*models.mlp(), path).read_bytes()
    path.write_bytes(data[: len(data) // 2])


def missing_class(path):
    module = sys.modules["elsewhere"] = types.ModuleType("elsewhere")
    module.Net = type("Net", (nn.Module,), {"__module__": "elsewhere"})
    try:
        torch.save(module.Net(), path)
    finally:
        del sys.modules["elsewhere"]


def arrays(path):
    with path.open("wb") as file:
        np.savez(file, np.ones(2))


BAD_FILES = {
    "an empty file": lambda path: path.touch(),
    "truncated": truncated,
    "cannot be read": lambda path: None,
    "text that begins 'hello": lambda path: path.write_text("hello"),
    "Git LFS": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"),
    "unknown data": lambda path: path.write_bytes(bytes(range(64))),
    "NumPy arrays": arrays,
    "safetensors": lambda path: safetensors.torch.save_file({"w": torch.ones(2)}, path),
    "plain pickle": lambda path: path.write_bytes(pickle.dumps([1])),
    "state_dict": lambda path: torch.save(models.mlp()[0].state_dict(), path),
    "checkpoint": lambda path: torch.save({"model": {}}, path, _use_new_zipfile_serialization=False),
    "a tensor of float32": lambda path: torch.save(torch.ones(2), path),
    "pickled Sequential": lambda path: torch.save(models.mlp()[0], path),
    "elsewhere.Net": missing_class,
}


@pytest.mark.parametrize("came", BAD_FILES)
def test_a_bad_file_is_named(tmp_path, came):
    BAD_FILES[came](tmp_path / "model.pt2")
    with pytest.raises(TorchKilnError, match=rf"Expected a torch\.export archive.*got .*{came}") as raised:
        load(tmp_path / "model.pt2")
    assert raised.value.status == 422
    assert raised.value.hint


@pytest.mark.parametrize("form", models.FORMATS)
def test_an_archive_with_a_part_cut_short_loads_or_is_refused(tmp_path, form):
    path = models.save(*models.mlp(), tmp_path / "model.pt2", form)
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    refused = 0
    for damaged in random.Random(0).sample(sorted(parts), 8):
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in parts.items():
                archive.writestr(name, data[: len(data) // 2] if name == damaged else data)
        try:
            load(path)
        except TorchKilnError as error:
            refused += error.code == "bad_model"
    assert refused


def test_custom_operators_that_are_not_installed_are_listed(tmp_path):
    model = nn.Sequential(models.Fn(lambda x: x.tanh()), models.Fn(lambda x: x.sin()))
    path = models.save(model, (torch.ones(2),), tmp_path / "model.pt2")
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "custom.pt2", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"torch.ops.aten.", b"torch.ops.mine."))
    with pytest.raises(
        TorchKilnError, match=r"mine\.tanh\.default in 0 at .*:\d+.*\n- mine\.sin\.default in 1 at"
    ):
        load(tmp_path / "custom.pt2")


def test_a_function_is_not_a_model():
    with pytest.raises(TorchKilnError, match=r"Expected an nn\.Module"):
        adopt(torch.relu)


def test_a_write_in_place_leaves_the_batch_of_an_upsampling_archive_dynamic():
    model = nn.Sequential(
        nn.Conv2d(1, 2, 1), nn.ReLU(inplace=True), nn.Upsample(scale_factor=2, mode="bilinear")
    )
    example = (torch.randn(2, 1, 3, 3),)
    program = torch.export.export(model.eval(), example, dynamic_shapes=({0: torch.export.Dim("batch")},))
    Interpreted(program, example).check(torch.randn(5, 1, 3, 3))
