"""This server's lease among the servers that share a store.

The lease covers the server's claims on jobs and its holds on files. Once it has expired, any other server may
remove its row and take those over. Each write checks its own claim, so nothing depends on the server noticing
in time.
"""

import time
import uuid
from dataclasses import dataclass, field

import sqlalchemy as sa

from torchkiln.service.store.database import DatabaseWriter, clock
from torchkiln.service.store.tables import servers


def _half_id() -> str:
    return uuid.uuid4().hex[16:]


@dataclass(frozen=True)
class ServerIdentity:
    """One server process. It locks its data folder, so earlier ones with that `folder_id` are dead."""

    workers: int = 1
    lease_s: float = 30
    folder_id: str = field(default_factory=_half_id)
    process_id: str = field(default_factory=_half_id)

    @property
    def id(self) -> str:
        return self.folder_id + self.process_id


class Membership:
    def __init__(self, writer: DatabaseWriter, server: ServerIdentity) -> None:
        self._writer = writer
        self.server = server
        self._renewed = time.monotonic()
        self._new = True

    @property
    def lease_expiring(self) -> bool:
        """Whether two thirds of the lease have passed without a renewal."""
        return time.monotonic() - self._renewed > 2 / 3 * self.server.lease_s

    def renew(self) -> list[str]:
        """Renews the lease, removes the servers whose leases expired, and returns their ids."""
        began = time.monotonic()
        with self._writer.writing() as connection:
            self.register(connection)
            dead = servers.c.lease_ends < clock(connection)
            if self._new:  # only once, or servers on two copies of a folder would keep expiring each other
                dead |= servers.c.id.startswith(self.server.folder_id)
            others = sa.select(servers.c.id).where(servers.c.id != self.server.id)
            expired = list(connection.scalars(others.where(dead)))
            connection.execute(servers.delete().where(servers.c.id.in_(expired)))
        self._renewed, self._new = began, False
        return expired

    def register(self, connection: sa.Connection) -> None:
        """Extends the lease, or inserts the row again if it expired. Precedes any new claim."""
        lease = {"lease_ends": clock(connection) + self.server.lease_s}
        if not connection.execute(
            servers.update().where(servers.c.id == self.server.id).values(lease)
        ).rowcount:
            connection.execute(
                servers.insert().values(id=self.server.id, workers=self.server.workers, **lease)
            )

    def leave(self) -> None:
        with self._writer.writing() as connection:
            connection.execute(servers.delete().where(servers.c.id == self.server.id))

    def peers(self, connection: sa.Connection) -> dict[str, int]:
        """The other servers, and how many jobs each runs at once."""
        others = sa.select(servers.c.id, servers.c.workers).where(servers.c.id != self.server.id)
        return {row.id: row.workers for row in connection.execute(others)}


def of_expired_server(server_id: sa.Column[str]) -> sa.ColumnElement[bool]:
    return server_id.is_not(None) & ~sa.exists().where(servers.c.id == server_id)
