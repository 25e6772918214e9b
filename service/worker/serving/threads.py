"""Runs a call on one thread if it is too short to be worth waking the others for.

A program calls its model back to back, so its threads stay awake. Between a server's calls they sleep, or
spin on the cores that the server and its clients need.
"""

import ctypes
from collections.abc import Hashable

_SHORT_NS = 300_000  # of work in all
_LONG_NS = 10 * _SHORT_NS  # the time of a loop may depend on its data
_REMEMBERED_SHAPES = 4096


class ThreadPolicy:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._set_levels = ctypes.CDLL("libgomp.so.1").omp_set_max_active_levels  # PyTorch has loaded it
        self._short: set[Hashable] = set()
        self._shapes: Hashable = None
        self._single = False

    def expect(self, shapes: Hashable) -> None:
        self._shapes = shapes
        self._set_single(shapes in self._short)

    def learn(self, nanoseconds: int) -> None:
        """Records the time of a call on the expected shapes."""
        if self._single:
            if nanoseconds > _LONG_NS:
                self._short.discard(self._shapes)
                self._set_single(False)
        elif nanoseconds * self._threads < _SHORT_NS and len(self._short) < _REMEMBERED_SHAPES:
            self._short.add(self._shapes)
            self._set_single(True)

    def _set_single(self, single: bool) -> None:
        self._single = single
        self._set_levels(0 if single else 1)  # with no level active, a parallel region has one thread
