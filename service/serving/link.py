"""The server's end of a worker's channel. It validates every length that the worker sends."""

import asyncio
import socket
from collections.abc import Sequence
from typing import Self

from torchkiln.service.serving.frames import MAX_HEADER_BYTES, PREFIX, ReplyFrame
from torchkiln.service.serving.tensors import Bytes

_SEND_BUFFER_BYTES = 2**22  # so that a request goes over in one write, where the kernel allows this much


class WorkerLink(asyncio.Protocol):
    """Exchanges one frame at a time with a worker, starting with the worker's first.

    A wait ends in `ConnectionError` if the worker has gone, and in `ValueError` if it broke the rules.
    """

    _transport: asyncio.Transport

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._loop = asyncio.get_running_loop()
        self._received = bytearray()
        self.reply: asyncio.Future[ReplyFrame] = self._loop.create_future()

    @classmethod
    async def over(cls, channel: socket.socket, max_bytes: int) -> Self:
        channel.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        link = cls(max_bytes)
        if channel.family == socket.AF_UNIX:
            await link._loop.create_unix_connection(lambda: link, sock=channel.dup())
        else:
            await link._loop.create_connection(lambda: link, sock=channel.dup())
        return link

    @property
    def open(self) -> bool:
        return not self._transport.is_closing()

    def send(self, frame: Sequence[Bytes]) -> None:
        self.reply = self._loop.create_future()
        self._transport.writelines(frame)

    def close(self, cause: Exception | None = None) -> None:
        if not self.reply.done():
            self.reply.set_exception(cause or ConnectionError())
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]

    def connection_lost(self, exc: Exception | None) -> None:
        self.close()

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        if self.reply.done():
            return self.close()
        if len(received) < PREFIX.size:
            return None
        header_bytes, tensor_bytes, nanoseconds = PREFIX.unpack_from(received)
        start = PREFIX.size + header_bytes
        if header_bytes > MAX_HEADER_BYTES or tensor_bytes > self._max_bytes:
            self.close(ValueError("it is too long"))
        elif len(received) > start + tensor_bytes:
            self.close(ValueError("it is longer than it says"))
        elif len(received) == start + tensor_bytes:
            self._received = bytearray()
            whole = memoryview(received)
            self.reply.set_result(
                ReplyFrame(bytes(whole[PREFIX.size : start]), whole[start:], nanoseconds / 1e9)
            )
        return None
