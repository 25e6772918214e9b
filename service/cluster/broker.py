"""The process in which a server's Ray driver lives.

Ray ends a driver whose cluster is gone, and this way the server outlives that. See `link.BrokerLink` for the
other end. Its standard input is a socket, on which each wish arrives as the descriptor of a line of its own.
"""

import logging
import os
import select
import socket
import sys
import threading
import time
from contextlib import closing, suppress

import ray

from torchkiln._errors import TorchKilnError
from torchkiln.service.cluster.line import Line, Lost
from torchkiln.service.cluster.messages import Ended, Joined, Wish
from torchkiln.service.cluster.network import reach, unreachable
from torchkiln.service.cluster.placing import Placer
from torchkiln.service.cluster.ray_node import has_node_here, require_token, start_node
from torchkiln.service.jobs.executor import Interrupted
from torchkiln.service.store.records import Failure

_SURVEY_S = 15


def main(address: str, *, allow_unconfined: bool) -> None:
    server = Line(socket.socket(fileno=os.dup(0)))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_end_with, args=(server.socket,), daemon=True).start()
    try:
        _join(address)
        placer = Placer(allow_unconfined=allow_unconfined)
        server.send(Joined(protections=[door.protections for door in placer.survey()]))
    except Exception as error:
        server.send(Ended(failure=_failure(error, address)))
        return
    threading.Thread(target=_keep_surveying, args=(placer,), daemon=True).start()
    server.socket.settimeout(None)
    while descriptors := socket.recv_fds(server.socket, 1, 1)[1]:
        line = Line(socket.socket(fileno=descriptors[0]))
        threading.Thread(target=_grant, args=(line, placer, address), daemon=True).start()


def _join(address: str) -> None:
    require_token()
    route = reach(address)
    if not has_node_here(route):  # a driver needs one on its own machine
        start_node(route, head=False, cores=0, memory_mb=0)
    ray.init(route.head, namespace="torchkiln", log_to_driver=False, logging_level=logging.WARNING)


def _grant(line: Line, placer: Placer, address: str) -> None:
    with closing(line), suppress(Lost, Interrupted):
        wish = line.receive()
        assert isinstance(wish, Wish)
        try:
            with placer.place(wish, withdrawn=lambda: line.readable(0)) as door:
                line.send(door)
                while not line.readable(3600):
                    pass
        except (Lost, Interrupted):
            raise
        except Exception as error:
            line.send(Ended(failure=_failure(error, address)))


def _keep_surveying(placer: Placer) -> None:
    """Warms up new nodes, gives unfit ones another chance, and tells the hosts that they are still wanted."""
    while True:
        time.sleep(_SURVEY_S)
        try:
            placer.survey()
        except Exception:
            logging.exception("the survey failed")


def _end_with(server: socket.socket) -> None:
    hang_up = select.poll()
    hang_up.register(server, select.POLLHUP)
    hang_up.poll()
    os._exit(0)


def _failure(error: Exception, address: str) -> Failure:
    if not isinstance(error, TorchKilnError):
        error = unreachable(address, f"{type(error).__name__}: {error}")
    return Failure.of(error)


if __name__ == "__main__":
    main(sys.argv[1], allow_unconfined="--allow-unconfined" in sys.argv)
