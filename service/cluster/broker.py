"""The broker: a separate process that holds a server's Ray driver.

Ray kills a driver whose cluster is gone, and the server must outlive that. Standard input is a socket, on
which each placement request arrives as the descriptor of a new socket. `broker_client` is the other end.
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
from torchkiln.service.cluster.messages import Joined, PlacementRequest, TaskEnded
from torchkiln.service.cluster.network import reach, unreachable
from torchkiln.service.cluster.placement import Placer
from torchkiln.service.cluster.ray_node import has_node_here, require_token, start_node
from torchkiln.service.cluster.transport import ConnectionLost, MessageSocket
from torchkiln.service.jobs.executor import Interrupted
from torchkiln.service.store.records import Failure

_DISCOVERY_S = 15


def main(address: str, *, allow_unconfined: bool) -> None:
    server = MessageSocket(socket.socket(fileno=os.dup(0)))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_end_with, args=(server.socket,), daemon=True).start()
    try:
        _join(address)
        placer = Placer(allow_unconfined=allow_unconfined)
        server.send(Joined(protections=[host_address.protections for host_address in placer.discover()]))
    except Exception as error:
        server.send(TaskEnded(failure=_failure(error, address)))
        return
    threading.Thread(target=_keep_discovering, args=(placer,), daemon=True).start()
    server.socket.settimeout(None)
    while descriptors := socket.recv_fds(server.socket, 1, 1)[1]:
        peer = MessageSocket(socket.socket(fileno=descriptors[0]))
        threading.Thread(target=_grant, args=(peer, placer, address), daemon=True).start()


def _join(address: str) -> None:
    require_token()
    route = reach(address)
    if not has_node_here(route):  # a driver needs one on its own machine
        start_node(route, head=False, cores=0, memory_mb=0)
    ray.init(route.head, namespace="torchkiln", log_to_driver=False, logging_level=logging.WARNING)


def _grant(peer: MessageSocket, placer: Placer, address: str) -> None:
    with closing(peer), suppress(ConnectionLost, Interrupted):
        request = peer.receive()
        assert isinstance(request, PlacementRequest)
        try:
            with placer.place(request, withdrawn=lambda: peer.readable(0)) as host_address:
                peer.send(host_address)
                while not peer.readable(3600):
                    pass
        except (ConnectionLost, Interrupted):
            raise
        except Exception as error:
            peer.send(TaskEnded(failure=_failure(error, address)))


def _keep_discovering(placer: Placer) -> None:
    """Starts hosts on new nodes, retries unfit ones, and keeps idle hosts from exiting."""
    while True:
        time.sleep(_DISCOVERY_S)
        try:
            placer.discover()
        except Exception:
            logging.exception("node discovery failed")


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
