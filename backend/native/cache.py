"""A folder of checksummed entries that keeps the most recently used."""

import contextlib
import hashlib
import os
import tempfile
import time
from pathlib import Path

_DEFAULT_LIMIT_MB = 1024
_DIGEST_BYTES = 32
_ABANDONED_AFTER_S = 3600


class DiskCache:
    """Bytes by key, on disk.

    Writers replace whole files, so they need no lock. A cache that cannot be used is only a miss.
    """

    def __init__(self, folder: Path, limit_bytes: int = _DEFAULT_LIMIT_MB << 20) -> None:
        self._folder = folder
        self._limit_bytes = limit_bytes

    def get(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        content = stored[_DIGEST_BYTES:]
        if stored[:_DIGEST_BYTES] != _checksum(key, content):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return content

    def put(self, key: str, content: bytes) -> None:
        with contextlib.suppress(OSError):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor, name = tempfile.mkstemp(suffix=".partial", dir=self._folder)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    file.write(_checksum(key, content) + content)
                Path(name).replace(self._path(key))
            finally:
                Path(name).unlink(missing_ok=True)
            self._evict()

    def _path(self, key: str) -> Path:
        return self._folder / f"{hashlib.sha256(key.encode()).hexdigest()}.entry"

    def _evict(self) -> None:
        entries = []
        for path in self._folder.iterdir():
            with contextlib.suppress(FileNotFoundError):  # another writer got there first
                status = path.stat()
                if path.suffix == ".entry":
                    entries.append((status.st_mtime_ns, status.st_size, path))
                elif path.suffix == ".partial" and status.st_mtime < time.time() - _ABANDONED_AFTER_S:
                    path.unlink()
        kept = 0
        for _, size, path in sorted(entries, reverse=True):
            kept += size
            if kept > self._limit_bytes:
                path.unlink(missing_ok=True)


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + b"\0" + content).digest()
