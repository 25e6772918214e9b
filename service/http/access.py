"""Access checks: `Host` and `Origin` on every request, and the API key on those that reach data."""

import hmac
import re
from typing import Annotated

from fastapi import Depends
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.datastructures import Headers

from torchkiln._errors import Code, TorchKilnError
from torchkiln.service.core.settings import Settings, is_loopback
from torchkiln.service.http.dependencies import TheService

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^\s:/@\[\]\\?#]+))(?::([0-9]{1,5}))?")
_DEFAULT_PORTS = {"http": "80", "https": "443"}
_BEARER = HTTPBearer(auto_error=False, description="TORCHKILN_API_KEY, where one is set.")


def check_source(headers: Headers, *, keyed: bool) -> None:
    """Checks `Host` and `Origin`, against cross-site requests and DNS rebinding."""
    host = headers.get("host", "")
    name, port = _split(host)
    if not keyed and not is_loopback(name):
        raise TorchKilnError(
            f"The Host {host[:100]!r} is not a loopback name, and no API key is set.",
            code=Code.FOREIGN_HOST,
            hint="Use localhost or 127.0.0.1, or set TORCHKILN_API_KEY on the server.",
        )
    for origin in headers.getlist("origin"):
        scheme, _, authority = origin.lower().partition("://")
        default = _DEFAULT_PORTS.get(scheme)
        its_name, its_port = _split(authority)
        if not (default and name) or (its_name, its_port or default) != (name, port or default):
            raise TorchKilnError(
                f"The Origin {origin[:100]!r} does not match the Host {host[:100]!r}.",
                code=Code.FOREIGN_ORIGIN,
                hint="Call from the service's own pages or from a program. A proxy must leave Host as it is.",
            )


async def require_key(
    service: TheService, given: Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)]
) -> None:
    check_key(service.settings, given.credentials.encode("latin-1") if given else None)


def check_authorization(settings: Settings, header: bytes) -> None:
    scheme, _, key = header.partition(b" ")
    check_key(settings, key.strip() if scheme.lower() == b"bearer" else None)


def check_key(settings: Settings, given: bytes | None) -> None:
    key = settings.api_key
    if key is not None and not hmac.compare_digest(given or b"", key.get_secret_value().encode()):
        raise TorchKilnError(
            "The API key is wrong." if given else "This server needs an API key, and none came.",
            code=Code.UNAUTHORIZED,
            hint="Send the header `Authorization: Bearer KEY`, with the server's TORCHKILN_API_KEY.",
        )


def _split(authority: str) -> tuple[str, str | None]:
    """Splits `host:port`. The name is empty if the text is malformed."""
    match = _AUTHORITY.fullmatch(authority.lower())
    return (match[1] or match[2], match[3]) if match else ("", None)
