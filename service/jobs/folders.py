"""Makes, reads and removes a job's folder. A worker has had its way with it, so nothing in it is trusted."""

import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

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
                (folder.given / role).hardlink_to(path)  # a remote store's mirror may drop its own name
            except OSError:
                (folder.given / role).symlink_to(path)
        yield folder
    finally:
        remove_tree(folder.root)


def plain_files(folder: Path) -> dict[str, Path]:
    """Leaves out links, which could lead to the server's own files, and pipes, which would hang it."""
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


def remove_tree(root: Path) -> None:
    """Unlike `shutil.rmtree`, copes with folders made unreadable, or nested deeper than a path can say."""
    pending = [root]
    while pending:
        folder = pending.pop()
        for entry in list(folder.iterdir()):
            if entry.is_symlink() or not entry.is_dir():
                entry.unlink()
                continue
            entry.chmod(0o700)
            deep = len(entry.parts) > len(root.parts) + 8
            pending += [folder, entry.rename(root / uuid.uuid4().hex) if deep else entry]
            break
        else:
            folder.rmdir()
