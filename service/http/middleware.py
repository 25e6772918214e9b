"""Middleware for every request: request id, source check, last-resort error handling, logs and metrics."""

import functools
import os
import re
import time
from http import HTTPMethod

import structlog
from prometheus_client import Counter, Histogram
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from torchkiln.service.core.errors import explain
from torchkiln.service.core.metrics import Metrics
from torchkiln.service.http.access import check_source
from torchkiln.service.http.errors import error_response
from torchkiln.service.operations.service import Service

_REQUEST_ID = re.compile(r"[A-Za-z0-9._-]{1,64}")
# Asked for so often that only their failures are logged.
_FREQUENT = (
    "/healthz",
    "/metrics",
    "/v2/health/live",
    "/v2/health/ready",
    "/v2/models/{name}/infer",
    "/v2/models/{name}/versions/{version}/infer",
)
_DATA_PATHS = ("/v1", "/v2", "/metrics", "/healthz")  # no browser or proxy may keep their replies

_log = structlog.get_logger()


class RequestMiddleware:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        # Static files would answer a bad range in plain text. A server is free to ignore the header.
        scope["headers"] = [header for header in scope["headers"] if header[0] != b"range"]
        headers = Headers(scope=scope)
        request_id = request_id_from(headers.get("x-request-id", ""))
        path = _mount(scope, self._service.settings.path_prefix)
        added = standard_headers(request_id, cacheable=not path.startswith(_DATA_PATHS))
        started, status = time.monotonic(), 0

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), *added]
            await send(message)

        with structlog.contextvars.bound_contextvars(request_id=request_id):
            try:
                check_source(headers, keyed=self._service.settings.api_key is not None)
                await self._app(scope, receive, send_with_headers)
            except Exception as fault:
                if status:
                    raise  # the reply has begun, and can only be cut short
                await error_response(explain(fault, "request"))(scope, receive, send_with_headers)
            finally:
                record(self._service.metrics, scope, status, time.monotonic() - started, request_id)
        return None


def _mount(scope: Scope, prefix: str) -> str:
    """Sets the scope's root path, whether or not a proxy stripped it. Returns the path below it."""
    path: str = scope["path"]
    if f"{path}/".startswith(f"{prefix}/"):
        path = path.removeprefix(prefix)
    scope["root_path"], scope["path"] = prefix, prefix + path
    return path


def request_id_from(offered: str) -> str:
    return offered if _REQUEST_ID.fullmatch(offered) else new_request_id()


def new_request_id() -> str:
    return os.urandom(8).hex()


def standard_headers(request_id: str, *, cacheable: bool = False) -> list[tuple[bytes, bytes]]:
    """The headers added to every reply."""
    headers = [(b"x-request-id", request_id.encode()), (b"x-content-type-options", b"nosniff")]
    return headers if cacheable else [*headers, (b"cache-control", b"no-store")]


def record(metrics: Metrics, scope: Scope, status: int, seconds: float, request_id: str) -> None:
    route = getattr(scope.get("route"), "path", "other")
    method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
    requests, request_seconds = _series(metrics, method, route, status)
    requests.inc()
    request_seconds.observe(seconds)
    if route not in _FREQUENT or status != 200:
        ms = round(seconds * 1000, 1)
        _log.info("request", method=method, path=scope["path"], status=status, ms=ms, request_id=request_id)


@functools.lru_cache(1024)
def _series(metrics: Metrics, method: str, route: str, status: int) -> tuple[Counter, Histogram]:
    return metrics.requests.labels(method, route, status), metrics.request_seconds.labels(route)
