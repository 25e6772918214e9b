"""`torchkiln node`: makes this machine a node of a Ray cluster, until it is stopped."""

import argparse
import os
import signal
import socket
import sys
import time

from torchkiln._errors import Code, TorchKilnError
from torchkiln.backend.runtime.resources import available_resources
from torchkiln.service.cluster.host_folders import remove_dead_folders
from torchkiln.service.cluster.network import QUIET, HeadRoute, reach, require_ray, unreachable
from torchkiln.service.core.settings import split_address

_OWN_MEMORY_MB = 1024  # Ray, the host and the workers' parent


def main(argv: list[str]) -> int:
    arguments = _parser().parse_args(argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _run(arguments.address, arguments.head, arguments.cores, arguments.memory_mb)
    except TorchKilnError as error:
        print(f"torchkiln node: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        pass
    return 0


def _parser() -> argparse.ArgumentParser:
    resources = available_resources()
    parser = argparse.ArgumentParser(
        prog="torchkiln node",
        description="Run jobs and served models for every server that has this cluster's --ray-address.",
        epilog="Set RAY_AUTH_TOKEN to the same secret on every node and server.",
    )
    add = parser.add_argument
    add("address", type=_address, metavar="HOST:PORT", help="the cluster's head")
    add("--head", action="store_true", help="be the head, and listen at that address")
    add("--cores", type=_count, default=resources.cores, metavar="N", help="default: all; 0 takes no jobs")
    add(
        "--memory-mb",
        type=_count,
        default=max(256, resources.memory_mb - _OWN_MEMORY_MB),
        metavar="N",
        help=f"what jobs may reserve (default: all but {_OWN_MEMORY_MB})",
    )
    return parser


def _address(text: str) -> str:
    try:
        split_address(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, 0 or more, but got {text!r}")
    return int(text)


def _run(address: str, head: bool, cores: int, memory_mb: int) -> None:
    require_ray()
    os.environ.update(QUIET)
    route = _as_head(address) if head else reach(address)
    from torchkiln.service.cluster.ray_node import require_token, start_node

    require_token()
    try:
        node = start_node(route, head=head, cores=cores, memory_mb=memory_mb)
    except Exception as error:
        raise unreachable(address, f"{type(error).__name__}: {error}") from None
    try:
        print(f"This node is in the cluster at {address}, with {cores} cores.", flush=True)
        while not (dead := node.dead_processes()):
            time.sleep(0.5)
        raise TorchKilnError(
            f"Ray's {dead[0][0]} has ended, as it does when the head is gone.",
            code=Code.NODE_ENDED,
            hint=f"Its log is in {node.get_logs_dir_path()}. Start this node again.",
        )
    finally:
        node.kill_all_processes(check_alive=False, allow_graceful=True)
        remove_dead_folders()


def _as_head(address: str) -> HeadRoute:
    try:
        family, _, _, _, place = socket.getaddrinfo(*split_address(address), type=socket.SOCK_STREAM)[0]
        if place[0] in ("0.0.0.0", "::"):
            raise OSError("the other nodes need an address that they can connect to")
        socket.create_server(place[:2], family=family).close()
    except (OSError, UnicodeError) as error:
        raise TorchKilnError(
            f"Cannot listen on {address}: {error}.",
            code=Code.CANNOT_LISTEN,
            hint="Give one of this machine's own addresses, and a free port.",
        ) from None
    return HeadRoute.to(str(place[0]), int(place[1]), str(place[0]))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
