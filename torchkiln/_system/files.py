"""Write a user's file, with a clear error if that fails."""

import contextlib
import os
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
