"""Keeps the files and their rows in step, however many servers write and whenever one is killed.

A file's row is committed before the file is put, and deleted after the file is removed. So every file has
a row, and a sweep finds those that a crash left with no user. A file that this database does not know is
never touched, so pointing the service at another database loses nothing.

Files move outside any transaction, since a remote store is slow. Meanwhile a hold stands in the database:
nobody removes a file that is held, and nobody uses one that is held for removal.
"""

import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager

import sqlalchemy as sa
import structlog

from torchkiln._errors import Code, TorchKilnError
from torchkiln.service.store.database import DatabaseWriter
from torchkiln.service.store.files import Files, StagedFile
from torchkiln.service.store.membership import Membership, of_expired_server
from torchkiln.service.store.tables import file_holds, files, metadata, totals

_BATCH = 200
_STALLED = "This server stalled for so long that the others took it for dead."


class Ledger:
    """Adds and removes files with their rows. `check_total` raises if a new total size is too large."""

    def __init__(
        self,
        writer: DatabaseWriter,
        file_store: Files,
        membership: Membership,
        check_total: Callable[[int], None],
    ) -> None:
        self._writer = writer
        self._files = file_store
        self._membership = membership
        self._check_total = check_total
        self._holds: set[str] = set()
        self.needs_sweep = True  # a sweep may find something

    @contextmanager
    def using(self, uses: Collection[StagedFile | str]) -> Iterator[sa.Connection]:
        """A transaction in which these files are stored. New ones that it does not refer to are freed."""
        staged = {use.sha256: use for use in uses if isinstance(use, StagedFile)}
        try:
            with self._hold() as hold:
                if staged:
                    self._upload(staged, hold)
                with self._writer.writing() as connection:
                    if connection.execute(_drop(hold)).rowcount != len(staged):
                        raise _busy(_STALLED)
                    stored = {use for use in uses if isinstance(use, str)} - staged.keys()
                    if stored and _count(connection, files.c.sha256.in_(stored), _used()) != len(stored):
                        raise deleted("file")
                    yield connection
        finally:
            if staged:
                self.free(staged)

    def free(self, among: Collection[str]) -> None:
        """Removes those of the files that no row refers to. Failures are left to the next sweep."""
        try:
            self._remove(among)
        except (sa.exc.DBAPIError, TorchKilnError, OSError) as fault:
            structlog.get_logger().warning("files cannot be removed yet", cause=str(fault))
            self.needs_sweep = True

    def sweep(self) -> None:
        """Removes the holds and files left by dead servers and failed writes."""
        self.needs_sweep = False
        try:
            with self._writer.writing() as connection:
                ours = file_holds.c.server_id == self._membership.server.id
                stale = of_expired_server(file_holds.c.server_id) | ours & file_holds.c.id.not_in(
                    list(self._holds)
                )
                connection.execute(file_holds.delete().where(stale))
            with self._writer.engine.connect() as connection:
                unused = list(connection.scalars(sa.select(files.c.sha256).where(~_used())))
            for start in range(0, len(unused), _BATCH):
                self._remove(unused[start : start + _BATCH])
        except BaseException:
            self.needs_sweep = True
            raise

    def recount(self) -> None:
        with self._writer.writing() as connection:
            total = sa.select(sa.func.coalesce(sa.func.sum(files.c.size), 0)).scalar_subquery()
            connection.execute(totals.update().values(stored_bytes=total))

    @contextmanager
    def _hold(self) -> Iterator[str]:
        hold = uuid.uuid4().hex
        self._holds.add(hold)
        try:
            yield hold
        except BaseException:
            try:
                with self._writer.writing() as connection:
                    connection.execute(_drop(hold))
            except sa.exc.DBAPIError:
                self.needs_sweep = True
            raise
        finally:
            self._holds.remove(hold)

    def _upload(self, staged: Mapping[str, StagedFile], hold: str) -> None:
        deadline = time.monotonic() + 2 * self._membership.server.lease_s
        while not self._try_hold(staged, hold):
            if time.monotonic() > deadline:
                raise _busy("An earlier copy of this file is still being removed.")
            time.sleep(0.05)
        for file in staged.values():
            self._files.put(file)

    def _try_hold(self, staged: Mapping[str, StagedFile], hold: str) -> bool:
        """Gives each file a row and a hold. False while one of them is being removed."""
        with self._writer.writing() as connection:
            removing = sa.exists().where(file_holds.c.sha256.in_(list(staged)), file_holds.c.removing)
            if connection.scalar(sa.select(removing)):
                return False
            known = set(connection.scalars(sa.select(files.c.sha256).where(files.c.sha256.in_(list(staged)))))
            if new := [file for file in staged.values() if file.sha256 not in known]:
                self._check_total(_add_to_total(connection, sum(file.size for file in new)))
                connection.execute(
                    files.insert(), [{"sha256": file.sha256, "size": file.size} for file in new]
                )
            self._add_holds(connection, hold, staged, removing=False)
        return True

    def _remove(self, among: Collection[str]) -> None:
        held = sa.exists().where(file_holds.c.sha256 == files.c.sha256)
        spare = sa.select(files.c.sha256).where(files.c.sha256.in_(list(among)), ~_used(), ~held)
        with self._hold() as hold:
            with self._writer.writing() as connection:
                if not (unused := list(connection.scalars(spare))):
                    return
                self._add_holds(connection, hold, unused, removing=True)
            for sha256 in unused:
                self._check_held(hold)
                self._files.remove(sha256)
            with self._writer.writing() as connection:
                if connection.execute(_drop(hold)).rowcount:
                    gone = files.c.sha256.in_(unused) & ~_used()
                    _add_to_total(connection, -sum(connection.scalars(sa.select(files.c.size).where(gone))))
                    connection.execute(files.delete().where(gone))

    def _check_held(self, hold: str) -> None:
        with self._writer.writing() as connection:
            if not connection.scalar(sa.select(sa.exists().where(file_holds.c.id == hold))):
                raise _busy(_STALLED)
            if self._membership.lease_expiring:
                self._membership.register(connection)

    def _add_holds(
        self, connection: sa.Connection, hold: str, on: Collection[str], *, removing: bool
    ) -> None:
        self._membership.register(connection)
        row = {"id": hold, "server_id": self._membership.server.id, "removing": removing}
        connection.execute(file_holds.insert(), [row | {"sha256": sha256} for sha256 in on])


def _used() -> sa.ColumnElement[bool]:
    """The condition that any table's foreign key refers to the file."""
    keys = (
        key for table in metadata.tables.values() if table is not file_holds for key in table.foreign_keys
    )
    return sa.or_(*(sa.exists().where(key.parent == files.c.sha256) for key in keys if key.references(files)))


def _drop(hold: str) -> sa.Delete:
    return file_holds.delete().where(file_holds.c.id == hold)


def _count(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> int:
    return connection.execute(sa.select(sa.func.count()).select_from(files).where(*conditions)).scalar_one()


def _add_to_total(connection: sa.Connection, growth: int) -> int:
    connection.execute(totals.update().values(stored_bytes=totals.c.stored_bytes + growth))
    return int(connection.execute(totals.select()).scalar_one())


def _busy(message: str) -> TorchKilnError:
    return TorchKilnError(message, code=Code.STORE_BUSY, hint="Try again.")


def deleted(what: str) -> TorchKilnError:
    return TorchKilnError(
        f"The {what} that this request needs was deleted meanwhile.",
        code=Code.NOT_FOUND,
        hint="Post the model again.",
    )
