"""The file: a header, blocks of bytes, and a checksum.

Users keep these files, so every later release must read every version. The first twelve bytes never change.
"""

import contextlib
import hashlib
import itertools
import os
import shutil
import struct
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

from torchkiln._artifact.mapping import map_extents
from torchkiln._errors import Code, TorchKilnError
from torchkiln._system.files import FilePath, replacing
from torchkiln.backend.runtime import arena
from torchkiln.backend.runtime.cpu import PAGE
from torchkiln.backend.runtime.instance import Array

MAGIC = b"\x89KILN\r\n\x1a"
VERSION = 2
_HEADER = struct.Struct("<8sIIQ")  # magic, version, the number of blocks, the length of the file
_LENGTH = struct.Struct("<Q")
_DIGEST_BYTES = 32
_READ_BYTES = 1 << 20
# Copying less than this costs less than watching the file.
_LEAST_MAPPED_BYTES = 256 << 10
_COPY_AGAIN = "The save, copy or download may have been cut short, or made in text mode. Do it again."


def write_blocks(path: FilePath, blocks: Sequence[Any]) -> None:
    """Each block is a flat buffer of bytes."""
    lengths = list(map(len, blocks))
    *_, end = _offsets(lengths, PAGE)
    header = _HEADER.pack(MAGIC, VERSION, len(blocks), end + _DIGEST_BYTES)
    digest = hashlib.sha256()
    with replacing(path) as file:
        for block in (header + b"".join(map(_LENGTH.pack, lengths)), *blocks):
            for part in (block, bytes(-len(block) % PAGE)):
                digest.update(part)
                file.write(part)
        file.write(digest.digest())


class BlockFile:
    """An open artifact whose checksum was right. `extents` has each block's offset and length."""

    def __init__(self, path: FilePath) -> None:
        if not isinstance(path, str | os.PathLike):
            raise _bad(f"Expected the path of an artifact, got a {type(path).__name__}.", "")
        self.path, self.is_mapped = path, False
        try:
            with Path(path).open("rb") as file:
                header = file.read(_HEADER.size)
                self.version, count, self.size = _read_header(path, header)
                self._descriptor = _seekable_descriptor(file, header)
            weakref.finalize(self, os.close, self._descriptor).atexit = False
            self._stamp = self._current_stamp()
            self._digest = self._verified_digest()
        except OSError as error:
            raise TorchKilnError(
                f"The artifact {path} cannot be read: {error.strerror}.", code=Code.MISSING_FILE, stage="load"
            ) from None
        table = os.pread(self._descriptor, min(count, self.size // 8) * _LENGTH.size, _HEADER.size)
        lengths = [length for (length,) in _LENGTH.iter_unpack(table[: len(table) // 8 * 8])]
        *offsets, end = _offsets(lengths, PAGE if self.version > 1 else 1)
        if end + _DIGEST_BYTES != self.size:
            raise self.malformed("its blocks do not fill it")
        self.extents = list(zip(offsets, lengths, strict=True))

    def read(self, block: int) -> bytes:
        return self.copied([block]).tobytes()

    def copied(self, blocks: Sequence[int]) -> Array:
        """The blocks, end to end."""
        extents = [self.extents[block] for block in blocks]
        memory = rest = arena.allocate(sum(length for _, length in extents))
        for offset, length in extents:
            for start in range(0, length, _READ_BYTES):
                os.preadv(self._descriptor, [rest[start:length][:_READ_BYTES].data], offset + start)
            rest = rest[length:]
        return memory

    def mapped(self, blocks: Sequence[int]) -> Array:
        """The same, as the file's own pages if that is possible and worth while."""
        extents = [self.extents[block] for block in blocks]
        is_worth_mapping = self.version > 1 and sum(length for _, length in extents) >= _LEAST_MAPPED_BYTES
        if is_worth_mapping and (memory := map_extents(self._descriptor, extents)) is not None:
            self.is_mapped = True
            return memory
        return self.copied(blocks)

    def check_unchanged(self) -> None:
        """A write to the file shows through its mapped pages. Renaming or removing it is harmless."""
        if (stamp := self._current_stamp()) == self._stamp:
            return
        with contextlib.suppress(TorchKilnError):
            if self._verified_digest() == self._digest:
                self._stamp = stamp
                return
        raise _bad(
            f"The artifact {self.path} was written over after it was loaded.",
            "Load it again. To replace a file that is in use, rename the new one onto it, "
            "or load with mmap=False.",
        )

    def malformed(self, cause: str) -> TorchKilnError:
        return _bad(
            f"The artifact {self.path} is not laid out as version {self.version}: {cause}.", "Save it again."
        )

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def _verified_digest(self) -> bytes:
        size, _ = self._current_stamp()
        if size != self.size:
            state = "truncated" if size < self.size else "damaged"
            message = f"The artifact {self.path} is {state}: it has {size:,} bytes, not {self.size:,}."
            raise _bad(message, _COPY_AGAIN)
        digest, end = hashlib.sha256(), max(0, size - _DIGEST_BYTES)
        for offset in range(0, end, _READ_BYTES):
            digest.update(os.pread(self._descriptor, min(_READ_BYTES, end - offset), offset))
        if digest.digest() != os.pread(self._descriptor, _DIGEST_BYTES, end):
            raise _bad(f"The artifact {self.path} is damaged: its checksum does not match.", _COPY_AGAIN)
        return digest.digest()


def is_artifact(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def refuse_as_upload(path: Path) -> None:
    if is_artifact(path):
        raise TorchKilnError(
            "The upload is a TorchKiln artifact, which is never accepted: it holds native code that the "
            "service did not compile, and no model to check that code against.",
            code=Code.ARTIFACT_REFUSED,
            hint="Post the model that it was made from. To call the artifact, use torchkiln.load(path).",
        )


def _offsets(lengths: Sequence[int], alignment: int) -> list[int]:
    """Where each block starts, and then the checksum."""
    parts = (_HEADER.size + _LENGTH.size * len(lengths), *lengths)
    return list(itertools.accumulate(length + -length % alignment for length in parts))


def _seekable_descriptor(file: BinaryIO, already_read: bytes) -> int:
    if file.seekable():
        return os.dup(file.fileno())
    with tempfile.TemporaryFile() as copy:
        copy.write(already_read)
        shutil.copyfileobj(file, copy)
        return os.dup(copy.fileno())


def _read_header(path: FilePath, header: bytes) -> tuple[int, int, int]:
    if not header or not MAGIC.startswith(header[: len(MAGIC)]):
        came = "is empty" if not header else f"begins with {header[:12]!r}"
        raise _bad(
            f"{path} is not a TorchKiln artifact: it {came}.",
            "An artifact comes from compiled.save(path). For a saved PyTorch model, use torchkiln.compile.",
        )
    if len(header) < _HEADER.size:
        raise _bad(f"The artifact {path} is truncated: it has {len(header)} bytes.", _COPY_AGAIN)
    _, version, count, total = _HEADER.unpack(header)
    if version > VERSION:
        raise TorchKilnError(
            f"The artifact {path} has format version {version}, and this TorchKiln reads up to {VERSION}.",
            code=Code.NEWER_VERSION,
            hint="Upgrade TorchKiln, or compile the model again with this version.",
        )
    return version, count, total


def _bad(message: str, hint: str) -> TorchKilnError:
    return TorchKilnError(message, code=Code.BAD_ARTIFACT, hint=hint)
