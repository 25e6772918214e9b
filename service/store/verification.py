"""Checks every stored file against its hash. It only reads, so servers may be running meanwhile."""

from collections.abc import Iterator
from typing import Literal

import sqlalchemy as sa

from torchkiln.service.core.schemas import Schema
from torchkiln.service.store.files import Files
from torchkiln.service.store.tables import files, job_files, jobs, served_models


class FileUser(Schema):
    """A run, lowering or served model that needs a file. `id` is the job's, or the model's name."""

    kind: str
    id: str
    name: str
    role: str


class BadFile(Schema):
    sha256: str
    problem: Literal["damaged", "missing"]
    users: list[FileUser]


class Verification(Schema):
    checked: int
    bad: list[BadFile]


def verify_files(engine: sa.Engine, file_store: Files) -> Verification:
    with engine.connect() as connection:
        hashes = list(connection.scalars(sa.select(files.c.sha256).order_by(files.c.sha256)))
    bad = []
    for sha256 in hashes:
        if file_store.digest(sha256) == sha256:
            continue
        # A file with no user is on its way in or out. One that has a user may have arrived only now.
        if (users := list(_users(engine, sha256))) and (found := file_store.digest(sha256)) != sha256:
            bad.append(BadFile(sha256=sha256, problem="missing" if found is None else "damaged", users=users))
    return Verification(checked=len(hashes), bad=bad)


def _users(engine: sa.Engine, sha256: str) -> Iterator[FileUser]:
    """A diagnosis or an artifact counts as its run."""
    using = sa.select(jobs.c.id, jobs.c.parent_id, jobs.c.kind, jobs.c.name, job_files.c.role).join(job_files)
    with engine.connect() as connection:
        rows = connection.execute(using.where(job_files.c.sha256 == sha256).order_by(jobs.c.seq)).all()
        seen = {(row.id, row.role) for row in rows}
        for row in rows:
            if row.parent_id is None:
                yield FileUser(kind=row.kind, id=row.id, name=row.name, role=row.role)
            elif (row.parent_id, row.role) not in seen:
                yield FileUser(kind="run", id=row.parent_id, name=row.name, role=f"{row.kind} {row.role}")
        for role, column in (("model", served_models.c.model_id), ("inputs", served_models.c.inputs_id)):
            for name in connection.scalars(sa.select(served_models.c.name).where(column == sha256)):
                yield FileUser(kind="served model", id=name, name=name, role=role)
