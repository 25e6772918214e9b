"""How an artifact stores its weights, and maps them."""

import os
import shutil
import threading

import psutil
import pytest
import torch
from torch.testing import assert_close

import torchkiln
from tests.torchkiln.artifact_models import WORDS, Tied
from torchkiln import TorchKilnError

IDS = torch.tensor([[0, WORDS - 1, 17, 4096, 5]])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "tied.kiln"
    torchkiln.compile(Tied(), (IDS,), dynamic_shapes={"ids": [1]}).save(path)
    return path


def check(loaded):
    for ids in (IDS, IDS[:, 1:2], IDS.repeat(1, 7)):
        assert_close(loaded(ids), Tied()(ids), rtol=1e-4, atol=1e-4)


def mapped_bytes(path):
    return sum(region.size for region in psutil.Process().memory_maps() if region.path == str(path))


def test_tied_weights_are_stored_once(saved):
    assert saved.stat().st_size < 1.05 * sum(weight.nbytes for weight in Tied().parameters())
    loaded = torchkiln.load(saved)
    check(loaded)
    with pytest.raises(TorchKilnError, match=str(WORDS)):
        loaded(torch.tensor([[0, WORDS]]))


def test_a_tied_table_of_half_precision_gives_its_exact_rows():
    model, ids = Tied(torch.bfloat16), IDS[:, 1:2]
    assert torch.equal(torchkiln.compile(model, (ids,))(ids)[0], model(ids)[0])


def test_weights_are_mapped_until_the_model_goes(saved, tmp_path):
    path = shutil.copy(saved, tmp_path / "model.kiln")
    copied = torchkiln.load(path, mmap=False)
    assert mapped_bytes(path) == 0
    loaded = torchkiln.load(path)
    assert mapped_bytes(path) > 0.9 * path.stat().st_size
    del loaded
    assert mapped_bytes(path) == 0
    path.write_bytes(b"")
    check(copied)


@pytest.mark.parametrize("truncate", [False, True])
def test_a_file_that_is_written_over_is_never_run(saved, tmp_path, truncate):
    path = shutil.copy(saved, tmp_path / "model.kiln")
    loaded = torchkiln.load(path)
    os.utime(path, (0, 0))
    check(loaded)
    with path.open("r+b") as file:
        file.seek(1 << 20)
        file.truncate() if truncate else file.write(b"damage")
    with pytest.raises(TorchKilnError, match="written over after it was loaded"):
        loaded(IDS)


def test_a_file_that_is_replaced_or_piped_works(saved, tmp_path):
    path = shutil.copy(saved, tmp_path / "model.kiln")
    loaded = torchkiln.load(path)
    path.unlink()
    os.mkfifo(path)
    check(loaded)
    threading.Thread(target=path.write_bytes, args=(saved.read_bytes(),)).start()
    check(torchkiln.load(path))
