"""A background thread that runs a task periodically."""

import threading
from collections.abc import Callable

import structlog


class Periodic:
    """Calls `step`, which returns the seconds until the next call. After an error it waits `retry_s`."""

    def __init__(self, name: str, step: Callable[[], float], retry_s: float) -> None:
        self._step = step
        self._retry_s = retry_s
        self._due = threading.Event()
        self._stopping = False
        self._failing = False
        self._thread = threading.Thread(target=self._repeat, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._due.set()

    def stop(self) -> None:
        self._stopping = True
        self.wake()
        if self._thread.is_alive():
            self._thread.join(10)  # it may be waiting for a store that is away

    def run_once(self) -> float:
        """Runs the task in the caller's thread. Only the first of consecutive errors is logged."""
        try:
            pause_s = self._step()
        except Exception as fault:
            if not self._failing:
                structlog.get_logger().warning("failed, will retry", task=self._thread.name, exc_info=fault)
            self._failing = True
            return self._retry_s
        self._failing = False
        return pause_s

    def _repeat(self) -> None:
        while not self._stopping:
            if self._due.wait(self.run_once()):
                self._due.clear()
