"""Keeps this server's lease, and clears up after servers that have lost theirs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import sqlalchemy as sa
import structlog

from torchkiln._errors import Code, TorchKilnError
from torchkiln.service.periodic import Periodic
from torchkiln.service.store.database import is_disk_full
from torchkiln.service.store.store import Store

_SWEEP_RETRY_S = 10


@contextmanager
def kept_up(store: Store) -> Iterator[None]:
    """On entry, the jobs of this data folder's last server are queued again already."""
    upkeep = _Upkeep(store)
    with ExitStack() as cleanup:
        cleanup.callback(upkeep.leave)
        try:
            upkeep.beat()
            store.ledger.recount()
            _check_same_files(store)
        except sa.exc.DBAPIError as error:
            if not is_disk_full(error):  # runs can still be read and deleted
                raise
        for thread in (Periodic("heartbeat", upkeep.beat, 1), upkeep.sweeper):
            thread.start()
            cleanup.callback(thread.stop)
        yield


class _Upkeep:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._dead: set[str] = set()
        self._desk_in_doubt = False
        # Apart from the heartbeat, which must not wait for a remote file store.
        self.sweeper = Periodic("sweep", self._sweep, _SWEEP_RETRY_S)

    def beat(self) -> float:
        membership = self._store.membership
        self._desk_in_doubt |= membership.lapsing
        self._dead.update(membership.renew())
        if taken := self._store.queue.take_back():
            structlog.get_logger().info("queued again the jobs of a dead server", jobs=taken)
        if self._dead or self._desk_in_doubt:
            self.sweeper.wake()
        return membership.server.lease_s / 6

    def leave(self) -> None:
        with suppress(sa.exc.DBAPIError, TorchKilnError):  # the lease runs out instead
            self._store.membership.leave()
            self._store.files.clear_desk(self._store.membership.server.id)

    def _sweep(self) -> float:
        dead = set(self._dead)
        if dead or self._store.ledger.untidy:
            self._store.ledger.sweep()
        for server_id in dead:
            self._store.files.clear_desk(server_id)
        self._dead -= dead
        if self._desk_in_doubt:
            self._store.files.open_desk()
            self._desk_in_doubt = False
        return _SWEEP_RETRY_S


def _check_same_files(store: Store) -> None:
    """One desk in sight will do, since the others have passed this check among themselves."""
    with store.engine.connect() as connection:
        peers = store.membership.peers(connection).keys()
    if not peers or any(map(store.files.has_desk, peers)):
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
