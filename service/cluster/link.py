"""The server's end of `broker`, the process that talks to Ray."""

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
from torchkiln.service.cluster.line import Line, Lost
from torchkiln.service.cluster.messages import Door, Ended, Joined, Message, Wish
from torchkiln.service.cluster.network import QUIET, reach, require_ray, unreachable
from torchkiln.service.jobs.executor import Interrupted
from torchkiln.service.jobs.forker import PASSED_ON, hung_up

_JOIN_S = 120
_CHECK_S = 3


class BrokerLink:
    """Starts the broker again whenever it has died, as it does when the cluster's head does."""

    def __init__(self, address: str, log: Path, *, allow_unconfined: bool) -> None:
        self._address = address
        self._log = log
        self._flags = ["--allow-unconfined"] if allow_unconfined else []
        self._lock = threading.Lock()
        self._broker: tuple[subprocess.Popen[bytes], Line] | None = None

    def start(self) -> Joined:
        require_ray()
        with self._lock:
            return self._restart(threading.Event())

    @contextmanager
    def placed(self, wish: Wish, interrupt: threading.Event) -> Iterator[Door]:
        """Waits for as long as the cluster is busy."""
        for last in (False, True):
            with closing(self._ask(wish, interrupt)) as line:
                try:
                    door = self._answer(line, interrupt, float("inf"))
                except Lost:
                    if last:
                        raise unreachable(self._address, self._last_words()) from None
                    continue
                assert isinstance(door, Door)
                yield door
                return

    def close(self) -> None:
        with self._lock:
            self._kill()

    def _ask(self, wish: Wish, interrupt: threading.Event) -> Line:
        self._check_head()
        with self._lock:
            if self._broker is None or hung_up(self._broker[1].socket):
                self._restart(interrupt)
            assert self._broker is not None
            ours, theirs = socket.socketpair()
            line = Line(ours)
            line.send(wish)
            with theirs, suppress(OSError):  # it has just died: the caller finds the line closed
                socket.send_fds(self._broker[1].socket, [b"w"], [theirs.fileno()])
        return line

    def _check_head(self) -> None:
        try:
            reach(self._address)
        except TorchKilnError:
            self.close()  # the broker would take a minute to give up, and could not join a new head
            raise

    def _answer(self, line: Line, interrupt: threading.Event, patience_s: float) -> Message:
        began = checked = time.monotonic()
        while not line.readable(0.1):
            if interrupt.is_set():
                raise Interrupted
            if time.monotonic() - began > patience_s:
                raise unreachable(self._address, f"it listens, but did not answer as Ray in {patience_s} s")
            if time.monotonic() - checked > _CHECK_S:
                reach(self._address)
                checked = time.monotonic()
        answer = line.receive()
        if isinstance(answer, Ended) and answer.failure:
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
        self._broker = process, Line(ours)
        try:
            joined = self._answer(self._broker[1], interrupt, _JOIN_S)
        except BaseException as error:
            self._kill()
            if isinstance(error, Lost):
                raise unreachable(self._address, self._last_words()) from None
            raise
        assert isinstance(joined, Joined)
        return joined

    def _last_words(self) -> str:
        lines = self._log.read_text(errors="replace").strip().splitlines()
        return f"Ray's driver ended, saying {lines[-1][-600:]!r}" if lines else "Ray's driver ended"

    def _kill(self) -> None:
        if self._broker is not None:
            process, line = self._broker
            self._broker = None
            line.close()
            process.kill()
            process.wait()


def _environment() -> dict[str, str]:
    """Without the key, the database's URL or the file store's credentials, which Ray has no use for."""
    wanted = {*PASSED_ON, "HOME", "PATH", "TMPDIR"}
    inherited = {
        name: value for name, value in os.environ.items() if name in wanted or name.startswith("RAY_")
    }
    return inherited | QUIET | {"LANG": "C.UTF-8", "OPENBLAS_NUM_THREADS": "1"}
