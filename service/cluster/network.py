"""Finds the cluster's head, and keeps Ray from contacting anything outside the cluster."""

import socket
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Self

from torchkiln._errors import Code, TorchKilnError
from torchkiln.service.core.settings import split_address

_CONNECT_TIMEOUT_S = 5

# To be set before Ray is imported.
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Or Ray finds its own address by connecting a socket to a public DNS server, even when it has been
    # given 127.0.0.1. The variable does nothing else on Linux.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def require_ray() -> None:
    if find_spec("ray") is None:
        hint = 'Run pip install ".[ray]" in the source.'
        raise TorchKilnError("A cluster needs Ray.", code=Code.MISSING_EXTRA, hint=hint)


@dataclass(frozen=True)
class HeadRoute:
    """This machine's IP address and the head's address, both numeric, as Ray wants them."""

    own_ip: str
    head: str

    @classmethod
    def to(cls, head_ip: str, port: int, own_ip: str) -> Self:
        return cls(own_ip, f"[{head_ip}]:{port}" if ":" in head_ip else f"{head_ip}:{port}")


def reach(address: str) -> HeadRoute:
    """Connects to the head, which Ray would take minutes to find unreachable."""
    try:
        with socket.create_connection(split_address(address), _CONNECT_TIMEOUT_S) as connection:
            head_ip, port = connection.getpeername()[:2]
            return HeadRoute.to(head_ip, port, connection.getsockname()[0])
    except (OSError, UnicodeError) as error:
        raise unreachable(address, getattr(error, "strerror", None) or str(error)) from None


def unreachable(address: str, reason: str) -> TorchKilnError:
    return TorchKilnError(
        f"The Ray cluster at {address} cannot be reached: {reason.rstrip('.')}.",
        code=Code.CLUSTER_UNREACHABLE,
        hint="Check that its head is up (torchkiln node --head), and that the address, RAY_AUTH_TOKEN and "
        "the versions of Ray and Python are the same there as here.",
    )
