"""The Ray actor on each node. It forks confined workers as a lone server does, and never loads a model.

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

from torchkiln.service.cluster import messages
from torchkiln.service.cluster.host_folders import claim_folder
from torchkiln.service.cluster.line import SILENCE_S, Line, Lost
from torchkiln.service.cluster.session import Awaited, Session
from torchkiln.service.jobs.folders import remove_tree
from torchkiln.service.jobs.local import LocalExecutor
from torchkiln.service.resources import available_resources

_FORSAKEN_S = 300  # a broker calls far more often


class Host:
    def __init__(self, node_id: str, ip: str, cores: int) -> None:
        self._work = claim_folder()
        self._executor = LocalExecutor(self._work, [self._work], min(cores, available_resources().cores))
        self._listener = socket.create_server(
            (ip, 0), family=socket.AF_INET6 if ":" in ip else socket.AF_INET
        )
        self._door = messages.Door(
            node_id=node_id,
            ip=ip,
            port=self._listener.getsockname()[1],
            secret=secrets.token_hex(32),
            version=version("torchkiln"),
            protections=self._executor.start(),
            residents=0,
        )
        self._awaited: Awaited = {}
        self._lines: set[Line] = set()
        self._called = time.monotonic()
        threading.Thread(target=self._listen, name="door", daemon=True).start()

    def door(self) -> str:
        """As JSON, which unlike a pickle can be read by another release."""
        self._called = time.monotonic()
        return self._door.model_copy(update={"residents": len(self._awaited)}).model_dump_json()

    def _listen(self) -> None:
        self._listener.settimeout(10)
        while self._lines or time.monotonic() - self._called < _FORSAKEN_S:
            with suppress(OSError):
                line = Line(self._listener.accept()[0])
                threading.Thread(target=self._answer, args=(line,), name="session", daemon=True).start()
        self._executor.close()
        remove_tree(self._work)
        os._exit(0)  # the cluster may have other uses for its memory

    def _answer(self, line: Line) -> None:
        secret = self._door.secret.encode()
        with closing(line), suppress(Lost):
            if not hmac.compare_digest(line.read(len(secret)), secret):
                return
            match line.receive():
                case messages.Attach(key=key) if arrival := self._awaited.get(key):
                    arrival.put(line.socket.dup())
                case messages.Order() as order:
                    self._serve(line, order)

    def _serve(self, line: Line, order: messages.Order) -> None:
        # Pulses then go unacknowledged if the server's machine has dropped off the network.
        line.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * SILENCE_S)
        self._lines.add(line)
        try:
            Session(line, self._executor, self._awaited).serve(order, self._work)
        finally:
            self._lines.remove(line)
