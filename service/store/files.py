"""Files under their SHA-256. One is either whole or absent."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self


@dataclass(frozen=True)
class StagedFile:
    """A finished file on the store's own disk, ready to be moved in."""

    path: Path
    sha256: str
    size: int

    @classmethod
    def of(cls, path: Path) -> Self:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
            os.fsync(file.fileno())
        return cls(path, digest.hexdigest(), path.stat().st_size)


class FileStore:
    def __init__(self, root: Path) -> None:
        self._root = root
        root.mkdir(parents=True, exist_ok=True)

    def path(self, sha256: str) -> Path:
        return self._root / sha256[:2] / sha256

    def open(self, sha256: str) -> BinaryIO:
        return self.path(sha256).open("rb")

    def put(self, staged: StagedFile) -> None:
        target = self.path(staged.sha256)
        if target.exists():
            return
        target.parent.mkdir(exist_ok=True)
        staged.path.replace(target)
        for folder in (target.parent, self._root):
            descriptor = os.open(folder, os.O_DIRECTORY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def remove(self, sha256: str) -> None:
        self.path(sha256).unlink(missing_ok=True)
