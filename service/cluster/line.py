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

from torchkiln.service.cluster.messages import AnyMessage, Door, File, Message
from torchkiln.service.jobs.protocol import JobFolder

SILENCE_S = 20

_MESSAGES: TypeAdapter[Message] = TypeAdapter(AnyMessage)
_MAX_MESSAGE_BYTES = 2**24
_CHUNK_BYTES = 2**20


class Lost(Exception):
    """The other end has gone, is silent, or talks nonsense. Unlike an OSError, never this end's disk."""


class Line:
    """Never reads ahead, so the socket can be put to another use after any message."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(SILENCE_S)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self._sending = threading.RLock()

    @classmethod
    def through(cls, door: Door) -> "Line":
        with _losing():
            line = cls(socket.create_connection((door.ip, door.port), SILENCE_S))
            try:
                line.socket.sendall(door.secret.encode())
            except OSError:
                line.close()
                raise
        return line

    def send(self, message: Message) -> None:
        body = message.model_dump_json().encode()
        with self._sending, _losing():
            self.socket.sendall(len(body).to_bytes(4) + body)

    def send_file(self, folder: Literal["given", "cache", "made"], path: Path) -> None:
        with path.open("rb") as file, self._sending:
            size = os.fstat(file.fileno()).st_size
            self.send(File(folder=folder, name=path.name, size=size))
            with _losing():
                if size and self.socket.sendfile(file, count=size) != size:
                    raise Lost(f"{path.name} shrank as it was sent")

    def readable(self, seconds: float, unless: socket.socket | None = None) -> bool:
        """Waits for this line or the other socket to have something, or to end."""
        waiting = select.poll()
        for each in filter(None, (self.socket, unless)):
            waiting.register(each, select.POLLIN)
        return bool(waiting.poll(1000 * seconds))

    def receive(self) -> Message:
        size = int.from_bytes(self.read(4))
        if size > _MAX_MESSAGE_BYTES:
            raise Lost("its message is too long")
        try:
            return _MESSAGES.validate_json(self.read(size))
        except ValidationError:
            raise Lost("its message is none of this release's") from None

    def receive_file(self, file: File, into: JobFolder) -> None:
        folder: Path = getattr(into, file.folder)
        with (folder / file.name).open("wb") as target:
            for chunk in self._chunks(file.size):
                target.write(chunk)

    def read(self, size: int) -> bytes:
        return b"".join(self._chunks(size))

    def hang_up(self) -> None:
        """Says no more, and can still listen."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    def drain(self) -> None:
        """Returns once the other end has closed."""
        with suppress(OSError):
            while self.socket.recv(_CHUNK_BYTES):
                pass

    def close(self) -> None:
        self.socket.close()

    def _chunks(self, size: int) -> Iterator[bytes]:
        while size:
            with _losing():
                chunk = self.socket.recv(min(size, _CHUNK_BYTES))
            if not chunk:
                raise Lost("the connection closed")
            size -= len(chunk)
            yield chunk


@contextmanager
def _losing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Lost(error.strerror or str(error)) from error
