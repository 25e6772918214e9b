"""The fork server: it imports PyTorch once, and forks a worker for each job.

It has one thread, a clean environment and none of the server's descriptors. It never sees a task: a worker
reads its own after the fork, and so holds nothing of any other job.
"""

import gc
import importlib
import os
import selectors
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from torchkiln.service.core.schemas import Protections
from torchkiln.service.worker.confine import confine, die_with_parent, library_paths


def main() -> None:
    die_with_parent(os.getppid())  # had the server died already, the next send would fail
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    libraries = library_paths([Path(each) for each in sys.argv[1:]])
    with suppress(Exception):  # it runs ldconfig, which a worker may not; the trial reports a failure
        importlib.import_module("torchkiln.service.worker.syscalls")
    protections = _try_confining(libraries)
    requests.send(protections.model_dump_json().encode())

    gc.disable()
    from torchkiln.service.worker.child import work
    from torchkiln.service.worker.warm_up import warm_up

    warm_up()
    gc.freeze()  # a collection in a worker would otherwise copy every page that holds an object
    gc.enable()
    _ForkServer(requests, lambda channel: work(channel, libraries, protections)).serve()


def _try_confining(libraries: list[Path]) -> Protections:
    """Finds which protections this machine has, by confining a process that then exits."""
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        scratch = Path(tempfile.gettempdir())
        found = confine(libraries, scratch, memory_bytes=2**30, file_bytes=2**20, threads=1)
        os.write(writer, found.model_dump_json().encode())
        os._exit(0)
    os.close(writer)
    with os.fdopen(reader, "rb") as report:
        protections = Protections.model_validate_json(report.read())
    os.waitpid(pid, 0)
    return protections


class _ForkServer:
    """Forks on request, passes signals on, and reports exits. See `jobs.forker.Worker` for the other end."""

    def __init__(self, requests: socket.socket, work: Callable[[int], None]) -> None:
        self._requests = requests
        self._work = work
        self._controls: dict[int, socket.socket] = {}
        self._selector = selectors.PollSelector()
        self._exits, self._wakeup = socket.socketpair()

    def serve(self) -> None:
        self._wakeup.setblocking(False)
        signal.set_wakeup_fd(self._wakeup.fileno())
        signal.signal(signal.SIGCHLD, lambda number, frame: None)
        self._selector.register(self._requests, selectors.EVENT_READ)
        self._selector.register(self._exits, selectors.EVENT_READ)
        while True:
            key, _ = self._selector.select()[0]
            if key.fileobj is self._exits:
                self._reap()
            elif key.fileobj is not self._requests:
                self._pass_signal(key.data)
            elif descriptors := socket.recv_fds(self._requests, 1, 2)[1]:
                self._fork(*descriptors)
            else:
                return

    def _fork(self, channel: int, control_descriptor: int) -> None:
        control = socket.socket(fileno=control_descriptor)
        parent_pid = os.getpid()
        pid = os.fork()
        if pid == 0:
            try:
                die_with_parent(parent_pid)
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                self._work(channel)
            finally:
                os._exit(1)
        os.close(channel)
        self._controls[pid] = control
        self._selector.register(control, selectors.EVENT_READ, pid)
        with suppress(OSError):
            control.send(b"%d" % pid)

    def _pass_signal(self, pid: int) -> None:
        request = b""
        with suppress(OSError):
            request = self._controls[pid].recv(1)
        if not request:
            self._selector.unregister(self._controls[pid])
        os.kill(pid, request[0] if request else signal.SIGKILL)

    def _reap(self) -> None:
        self._exits.recv(4096)
        for pid, control in list(self._controls.items()):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if not ended:
                continue
            del self._controls[pid]
            with suppress(KeyError):
                self._selector.unregister(control)
            with control, suppress(OSError):
                control.send(b"%d" % os.waitstatus_to_exitcode(status))
                # Closing with a request unread would reset the socket, and lose the exit code.
                control.shutdown(socket.SHUT_RDWR)
                while control.recv(1):
                    pass


if __name__ == "__main__":
    main()
