"""POST /v2/models/{name}/infer as plain ASGI, since FastAPI's overhead exceeds a small model's call."""

import asyncio
import re
import time
from dataclasses import dataclass

from starlette.types import ASGIApp, Receive, Scope, Send

from torchkiln._errors import Code, TorchKilnError
from torchkiln.service.http import bodies
from torchkiln.service.http.access import check_authorization
from torchkiln.service.http.errors import rejection_response
from torchkiln.service.http.fast_path import CACHED_REQUEST, CachedRequest
from torchkiln.service.operations.service import Service
from torchkiln.service.serving.deployment import Deployment
from torchkiln.service.serving.protocol.replies import JSON_BYTES, content_headers, write_reply
from torchkiln.service.serving.protocol.requests import ParsedRequest, read_request

_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer")

_UNREPEATABLE = {b"content-encoding", b"transfer-encoding", b"expect", b"x-request-id"}

_Headers = dict[bytes, bytes]


@dataclass(frozen=True)
class _RouteLabel:
    """Stands in for a route in the scope, to label metrics."""

    path: str


_ROUTE = _RouteLabel("/v2/models/{name}/infer")
_VERSION_ROUTE = _RouteLabel("/v2/models/{name}/versions/{version}/infer")


class InferenceMiddleware:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._registry = service.registry
        self._settings = service.settings
        self._metrics = service.metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = _PATH.fullmatch(scope.get("path", ""), len(scope.get("root_path", "")))
        if path is None:
            return await self._app(scope, receive, send)
        scope["route"] = _ROUTE if path[2] is None else _VERSION_ROUTE
        if scope["method"] != "POST":
            message = f"Method Not Allowed: {scope['method']} {scope['path'][:200]!r}."
            error = TorchKilnError(message, code=Code.METHOD_NOT_ALLOWED)
            return await rejection_response(error, 1, {"Allow": "POST"})(scope, receive, send)
        try:
            return await self._answer(path[1], path[2], scope, receive, send)
        except TorchKilnError as error:
            return await rejection_response(error, 1)(scope, receive, send)

    async def _answer(
        self, name: str, version: str | None, scope: Scope, receive: Receive, send: Send
    ) -> None:
        started, settings, headers = time.perf_counter(), self._settings, dict(scope["headers"])
        check_authorization(settings, headers.get(b"authorization", b""))
        body = await bodies.whole_body(receive, int(headers.get(b"content-length", 0)), settings)
        if (encoding := _token(headers, b"content-encoding")) not in ("", "identity"):
            body = await asyncio.to_thread(bodies.decompress, body, encoding, settings)

        # Found only now, so that a slow upload does not keep a replaced model from stopping.
        model = await self._registry.find(name, version)
        with model.request(started):
            json_bytes = _json_bytes(headers)
            request, reply = await _infer(model, body, json_bytes)
        accepted = _token(headers, b"accept-encoding")
        if json_bytes is not None and accepted not in bodies.ENCODINGS and _UNREPEATABLE.isdisjoint(headers):
            scope[CACHED_REQUEST] = CachedRequest.of(
                self._registry, self._metrics, model, request, body, json_bytes
            )
        await _reply(send, *reply, accepted)


async def _infer(
    model: Deployment, body: bytes, json_bytes: int | None
) -> tuple[ParsedRequest, tuple[bytes, int | None]]:
    text_bytes = len(body) if json_bytes is None else json_bytes
    request = await model.convert(text_bytes, lambda: read_request(body, json_bytes, model.interface))
    outputs = await model.infer(request.inputs)
    reply = (model.record.name, model.record.version, request, model.interface.outputs, outputs)
    text_bytes = sum(len(outputs[number].data) for number, binary in request.outputs if not binary)
    return request, await model.convert(text_bytes, lambda: write_reply(*reply))


async def _reply(send: Send, body: bytes, json_bytes: int | None, accepted: str) -> None:
    headers = content_headers(json_bytes)
    # Not for a list of encodings, which HTTP libraries send by default: floats compress badly and slowly.
    if accepted in bodies.ENCODINGS:
        body = await asyncio.to_thread(bodies.compress, body, accepted)
        headers.append((b"content-encoding", accepted.encode()))
    headers.append((b"content-length", b"%d" % len(body)))
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


def _token(headers: _Headers, name: bytes) -> str:
    return headers.get(name, b"").decode("latin-1").lower()


def _json_bytes(headers: _Headers) -> int | None:
    text = headers.get(JSON_BYTES)
    if text is None:
        return None
    if text.isdigit() and len(text) < 20:
        return int(text)
    came = text[:40].decode("latin-1")
    raise TorchKilnError(
        f"Expected Inference-Header-Content-Length to be a count of bytes, but it is {came!r}.",
        code=Code.INVALID_REQUEST,
        hint="Give the length of the JSON that starts the body.",
        status=400,
    )
