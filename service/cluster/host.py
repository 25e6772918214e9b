"""The Ray actor on each node. It runs jobs with the local executor, and never loads a model.

Every server on the cluster shares it, so that a job that is timed can pause the others on its node.
"""

import hmac
import os
import secrets
import socket
import threading
import time
from contextlib import closing, suppress
from importlib.metadata import version

from torchkiln.backend.runtime.resources import available_resources
from torchkiln.service.cluster import messages
from torchkiln.service.cluster.host_folders import claim_folder
from torchkiln.service.cluster.session import HostSession, PendingChannels
from torchkiln.service.cluster.transport import IO_TIMEOUT_S, ConnectionLost, MessageSocket
from torchkiln.service.core.trees import remove_tree
from torchkiln.service.jobs.local import LocalExecutor

_IDLE_EXIT_S = 300  # a broker calls far more often


class Host:
    def __init__(self, node_id: str, ip: str, cores: int) -> None:
        self._work = claim_folder()
        self._executor = LocalExecutor(self._work, [self._work], min(cores, available_resources().cores))
        self._listener = socket.create_server(
            (ip, 0), family=socket.AF_INET6 if ":" in ip else socket.AF_INET
        )
        self._address = messages.HostAddress(
            node_id=node_id,
            ip=ip,
            port=self._listener.getsockname()[1],
            secret=secrets.token_hex(32),
            version=version("torchkiln"),
            protections=self._executor.start(),
            persistent_workers=0,
        )
        self._pending: PendingChannels = {}
        self._peers: set[MessageSocket] = set()
        self._called = time.monotonic()
        threading.Thread(target=self._listen, name="listener", daemon=True).start()

    def address(self) -> str:
        """This host's `HostAddress` as JSON, which unlike a pickle can be read by another release."""
        self._called = time.monotonic()
        return self._address.model_copy(update={"persistent_workers": len(self._pending)}).model_dump_json()

    def _listen(self) -> None:
        self._listener.settimeout(10)
        while self._peers or time.monotonic() - self._called < _IDLE_EXIT_S:
            with suppress(OSError):
                peer = MessageSocket(self._listener.accept()[0])
                threading.Thread(target=self._answer, args=(peer,), name="session", daemon=True).start()
        self._executor.close()
        remove_tree(self._work)
        os._exit(0)  # the cluster may have other uses for its memory

    def _answer(self, peer: MessageSocket) -> None:
        secret = self._address.secret.encode()
        with closing(peer), suppress(ConnectionLost):
            if not hmac.compare_digest(peer.read(len(secret)), secret):
                return
            match peer.receive():
                case messages.Attach(key=key) if arrival := self._pending.get(key):
                    arrival.put(peer.socket.dup())
                case messages.TaskRequest() as order:
                    self._serve(peer, order)

    def _serve(self, peer: MessageSocket, order: messages.TaskRequest) -> None:
        # Heartbeats then go unacknowledged if the server's machine has dropped off the network.
        peer.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * IO_TIMEOUT_S)
        self._peers.add(peer)
        try:
            HostSession(peer, self._executor, self._pending).serve(order, self._work)
        finally:
            self._peers.remove(peer)
