"""Jobs and the files that they use. Any number of servers may have one store open."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from pathlib import Path

import sqlalchemy as sa

from torchkiln.service.core.schemas import Progress, Status
from torchkiln.service.store.database import DatabaseWriter
from torchkiln.service.store.files import DamagedFile, Files, StagedFile
from torchkiln.service.store.ledger import Ledger, deleted
from torchkiln.service.store.membership import Membership, ServerIdentity
from torchkiln.service.store.queue import Queue
from torchkiln.service.store.records import Failure, Job, Summary
from torchkiln.service.store.tables import files, job_files, jobs, queue, totals

_ACTIVE = jobs.c.status.in_(("queued", "running"))


class JobStore:
    """Jobs and their files. `check_total` raises if a new total size of the files is too large."""

    def __init__(
        self,
        engine: sa.Engine,
        file_store: Files,
        check_total: Callable[[int], None],
        server: ServerIdentity | None = None,
    ) -> None:
        self.engine = engine
        self.files = file_store
        self._writer = DatabaseWriter(engine)
        self.membership = Membership(self._writer, server or ServerIdentity())
        self.queue = Queue(self._writer, self.membership)
        self.ledger = Ledger(self._writer, file_store, self.membership, check_total)

    def writing(self) -> AbstractContextManager[sa.Connection]:
        """A transaction that excludes all other writers, on any server. Keep it short and unnested."""
        return self._writer.writing()

    def add(
        self,
        job: Job,
        uses: Mapping[str, StagedFile | str],
        *,
        request_id: str | None = None,
        admit: Callable[[sa.Connection], None] = lambda connection: None,
        also: Callable[[sa.Connection], None] | None = None,
    ) -> None:
        """Stores a job. `admit` raises to refuse it, and `also` writes more in the same transaction."""
        with self.ledger.using(uses.values()) as connection:
            if job.parent_id and not connection.scalar(
                sa.select(sa.exists().where(jobs.c.id == job.parent_id))
            ):
                raise deleted("run")
            admit(connection)
            connection.execute(jobs.insert().values(job.model_dump()))
            if job.active:
                connection.execute(queue.insert().values(job_id=job.id, request_id=request_id))
            _link(connection, job.id, uses)
            if also:
                also(connection)

    def finish(
        self,
        job_id: str,
        status: Status,
        *,
        attempt: int | None = None,
        progress: Sequence[Progress] | None = None,
        problem: Failure | None = None,
        summary: Summary | None = None,
        made: Mapping[str, StagedFile] | None = None,
    ) -> bool:
        """Records a job's outcome. Returns False, changing nothing, if it has already ended.

        With `attempt`, it also returns False unless this server still has that claim.
        """
        made = made or {}
        values = (summary or Summary()).model_dump() | {
            "status": status,
            "problem": problem and problem.model_dump(),
        }
        if progress is not None:
            values["progress"] = [step.model_dump() for step in progress]
        if "model" in made:
            values["model_id"] = made["model"].sha256
        this = jobs.c.id == job_id if attempt is None else self.queue.claimed(job_id, attempt)
        with self.ledger.using(made.values()) as connection:
            update = jobs.update().where(this, _ACTIVE).values(finished_at=datetime.now(UTC), **values)
            if won := connection.execute(update).rowcount > 0:
                connection.execute(queue.delete().where(queue.c.job_id == job_id))
                _link(connection, job_id, made)
        return won

    def delete(self, job_id: str) -> None:
        """Removes a job, its children, and the files that only they used."""
        family = sa.or_(jobs.c.id == job_id, jobs.c.parent_id == job_id)
        with self.writing() as connection:
            used = set(connection.scalars(sa.select(job_files.c.sha256).join(jobs).where(family)))
            connection.execute(jobs.delete().where(family))
        self.free(used)

    def free(self, among: Collection[str]) -> None:
        """Removes those of these files that no row refers to. Call it after the commit."""
        self.ledger.free(among)

    @property
    def stored_bytes(self) -> int:
        with self.engine.connect() as connection:
            return int(connection.execute(totals.select()).scalar_one())

    def get(self, job_id: str) -> Job | None:
        return next(iter(self._select(jobs.c.id == job_id)), None)

    def children(self, job_id: str) -> list[Job]:
        return self._select(jobs.c.parent_id == job_id)

    def first_with_model(self, kind: str, model_id: str) -> Job | None:
        query = jobs.select().where(jobs.c.kind == kind, jobs.c.model_id == model_id)
        with self.engine.connect() as connection:
            row = connection.execute(query.order_by(jobs.c.created_at).limit(1)).mappings().first()
        return None if row is None else Job.model_validate(dict(row))

    def has_file(self, sha256: str) -> bool:
        with self.engine.connect() as connection:
            return bool(connection.scalar(sa.select(sa.exists().where(files.c.sha256 == sha256))))

    def path(self, sha256: str, what: str) -> Path:
        """A stored file's path, once its hash is checked. `what` names it in an error."""
        try:
            return self.files.path(sha256)
        except DamagedFile:
            raise DamagedFile(sha256, what) from None

    def files_of(self, job_id: str) -> dict[str, str]:
        """Hashes by role."""
        query = sa.select(job_files.c.role, job_files.c.sha256).where(job_files.c.job_id == job_id)
        with self.engine.connect() as connection:
            return {row.role: row.sha256 for row in connection.execute(query)}

    def files_of_each(self, job_ids: Collection[str], roles: Collection[str]) -> dict[str, dict[str, str]]:
        """For each job, the hashes of its files in these roles."""
        found: dict[str, dict[str, str]] = {job_id: {} for job_id in job_ids}
        query = job_files.select().where(job_files.c.job_id.in_(job_ids), job_files.c.role.in_(roles))
        with self.engine.connect() as connection:
            for row in connection.execute(query):
                found[row.job_id][row.role] = row.sha256
        return found

    def _select(self, condition: sa.ColumnElement[bool]) -> list[Job]:
        with self.engine.connect() as connection:
            rows = connection.execute(jobs.select().where(condition).order_by(jobs.c.seq)).mappings()
            return [Job.model_validate(dict(row)) for row in rows]


def has_sibling(connection: sa.Connection, job: Job) -> bool:
    """Whether its parent has a job of this kind that is under way or done."""
    alike = sa.select(jobs.c.kind, jobs.c.status).where(jobs.c.parent_id == job.parent_id)
    rows = connection.execute(alike).all()
    return any(row.kind == job.kind and row.status not in ("failed", "cancelled") for row in rows)


def _link(connection: sa.Connection, job_id: str, uses: Mapping[str, StagedFile | str]) -> None:
    rows = [
        {"job_id": job_id, "role": role, "sha256": use if isinstance(use, str) else use.sha256}
        for role, use in uses.items()
    ]
    if rows:
        connection.execute(job_files.insert(), rows)
