"""Creates and reads a job's folder. A worker can write anything there, so nothing in it is trusted."""

import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from torchkiln.service.core.trees import remove_tree
from torchkiln.service.jobs.protocol import JobFolder

_MAX_FILES = 1000


@contextmanager
def job_folder(work: Path, given: Mapping[str, Path]) -> Iterator[JobFolder]:
    folder = JobFolder(work / uuid.uuid4().hex)
    folder.root.mkdir()
    try:
        for each in (folder.given, folder.scratch, folder.made, folder.cache):
            each.mkdir()
        for role, path in given.items():
            try:
                (folder.given / role).hardlink_to(
                    path
                )  # a link survives eviction from a remote store's mirror
            except OSError:
                (folder.given / role).symlink_to(path)
        yield folder
    finally:
        remove_tree(folder.root)


def plain_files(folder: Path) -> dict[str, Path]:
    """A folder's regular files. Links could lead to the server's own files, and pipes would block."""
    if folder.is_symlink() or not folder.is_dir():
        return {}
    folder.chmod(0o700)
    with os.scandir(folder) as entries:
        found = {
            entry.name: Path(entry)
            for entry in islice(entries, _MAX_FILES)
            if entry.is_file(follow_symlinks=False) and entry.stat().st_nlink == 1
        }
    for path in found.values():
        path.chmod(0o600)
    return found
