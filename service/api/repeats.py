"""Answers inference requests that repeat the one before on their connection, but for their tensors' bytes.

Most traffic is like that. The same headers and JSON would pass the same checks, of key, Host and Origin as of
names and shapes, so none is read again: the tensors arrive in place, and go straight to the model's queue.
That takes a fraction of the time of the way through uvicorn, to which anything else is handed back.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from http import HTTPStatus
from typing import Any, Protocol, Self

from torchkiln._errors import TorchKilnError
from torchkiln.service.api.errors import refusal_response
from torchkiln.service.api.gate import marks, new_request_id, record
from torchkiln.service.metrics import Metrics
from torchkiln.service.serving.deployment import Deployment
from torchkiln.service.serving.protocol.replies import content_headers, write_reply
from torchkiln.service.serving.protocol.requests import Request
from torchkiln.service.serving.registry import Registry
from torchkiln.service.serving.tensors import Bytes, Shape, Tensor, shapes_of

PRECEDENT = "torchkiln.precedent"  # its key in a scope

_MAX_BYTES = 2**23  # of a body, since the connection holds room for one
_SPARE_BYTES = 2**12


@dataclass(frozen=True)
class Precedent:
    """An answered request, less its tensors. `places` gives each input's shape and span in the body."""

    registry: Registry
    metrics: Metrics
    model: Deployment
    request: Request
    json: bytes
    size: int
    places: list[tuple[Shape, slice]]

    @classmethod
    def of(
        cls,
        registry: Registry,
        metrics: Metrics,
        model: Deployment,
        request: Request,
        body: bytes,
        json_bytes: int,
    ) -> Self | None:
        """None unless every tensor, in and out, goes as the bytes that it is."""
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
    def holds(self) -> bool:
        record = self.model.record
        return record.loaded and self.registry.deployments.get(record.name) is self.model


class Owner(Protocol):
    """The connection's usual protocol."""

    transport: asyncio.Transport
    scope: Any
    timeout_keep_alive: int

    def take_back(self, unread: bytes) -> None: ...

    def connection_lost(self, exc: Exception | None) -> None: ...


class Repeats(asyncio.BufferedProtocol):
    def __init__(
        self, owner: Owner, head: bytes, precedent: Precedent, common_headers: Callable[[], bytes]
    ) -> None:
        self._owner, self._precedent, self._common_headers = owner, precedent, common_headers
        self._transport = owner.transport
        self._loop = asyncio.get_running_loop()
        self._known = head + precedent.json
        self._size = len(head) + precedent.size
        # What comes after a request, before it is answered, lands in the spare bytes.
        self._memory = bytearray(self._size + _SPARE_BYTES)
        self._view = memoryview(self._memory)
        self._inputs = [Tensor(shape, self._view[len(head) :][span]) for shape, span in precedent.places]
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
        if self._filled > self._size or self._congested or not self._precedent.holds:
            self._hand_back(0)
            return
        self._busy = True
        model = self._precedent.model
        model.hold()
        model.batcher.infer(self._inputs).add_done_callback(self._finish)

    def _finish(self, answer: asyncio.Future[list[Tensor]]) -> None:
        request_id, error = new_request_id(), answer.exception()
        start, rest = (
            self._refusal(error) if isinstance(error, TorchKilnError) else self._reply(answer.result())
        )
        if not self._transport.is_closing():
            head = start + self._common_headers() + header_lines(marks(request_id)) + b"\r\n"
            self._transport.writelines([head, *rest])
        self._loop.call_soon(self._account, answer, request_id, time.perf_counter() - self._arrived)

    def _account(self, answer: asyncio.Future[list[Tensor]], request_id: str, seconds: float) -> None:
        """Once the reply is on its way."""
        model, error = self._precedent.model, answer.exception()
        if error is None:
            model.sampler.offer(self._inputs, answer.result())
        model.statistics.count_request(seconds, answered=error is None)
        model.release()
        record(self._precedent.metrics, self._owner.scope, getattr(error, "status", 200), seconds, request_id)
        self._busy = False
        if self._closing:
            self._transport.close()
        elif self._filled > self._size:
            self._hand_back(self._size)
        self._filled = 0

    def _reply(self, outputs: list[Tensor]) -> tuple[bytes, list[Bytes]]:
        model, request = self._precedent.model, self._precedent.request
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
        response = refusal_response(error, 1)
        return _status_line(error.status) + header_lines(response.raw_headers), [response.body]

    def _hand_back(self, start: int) -> None:
        self._watch.cancel()
        if not self._transport.is_closing():
            self._owner.take_back(bytes(self._view[start : self._filled]))

    def _close_if_idle(self) -> None:
        patience = self._owner.timeout_keep_alive
        if not self._busy and time.perf_counter() - self._arrived >= patience:
            self._transport.close()
        else:
            self._watch = self._loop.call_later(patience, self._close_if_idle)


def header_lines(headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    return b"".join([b"%s: %s\r\n" % header for header in headers])


def _status_line(status: int) -> bytes:
    return f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n".encode()
