"""HTTP by uvicorn's fast parser, httptools, wherever that does what its slower one, h11, would."""

import asyncio
import functools
import re
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from torchkiln.service.api.repeats import PRECEDENT, Precedent, Repeats, header_lines

_MAX_HEAD_BYTES = 2**16
_UPGRADE = re.compile(rb"\nupgrade:", re.IGNORECASE)


class Connection(HttpToolsProtocol):
    """Hands the connection to h11 unless a request's headers come whole, and offer no upgrade.

    httptools puts no bound on headers. It also drops the body of a request that offers HTTP/2, as Java's
    client and `curl --http2` do.

    Once the same inference has been asked twice running, it lends the connection to `Repeats`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._slower = functools.partial(H11Protocol, *args, **kwargs)
        self._between_requests = True
        self._unexplained_bytes = 0  # since the last piece of body
        self._next_head = self._head = b""
        self._last_asked: tuple[bytes, bytes] | None = None
        self._repeats: Repeats | None = None

    def data_received(self, data: bytes) -> None:
        if self._between_requests and (self.cycle is None or self.cycle.response_complete):
            end = data.find(b"\r\n\r\n", 0, _MAX_HEAD_BYTES)
            if end < 0 or _UPGRADE.search(data, 0, end):
                self._hand_over(data)
                return
            self._next_head = data[: end + 4]
        self._unexplained_bytes += len(data)
        super().data_received(data)
        if self._unexplained_bytes > 8 * _MAX_HEAD_BYTES:  # in trailers, or behind another request
            self.transport.close()

    def on_body(self, body: bytes) -> None:
        self._unexplained_bytes = 0
        super().on_body(body)

    def on_message_begin(self) -> None:
        self._between_requests = False
        self._head, self._next_head = self._next_head, b""
        super().on_message_begin()

    def on_message_complete(self) -> None:
        self._between_requests, self._unexplained_bytes = True, 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        idle = self._between_requests and not self.pipeline and not self.flow.write_paused
        super().on_response_complete()
        precedent: Precedent | None = self.scope.get(PRECEDENT)  # type: ignore[assignment]
        before, self._last_asked = self._last_asked, (self._head, precedent.json) if precedent else None
        repeated = before == self._last_asked and self._head.startswith(b"POST ")
        if precedent and repeated and idle and not self.transport.is_closing():
            self._unset_keepalive_if_required()
            self._repeats = Repeats(self, self._head, precedent, self._common_headers)
            self._switch_to(self._repeats)

    def take_back(self, unread: bytes) -> None:
        self._repeats = None
        self._switch_to(self)
        self.data_received(unread)

    def shutdown(self) -> None:
        if self._repeats:
            self._repeats.shutdown()
        else:
            super().shutdown()

    def _common_headers(self) -> bytes:
        return header_lines(self.server_state.default_headers)

    def _switch_to(self, protocol: asyncio.BaseProtocol) -> None:
        """uvloop sees whether a protocol brings its own buffer only as reading starts."""
        self.transport.pause_reading()
        self.transport.set_protocol(protocol)
        self.transport.resume_reading()

    def _hand_over(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self.connections.discard(self)
        successor = self._slower()
        successor.connection_made(self.transport)
        self.transport.set_protocol(successor)
        successor.data_received(data)
