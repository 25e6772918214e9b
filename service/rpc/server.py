"""The gRPC server: the key, limits, errors, logs and metrics around each method."""

import time
from contextlib import suppress
from typing import Any

import grpc
import structlog
from google.protobuf.json_format import ParseDict
from google.protobuf.message import DecodeError, Message
from pydantic_core import to_jsonable_python
from tritonclient.grpc import service_pb2

from torchkiln._errors import Code, TorchKilnError
from torchkiln.service.core.errors import explain
from torchkiln.service.core.settings import MB
from torchkiln.service.http.access import check_authorization
from torchkiln.service.http.middleware import request_id_from
from torchkiln.service.operations.service import Service
from torchkiln.service.rpc.methods import METHODS

_SERVICE = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_MAX_MESSAGE_BYTES = 2**31 - 1  # gRPC's own
_MAX_DETAILS_BYTES = 2000  # escaped, they must fit the 8 KB of metadata that clients accept

_BY_STATUS = {
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    500: grpc.StatusCode.INTERNAL,
    503: grpc.StatusCode.UNAVAILABLE,
}
_BY_CODE: dict[str, Any] = {
    Code.MODEL_NOT_READY: grpc.StatusCode.UNAVAILABLE,
    Code.TIMEOUT: grpc.StatusCode.DEADLINE_EXCEEDED,
}


def create_server(service: Service, host: str, port: int) -> tuple[Any, int]:
    """A server that is bound but not started, and its port. Call it on the event loop."""
    limit = min(int(service.settings.max_request_mb * MB), _MAX_MESSAGE_BYTES)
    # With SO_REUSEPORT, which is gRPC's default, a second server would take half the calls in silence.
    server = grpc.aio.server(options=[("grpc.max_receive_message_length", limit), ("grpc.so_reuseport", 0)])
    # On the wire every call is a stream. Read as one, no message is taken in before the key is checked.
    handlers = {
        name: grpc.stream_stream_rpc_method_handler(_Handler(service, name).handle) for name in METHODS
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE.full_name, handlers)])
    try:
        return server, server.add_insecure_port(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
    except RuntimeError:
        message = f"Cannot listen for gRPC on {host}, port {port}."
        raise TorchKilnError(
            message, code=Code.CANNOT_LISTEN, hint="Choose another with --grpc-port."
        ) from None


class _Handler:
    def __init__(self, service: Service, name: str) -> None:
        method = _SERVICE.methods_by_name[name]
        self._service, self._name, self._streams = service, name, method.server_streaming
        self._request = getattr(service_pb2, method.input_type.name)
        self._reply = getattr(service_pb2, method.output_type.name)

    async def handle(self, _: Any, context: Any) -> None:
        metadata = dict(context.invocation_metadata())
        request_id = request_id_from(metadata.get("x-request-id", ""))
        with structlog.contextvars.bound_contextvars(request_id=request_id):
            started = time.monotonic()
            try:
                check_authorization(self._service.settings, metadata.get("authorization", "").encode())
                await (self._answer_stream(context) if self._streams else self._answer_once(context, started))
            except Exception as fault:
                error = explain(fault, "request")
                self._record(started, error)
                trailers = (("x-request-id", request_id), ("torchkiln-code", error.code))
                await context.abort(_status(error), _details(error), trailers)

    async def _answer_once(self, context: Any, started: float) -> None:
        data = await context.read()
        if data is grpc.aio.EOF:  # gRPC has already refused it, or the client has left
            raise self._service.settings.exceeded(
                "max_request_mb", "The request is missing or too large", code=Code.LIMIT_EXCEEDED
            )
        reply = await METHODS[self._name](self._service.registry, self._parse(data))
        if not isinstance(reply, Message):
            reply = ParseDict(to_jsonable_python(reply), self._reply())
        self._record(started, None)
        await _write(context, reply)

    async def _answer_stream(self, context: Any) -> None:
        """Answers in order. A request that fails gets a reply with its error, and the stream goes on."""
        while (data := await context.read()) is not grpc.aio.EOF:
            started, request, error = time.monotonic(), self._parse(data), None
            try:
                reply = self._reply(infer_response=await METHODS[self._name](self._service.registry, request))
            except Exception as fault:
                error = explain(fault, "request")
                reply = self._reply(error_message=str(error), infer_response={"id": request.id})
            self._record(started, error)
            await _write(context, reply)

    def _parse(self, data: bytes) -> Any:
        try:
            return self._request.FromString(data)
        except DecodeError:
            message = f"The request is not a {self._request.DESCRIPTOR.name}."
            raise TorchKilnError(message, code=Code.INVALID_REQUEST) from None

    def _record(self, started: float, error: TorchKilnError | None) -> None:
        metrics, seconds = self._service.metrics, time.monotonic() - started
        status = _status(error).name if error else "OK"
        metrics.grpc_requests.labels(self._name, status).inc()
        metrics.grpc_request_seconds.labels(self._name).observe(seconds)
        if error or self._name.startswith("RepositoryModel"):
            structlog.get_logger().info(
                "request", method=self._name, status=status, ms=round(seconds * 1000, 1)
            )


async def _write(context: Any, reply: Message) -> None:
    with suppress(grpc.aio.InternalError):  # the client has left
        await context.write(reply.SerializeToString())


def _status(error: TorchKilnError) -> Any:
    return _BY_CODE.get(error.code) or _BY_STATUS.get(error.status, grpc.StatusCode.INVALID_ARGUMENT)


def _details(error: TorchKilnError) -> str:
    return str(error).encode(errors="replace")[:_MAX_DETAILS_BYTES].decode(errors="ignore")
