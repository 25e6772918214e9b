"""Reads request bodies within their limits, and compresses and decompresses bodies."""

import asyncio
import zlib
from collections.abc import AsyncIterator

from starlette.types import Receive

from torchkiln._errors import Code, TorchKilnError
from torchkiln.service.core.settings import MB, Settings

_READ_TIMEOUT_S = 60
_GZIP = 16 + zlib.MAX_WBITS
_MAX_MEMBERS = 1000
ENCODINGS = {"gzip": _GZIP, "x-gzip": _GZIP, "deflate": zlib.MAX_WBITS}


async def chunks(receive: Receive) -> AsyncIterator[bytes]:
    more = True
    while more:
        try:
            async with asyncio.timeout(_READ_TIMEOUT_S):
                message = await receive()
        except TimeoutError:
            raise _cut_short() from None
        if message["type"] != "http.request":
            raise _cut_short()
        more = message.get("more_body", False)
        if chunk := message.get("body"):
            yield chunk


async def whole_body(receive: Receive, declared: int, settings: Settings) -> bytes:
    _check_size(declared, "is", settings)
    parts, size = [], 0
    async for chunk in chunks(receive):
        size += len(chunk)
        _check_size(size, "is", settings)
        parts.append(chunk)
    return b"".join(parts)


def decompress(body: bytes, encoding: str, settings: Settings) -> bytes:
    """Decompresses a body, stopping at the request size limit."""
    if encoding not in ENCODINGS:
        raise _unreadable(
            f"Expected the Content-Encoding to be gzip or deflate, but it is {encoding[:40]!r}."
        )
    parts, size = [], 0
    for _ in range(_MAX_MEMBERS):  # gzip files may be joined end to end
        stream = zlib.decompressobj(ENCODINGS[encoding])
        try:
            parts.append(stream.decompress(body, int(settings.max_request_mb * MB) + 1 - size))
        except zlib.error as error:
            raise _unreadable(f"The body is not {encoding}, as its Content-Encoding says: {error}.") from None
        size += len(parts[-1])
        _check_size(size, "expands to be", settings)
        if not stream.eof:
            break
        if not (body := stream.unused_data):
            return b"".join(parts)
    raise _unreadable(f"The {encoding} body is cut short, or is in more than {_MAX_MEMBERS} parts.")


def compress(body: bytes, encoding: str) -> bytes:
    return zlib.compress(body, 1, ENCODINGS[encoding])


def _check_size(size: int, verb: str, settings: Settings) -> None:
    if size > settings.max_request_mb * MB:
        finding = f"The request {verb} too large"
        raise settings.exceeded("max_request_mb", finding, code=Code.LIMIT_EXCEEDED)


def _cut_short() -> TorchKilnError:
    return TorchKilnError(
        "The request's body stopped before its end.",
        code=Code.INVALID_REQUEST,
        hint="Send it again.",
        status=400,
    )


def _unreadable(message: str) -> TorchKilnError:
    return TorchKilnError(message, code=Code.INVALID_REQUEST, hint="Send the body uncompressed.", status=400)
