"""Damage, lost connections and refused deletions, in each kind of file store."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from tests.service.ftp import Ftp
from tests.service.server import eventually
from tests.service.sftp import Sftp
from torchkiln._errors import TorchKilnError
from torchkiln.service.store.remote import open_files

SERVER_ID = "0" * 32


@pytest.fixture(autouse=True)
def no_keys_of_the_user(monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "sftp", {"allow_agent": False, "look_for_keys": False})


@pytest.mark.parametrize("kind", [None, Ftp, Sftp])
def test_a_damaged_file_is_refused_until_it_is_put_again(kind, stage, tmp_path):
    with ExitStack() as stack:
        url = stack.enter_context(kind(tmp_path)).url if kind else f"file://{tmp_path}/store"
        files = stack.enter_context(closing(open_files(url, SERVER_ID, tmp_path / "mirror", 2**20)))
        sha256 = stage(b"intact").sha256
        files.put(stage(b"intact"))
        stored, mirrored = tmp_path / "store" / sha256[:2] / sha256, tmp_path / "mirror" / sha256
        if kind:
            mirrored.write_bytes(b"intacT")
            assert files.path(sha256).read_bytes() == b"intact"
            mirrored.unlink()
        for damaged in (b"intacT", b"int", b""):
            stored.write_bytes(damaged)
            with pytest.raises(TorchKilnError, match=sha256) as raised:
                files.path(sha256)
            assert raised.value.code == "file_damaged" and files.digest(sha256) not in (None, sha256)
        files.put(stage(b"intact"))
        assert stored.read_bytes() == files.path(sha256).read_bytes() == b"intact"
        files.remove(sha256)
        assert files.digest(sha256) is None and not files.path(sha256).exists()


def test_sftp_keeps_one_connection_and_replaces_a_lost_one(stage, tmp_path):
    def churn(file):
        files.put(file)
        assert files.digest(file.sha256) == file.sha256
        files.remove(file.sha256)

    sftp, threads = Sftp(tmp_path), set(threading.enumerate())
    with sftp:
        files = open_files(sftp.url, SERVER_ID, tmp_path / "mirror", 2**20)
        churn(stage(b"first"))
        (client,) = eventually(lambda: len(found := sftp.clients()) == 1 and found, timeout=10)
        for number in range(3):
            churn(stage(b"%d" % number))
        assert sftp.clients() == [client]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(churn, [stage(b"%d" % number) for number in range(8)]))
        eventually(lambda: len(sftp.clients()) == 1, timeout=10)
    with sftp:
        assert files.has_staging(SERVER_ID)
        files.close()
        eventually(lambda: not sftp.clients() and set(threading.enumerate()) <= threads, timeout=10)


class KeepsEverything(MemoryFileSystem):
    """As s3fs is without the right to delete: it reports no error."""

    protocol = "keeps"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("keeps:/"))

    def rm(self, path, **_):
        pass

    def mv(self, source, target):
        self.cp_file(source, target)


def test_a_deletion_that_did_nothing_is_an_error(stage, tmp_path):
    fsspec.register_implementation("keeps", KeepsEverything, clobber=True)
    files, file = open_files("keeps://bucket", SERVER_ID, tmp_path / "mirror", 2**20), stage(b"kept")
    files.put(file)
    with pytest.raises(TorchKilnError, match="still there"):
        files.remove(file.sha256)
