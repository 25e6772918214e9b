"""List a user's folder, and write a user's file with a clear error if that fails."""

import contextlib
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from torchkiln._errors import Code, TorchKilnError

FilePath = str | os.PathLike[str]


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TorchKilnError(
            f"{path} cannot be written: {error.strerror}.", code=Code.UNWRITABLE_FILE
        ) from None


@contextlib.contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """Write `path` atomically: the old file stays until the new one is complete."""
    with writing(Path(path)):
        target = Path(path).resolve()
        if target.exists() and not target.is_file():  # A pipe or a device must not be replaced.
            with target.open("wb") as file:
                yield file
            return
        partial = target.with_name(f".{secrets.token_hex(8)}.partial")
        try:
            with partial.open("xb") as file:
                with contextlib.suppress(FileNotFoundError):
                    partial.chmod(target.stat().st_mode)
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def is_clutter(name: str) -> bool:
    """Whether a relative path is hidden, or is one that a file manager leaves."""
    parts = Path(name).parts
    return any(part.startswith(".") or part in ("__MACOSX", "Thumbs.db", "desktop.ini") for part in parts)


def file_order(name: str) -> list[str]:
    """A sort key that puts 2.npy before 10.npy."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def files_under(folder: Path) -> list[Path]:
    """The user's files in a folder and its subfolders, in order."""
    names = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
    return [folder / name for name in sorted(names, key=file_order) if not is_clutter(name)]
