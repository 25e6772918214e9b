"""This server's place among those that share a store.

It holds a lease, which covers its jobs and its holds on files. Once that has run out, any other may strike
it off and take them. Nothing relies on its knowing so in time: each write checks that it still has its claim.
"""

import time
import uuid
from dataclasses import dataclass, field

import sqlalchemy as sa

from torchkiln.service.store.database import Writer, clock
from torchkiln.service.store.tables import servers


def _half_id() -> str:
    return uuid.uuid4().hex[16:]


@dataclass(frozen=True)
class Server:
    """One life of a server. It has the data folder's lock, so earlier lives in that folder are over."""

    workers: int = 1
    lease_s: float = 30
    folder_id: str = field(default_factory=_half_id)
    life_id: str = field(default_factory=_half_id)

    @property
    def id(self) -> str:
        return self.folder_id + self.life_id


class Membership:
    def __init__(self, writer: Writer, server: Server) -> None:
        self._writer = writer
        self.server = server
        self._renewed = time.monotonic()
        self._new = True

    @property
    def lapsing(self) -> bool:
        """True a while before another server may strike this one off."""
        return time.monotonic() - self._renewed > 2 / 3 * self.server.lease_s

    def renew(self) -> list[str]:
        """Also strikes off the dead, and gives their ids."""
        began = time.monotonic()
        with self._writer.writing() as connection:
            self.enrol(connection)
            dead = servers.c.lease_ends < clock(connection)
            if self._new:  # only then, or servers on two copies of a folder would strike each other for ever
                dead |= servers.c.id.startswith(self.server.folder_id)
            others = sa.select(servers.c.id).where(servers.c.id != self.server.id)
            struck = list(connection.scalars(others.where(dead)))
            connection.execute(servers.delete().where(servers.c.id.in_(struck)))
        self._renewed, self._new = began, False
        return struck

    def enrol(self, connection: sa.Connection) -> None:
        """Comes before taking anything on: it may have been struck off while it was stalled."""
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


def struck_off(server_id: sa.Column[str]) -> sa.ColumnElement[bool]:
    return server_id.is_not(None) & ~sa.exists().where(servers.c.id == server_id)
