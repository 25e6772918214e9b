"""Messages and files over a stream socket."""

import os
import select
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from torchkiln.service.cluster.messages import AnyMessage, File, HostAddress, Message
from torchkiln.service.jobs.protocol import JobFolder

IO_TIMEOUT_S = 20

_MESSAGES: TypeAdapter[Message] = TypeAdapter(AnyMessage)
_MAX_MESSAGE_BYTES = 2**24
_CHUNK_BYTES = 2**20


class ConnectionLost(Exception):
    """The peer closed, timed out or broke the protocol. Never raised for a local disk error."""


class MessageSocket:
    """Length-prefixed JSON on a socket. It never reads ahead, so the socket can be handed on."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(IO_TIMEOUT_S)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self._sending = threading.RLock()

    @classmethod
    def connect_to(cls, host_address: HostAddress) -> "MessageSocket":
        with _as_connection_lost():
            peer = cls(socket.create_connection((host_address.ip, host_address.port), IO_TIMEOUT_S))
            try:
                peer.socket.sendall(host_address.secret.encode())
            except OSError:
                peer.close()
                raise
        return peer

    def send(self, message: Message) -> None:
        body = message.model_dump_json().encode()
        with self._sending, _as_connection_lost():
            self.socket.sendall(len(body).to_bytes(4) + body)

    def send_file(self, folder: Literal["given", "cache", "made"], path: Path) -> None:
        with path.open("rb") as file, self._sending:
            size = os.fstat(file.fileno()).st_size
            self.send(File(folder=folder, name=path.name, size=size))
            with _as_connection_lost():
                if size and self.socket.sendfile(file, count=size) != size:
                    raise ConnectionLost(f"{path.name} shrank as it was sent")

    def readable(self, seconds: float, unless: socket.socket | None = None) -> bool:
        """Waits until this socket or `unless` is readable or closed."""
        waiting = select.poll()
        for each in filter(None, (self.socket, unless)):
            waiting.register(each, select.POLLIN)
        return bool(waiting.poll(1000 * seconds))

    def receive(self) -> Message:
        size = int.from_bytes(self.read(4))
        if size > _MAX_MESSAGE_BYTES:
            raise ConnectionLost("its message is too long")
        try:
            return _MESSAGES.validate_json(self.read(size))
        except ValidationError:
            raise ConnectionLost("its message is none of this release's") from None

    def receive_file(self, file: File, into: JobFolder) -> None:
        folder: Path = getattr(into, file.folder)
        with (folder / file.name).open("wb") as target:
            for chunk in self._chunks(file.size):
                target.write(chunk)

    def read(self, size: int) -> bytes:
        return b"".join(self._chunks(size))

    def hang_up(self) -> None:
        """Shuts down the sending side."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    def drain(self) -> None:
        """Discards input until the peer closes."""
        with suppress(OSError):
            while self.socket.recv(_CHUNK_BYTES):
                pass

    def close(self) -> None:
        self.socket.close()

    def _chunks(self, size: int) -> Iterator[bytes]:
        while size:
            with _as_connection_lost():
                chunk = self.socket.recv(min(size, _CHUNK_BYTES))
            if not chunk:
                raise ConnectionLost("the connection closed")
            size -= len(chunk)
            yield chunk


@contextmanager
def _as_connection_lost() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConnectionLost(error.strerror or str(error)) from error
