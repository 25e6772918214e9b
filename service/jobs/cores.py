"""Gives a job exclusive cores while it is timed, by pausing the jobs that do not fit beside it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(eq=False)
class Tenant:
    threads: int
    set_paused: Callable[[bool], None]
    grant: Callable[[], None]
    paused: bool = False
    holding: bool = False


class CoreAllocator:
    def __init__(self, count: int) -> None:
        self._count = count
        self._lock = threading.Lock()
        self._tenants: list[Tenant] = []
        self._askers: list[Tenant] = []  # holders first, then those that wait, in order

    @contextmanager
    def shared_with(self, tenant: Tenant) -> Iterator[None]:
        with self._lock:
            self._tenants.append(tenant)
            self._share()
        try:
            yield
        finally:
            with self._lock:
                self._tenants.remove(tenant)
            self.release(tenant)

    def request(self, tenant: Tenant) -> None:
        with self._lock:
            if tenant not in self._askers:
                self._askers.append(tenant)
                self._share()

    def release(self, tenant: Tenant) -> None:
        with self._lock:
            tenant.holding = False
            if tenant in self._askers:
                self._askers.remove(tenant)
            self._share()

    def _share(self) -> None:
        free = self._count
        holders: list[Tenant] = []
        for tenant in self._askers:
            if holders and tenant.threads > free:
                break
            holders.append(tenant)
            free -= tenant.threads
        for tenant in self._tenants:
            runs = not holders or tenant in holders
            if not runs and tenant not in self._askers and tenant.threads <= free:
                runs = True
                free -= tenant.threads
            if tenant.paused == runs:
                tenant.paused = not runs
                tenant.set_paused(tenant.paused)
        for tenant in holders:
            if not tenant.holding:
                tenant.holding = True
                tenant.grant()
