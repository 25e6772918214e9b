"""Archives that other releases of PyTorch saved. `archives/write.py` says how each was made."""

import json
import logging
import zipfile
from pathlib import Path

import pytest
import torch

from tests import models
from tests.frontend.archives import write
from tests.frontend.interpreted import Interpreted
from torchkiln._errors import TorchKilnError
from torchkiln.frontend.loading.load import load
from torchkiln.frontend.program.program import origin_of

ARCHIVES = Path(write.__file__).parent
each_release = pytest.mark.parametrize(
    "release", ["2.4.1", "2.5.1", "2.6.0", "2.7.1", "2.8.0", "2.9.1", "2.12.1"]
)


@pytest.fixture(autouse=True)
def no_warning_is_logged(caplog):
    yield
    assert [record for record in caplog.get_records("call") if record.levelno >= logging.WARNING] == []


@each_release
def test_a_gpu_archive_with_missing_classes_gives_the_model_s_results(release):
    loaded = Interpreted(ARCHIVES / release / "tagger_gpu.pt2", *write.tagger_call())
    assert "GPU" in loaded.model.notes[0]
    assert [argument.name for argument in loaded.model.arguments] == ["x", "mask"]
    torch.testing.assert_close(loaded.model.examples.args, write.tagger_call()[0])
    lines = {origin_of(node).text for node in loaded.operations}
    assert "logits = self.head(x.flatten(0, 1)) * self.gain * self.calls" in lines
    model = write.Tagger()
    for batch, length in (2, 3), (5, 7), (1, 2):
        args, kwargs = write.tagger_call(batch, length)
        expected = model(*args, **kwargs)
        for result in loaded(*args, **kwargs), loaded.model.eager(*args, **kwargs):
            torch.testing.assert_close((result.logits, result.best), (expected.logits, expected.best))
    args, kwargs = write.tagger_call(batch=65)
    with pytest.raises(TorchKilnError, match="64"):
        loaded(*args, **kwargs)


@each_release
def test_subgraphs_and_computed_sizes(release):
    loaded = Interpreted(ARCHIVES / release / "branching.pt2", (write.wave(6),))
    assert loaded.model.notes == ()
    ones = torch.ones(9)
    torch.testing.assert_close(loaded(ones), ((ones * 2).sin(), torch.ones(7)))
    torch.testing.assert_close(loaded(x=-ones[:4]), ((ones[:4] * 2).cos(), torch.ones(4)))


@each_release
def test_a_size_from_data(release):
    loaded = Interpreted(ARCHIVES / release / "selecting.pt2", ({"values": write.wave(6)},))
    for values in write.wave(6), torch.zeros(6), torch.ones(6):
        torch.testing.assert_close(loaded(batch={"values": values}), values[values > 0])


def edited(folder, archive, edit):
    with zipfile.ZipFile(archive) as old, zipfile.ZipFile(folder / "model.pt2", "w") as new:
        for name in old.namelist():
            data = old.read(name)
            if name.endswith(("/model.json", "program.json")):
                data = json.dumps(json.loads(data, object_hook=edit))
            new.writestr(name, data)
    return folder / "model.pt2"


def from_a_later_release(folder, edit):
    """No later release exists, so this edits an archive in the ways that releases have differed."""
    current = models.save(models.Fn(lambda x: (x * 2).sin()), (torch.ones(3),), folder / "current.pt2")
    later = lambda entry: entry | {"torch_version": "2.99.0+cu140"} if "torch_version" in entry else entry  # noqa: E731
    return edited(folder, current, lambda entry: edit(later(entry)))


def test_a_later_release_loads_if_it_only_adds_fields(tmp_path):
    def add_fields(entry):
        return entry | {"minor": 99, "novel": 1} if entry.keys() & {"minor", "target"} else entry

    loaded = load(from_a_later_release(tmp_path, add_fields))
    torch.testing.assert_close(loaded.eager(torch.ones(3)), torch.full((3,), 2.0).sin())


def in_sine(change):
    return lambda entry: (
        entry | change(entry) if entry.get("target") == "torch.ops.aten.sin.default" else entry
    )


LATER_CHANGES = {
    "schema has version 99": lambda entry: entry | {"major": 99} if "major" in entry else entry,
    "no operator aten.novel.default": in_sine(lambda node: {"target": "torch.ops.aten.novel.default"}),
    "aten.sin.default has no argument 'degrees'": in_sine(
        lambda node: {"inputs": [*node["inputs"], {"name": "degrees", "arg": {"as_bool": True}}]}
    ),
    "as_novel": in_sine(lambda node: {"inputs": [{"name": "self", "arg": {"as_novel": 1}}]}),
}


@pytest.mark.parametrize("cause", LATER_CHANGES)
def test_what_a_later_release_changed_is_refused_by_name(tmp_path, cause):
    with pytest.raises(TorchKilnError, match=rf"saved by PyTorch 2\.99\.0, .*{cause}") as raised:
        load(from_a_later_release(tmp_path, LATER_CHANGES[cause]))
    assert raised.value.code == "bad_model"
    assert "install PyTorch 2.99.0" in raised.value.hint


def test_a_schema_that_is_too_old_is_refused_with_a_way_out(tmp_path):
    oldest = ARCHIVES / "2.4.1/branching.pt2"
    path = edited(tmp_path, oldest, lambda e: e | {"schema_version": 2} if "schema_version" in e else e)
    with pytest.raises(TorchKilnError, match=r"saved by PyTorch 2\.4 or earlier.*version 2") as raised:
        load(path)
    assert "TorchScript" in raised.value.hint
