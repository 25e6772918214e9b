"""Background threads that renew this server's lease and clean up after expired servers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import sqlalchemy as sa
import structlog

from torchkiln._errors import Code, TorchKilnError
from torchkiln.service.core.errors import is_disk_full, is_read_only
from torchkiln.service.core.periodic import Periodic
from torchkiln.service.store.store import JobStore

_SWEEP_RETRY_S = 10


@contextmanager
def maintained(store: JobStore) -> Iterator[None]:
    """Runs the threads. On entry, the jobs of this data folder's last server are already requeued."""
    maintenance = _Maintenance(store)
    with ExitStack() as cleanup:
        cleanup.callback(maintenance.leave)
        try:
            maintenance.heartbeat()
            store.ledger.recount()
            _check_same_files(store)
        except sa.exc.DBAPIError as error:
            if not (
                is_disk_full(error) or is_read_only(error.orig)
            ):  # runs can still be read, and models served
                raise
        for thread in (Periodic("heartbeat", maintenance.heartbeat, 1), maintenance.sweeper):
            thread.start()
            cleanup.callback(thread.stop)
        yield


class _Maintenance:
    def __init__(self, store: JobStore) -> None:
        self._store = store
        self._dead: set[str] = set()
        self._staging_may_be_gone = False
        # Apart from the heartbeat, which must not wait for a remote file store.
        self.sweeper = Periodic("sweep", self._sweep, _SWEEP_RETRY_S)

    def heartbeat(self) -> float:
        membership = self._store.membership
        self._staging_may_be_gone |= membership.lease_expiring
        self._dead.update(membership.renew())
        if taken := self._store.queue.requeue_orphans():
            structlog.get_logger().info("queued again the jobs of a dead server", jobs=taken)
        if self._dead or self._staging_may_be_gone:
            self.sweeper.wake()
        return membership.server.lease_s / 6

    def leave(self) -> None:
        with suppress(sa.exc.DBAPIError, TorchKilnError):  # the lease runs out instead
            self._store.membership.leave()
            self._store.files.remove_staging(self._store.membership.server.id)

    def _sweep(self) -> float:
        dead = set(self._dead)
        if dead or self._store.ledger.needs_sweep:
            self._store.ledger.sweep()
        for server_id in dead:
            self._store.files.remove_staging(server_id)
        self._dead -= dead
        if self._staging_may_be_gone:
            self._store.files.create_staging()
            self._staging_may_be_gone = False
        return _SWEEP_RETRY_S


def _check_same_files(store: JobStore) -> None:
    """Raises unless a peer's staging folder is visible. One is enough: peers check each other."""
    with store.engine.connect() as connection:
        peers = store.membership.peers(connection).keys()
    if not peers or any(map(store.files.has_staging, peers)):
        return
    with store.engine.connect() as connection:
        if not peers & store.membership.peers(connection).keys():  # they left meanwhile
            return
    raise TorchKilnError(
        "Another server uses this database, and keeps its files elsewhere.",
        code=Code.FILES_NOT_SHARED,
        hint="Give both the same TORCHKILN_FILES_URL, or each a database of its own. If the other was "
        "killed just now, start again once its lease (TORCHKILN_LEASE_S) has run out.",
    )
