"""Client of the fork server (`torchkiln.service.worker.parent`), from which workers are forked."""

import os
import select
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from torchkiln.service.core.schemas import Protections

# The parent gets these and no others, so a worker's memory never held the key or the database's URL.
PASSED_ON = ("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE", "OMP_WAIT_POLICY")


class Worker:
    """`channel` leads to the worker. `control` leads to its parent, which sends its id, then its exit code.

    Signals go through the parent, which alone knows that the id has not passed to another process.
    """

    def __init__(self, channel: socket.socket, control: socket.socket) -> None:
        self.channel = channel
        self.control = control

    def signal(self, number: signal.Signals) -> None:
        with suppress(OSError):
            self.control.send(bytes([number]))

    def receive_number(self) -> int | None:
        """Reads the process id or the exit code. None once the control socket has closed."""
        try:
            return int(self.control.recv(32))
        except (ValueError, ConnectionError):
            return None

    def hung_up(self) -> bool:
        """Whether either socket has closed, which is known before the exit code is."""
        return any(hung_up(each) for each in (self.channel, self.control))

    def close(self) -> None:
        """Closes both sockets, which makes the fork server kill the worker."""
        self.channel.close()
        self.control.close()


class ForkServerClient:
    """Starts the fork server, and restarts it if it dies. Workers cannot read `private`."""

    def __init__(self, home: Path, private: list[Path]) -> None:
        self._home = home
        self._private = private
        self._lock = threading.Lock()
        self._parent: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        # The kernel kills the parent when the *thread* that started it ends, so that thread must last.
        self._launcher = ThreadPoolExecutor(1, "launcher")

    def start(self) -> Protections:
        with self._lock:
            return self._restart()

    def fork(self) -> Worker:
        channel, their_channel = socket.socketpair()
        control, their_control = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with their_channel, their_control, self._lock:
            if not self._listening():
                self._restart()
            assert self._parent is not None
            with suppress(ConnectionError):  # it has just died: the caller finds `control` closed
                socket.send_fds(self._parent[1], [b"f"], [their_channel.fileno(), their_control.fileno()])
        return Worker(channel, control)

    def close(self) -> None:
        with self._lock:
            self._kill()
        self._launcher.shutdown()

    def _listening(self) -> bool:
        """Checks the socket, which closes well before a large process has exited."""
        return self._parent is not None and not hung_up(self._parent[1])

    def _restart(self) -> Protections:
        self._kill()
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._parent = self._launcher.submit(self._launch, theirs).result(), ours
        report = ours.recv(65536)
        if not report:
            self._kill()
            raise ChildProcessError("the workers' parent process ended as it started")
        return Protections.model_validate_json(report)

    def _launch(self, requests: socket.socket) -> subprocess.Popen[bytes]:
        environment = {name: os.environ[name] for name in PASSED_ON if name in os.environ} | {
            "HOME": str(Path.home()),
            "PATH": os.defpath,
            "TMPDIR": str(self._home),
            "LANG": "C.UTF-8",
            "PYTHONWARNINGS": "ignore",  # its standard error is the server's log
            "OPENBLAS_NUM_THREADS": "1",  # NumPy would start a thread pool on import
        }
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "torchkiln.service.worker.parent", *map(str, self._private)],
            stdin=requests.fileno(),
            stdout=subprocess.DEVNULL,
            env=environment,
            start_new_session=True,  # Ctrl-C is for the server, which then stops workers in order
        )

    def _kill(self) -> None:
        if self._parent is not None:
            process, requests = self._parent
            self._parent = None
            requests.close()
            process.kill()
            process.wait()


def hung_up(connection: socket.socket) -> bool:
    if connection.fileno() < 0:
        return True
    hang_up = select.poll()
    hang_up.register(connection, select.POLLHUP)
    return bool(hang_up.poll(0))
