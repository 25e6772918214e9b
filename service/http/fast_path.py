"""Skips parsing when an inference request has the same headers and JSON as the previous one.

The bytes are compared with those of a request that passed every check on this connection (key, Host, Origin,
names and shapes), and any difference hands the request back to uvicorn. The tensors are received in place and
go straight to the model's queue. `make bench-serving` measures the gain.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from http import HTTPStatus
from typing import Any, Protocol, Self

from torchkiln._errors import TorchKilnError
from torchkiln.service.core.metrics import Metrics
from torchkiln.service.http.errors import rejection_response
from torchkiln.service.http.middleware import new_request_id, record, standard_headers
from torchkiln.service.serving.deployment import Deployment
from torchkiln.service.serving.protocol.replies import content_headers, write_reply
from torchkiln.service.serving.protocol.requests import ParsedRequest
from torchkiln.service.serving.registry import Registry
from torchkiln.service.serving.tensors import Bytes, RawTensor, Shape, shapes_of

CACHED_REQUEST = "torchkiln.cached_request"  # its key in the ASGI scope

_MAX_BYTES = 2**23  # of a body, since each connection keeps a buffer of that size
_SPARE_BYTES = 2**12


@dataclass(frozen=True)
class CachedRequest:
    """An answered request without its tensors. `places` has each input's shape and byte range."""

    registry: Registry
    metrics: Metrics
    model: Deployment
    request: ParsedRequest
    json: bytes
    size: int
    places: list[tuple[Shape, slice]]

    @classmethod
    def of(
        cls,
        registry: Registry,
        metrics: Metrics,
        model: Deployment,
        request: ParsedRequest,
        body: bytes,
        json_bytes: int,
    ) -> Self | None:
        """None unless every input and output is binary."""
        if (
            len(body) > _MAX_BYTES
            or request.spans is None
            or not all(binary for _, binary in request.outputs)
        ):
            return None
        places = list(zip(shapes_of(request.inputs), request.spans, strict=True))
        return cls(
            registry, metrics, model, replace(request, inputs=[]), body[:json_bytes], len(body), places
        )

    @property
    def is_current(self) -> bool:
        record = self.model.record
        return record.loaded and self.registry.deployments.get(record.name) is self.model


class HttpOwner(Protocol):
    """The uvicorn protocol that the connection goes back to."""

    transport: asyncio.Transport
    scope: Any
    timeout_keep_alive: int

    def take_back(self, unread: bytes) -> None: ...

    def connection_lost(self, exc: Exception | None) -> None: ...


class FastPath(asyncio.BufferedProtocol):
    """Serves requests that match `cached` byte for byte, up to their tensors."""

    def __init__(
        self, owner: HttpOwner, head: bytes, cached: CachedRequest, common_headers: Callable[[], bytes]
    ) -> None:
        self._owner, self._cached, self._common_headers = owner, cached, common_headers
        self._transport = owner.transport
        self._loop = asyncio.get_running_loop()
        self._known = head + cached.json
        self._size = len(head) + cached.size
        # What comes after a request, before it is answered, lands in the spare bytes.
        self._memory = bytearray(self._size + _SPARE_BYTES)
        self._view = memoryview(self._memory)
        self._inputs = [RawTensor(shape, self._view[len(head) :][span]) for shape, span in cached.places]
        self._filled = 0
        self._arrived = time.perf_counter()
        self._busy = self._closing = self._congested = False
        self._reply_shapes: tuple[Shape, ...] | None = None
        self._reply_headers = self._reply_json = b""
        self._watch = self._loop.call_later(owner.timeout_keep_alive, self._close_if_idle)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._view[self._filled :]

    def buffer_updated(self, nbytes: int) -> None:
        before, self._filled = self._filled, self._filled + nbytes
        if self._busy:
            self._transport.pause_reading()
            return
        if not before:
            self._arrived = time.perf_counter()
        if before < len(self._known) and not self._memory.startswith(self._known[: self._filled]):
            self._hand_back(0)
        elif self._filled >= self._size:
            self._begin()

    def pause_writing(self) -> None:
        self._congested = True

    def resume_writing(self) -> None:
        self._congested = False

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch.cancel()
        self._owner.connection_lost(exc)

    def shutdown(self) -> None:
        self._closing = True
        if not self._busy:
            self._transport.close()

    def _begin(self) -> None:
        if self._filled > self._size or self._congested or not self._cached.is_current:
            self._hand_back(0)
            return
        self._busy = True
        model = self._cached.model
        model.acquire()
        model.batcher.infer(self._inputs).add_done_callback(self._finish)

    def _finish(self, answer: asyncio.Future[list[RawTensor]]) -> None:
        request_id, error = new_request_id(), answer.exception()
        start, rest = (
            self._refusal(error) if isinstance(error, TorchKilnError) else self._reply(answer.result())
        )
        if not self._transport.is_closing():
            head = start + self._common_headers() + header_lines(standard_headers(request_id)) + b"\r\n"
            self._transport.writelines([head, *rest])
        self._loop.call_soon(self._account, answer, request_id, time.perf_counter() - self._arrived)

    def _account(self, answer: asyncio.Future[list[RawTensor]], request_id: str, seconds: float) -> None:
        """Records statistics and samples, after the reply has been written."""
        model, error = self._cached.model, answer.exception()
        if error is None:
            model.sampler.offer(self._inputs, answer.result())
        model.statistics.count_request(seconds, answered=error is None)
        model.release()
        record(self._cached.metrics, self._owner.scope, getattr(error, "status", 200), seconds, request_id)
        self._busy = False
        if self._closing:
            self._transport.close()
        elif self._filled > self._size:
            self._hand_back(self._size)
        self._filled = 0

    def _reply(self, outputs: list[RawTensor]) -> tuple[bytes, list[Bytes]]:
        model, request = self._cached.model, self._cached.request
        if (shapes := shapes_of(outputs)) != self._reply_shapes:
            record = model.record
            body, json_bytes = write_reply(
                record.name, record.version, request, model.interface.outputs, outputs
            )
            headers = [*content_headers(json_bytes), (b"content-length", b"%d" % len(body))]
            self._reply_shapes, self._reply_json = shapes, body[:json_bytes]
            self._reply_headers = _status_line(200) + header_lines(headers)
        tensors = [outputs[number].data for number, _ in request.outputs]
        return self._reply_headers, [self._reply_json, *tensors]

    def _refusal(self, error: TorchKilnError) -> tuple[bytes, list[Bytes]]:
        response = rejection_response(error, 1)
        return _status_line(error.status) + header_lines(response.raw_headers), [response.body]

    def _hand_back(self, start: int) -> None:
        self._watch.cancel()
        if not self._transport.is_closing():
            self._owner.take_back(bytes(self._view[start : self._filled]))

    def _close_if_idle(self) -> None:
        timeout = self._owner.timeout_keep_alive
        if not self._busy and time.perf_counter() - self._arrived >= timeout:
            self._transport.close()
        else:
            self._watch = self._loop.call_later(timeout, self._close_if_idle)


def header_lines(headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    return b"".join([b"%s: %s\r\n" % header for header in headers])


def _status_line(status: int) -> bytes:
    return f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n".encode()
