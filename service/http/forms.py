"""Reads a posted form, streaming its files to disk and hashing them on the way.

Starlette's reader would spool to the system's temporary folder, with no bound on size.
"""

import hashlib
import os
import tempfile
from collections.abc import AsyncIterator, Collection
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO
from urllib.parse import parse_qsl

from fastapi import Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.concurrency import run_in_threadpool

from torchkiln._artifact.format import refuse_as_upload
from torchkiln._errors import Code, TorchKilnError
from torchkiln.service.core.settings import MB, Settings
from torchkiln.service.http.bodies import chunks
from torchkiln.service.operations.runs import Upload
from torchkiln.service.operations.service import Service
from torchkiln.service.store.files import StagedFile

_OPTIONS = "options"
_OPTIONS_BYTES = 64 * 1024
_FRAMING_BYTES = 2 * _OPTIONS_BYTES
_HINT = "Post multipart/form-data, as in: curl -F model=@model.pt2 -F inputs=@inputs.npz URL"


@dataclass
class Form:
    files: dict[str, Upload] = field(default_factory=dict)
    options: bytes = b""


@asynccontextmanager
async def posted_form(
    request: Request, file_parts: Collection[str], service: Service, *, optional: bool = False
) -> AsyncIterator[Form]:
    """Reads the request's form. On exit, files that were not moved into the store are removed."""
    media_type, parameters = parse_options_header(request.headers.get("content-type"))
    # HTTP clients send a URL-encoded form when there is no file, and no type when there is no body.
    if media_type == b"application/x-www-form-urlencoded" or (optional and not media_type):
        yield _fields_only(await small_body(request))
        return
    if media_type != b"multipart/form-data" or not parameters.get(b"boundary"):
        came = repr(request.headers.get("content-type", "")[:100])
        raise _malformed(f"Expected multipart/form-data with a boundary, but the Content-Type is {came}.")
    _check_size(int(request.headers.get("content-length", 0)) - _FRAMING_BYTES, service.settings)
    with ExitStack() as cleanup:
        reader = FormReader(parameters[b"boundary"], file_parts, service.work, service.settings, cleanup)
        async for chunk in chunks(request.receive):
            await run_in_threadpool(reader.feed, chunk)
        yield reader.finish()


async def small_body(request: Request) -> bytes:
    body = b""
    async for chunk in chunks(request.receive):
        body = _extend_options(body, chunk)
    return body


class FormReader:
    def __init__(
        self,
        boundary: bytes,
        file_parts: Collection[str],
        folder: Path,
        settings: Settings,
        cleanup: ExitStack,
    ) -> None:
        self._known = (*file_parts, _OPTIONS)
        self._folder = folder
        self._settings = settings
        self._cleanup = cleanup
        self._form = Form()
        self._seen: set[str] = set()
        self._body_bytes = self._file_bytes = 0
        self._complete = False
        # Of the part that is being read:
        self._header = self._value = self._disposition = b""
        self._name = self._filename = ""
        self._file: IO[bytes] | None = None
        self._digest = hashlib.sha256()
        try:
            self._parser = MultipartParser(
                boundary,
                {
                    "on_header_field": self._on_header_name,
                    "on_header_value": self._on_header_value,
                    "on_header_end": self._on_header_end,
                    "on_headers_finished": self._on_part_begin,
                    "on_part_data": self._on_data,
                    "on_part_end": self._on_part_end,
                    "on_end": self._on_end,
                },
            )
        except FormParserError as error:
            raise _malformed(f"The form's boundary cannot be used: {error}.") from None

    def feed(self, chunk: bytes) -> None:
        self._body_bytes += len(chunk)
        _check_size(self._body_bytes - _FRAMING_BYTES, self._settings)
        try:
            self._parser.write(chunk)
        except FormParserError as error:
            raise _malformed(f"The multipart form is malformed: {error}.") from None

    def finish(self) -> Form:
        if not self._complete:
            raise _malformed("The multipart form ends before its closing boundary.")
        return self._form

    def _on_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def _on_header_end(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._disposition = self._value
        self._header = self._value = b""

    def _on_part_begin(self) -> None:
        _, parameters = parse_options_header(self._disposition)
        self._disposition = b""
        self._name = parameters.get(b"name", b"").decode(errors="replace")
        if self._name not in self._known:
            raise _unknown_part(self._name, self._known)
        if self._name in self._seen:
            raise _malformed(f"Expected one part named {self._name!r}, but a second came.")
        self._seen.add(self._name)
        # The name is only ever shown, never opened.
        path = parameters.get(b"filename", b"").decode(errors="replace")
        self._filename = path.replace("\\", "/").rpartition("/")[2][:200]
        self._file, self._digest = None, hashlib.sha256()
        if self._name != _OPTIONS:
            self._file = tempfile.NamedTemporaryFile(dir=self._folder, delete=False)  # noqa: SIM115
            self._cleanup.callback(Path(self._file.name).unlink, missing_ok=True)
            self._cleanup.enter_context(self._file)

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if self._file is None:
            self._form.options = _extend_options(self._form.options, data[start:end])
            return
        self._file_bytes += end - start
        _check_size(self._file_bytes, self._settings)
        piece = memoryview(data)[start:end]
        self._digest.update(piece)
        self._file.write(piece)

    def _on_part_end(self) -> None:
        # A browser sends a file field that was left blank as an empty part with no file name.
        if self._file is None or not (self._file.tell() or self._filename):
            return
        self._file.flush()
        refuse_as_upload(Path(self._file.name))
        os.fsync(self._file.fileno())
        staged = StagedFile(Path(self._file.name), self._digest.hexdigest(), self._file.tell())
        self._form.files[self._name] = Upload(self._filename or self._name, staged)

    def _on_end(self) -> None:
        self._complete = True


def _fields_only(body: bytes) -> Form:
    fields = dict(parse_qsl(body.decode(errors="replace"), keep_blank_values=True))
    if others := fields.keys() - {_OPTIONS}:
        raise _malformed(f"A URL-encoded form can hold only `options`, but {min(others)[:60]!r} came.")
    return Form(options=fields.get(_OPTIONS, "").encode())


def _extend_options(options: bytes, more: bytes) -> bytes:
    if len(options) + len(more) > _OPTIONS_BYTES:
        message = f"The options are over their fixed limit of {_OPTIONS_BYTES // 1024} KB."
        hint = "Post a large plan as a part of its own, as in: -F plan=@plan.json"
        raise TorchKilnError(message, code=Code.LIMIT_EXCEEDED, stage="request", hint=hint)
    return options + more


def _check_size(size: int, settings: Settings) -> None:
    if size > settings.max_upload_mb * MB:
        finding = "The upload is too large"
        raise settings.exceeded("max_upload_mb", finding, code=Code.LIMIT_EXCEEDED)


def _unknown_part(name: str, known: Collection[str]) -> TorchKilnError:
    return TorchKilnError(
        f"Expected parts named {', '.join(known)}, but one named {name[:60]!r} came.",
        code=Code.INVALID_REQUEST,
        hint="""Options go in one part, as JSON: -F 'options={"threads": 1}'.""",
    )


def _malformed(message: str) -> TorchKilnError:
    return TorchKilnError(message, code=Code.INVALID_REQUEST, hint=_HINT, status=400)
