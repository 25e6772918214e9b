"""A host's side of one order: take the files, run the confined worker, and send back what it left."""

import queue
import re
import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from torchkiln._errors import TorchKilnError
from torchkiln.service.cluster import messages
from torchkiln.service.cluster.line import SILENCE_S, Line, Lost
from torchkiln.service.faults import explain
from torchkiln.service.jobs.executor import Execution, Executor, Interrupted, Resident
from torchkiln.service.jobs.folders import job_folder, plain_files
from torchkiln.service.jobs.protocol import Task
from torchkiln.service.jobs.supervisor import over_scratch
from torchkiln.service.store.records import Failure

Awaited = dict[str, queue.SimpleQueue[socket.socket]]


@dataclass
class _Reported(Execution):
    line: Line = field(kw_only=True)

    def begin(self, stage: str) -> None:
        super().begin(stage)
        self.line.send(messages.Stage(stage=stage))


class Session:
    """`awaited` has the key of each resident here, and takes the connection that is to be its channel."""

    def __init__(self, line: Line, executor: Executor, awaited: Awaited) -> None:
        self._line = line
        self._executor = executor
        self._awaited = awaited
        self._execution = _Reported(line=line)
        self._resident: Resident | None = None

    def serve(self, order: messages.Order, work: Path) -> None:
        with job_folder(work, {}) as folder:
            while isinstance(file := self._line.receive(), messages.File):
                self._line.receive_file(file, folder)
            task = order.task.model_copy(update={"folder": folder})
            with self._pulsing():
                failure = self._attempt(task, stays=order.stays)
        # Last, so that once the server knows of the ending, nothing of the job is left here.
        self._line.send(messages.Ended(failure=failure, inputs_are_data=self._execution.inputs_are_data))

    def _attempt(self, task: Task, *, stays: bool) -> Failure | None:
        try:
            self._house(task) if stays else self._execute(task)
        except Interrupted:
            return None
        except Lost:
            raise
        except Exception as fault:
            return Failure.of(explain(fault, self._execution.stage))
        return None

    def _execute(self, task: Task) -> None:
        lent = {name: _stamp(path) for name, path in plain_files(task.folder.cache).items()}
        try:
            self._executor.execute(task, self._execution)
        except TorchKilnError:
            if task.lowering:  # its steps so far are kept
                self._send_back(task, lent)
            raise
        self._send_back(task, lent)

    def _send_back(self, task: Task, lent: dict[str, tuple[int, int]]) -> None:
        made = _sendable(task.folder.made)
        compiled = [path for path in _sendable(task.folder.cache) if lent.get(path.name) != _stamp(path)]
        # A sparse file is large without having been written.
        if sum(path.stat().st_size for path in (*made, *compiled)) > task.scratch_bytes:
            raise over_scratch(task, self._execution.stage)
        for path in made:
            self._line.send_file("made", path)
        for path in compiled:
            self._line.send_file("cache", path)

    def _house(self, task: Task) -> None:
        key, arrival = secrets.token_hex(16), queue.SimpleQueue[socket.socket]()
        self._awaited[key] = arrival
        try:
            self._resident = resident = self._executor.reside(task, self._execution)
            try:
                self._line.send(messages.Settled(key=key, memory_bytes=resident.memory_bytes))
                with closing(arrival.get(timeout=SILENCE_S)) as outside:
                    _relay(outside, resident, self._execution.interrupt)
            except queue.Empty:
                raise Lost("the server never came for its resident") from None
            finally:
                ending = resident.stop()
        finally:
            del self._awaited[key]
        if ending:
            raise ending

    @contextmanager
    def _pulsing(self) -> Iterator[None]:
        """Shows the server that this node lives, and interrupts the job when the server hangs up or dies."""
        ended, bell = socket.socketpair()

        def pulse() -> None:
            with suppress(Lost):
                while not self._line.readable(1, unless=ended):
                    used = self._resident.memory_bytes if self._resident else 0
                    self._line.send(messages.Pulse(memory_bytes=used))
            self._execution.interrupt.set()

        thread = threading.Thread(target=pulse, name="pulse", daemon=True)
        thread.start()
        try:
            yield
        finally:
            bell.close()
            thread.join()
            ended.close()


def _relay(outside: socket.socket, resident: Resident, over: threading.Event) -> None:
    """Copies both ways until the worker ends or `over` is set."""

    def replies() -> None:
        _pump(inside, outside)
        over.set()

    outside.settimeout(None)
    with resident.channel.dup() as inside:
        pumps = [threading.Thread(target=replies), threading.Thread(target=_pump, args=(outside, inside))]
        for pump in pumps:
            pump.start()
        over.wait()
        resident.stop()
        with suppress(OSError):
            outside.shutdown(socket.SHUT_RDWR)
        for pump in pumps:
            pump.join()


def _pump(source: socket.socket, target: socket.socket) -> None:
    buffer = memoryview(bytearray(2**18))
    with suppress(OSError):
        while count := source.recv_into(buffer):
            target.sendall(buffer[:count])
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)


def _sendable(folder: Path) -> list[Path]:
    return [path for name, path in plain_files(folder).items() if re.fullmatch(messages.FILE_NAME, name)]


def _stamp(path: Path) -> tuple[int, int]:
    facts = path.stat()
    return facts.st_size, facts.st_mtime_ns
