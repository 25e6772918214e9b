"""A persistent worker on this machine."""

import signal
import threading

from torchkiln._errors import TorchKilnError
from torchkiln.service.jobs.forker import Worker
from torchkiln.service.jobs.supervisor import Supervisor


class LocalPersistentWorker:
    """Exposes the worker's channel, and enforces its limits from a thread."""

    def __init__(self, worker: Worker, supervisor: Supervisor) -> None:
        self.channel = worker.channel
        self._worker = worker
        self._supervisor = supervisor
        self._error: TorchKilnError | None = None
        self._stopping = threading.Event()
        self._guard = threading.Thread(target=self._watch, name="persistent-worker", daemon=True)
        self._guard.start()

    @property
    def memory_bytes(self) -> int:
        return self._supervisor.memory_bytes

    def stop(self) -> TorchKilnError | None:
        if not self._worker.hung_up():
            self._stopping.set()
        self._worker.signal(signal.SIGKILL)
        self._guard.join()
        self._worker.close()
        return self._error

    def _watch(self) -> None:
        error = self._supervisor.guard()
        if not self._stopping.is_set():
            self._error = error
