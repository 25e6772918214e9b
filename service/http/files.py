"""Replies that stream a stored file."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO
from urllib.parse import quote

from fastapi import Response
from fastapi.responses import StreamingResponse

from torchkiln._system.npz import safetensors_to_npz
from torchkiln.service.operations.runs import reading_stored

BINARY = "application/octet-stream"


def stored_outputs(path: Path, name: str, format: str, work: Path) -> Response:
    if format == "safetensors":
        return stored_file(path, f"{name}.safetensors")
    archive = tempfile.SpooledTemporaryFile(2**22, dir=str(work))  # noqa: SIM115
    try:
        with reading_stored():
            safetensors_to_npz(path, archive)
        return _stream(archive, f"{name}.npz")
    except Exception:
        archive.close()
        raise


def stored_file(path: Path, filename: str | None) -> Response:
    """Streams a file, as text if it has no name. It is opened at once, so deletion cannot truncate it."""
    with reading_stored():
        return _stream(path.open("rb"), filename)


def _stream(file: IO[bytes], filename: str | None) -> Response:
    headers = {"Content-Length": str(file.seek(0, os.SEEK_END))}
    if filename:
        escaped = quote(filename, safe="")
        name = f'filename="{filename}"' if escaped == filename else f"filename*=utf-8''{escaped}"
        headers["Content-Disposition"] = f"attachment; {name}"

    def chunks() -> Iterator[bytes]:
        with file:
            file.seek(0)
            while chunk := file.read(2**20):
                yield chunk

    return StreamingResponse(chunks(), media_type=BINARY if filename else "text/plain", headers=headers)
