"""A worker on this machine that stays, as a served model's does."""

import signal
import threading

from torchkiln._errors import TorchKilnError
from torchkiln.service.jobs.forker import Worker
from torchkiln.service.jobs.supervisor import Supervisor


class LocalResident:
    """The channel leads straight to the worker. A thread holds the worker to its limits."""

    def __init__(self, worker: Worker, supervisor: Supervisor) -> None:
        self.channel = worker.channel
        self._worker = worker
        self._supervisor = supervisor
        self._ending: TorchKilnError | None = None
        self._stopping = threading.Event()
        self._guard = threading.Thread(target=self._watch, name="resident", daemon=True)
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
        return self._ending

    def _watch(self) -> None:
        ending = self._supervisor.guard()
        if not self._stopping.is_set():
            self._ending = ending
