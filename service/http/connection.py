"""Chooses, for each connection, between uvicorn's httptools and h11 parsers and the fast path."""

import asyncio
import functools
import re
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from torchkiln.service.http.fast_path import CACHED_REQUEST, CachedRequest, FastPath, header_lines

_MAX_HEAD_BYTES = 2**16
_UPGRADE = re.compile(rb"\nupgrade:", re.IGNORECASE)


class HttpProtocol(HttpToolsProtocol):
    """uvicorn's httptools protocol, which switches to h11 or to `FastPath` where needed.

    httptools puts no limit on headers, and drops the body of a request that offers HTTP/2, as Java's client
    and `curl --http2` do. So h11 takes over unless the headers arrive whole and offer no upgrade. `FastPath`
    takes over after two consecutive inference requests with the same headers and JSON.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._slower = functools.partial(H11Protocol, *args, **kwargs)
        self._between_requests = True
        self._unexplained_bytes = 0  # since the last piece of body
        self._next_head = self._head = b""
        self._last_request: tuple[bytes, bytes] | None = None
        self._fast_path: FastPath | None = None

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
        cached: CachedRequest | None = self.scope.get(CACHED_REQUEST)  # type: ignore[assignment]
        before, self._last_request = self._last_request, (self._head, cached.json) if cached else None
        repeated = before == self._last_request and self._head.startswith(b"POST ")
        if cached and repeated and idle and not self.transport.is_closing():
            self._unset_keepalive_if_required()
            self._fast_path = FastPath(self, self._head, cached, self._common_headers)
            self._switch_to(self._fast_path)

    def take_back(self, unread: bytes) -> None:
        self._fast_path = None
        self._switch_to(self)
        self.data_received(unread)

    def shutdown(self) -> None:
        if self._fast_path:
            self._fast_path.shutdown()
        else:
            super().shutdown()

    def _common_headers(self) -> bytes:
        return header_lines(self.server_state.default_headers)

    def _switch_to(self, protocol: asyncio.BaseProtocol) -> None:
        """Changes protocol. Reading restarts, since uvloop looks for a buffered protocol only then."""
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
