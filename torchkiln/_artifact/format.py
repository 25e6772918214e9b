"""The file: a header, blocks of bytes, and a checksum.

Users keep these files, so every later release must read version 1. The first twelve bytes never change.
"""

import hashlib
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchkiln._errors import Code, TorchKilnError
from torchkiln._system.files import FilePath, replacing

MAGIC = b"\x89KILN\r\n\x1a"
VERSION = 1
_HEADER = struct.Struct("<8sIIQ")  # magic, version, the number of blocks, the length of the file
_LENGTH = struct.Struct("<Q")
_DIGEST_BYTES = 32
_COPY_AGAIN = "The save, copy or download may have been cut short, or made in text mode. Do it again."


def write_blocks(path: FilePath, blocks: Sequence[Any]) -> None:
    """Each block is a flat buffer of bytes."""
    lengths = b"".join(_LENGTH.pack(len(block)) for block in blocks)
    total = _HEADER.size + len(lengths) + sum(map(len, blocks)) + _DIGEST_BYTES
    digest = hashlib.sha256()
    with replacing(path) as file:
        for part in (_HEADER.pack(MAGIC, VERSION, len(blocks), total), lengths, *blocks):
            digest.update(part)
            file.write(part)
        file.write(digest.digest())


def read_blocks(path: FilePath) -> list[memoryview]:
    if not isinstance(path, str | os.PathLike):
        raise _bad(f"Expected the path of an artifact, got a {type(path).__name__}.", "")
    try:
        with Path(path).open("rb", buffering=0) as file:
            header = file.read(_HEADER.size)
            count, total = _read_header(path, header)
            rest = memoryview(file.readall())
    except OSError as error:
        raise TorchKilnError(
            f"The artifact {path} cannot be read: {error.strerror}.", code=Code.MISSING_FILE, stage="load"
        ) from None
    if (size := len(header) + len(rest)) != total:
        state = "truncated" if size < total else "damaged"
        raise _bad(f"The artifact {path} is {state}: it has {size:,} bytes, not {total:,}.", _COPY_AGAIN)
    digest = hashlib.sha256(header)
    digest.update(rest[:-_DIGEST_BYTES])
    if digest.digest() != rest[-_DIGEST_BYTES:] or count * _LENGTH.size > len(rest):
        raise _bad(f"The artifact {path} is damaged: its checksum does not match.", _COPY_AGAIN)
    start, blocks = count * _LENGTH.size, []
    for (length,) in _LENGTH.iter_unpack(rest[:start]):
        blocks.append(rest[start : start + length])
        start += length
    return blocks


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


def malformed(path: FilePath, cause: str) -> TorchKilnError:
    return _bad(f"The artifact {path} is not laid out as version {VERSION}: {cause}.", "Save it again.")


def _read_header(path: FilePath, header: bytes) -> tuple[int, int]:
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
    return count, total


def _bad(message: str, hint: str) -> TorchKilnError:
    return TorchKilnError(message, code=Code.BAD_ARTIFACT, hint=hint)
