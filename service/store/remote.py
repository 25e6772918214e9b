"""Files at an fsspec URL. Those in use are mirrored on this machine's disk, and never held in memory."""

import hashlib
import re
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import fsspec
from fsspec import AbstractFileSystem

from torchkiln._errors import Code, TorchKilnError
from torchkiln.service.core.errors import is_disk_full
from torchkiln.service.store.files import Files, FileStore, StagedFile

# These show an object only once it is whole, and can rename one only by copying it.
_OBJECT_STORES = {"abfs", "az", "gcs", "gs", "s3", "s3a"}
_IN_USE_S = 60  # whoever was given a path has opened it by then


def open_files(url: str, server_id: str, mirror: Path, mirror_bytes: float) -> Files:
    with _explained(url, "start"):
        filesystem, root = fsspec.url_to_fs(url)
        if "file" in _protocols(filesystem):
            files: Files = FileStore(Path(root).resolve(), server_id)
        else:
            files = RemoteFiles(url, server_id, _Mirror(mirror, mirror_bytes))
        files.create_staging()
    return files


class _Mirror:
    """Local copies of remote files, evicted least recently used first."""

    def __init__(self, root: Path, max_bytes: float) -> None:
        root.mkdir(exist_ok=True)
        self.root = root
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._sizes: dict[str, tuple[int, float]] = {}  # with the time of use, oldest first
        self._total = 0

    def use(self, sha256: str) -> bool:
        with self._lock:
            if found := self._sizes.pop(sha256, None):
                self._sizes[sha256] = found[0], time.monotonic()
        return found is not None and (self.root / sha256).exists()

    def add(self, path: Path, sha256: str) -> None:
        size = path.stat().st_size
        with self._lock:
            self._drop(sha256, replacement=path)
            self._sizes[sha256] = size, time.monotonic()
            self._total += size
            while self._total > self._max_bytes:
                oldest, (_, used) = next(iter(self._sizes.items()))
                if time.monotonic() - used < _IN_USE_S:
                    break
                self._drop(oldest)

    def drop(self, sha256: str) -> None:
        with self._lock:
            self._drop(sha256)

    def _drop(self, sha256: str, replacement: Path | None = None) -> None:
        if replacement:
            replacement.replace(self.root / sha256)
        else:
            (self.root / sha256).unlink(missing_ok=True)
        self._total -= self._sizes.pop(sha256, (0, 0))[0]


class RemoteFiles:
    def __init__(self, url: str, server_id: str, mirror: _Mirror) -> None:
        self._url = url
        self._server_id = server_id
        self._mirror = mirror
        filesystem, root = fsspec.url_to_fs(url)
        self._root = root.rstrip("/")
        self._shared = filesystem if filesystem.async_impl else None

    def path(self, sha256: str) -> Path:
        if not self._mirror.use(sha256):
            self._fetch(sha256)
        return self._mirror.root / sha256

    def put(self, staged: StagedFile) -> None:
        self.copy_in(staged.path, staged.sha256)
        self._mirror.add(staged.path, staged.sha256)

    def copy_in(self, source: Path, sha256: str) -> None:
        target = self._name(sha256)
        with self._connected() as filesystem:
            if filesystem.exists(target):
                return
            if _protocols(filesystem) & _OBJECT_STORES:
                filesystem.put_file(str(source), target)
                return
            partial = f"{self._staging(self._server_id)}/{uuid.uuid4().hex}"
            try:
                for name in (partial, target):
                    _make_folder(filesystem, name.rpartition("/")[0])
                filesystem.put_file(str(source), partial)
                filesystem.mv(partial, target)
            except Exception:
                with suppress(Exception):
                    filesystem.rm_file(partial)
                if not filesystem.exists(target):  # or another server was first, and SFTP will not overwrite
                    raise

    def remove(self, sha256: str) -> None:
        self._mirror.drop(sha256)
        with self._connected() as filesystem, _unless_missing(filesystem, self._name(sha256)):
            filesystem.rm(self._name(sha256))

    def create_staging(self) -> None:
        staging = self._staging(self._server_id)
        with self._connected() as filesystem:
            if not _protocols(filesystem) & _OBJECT_STORES:  # there it would make a mistyped bucket
                _make_folder(filesystem, staging)
            filesystem.pipe_file(f"{staging}/here", b"\n")

    def has_staging(self, server_id: str) -> bool:
        with self._connected() as filesystem:
            return bool(filesystem.exists(f"{self._staging(server_id)}/here"))

    def remove_staging(self, server_id: str) -> None:
        with self._connected() as filesystem, _unless_missing(filesystem, self._staging(server_id)):
            filesystem.rm(self._staging(server_id), recursive=True)

    def _fetch(self, sha256: str) -> None:
        partial = self._mirror.root / f"{uuid.uuid4().hex}.partial"
        try:
            with self._connected() as filesystem, _unless_missing(filesystem, self._name(sha256)):
                filesystem.get_file(self._name(sha256), str(partial))
                with partial.open("rb") as file:
                    if hashlib.file_digest(file, "sha256").hexdigest() != sha256:
                        raise _damaged(sha256)
                self._mirror.add(partial, sha256)
        finally:
            partial.unlink(missing_ok=True)

    @contextmanager
    def _connected(self) -> Iterator[AbstractFileSystem]:
        """A synchronous file system has one connection, which threads cannot share, and may lose it."""
        with _explained(self._url, "store"):
            filesystem = self._shared or fsspec.url_to_fs(self._url, skip_instance_cache=True)[0]
            filesystem.invalidate_cache()  # other servers write too
            yield filesystem

    def _name(self, sha256: str) -> str:
        return f"{self._root}/{sha256[:2]}/{sha256}"

    def _staging(self, server_id: str) -> str:
        return f"{self._root}/servers/{server_id}"


def _protocols(filesystem: AbstractFileSystem) -> set[str]:
    return {filesystem.protocol} if isinstance(filesystem.protocol, str) else set(filesystem.protocol)


def _make_folder(filesystem: AbstractFileSystem, folder: str) -> None:
    try:
        filesystem.makedirs(folder, exist_ok=True)
    except Exception:  # another server may have made it, or one above it, after fsspec checked for it
        filesystem.invalidate_cache()
        filesystem.makedirs(folder, exist_ok=True)


@contextmanager
def _unless_missing(filesystem: AbstractFileSystem, name: str) -> Iterator[None]:
    """Ignores an error if the file is missing. Protocols differ in which error that is."""
    try:
        yield
    except FileNotFoundError:
        pass
    except Exception:
        filesystem.invalidate_cache()
        with suppress(FileNotFoundError):
            filesystem.info(name)
            raise


@contextmanager
def _explained(url: str, stage: str) -> Iterator[None]:
    try:
        yield
    except TorchKilnError:
        raise
    except Exception as error:
        if is_disk_full(error):
            raise
        cause = f"{type(error).__name__}: {error}"
        for password in re.findall(r"://[^/:@]*:([^/]+)@", url):
            cause = cause.replace(password, "[redacted]")
        hint = "Check that TORCHKILN_FILES_URL is right, that its server is up, and the credentials."
        raise TorchKilnError(
            f"The file store cannot be used ({cause.rstrip('.')}).",
            code=Code.FILES_UNAVAILABLE,
            stage=stage,
            hint="Install the package for its protocol." if isinstance(error, ImportError) else hint,
        ) from None


def _damaged(sha256: str) -> TorchKilnError:
    return TorchKilnError(
        f"The file store's copy of {sha256} does not have that hash.",
        code=Code.FILE_DAMAGED,
        hint="Restore the file from a backup, or delete the runs that use it.",
    )
