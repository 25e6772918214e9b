"""Stored requests to serve a model once its run has passed. Any server may carry one out."""

import json
from typing import Any

import sqlalchemy as sa
from pydantic import Field

from torchkiln._schemas.served import NewlyServedModel
from torchkiln.service.core.schemas import Schema
from torchkiln.service.store.membership import of_expired_server
from torchkiln.service.store.records import Failure
from torchkiln.service.store.store import JobStore
from torchkiln.service.store.tables import jobs, queue, rollouts


class RolloutPlan(Schema):
    """What to serve a run's model as. It is stored: a new field needs a default, and none is renamed."""

    name: str
    options: dict[str, Any] = Field(description="The served model's, with those that were kept.")
    kept: list[str] = Field(description="The options taken over from the version before.")
    dropped: list[str] = Field(description="The options of the version before that this one lacks.")


class RolloutOutcome(Schema):
    model: NewlyServedModel | None = None
    failure: Failure | None = None


class RolloutTable:
    def __init__(self, store: JobStore) -> None:
        self._store = store

    def add(self, connection: sa.Connection, run_id: str, plan: RolloutPlan) -> None:
        connection.execute(rollouts.insert().values(run_id=run_id, plan=plan.model_dump()))

    def get(self, run_id: str) -> tuple[RolloutPlan, RolloutOutcome | None] | None:
        with self._store.engine.connect() as connection:
            row = connection.execute(rollouts.select().where(rollouts.c.run_id == run_id)).first()
        if row is None:
            return None
        return RolloutPlan.model_validate(row.plan), row.outcome and RolloutOutcome.model_validate(
            row.outcome
        )

    def claim(self) -> tuple[str, RolloutPlan] | None:
        """Claims one whose run has ended. That includes one which this server claimed and did not finish."""
        own = self._store.membership.server.id
        server_id = rollouts.c.server_id
        due = rollouts.select().where(
            rollouts.c.outcome.is_(None),
            rollouts.c.run_id.not_in(sa.select(queue.c.job_id)),
            server_id.is_(None) | (server_id == own) | of_expired_server(server_id),
        )
        oldest = due.join(jobs).order_by(jobs.c.seq).limit(1)
        with self._store.engine.connect() as connection:  # most polls find nothing, and need not write
            if connection.execute(oldest).first() is None:
                return None
        with self._store.writing() as connection:
            if (row := connection.execute(oldest).first()) is None:
                return None
            self._store.membership.register(connection)
            connection.execute(rollouts.update().where(rollouts.c.run_id == row.run_id).values(server_id=own))
        return row.run_id, RolloutPlan.model_validate(row.plan)

    def finish(self, run_id: str, outcome: RolloutOutcome) -> None:
        unfinished = rollouts.update().where(rollouts.c.run_id == run_id, rollouts.c.outcome.is_(None))
        with self._store.writing() as connection:
            connection.execute(unfinished.values(outcome=json.loads(outcome.model_dump_json())))
