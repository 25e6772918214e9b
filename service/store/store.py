"""Jobs and the files that they use, kept consistent whenever the process is killed.

A file's row is committed before the file is moved in, and deleted after the file is. So every file on
disk has a row, and `free` finds those that a crash left with no user. It never touches a file that
this database does not know, so pointing the service at another database loses nothing.
"""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

import sqlalchemy as sa

from torchkiln._errors import TorchKilnError
from torchkiln.service.schemas import Problem, Progress, Status
from torchkiln.service.store.files import FileStore, StagedFile
from torchkiln.service.store.records import Job, Summary
from torchkiln.service.store.tables import files, job_files, jobs, metadata

_ACTIVE = jobs.c.status.in_(("queued", "running"))


class Store:
    """`check_total` is given the bytes that a write would bring the store to, and raises to refuse it."""

    def __init__(self, engine: sa.Engine, file_store: FileStore, check_total: Callable[[int], None]) -> None:
        self.engine = engine
        self.files = file_store
        self._check_total = check_total
        self._writing = threading.RLock()
        with engine.connect() as connection:
            self.stored_bytes = int(connection.scalar(sa.select(sa.func.sum(files.c.size))) or 0)
        self.free(None)

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        """A transaction that no other writer runs beside."""
        with self._writing, self.engine.begin() as connection:
            yield connection

    def add(self, job: Job, uses: Mapping[str, StagedFile | str]) -> None:
        """`uses` gives each role a new file, or the hash of a stored one."""
        with self._transaction_using(uses) as (connection, hashes):
            if job.parent_id and not connection.scalar(
                sa.select(sa.exists().where(jobs.c.id == job.parent_id))
            ):
                raise _deleted("run")
            connection.execute(jobs.insert().values(job.model_dump()))
            _link(connection, job.id, hashes)

    def claim(self, job_id: str) -> bool:
        """Starts an attempt. False if the job is no longer queued."""
        with self._writing, self.engine.begin() as connection:
            waiting = jobs.update().where(jobs.c.id == job_id, jobs.c.status == "queued")
            return (
                connection.execute(waiting.values(status="running", attempts=jobs.c.attempts + 1)).rowcount
                > 0
            )

    def requeue(self, job_id: str, attempts: int) -> None:
        with self._writing, self.engine.begin() as connection:
            connection.execute(
                jobs.update().where(jobs.c.id == job_id, _ACTIVE).values(status="queued", attempts=attempts)
            )

    def finish(
        self,
        job_id: str,
        status: Status,
        *,
        progress: Sequence[Progress] = (),
        problem: Problem | None = None,
        summary: Summary | None = None,
        made: Mapping[str, StagedFile] | None = None,
    ) -> bool:
        """The first to finish a job wins: for any other this changes nothing, and gives False."""
        with self._transaction_using(made or {}) as (connection, hashes):
            values = (summary or Summary()).model_dump() | {
                "status": status,
                "finished_at": datetime.now(UTC),
                "progress": [step.model_dump() for step in progress],
                "problem": problem and problem.model_dump(),
            }
            if "model" in hashes:
                values["model_id"] = hashes["model"]
            won = connection.execute(
                jobs.update().where(jobs.c.id == job_id, _ACTIVE).values(values)
            ).rowcount
            if won:
                _link(connection, job_id, hashes)
        return won > 0

    def delete(self, job_id: str) -> None:
        """Removes a job, its children, and the files that only they used."""
        family = sa.or_(jobs.c.id == job_id, jobs.c.parent_id == job_id)
        with self._writing:
            with self.engine.begin() as connection:
                used = set(connection.scalars(sa.select(job_files.c.sha256).join(jobs).where(family)))
                connection.execute(jobs.delete().where(family))
            self.free(used)

    def get(self, job_id: str) -> Job | None:
        return next(iter(self._select(jobs.c.id == job_id)), None)

    def children(self, job_id: str) -> list[Job]:
        return self._select(jobs.c.parent_id == job_id)

    def unfinished(self) -> list[Job]:
        return self._select(_ACTIVE)

    def first_with_model(self, kind: str, model_id: str) -> Job | None:
        query = jobs.select().where(jobs.c.kind == kind, jobs.c.model_id == model_id)
        with self.engine.connect() as connection:
            row = connection.execute(query.order_by(jobs.c.created_at).limit(1)).mappings().first()
        return None if row is None else Job.model_validate(dict(row))

    def holds(self, sha256: str) -> bool:
        with self.engine.connect() as connection:
            return bool(connection.scalar(sa.select(sa.exists().where(files.c.sha256 == sha256))))

    def files_of(self, job_id: str) -> dict[str, str]:
        """Hashes by role."""
        query = sa.select(job_files.c.role, job_files.c.sha256).where(job_files.c.job_id == job_id)
        with self.engine.connect() as connection:
            return {row.role: row.sha256 for row in connection.execute(query)}

    def _select(self, condition: sa.ColumnElement[bool]) -> list[Job]:
        with self.engine.connect() as connection:
            rows = connection.execute(jobs.select().where(condition).order_by(jobs.c.seq)).mappings()
            return [Job.model_validate(dict(row)) for row in rows]

    @contextmanager
    def _transaction_using(
        self, uses: Mapping[str, StagedFile | str]
    ) -> Iterator[tuple[sa.Connection, dict[str, str]]]:
        """Stores the files first, and afterwards frees those that the transaction did not link."""
        hashes = {role: use if isinstance(use, str) else use.sha256 for role, use in uses.items()}
        staged = {use.sha256: use for use in uses.values() if isinstance(use, StagedFile)}
        with self._writing:
            try:
                self._take_in(staged, set(hashes.values()))
                with self.engine.begin() as connection:
                    yield connection, hashes
            finally:
                if staged:
                    with suppress(sa.exc.DBAPIError):  # the next start frees them instead
                        self.free(staged)

    def _take_in(self, staged: Mapping[str, StagedFile], needed: set[str]) -> None:
        with self.engine.begin() as connection:
            unknown = needed - set(
                connection.scalars(sa.select(files.c.sha256).where(files.c.sha256.in_(needed)))
            )
            if not unknown <= staged.keys():
                raise _deleted("file")
            rows = [{"sha256": sha256, "size": staged[sha256].size} for sha256 in unknown]
            growth = sum(staged[sha256].size for sha256 in unknown)
            if rows:
                self._check_total(self.stored_bytes + growth)
                connection.execute(files.insert(), rows)
        self.stored_bytes += growth
        for file in staged.values():
            self.files.put(file)

    def free(self, among: Collection[str] | None) -> None:
        """Removes those of these files, or of all, that no row refers to. Call it after the commit."""
        keys = (key for table in metadata.tables.values() for key in table.foreign_keys)
        unused = sa.and_(
            *(~sa.exists().where(key.parent == files.c.sha256) for key in keys if key.references(files))
        )
        if among is not None:
            unused &= files.c.sha256.in_(list(among))
        with self.writing() as connection:
            rows = connection.execute(files.select().where(unused)).all()
            for row in rows:
                self.files.remove(row.sha256)
            if rows:
                connection.execute(files.delete().where(unused))
            self.stored_bytes -= sum(row.size for row in rows)


def _link(connection: sa.Connection, job_id: str, hashes: Mapping[str, str]) -> None:
    if hashes:
        rows = [{"job_id": job_id, "role": role, "sha256": sha256} for role, sha256 in hashes.items()]
        connection.execute(job_files.insert(), rows)


def _deleted(what: str) -> TorchKilnError:
    return TorchKilnError(
        f"The {what} that this request needs was deleted meanwhile.",
        code="not_found",
        hint="Post the model again.",
        status=404,
    )
