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
from torchkiln.service.store.connections import Connections
from torchkiln.service.store.files import DamagedFile, Files, FileStore, StagedFile, digest_of

# These show an object only once it is whole, and can rename one only by copying it.
_OBJECT_STORES = {"abfs", "az", "gcs", "gs", "s3", "s3a"}
_IN_USE_S = 60  # whoever was given a path has opened it by then


def open_files(url: str, server_id: str, mirror: Path, mirror_bytes: float) -> Files:
    """Opens the store at a URL. With no `server_id` it is only read, and gets no staging folder."""
    with _explained(url, "start"):
        filesystem, root = fsspec.url_to_fs(url, skip_instance_cache=True)
        if "file" in _protocols(filesystem):
            files: Files = FileStore(Path(root).resolve(), server_id)
        else:
            files = RemoteFiles(Connections(url, filesystem, root), server_id, _Mirror(mirror, mirror_bytes))
        if server_id:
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
    def __init__(self, connections: Connections, server_id: str, mirror: _Mirror) -> None:
        self._connections = connections
        self._server_id = server_id
        self._mirror = mirror
        self._root = connections.root.rstrip("/")

    def path(self, sha256: str) -> Path:
        mirrored = self._mirror.root / sha256
        if self._mirror.use(sha256) and digest_of(mirrored) == sha256:
            return mirrored
        self._mirror.drop(sha256)
        with self._downloaded(sha256) as copy:
            if (found := digest_of(copy)) == sha256:
                self._mirror.add(copy, sha256)
            elif found is not None:
                raise DamagedFile(sha256)
        return mirrored

    def digest(self, sha256: str) -> str | None:
        with self._downloaded(sha256) as copy:
            return digest_of(copy)

    def put(self, staged: StagedFile) -> None:
        self.copy_in(staged.path, staged.sha256)
        self._mirror.add(staged.path, staged.sha256)

    def copy_in(self, source: Path, sha256: str) -> None:
        target = self._name(sha256)
        with self._connected() as filesystem:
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
                if not _has_content(filesystem, target, sha256):  # some servers will not rename over a file
                    raise

    def remove(self, sha256: str) -> None:
        self._mirror.drop(sha256)
        self._delete(self._name(sha256), recursive=False)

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
        self._delete(self._staging(server_id), recursive=True)

    def close(self) -> None:
        self._connections.close()

    def _delete(self, name: str, *, recursive: bool) -> None:
        with self._connected() as filesystem:
            with _unless_missing(filesystem, name):
                filesystem.rm(name, recursive=recursive)
            filesystem.invalidate_cache()
            if filesystem.exists(name):  # s3fs deletes in bulk, and ignores the error of each object
                raise PermissionError(f"{name} is still there after it was deleted")

    @contextmanager
    def _downloaded(self, sha256: str) -> Iterator[Path]:
        """A temporary copy. Nothing is there if the store lacks the file."""
        copy, name = self._mirror.root / f"{uuid.uuid4().hex}.partial", self._name(sha256)
        try:
            found = False
            with self._connected() as filesystem, _unless_missing(filesystem, name):
                filesystem.get_file(name, str(copy))
                found = True
            if not found:  # some drivers create the local file first
                copy.unlink(missing_ok=True)
            yield copy
        finally:
            copy.unlink(missing_ok=True)

    @contextmanager
    def _connected(self) -> Iterator[AbstractFileSystem]:
        with _explained(self._connections.url, "store"), self._connections.borrowed() as filesystem:
            yield filesystem

    def _name(self, sha256: str) -> str:
        return f"{self._root}/{sha256[:2]}/{sha256}"

    def _staging(self, server_id: str) -> str:
        return f"{self._root}/servers/{server_id}"


def _protocols(filesystem: AbstractFileSystem) -> set[str]:
    return {filesystem.protocol} if isinstance(filesystem.protocol, str) else set(filesystem.protocol)


def _has_content(filesystem: AbstractFileSystem, name: str, sha256: str) -> bool:
    if not filesystem.exists(name):
        return False
    with filesystem.open(name, "rb") as file:
        digest = hashlib.sha256()
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.hexdigest() == sha256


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
