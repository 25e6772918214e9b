"""Content-addressed files, named by SHA-256 and written atomically."""

import errno
import hashlib
import os
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

from torchkiln._errors import Code, TorchKilnError


@dataclass(frozen=True)
class StagedFile:
    """A finished file in the data folder, ready to be moved in."""

    path: Path
    sha256: str
    size: int

    @classmethod
    def of(cls, path: Path) -> Self:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
            os.fsync(file.fileno())
        return cls(path, digest.hexdigest(), path.stat().st_size)


# A job's files by role: each a new file, or the hash of a stored one.
Uses = dict[str, StagedFile | str]


class DamagedFile(TorchKilnError):
    def __init__(self, sha256: str, what: str = "file") -> None:
        super().__init__(
            f"The stored {what} is damaged: {sha256[:2]}/{sha256} does not have that hash.",
            code=Code.FILE_DAMAGED,
            hint="Posting a model or its inputs again repairs them; for a result, repeat the run. "
            "`torchkiln verify` lists every damaged file, and what uses it.",
        )


class Files(Protocol):
    """A file store. Each server that shares it has a staging folder there, for partial files.

    Finding another server's staging folder also proves that the two share the same store.
    """

    def path(self, sha256: str) -> Path:
        """The file's path on this machine, once its hash is checked. Nothing is there if it is missing."""

    def digest(self, sha256: str) -> str | None:
        """The hash that the stored file really has, or None if it is missing."""

    def put(self, staged: StagedFile) -> None:
        """Stores the file, possibly by moving it. It replaces any stored copy, which may be damaged."""

    def copy_in(self, source: Path, sha256: str) -> None: ...

    def remove(self, sha256: str) -> None: ...

    def create_staging(self) -> None: ...

    def has_staging(self, server_id: str) -> bool: ...

    def remove_staging(self, server_id: str) -> None: ...

    def close(self) -> None: ...


class FileStore:
    """Files in a folder. Without `server_id` it is private, and on the same disk as staged files."""

    def __init__(self, root: Path, server_id: str | None = None) -> None:
        self.root = root
        self._staging_root = root / "servers"
        self._staging = self._staging_root / server_id if server_id else None
        root.mkdir(mode=0o700, parents=True, exist_ok=True)

    def path(self, sha256: str) -> Path:
        path = self._place(sha256)
        if digest_of(path) not in (None, sha256):
            raise DamagedFile(sha256)
        return path

    def digest(self, sha256: str) -> str | None:
        return digest_of(self._place(sha256))

    def put(self, staged: StagedFile) -> None:
        target = self._place(staged.sha256)
        target.parent.mkdir(exist_ok=True)
        try:
            staged.path.replace(target)
        except OSError as error:
            if error.errno != errno.EXDEV or self._staging is None:
                raise
            self.copy_in(staged.path, staged.sha256)
        for folder in (target.parent, self.root):
            _sync(folder)

    def copy_in(self, source: Path, sha256: str) -> None:
        assert self._staging is not None
        self.create_staging()
        target, partial = self._place(sha256), self._staging / uuid.uuid4().hex
        target.parent.mkdir(exist_ok=True)
        try:
            _sync(shutil.copyfile(source, partial))
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def remove(self, sha256: str) -> None:
        self._place(sha256).unlink(missing_ok=True)

    def create_staging(self) -> None:
        if self._staging:
            self._staging.mkdir(parents=True, exist_ok=True)

    def has_staging(self, server_id: str) -> bool:
        return self._staging is not None and (self._staging_root / server_id).is_dir()

    def remove_staging(self, server_id: str) -> None:
        shutil.rmtree(self._staging_root / server_id, ignore_errors=True)

    def close(self) -> None:
        pass

    def _place(self, sha256: str) -> Path:
        return self.root / sha256[:2] / sha256


def digest_of(path: Path) -> str | None:
    """A file's SHA-256. None if it is missing, and empty if the disk cannot read it."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except FileNotFoundError:
        return None
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        return ""


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
