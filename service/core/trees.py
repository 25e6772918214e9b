"""Removes folders that untrusted code has written to."""

import uuid
from pathlib import Path


def remove_tree(root: Path) -> None:
    """Removes a folder, even with unreadable or very deeply nested parts, unlike `shutil.rmtree`."""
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
