"""The jobs that have not ended, and the claims that let only one server run each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import sqlalchemy as sa

from torchkiln.service.core.schemas import Progress
from torchkiln.service.store.database import DatabaseWriter
from torchkiln.service.store.membership import Membership, of_expired_server
from torchkiln.service.store.records import Job
from torchkiln.service.store.tables import jobs, queue


@dataclass(frozen=True)
class QueueEntry:
    server_id: str | None
    attempts: int
    request_id: str | None


@dataclass(frozen=True)
class QueueState:
    """`entries` are by job, oldest first. `peers` gives each other server's number of workers."""

    entries: Mapping[str, QueueEntry] = field(default_factory=dict)
    peers: Mapping[str, int] = field(default_factory=dict)


class Queue:
    """Claims on jobs. A claim is identified by the job's `attempts` at the time that it was made."""

    def __init__(self, writer: DatabaseWriter, membership: Membership) -> None:
        self._writer = writer
        self._membership = membership

    def state(self, connection: sa.Connection) -> QueueState:
        # As a join, SQLite would walk every job there ever was.
        attempts, seq = (
            sa.select(column).where(jobs.c.id == queue.c.job_id).scalar_subquery()
            for column in (jobs.c.attempts, jobs.c.seq)
        )
        rows = connection.execute(sa.select(queue, attempts.label("attempts")).order_by(seq))
        entries = {row.job_id: QueueEntry(row.server_id, row.attempts, row.request_id) for row in rows}
        return QueueState(entries, self._membership.peers(connection))

    def claim(self, job_id: str) -> Job | None:
        """Starts an attempt. None if the job is no longer waiting."""
        with self._writer.writing() as connection:
            waiting = queue.update().where(queue.c.job_id == job_id, queue.c.server_id.is_(None))
            if not connection.execute(waiting.values(server_id=self._membership.server.id)).rowcount:
                return None
            self._membership.register(connection)
            this = jobs.c.id == job_id
            connection.execute(
                jobs.update().where(this).values(status="running", attempts=jobs.c.attempts + 1)
            )
            return Job.model_validate(dict(connection.execute(jobs.select().where(this)).mappings().one()))

    def claimed(self, job_id: str, attempts: int) -> sa.ColumnElement[bool]:
        """The condition that selects the job's row only while this claim is valid."""
        ours = sa.exists().where(queue.c.job_id == job_id, queue.c.server_id == self._membership.server.id)
        return (jobs.c.id == job_id) & (jobs.c.attempts == attempts) & ours

    def publish(self, claim: Job, progress: Sequence[Progress]) -> None:
        steps = [step.model_dump() for step in progress]
        with self._writer.writing() as connection:
            connection.execute(
                jobs.update().where(self.claimed(claim.id, claim.attempts)).values(progress=steps)
            )

    def release(self, job_id: str, attempts: int) -> None:
        """Returns a claimed job to the queue, without counting the attempt."""
        with self._writer.writing() as connection:
            claimed = jobs.update().where(self.claimed(job_id, attempts))
            if connection.execute(
                claimed.values(status="queued", attempts=attempts - 1, progress=[])
            ).rowcount:
                connection.execute(queue.update().where(queue.c.job_id == job_id).values(server_id=None))

    def requeue_orphans(self) -> int:
        """Queues again the jobs of expired servers, and counts them."""
        lost = of_expired_server(queue.c.server_id)
        with self._writer.writing() as connection:
            theirs = jobs.c.id.in_(sa.select(queue.c.job_id).where(lost))
            connection.execute(jobs.update().where(theirs).values(status="queued", progress=[]))
            return connection.execute(queue.update().where(lost).values(server_id=None)).rowcount
