"""Disk space reserved for deletions: SQLite must write to delete, which fails on a full disk."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_BYTES = 2**19


class Reserve:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._allocate()

    @contextmanager
    def released(self) -> Iterator[None]:
        self._path.unlink(missing_ok=True)
        try:
            yield
        finally:
            self._allocate()

    def _allocate(self) -> None:
        with suppress(OSError), self._path.open("ab") as file:
            os.posix_fallocate(file.fileno(), 0, _BYTES)
