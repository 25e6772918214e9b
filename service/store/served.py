"""Which models are served. Every API process on the store follows this table."""

from datetime import UTC, datetime
from typing import Any, NamedTuple

import sqlalchemy as sa
from pydantic import Field

from torchkiln._schemas.precision import Precision, PrecisionPlan
from torchkiln._schemas.served import ServeOptions
from torchkiln.service.core.schemas import ModelInterface, Schema
from torchkiln.service.store.store import JobStore
from torchkiln.service.store.tables import jobs, served_models


class Definition(Schema):
    """A stored document: a new field needs a default, and none is renamed."""

    format: int = 1
    options: dict[str, Any] = Field(description="Only those that were posted.")
    model_filename: str
    threads: int
    inputs_role: str = Field(
        default="inputs", description="Or `dataset`, where that alone gives the example."
    )
    interface: ModelInterface | None = Field(default=None, description="Known once a worker has loaded it.")
    memory_bytes: int = 0
    precision: Precision = "exact"
    plan: PrecisionPlan | None = None
    relative_error: float | None = Field(default=None, description="Its run's: the dataset's mean, if any.")
    example_error: float | None = Field(default=None, description="Its run's, on the example input.")

    @property
    def serve_options(self) -> ServeOptions:
        return ServeOptions.model_validate(self.options)


class ServedRecord(Schema):
    name: str
    version: int = 0
    run_id: str
    loaded: bool = True
    created_at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    model_id: str
    inputs_id: str | None
    definition: Definition

    @property
    def uses(self) -> dict[str, str]:
        return {"model": self.model_id} | (
            {self.definition.inputs_role: self.inputs_id} if self.inputs_id else {}
        )


class ServedOutline(NamedTuple):
    run_id: str
    loaded: bool
    run_stored: bool


class ServedTable:
    def __init__(self, store: JobStore) -> None:
        self._store = store

    def all(self) -> list[ServedRecord]:
        """Newest first."""
        with self._store.engine.connect() as connection:
            rows = connection.execute(served_models.select().order_by(served_models.c.created_at.desc()))
            return [ServedRecord.model_validate(dict(row)) for row in rows.mappings()]

    def get(self, name: str) -> ServedRecord | None:
        with self._store.engine.connect() as connection:
            return _named(connection, name)

    def outline(self) -> dict[str, ServedOutline]:
        """Enough of each model to detect a change, and cheap to poll."""
        columns = served_models.c
        query = sa.select(
            columns.name, columns.run_id, columns.loaded, sa.exists().where(jobs.c.id == columns.run_id)
        )
        with self._store.engine.connect() as connection:
            return {row.name: ServedOutline._make(row[1:]) for row in connection.execute(query)}

    def put(self, record: ServedRecord) -> ServedRecord:
        """Stores it as the next version of its name."""
        with self._store.ledger.using(list(record.uses.values())) as connection:
            earlier = _remove(connection, record.name)
            record = record.model_copy(update={"version": earlier.version + 1 if earlier else 1})
            connection.execute(served_models.insert().values(record.model_dump()))
        self._free(earlier)
        return record

    def set_loaded(self, name: str, loaded: bool) -> None:
        with self._store.writing() as connection:
            connection.execute(
                served_models.update().where(served_models.c.name == name).values(loaded=loaded)
            )

    def delete(self, name: str) -> None:
        with self._store.writing() as connection:
            removed = _remove(connection, name)
        self._free(removed)

    def _free(self, record: ServedRecord | None) -> None:
        if record:
            self._store.free(list(record.uses.values()))


def _named(connection: sa.Connection, name: str) -> ServedRecord | None:
    row = connection.execute(served_models.select().where(served_models.c.name == name)).mappings().first()
    return None if row is None else ServedRecord.model_validate(dict(row))


def _remove(connection: sa.Connection, name: str) -> ServedRecord | None:
    record = _named(connection, name)
    connection.execute(served_models.delete().where(served_models.c.name == name))
    return record
