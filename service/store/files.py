"""Files under their SHA-256. One is either whole or absent."""

import errno
import hashlib
import os
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self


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


class Files(Protocol):
    """Each server that shares them has a desk among them, for its half-written files.

    To find another's desk is also the proof that the two have the same files.
    """

    def path(self, sha256: str) -> Path:
        """On this machine. Nothing is there if the store lacks the file."""

    def put(self, staged: StagedFile) -> None:
        """May move the staged file away."""

    def copy_in(self, source: Path, sha256: str) -> None: ...

    def remove(self, sha256: str) -> None: ...

    def open_desk(self) -> None: ...

    def has_desk(self, server_id: str) -> bool: ...

    def clear_desk(self, server_id: str) -> None: ...


class FileStore:
    """A folder. Without `server_id` it is this server's alone, and on the disk that files are staged on."""

    def __init__(self, root: Path, server_id: str | None = None) -> None:
        self.root = root
        self._desks = root / "servers"
        self._desk = self._desks / server_id if server_id else None
        root.mkdir(mode=0o700, parents=True, exist_ok=True)

    def path(self, sha256: str) -> Path:
        return self.root / sha256[:2] / sha256

    def put(self, staged: StagedFile) -> None:
        target = self.path(staged.sha256)
        if target.exists():
            return
        target.parent.mkdir(exist_ok=True)
        try:
            staged.path.replace(target)
        except OSError as error:
            if error.errno != errno.EXDEV or self._desk is None:
                raise
            self.copy_in(staged.path, staged.sha256)
        for folder in (target.parent, self.root):
            _sync(folder)

    def copy_in(self, source: Path, sha256: str) -> None:
        assert self._desk is not None
        self.open_desk()
        target, partial = self.path(sha256), self._desk / uuid.uuid4().hex
        target.parent.mkdir(exist_ok=True)
        try:
            _sync(shutil.copyfile(source, partial))
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def remove(self, sha256: str) -> None:
        self.path(sha256).unlink(missing_ok=True)

    def open_desk(self) -> None:
        if self._desk:
            self._desk.mkdir(parents=True, exist_ok=True)

    def has_desk(self, server_id: str) -> bool:
        return self._desk is not None and (self._desks / server_id).is_dir()

    def clear_desk(self, server_id: str) -> None:
        shutil.rmtree(self._desks / server_id, ignore_errors=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
