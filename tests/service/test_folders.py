"""What the server does with a folder that a worker has had, even one that was not confined."""

import os

import numpy as np
import pytest
import safetensors.numpy

from torchkiln._errors import TorchKilnError
from torchkiln._schemas.report import Report
from torchkiln.service.jobs.cache import UploadCaches
from torchkiln.service.jobs.folders import job_folder, plain_files
from torchkiln.service.jobs.kinds import collect
from torchkiln.service.routes.openapi import EXAMPLES
from torchkiln.service.store.records import Job


def test_links_and_pipes_are_neither_read_nor_followed(tmp_path):
    secrets = tmp_path / "secrets"
    secrets.mkdir()
    (secrets / "key").write_text("secret")
    with job_folder(tmp_path, {"model": secrets / "key"}) as folder:
        (folder.made / "plain").write_text("")
        (folder.made / "soft").symlink_to(secrets / "key")
        (folder.made / "hard").hardlink_to(secrets / "key")
        (folder.made / "folder").symlink_to(secrets)
        (folder.made / "locked").mkdir(mode=0)
        os.mkfifo(folder.made / "pipe")
        assert list(plain_files(folder.made)) == ["plain"]
        assert plain_files(folder.made / "folder") == {}
    assert sorted(tmp_path.rglob("*")) == [secrets, secrets / "key"]


def test_only_known_roles_are_kept_and_outputs_must_match_the_report(tmp_path):
    report = Report.model_validate(EXAMPLES["done"])
    job = Job(kind="run", name="net", model_id="0" * 64)
    (tmp_path / "result").write_text(report.model_dump_json())
    (tmp_path / "model").write_text("in place of the upload")
    for role in ("outputs.compiled", "outputs.eager"):
        safetensors.numpy.save_file({"output_0": np.zeros(report.outputs[0].shape)}, tmp_path / role)
    summary, kept = collect(job, tmp_path)
    assert (summary.verdict, sorted(kept)) == ("pass", ["outputs.compiled", "outputs.eager", "result"])
    for forged in (b"junk", safetensors.numpy.save({"../output_0": np.zeros(report.outputs[0].shape)})):
        (tmp_path / "outputs.eager").write_bytes(forged)
        with pytest.raises(TorchKilnError, match="not the tensors in its report"):
            collect(job, tmp_path)


def test_the_cache_drops_its_oldest_uploads_and_nothing_else(tmp_path):
    root, left = tmp_path / "cache", tmp_path / "left"
    (root / "not ours").mkdir(parents=True)
    left.mkdir()
    (left / "entry").write_bytes(bytes(100))
    caches = UploadCaches(root, max_bytes=400)
    for age, digit in enumerate("012345"):
        caches.save(digit * 64, None, left)
        os.utime(root / (digit * 64), (age, age))
    assert sorted(path.name[0] for path in root.iterdir()) == [*"2345n"]
