"""A host's side of one task: receives the files, runs the worker, and sends back the results."""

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
from torchkiln.service.cluster.transport import IO_TIMEOUT_S, ConnectionLost, MessageSocket
from torchkiln.service.core.errors import explain
from torchkiln.service.jobs.executor import Execution, Executor, Interrupted, PersistentWorker
from torchkiln.service.jobs.folders import job_folder, plain_files
from torchkiln.service.jobs.protocol import Task
from torchkiln.service.jobs.supervisor import over_scratch
from torchkiln.service.store.records import Failure

PendingChannels = dict[str, queue.SimpleQueue[socket.socket]]


@dataclass
class _ReportedExecution(Execution):
    peer: MessageSocket = field(kw_only=True)

    def begin(self, stage: str) -> None:
        super().begin(stage)
        self.peer.send(messages.StageUpdate(stage=stage))


class HostSession:
    """Serves one task. `pending` maps each persistent worker's key to a queue for its channel."""

    def __init__(self, peer: MessageSocket, executor: Executor, pending: PendingChannels) -> None:
        self._peer = peer
        self._executor = executor
        self._pending = pending
        self._execution = _ReportedExecution(peer=peer)
        self._persistent: PersistentWorker | None = None

    def serve(self, order: messages.TaskRequest, work: Path) -> None:
        with job_folder(work, {}) as folder:
            while isinstance(file := self._peer.receive(), messages.File):
                self._peer.receive_file(file, folder)
            task = order.task.model_copy(update={"folder": folder})
            with self._heartbeats():
                failure = self._attempt(task, persistent=order.persistent)
        # Last, so that once the server knows of the outcome, nothing of the job is left here.
        self._peer.send(messages.TaskEnded(failure=failure, inputs_are_data=self._execution.inputs_are_data))

    def _attempt(self, task: Task, *, persistent: bool) -> Failure | None:
        try:
            self._run_persistent(task) if persistent else self._execute(task)
        except Interrupted:
            return None
        except ConnectionLost:
            raise
        except Exception as fault:
            return Failure.of(explain(fault, self._execution.stage))
        return None

    def _execute(self, task: Task) -> None:
        restored = {name: _stamp(path) for name, path in plain_files(task.folder.cache).items()}
        try:
            self._executor.execute(task, self._execution)
        except TorchKilnError:
            if task.lowering:  # its steps so far are kept
                self._send_back(task, restored)
            raise
        self._send_back(task, restored)

    def _send_back(self, task: Task, restored: dict[str, tuple[int, int]]) -> None:
        made = _sendable(task.folder.made)
        compiled = [path for path in _sendable(task.folder.cache) if restored.get(path.name) != _stamp(path)]
        # A sparse file is large without having been written.
        if sum(path.stat().st_size for path in (*made, *compiled)) > task.scratch_bytes:
            raise over_scratch(task, self._execution.stage)
        for path in made:
            self._peer.send_file("made", path)
        for path in compiled:
            self._peer.send_file("cache", path)

    def _run_persistent(self, task: Task) -> None:
        key, arrival = secrets.token_hex(16), queue.SimpleQueue[socket.socket]()
        self._pending[key] = arrival
        try:
            self._persistent = persistent = self._executor.start_persistent(task, self._execution)
            try:
                self._peer.send(messages.WorkerReady(key=key, memory_bytes=persistent.memory_bytes))
                with closing(arrival.get(timeout=IO_TIMEOUT_S)) as outside:
                    _relay(outside, persistent, self._execution.interrupt)
            except queue.Empty:
                raise ConnectionLost("the server never attached to its worker") from None
            finally:
                exit_error = persistent.stop()
        finally:
            del self._pending[key]
        if exit_error:
            raise exit_error

    @contextmanager
    def _heartbeats(self) -> Iterator[None]:
        """Sends heartbeats, and interrupts the job when the server disconnects."""
        ended, stop_signal = socket.socketpair()

        def send_heartbeats() -> None:
            with suppress(ConnectionLost):
                while not self._peer.readable(1, unless=ended):
                    used = self._persistent.memory_bytes if self._persistent else 0
                    self._peer.send(messages.Heartbeat(memory_bytes=used))
            self._execution.interrupt.set()

        thread = threading.Thread(target=send_heartbeats, name="heartbeat", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_signal.close()
            thread.join()
            ended.close()


def _relay(outside: socket.socket, persistent: PersistentWorker, over: threading.Event) -> None:
    """Copies both ways until the worker ends or `over` is set."""

    def replies() -> None:
        _pump(inside, outside)
        over.set()

    outside.settimeout(None)
    with persistent.channel.dup() as inside:
        pumps = [threading.Thread(target=replies), threading.Thread(target=_pump, args=(outside, inside))]
        for pump in pumps:
            pump.start()
        over.wait()
        persistent.stop()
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
