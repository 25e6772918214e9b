"""A host's temporary folder, which stays locked while the host lives."""

import fcntl
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from torchkiln.service.core.trees import remove_tree

_PREFIX = "torchkiln-host-"


def claim_folder() -> Path:
    remove_dead_folders()
    work = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
    fcntl.flock(os.open(work / "locking", os.O_CREAT | os.O_RDONLY), fcntl.LOCK_EX)
    (work / "locking").rename(work / "lock")  # so that it is never seen unlocked
    return work


def remove_dead_folders() -> None:
    """Removes the folders of dead hosts: Ray kills one without warning, leaving uploads."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if not folder.is_symlink() and folder.stat().st_uid == os.getuid():
                with (folder / "lock").open("rb") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    remove_tree(folder)
