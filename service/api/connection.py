"""HTTP by uvicorn's fast parser, httptools, wherever that does what its slower one, h11, would."""

import re
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_MAX_HEAD_BYTES = 2**16
_UPGRADE = re.compile(rb"\nupgrade:", re.IGNORECASE)


class Connection(HttpToolsProtocol):
    """Hands the connection to h11 unless a request's headers come whole, and offer no upgrade.

    httptools puts no bound on headers. It also drops the body of a request that offers HTTP/2, as Java's
    client and `curl --http2` do.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._slower = lambda: H11Protocol(*args, **kwargs)
        self._between_requests = True
        self._unexplained_bytes = 0  # since the last piece of body

    def data_received(self, data: bytes) -> None:
        if self._between_requests and (self.cycle is None or self.cycle.response_complete):
            end = data.find(b"\r\n\r\n", 0, _MAX_HEAD_BYTES)
            if end < 0 or _UPGRADE.search(data, 0, end):
                self._hand_over(data)
                return
        self._unexplained_bytes += len(data)
        super().data_received(data)
        if self._unexplained_bytes > 8 * _MAX_HEAD_BYTES:  # in trailers, or behind another request
            self.transport.close()

    def on_body(self, body: bytes) -> None:
        self._unexplained_bytes = 0
        super().on_body(body)

    def on_message_begin(self) -> None:
        self._between_requests = False
        super().on_message_begin()

    def on_message_complete(self) -> None:
        self._between_requests, self._unexplained_bytes = True, 0
        super().on_message_complete()

    def _hand_over(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self.connections.discard(self)
        successor = self._slower()
        successor.connection_made(self.transport)
        self.transport.set_protocol(successor)
        successor.data_received(data)
