"""Disk space held back for deletions: SQLite must write to delete, which a full disk would refuse."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_BYTES = 2**19


class Reserve:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._hold()

    @contextmanager
    def lent(self) -> Iterator[None]:
        self._path.unlink(missing_ok=True)
        try:
            yield
        finally:
            self._hold()

    def _hold(self) -> None:
        with suppress(OSError), self._path.open("ab") as file:
            os.posix_fallocate(file.fileno(), 0, _BYTES)
