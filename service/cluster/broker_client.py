"""Client of the broker, the process that talks to Ray."""

import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from torchkiln._errors import TorchKilnError
from torchkiln.service.cluster.messages import HostAddress, Joined, Message, PlacementRequest, TaskEnded
from torchkiln.service.cluster.network import QUIET, reach, require_ray, unreachable
from torchkiln.service.cluster.transport import ConnectionLost, MessageSocket
from torchkiln.service.jobs.executor import Interrupted
from torchkiln.service.jobs.forker import PASSED_ON, hung_up

_JOIN_S = 120
_CHECK_S = 3


class BrokerClient:
    """Starts the broker, and restarts it if it dies, as it does when the cluster's head does."""

    def __init__(self, address: str, log: Path, *, allow_unconfined: bool) -> None:
        self._address = address
        self._log = log
        self._flags = ["--allow-unconfined"] if allow_unconfined else []
        self._lock = threading.Lock()
        self._broker: tuple[subprocess.Popen[bytes], MessageSocket] | None = None

    def start(self) -> Joined:
        require_ray()
        with self._lock:
            return self._restart(threading.Event())

    @contextmanager
    def placed(self, request: PlacementRequest, interrupt: threading.Event) -> Iterator[HostAddress]:
        """Reserves a node for the duration of the block, waiting while the cluster is busy."""
        for last in (False, True):
            with closing(self._ask(request, interrupt)) as peer:
                try:
                    host_address = self._answer(peer, interrupt, float("inf"))
                except ConnectionLost:
                    if last:
                        raise unreachable(self._address, self._log_tail()) from None
                    continue
                assert isinstance(host_address, HostAddress)
                yield host_address
                return

    def close(self) -> None:
        with self._lock:
            self._kill()

    def _ask(self, request: PlacementRequest, interrupt: threading.Event) -> MessageSocket:
        self._check_head()
        with self._lock:
            if self._broker is None or hung_up(self._broker[1].socket):
                self._restart(interrupt)
            assert self._broker is not None
            ours, theirs = socket.socketpair()
            peer = MessageSocket(ours)
            peer.send(request)
            with theirs, suppress(OSError):  # it has just died: the caller finds the socket closed
                socket.send_fds(self._broker[1].socket, [b"w"], [theirs.fileno()])
        return peer

    def _check_head(self) -> None:
        try:
            reach(self._address)
        except TorchKilnError:
            self.close()  # the broker would take a minute to give up, and could not join a new head
            raise

    def _answer(self, peer: MessageSocket, interrupt: threading.Event, timeout_s: float) -> Message:
        began = checked = time.monotonic()
        while not peer.readable(0.1):
            if interrupt.is_set():
                raise Interrupted
            if time.monotonic() - began > timeout_s:
                raise unreachable(self._address, f"it listens, but did not answer as Ray in {timeout_s} s")
            if time.monotonic() - checked > _CHECK_S:
                reach(self._address)
                checked = time.monotonic()
        answer = peer.receive()
        if isinstance(answer, TaskEnded) and answer.failure:
            raise answer.failure.as_error()
        return answer

    def _restart(self, interrupt: threading.Event) -> Joined:
        self._kill()
        reach(self._address)
        ours, theirs = socket.socketpair()
        with theirs, self._log.open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "torchkiln.service.cluster.broker", self._address, *self._flags],
                stdin=theirs.fileno(),
                stdout=log,
                stderr=log,
                env=_environment(),
                start_new_session=True,  # Ctrl-C is for the server
            )
        self._broker = process, MessageSocket(ours)
        try:
            joined = self._answer(self._broker[1], interrupt, _JOIN_S)
        except BaseException as error:
            self._kill()
            if isinstance(error, ConnectionLost):
                raise unreachable(self._address, self._log_tail()) from None
            raise
        assert isinstance(joined, Joined)
        return joined

    def _log_tail(self) -> str:
        lines = self._log.read_text(errors="replace").strip().splitlines()
        return f"Ray's driver ended, saying {lines[-1][-600:]!r}" if lines else "Ray's driver ended"

    def _kill(self) -> None:
        if self._broker is not None:
            process, peer = self._broker
            self._broker = None
            peer.close()
            process.kill()
            process.wait()


def _environment() -> dict[str, str]:
    """The broker's environment, without the API key or the store's credentials."""
    wanted = {*PASSED_ON, "HOME", "PATH", "TMPDIR"}
    inherited = {
        name: value for name, value in os.environ.items() if name in wanted or name.startswith("RAY_")
    }
    return inherited | QUIET | {"LANG": "C.UTF-8", "OPENBLAS_NUM_THREADS": "1"}
