"""The cache of compiled code, partitioned by uploaded model.

A model can make its worker write anything, so what a worker leaves is given only to later jobs on the same
model file. Inputs that are a pickle could do the same; then the entries are kept for that pair.
"""

import filecmp
import shutil
import threading
from contextlib import suppress
from pathlib import Path

from torchkiln.service.jobs.folders import plain_files

_ENTRIES_RESTORED = 64


class UploadCaches:
    """Copies entries to and from job folders. Disk errors are ignored, since the cache is optional."""

    def __init__(self, root: Path, max_bytes: float) -> None:
        self._root = root
        self._max_bytes = max_bytes
        self._lock = threading.Lock()

    def restore(self, model_id: str, inputs_id: str | None, target: Path) -> None:
        scopes = [self._root / model_id, *([self._root / model_id / inputs_id] if inputs_id else [])]
        with self._lock, suppress(OSError):
            for scope in filter(Path.is_dir, scopes):
                entries = sorted(plain_files(scope).values(), key=lambda entry: entry.stat().st_mtime)
                for entry in entries[-_ENTRIES_RESTORED:]:
                    shutil.copyfile(entry, target / entry.name)
            if scopes[0].exists():
                scopes[0].touch()

    def save(self, model_id: str, untrusted_inputs_id: str | None, source: Path) -> None:
        scope = self._root / model_id / (untrusted_inputs_id or "")
        with self._lock, suppress(OSError):
            new = {
                name: entry
                for name, entry in plain_files(source).items()
                if not ((scope / name).is_file() and filecmp.cmp(entry, scope / name, shallow=False))
            }
            # One upload may not push out all the others.
            if not new or sum(entry.stat().st_size for entry in new.values()) > self._max_bytes / 4:
                return
            scope.mkdir(mode=0o700, parents=True, exist_ok=True)
            for name, entry in new.items():
                shutil.copyfile(entry, scope / name)  # an entry carries a checksum, so half of one is a miss
            self._evict()

    def forget(self, model_id: str) -> None:
        with self._lock:
            shutil.rmtree(self._root / model_id, ignore_errors=True)

    def _evict(self) -> None:
        total = 0
        scopes = self._root.glob("[0-9a-f]" * 64)
        for scope in sorted(scopes, key=lambda scope: scope.stat().st_mtime, reverse=True):
            total += sum(entry.stat().st_size for entry in scope.rglob("*") if entry.is_file())
            if total > self._max_bytes:
                shutil.rmtree(scope)
