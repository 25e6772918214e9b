"""The `torchkiln serve` command."""

import argparse
import asyncio
import secrets
import signal
import socket
import sys
import threading
from typing import Any

import uvicorn
from pydantic import SecretStr

from torchkiln._errors import Code, TorchKilnError
from torchkiln.service.app import create_app
from torchkiln.service.core.logs import configure_logs
from torchkiln.service.core.settings import Settings, is_loopback, load_settings
from torchkiln.service.http.connection import HttpProtocol
from torchkiln.service.operations.examples import run_examples
from torchkiln.service.operations.service import Service, open_service

_GRACE_S = 5


def main(argv: list[str]) -> int:
    try:
        _serve(load_settings(**vars(_parser().parse_args(argv))))
    except TorchKilnError as error:
        print(f"torchkiln serve: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        pass
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torchkiln serve",
        description="Serve the API and the dashboard. Each flag is also a variable, TORCHKILN_<NAME>.",
        epilog=f"Variables with no flag: {', '.join(_unflagged())}.",
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("--host", help="default 127.0.0.1; any other than loopback needs an API key")
    parser.add_argument("--port", type=int, help="default 8000; 0 picks a free one")
    parser.add_argument(
        "--grpc-port", type=int, metavar="PORT", help="also serve models over gRPC; 0 picks a free port"
    )
    parser.add_argument("--path-prefix", metavar="PATH", help="where a reverse proxy puts the service")
    parser.add_argument(
        "--data", metavar="DIR", help="where runs and files are kept (default ./torchkiln-data)"
    )
    parser.add_argument(
        "--ray-address", metavar="HOST:PORT", help="run jobs and served models on this Ray cluster"
    )
    parser.add_argument(
        "--workers", type=int, metavar="N", help="jobs at once (default: by cores and memory)"
    )
    parser.add_argument(
        "--threads", type=int, metavar="N", help="for a run that names none (default: all cores)"
    )
    parser.add_argument(
        "--examples", action="store_true", help="run the bundled examples if the store is empty"
    )
    parser.add_argument(
        "--allow-unconfined",
        action="store_true",
        help="listen beyond loopback even if a protection is missing",
    )
    return parser


def _unflagged() -> list[str]:
    names = list(Settings.model_fields)
    return [f"TORCHKILN_{name.upper()}" for name in names[names.index("api_key") :]]


def _serve(settings: Settings) -> None:
    # uvicorn raises the signal again once it has stopped, and by default that would skip our own cleanup.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    made_key = None
    if settings.api_key is None and not is_loopback(settings.host):
        made_key = secrets.token_urlsafe(24)
        settings = settings.model_copy(update={"api_key": SecretStr(made_key)})
    configure_logs([settings.api_key.get_secret_value()] if settings.api_key else [])
    with _listen(settings) as listener, open_service(settings) as service:
        for gap in service.protections.missing:
            print(f"Warning: workers are not fully confined, so post only models that you trust. No {gap}")
        if made_key:
            print(f"TORCHKILN_API_KEY is not set, so this key lasts until a restart.\nAPI key: {made_key}")
        _Listeners(service, _address(listener) + settings.path_prefix).run([listener])


def _listen(settings: Settings) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[
            0
        ]
        # asyncio turns Nagle's algorithm off only for a socket that names its protocol.
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise TorchKilnError(
            f"Cannot listen on {settings.host}, port {settings.port}: {error}.",
            code=Code.CANNOT_LISTEN,
            hint="Choose another with --host and --port.",
        ) from None
    return listener


def _address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _create_grpc_server(service: Service, host: str, port: int) -> tuple[Any, int]:
    try:
        from torchkiln.service.rpc.server import create_server
    except (ImportError, RuntimeError) as error:  # tritonclient raises the second if it lacks its own extra
        hint = 'Run pip install ".[grpc]" in the source.'
        raise TorchKilnError(f"gRPC needs an extra: {error}", code=Code.MISSING_EXTRA, hint=hint) from None
    return create_server(service, host, port)


class _Listeners(uvicorn.Server):
    """The HTTP server, and on the same event loop the gRPC one."""

    def __init__(self, service: Service, address: str) -> None:
        config = uvicorn.Config(
            create_app(service),
            http=HttpProtocol,
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=_GRACE_S,
        )
        super().__init__(config)
        self._service = service
        self._address = address
        self._grpc: Any = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        settings, host = self._service.settings, sockets[0].getsockname()[0] if sockets else ""
        if settings.grpc_port is not None:
            self._grpc, grpc_port = _create_grpc_server(self._service, host, settings.grpc_port)
        await super().startup(sockets)
        if self._grpc:
            await self._grpc.start()
            print(f"gRPC is on port {grpc_port}", flush=True)
        print(f"TorchKiln is serving at {self._address}", flush=True)
        if self._service.settings.examples:
            threading.Thread(
                target=run_examples, args=(self._service.runs, self._address), daemon=True
            ).start()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Stops the jobs first, so that requests waiting for them get a reply."""
        await asyncio.to_thread(self._service.scheduler.stop)
        if self._grpc:
            await self._grpc.stop(_GRACE_S)
        await super().shutdown(sockets)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
