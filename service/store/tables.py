"""The schema. A change here needs a new migration; a test compares the two."""

from datetime import UTC, datetime

import sqlalchemy as sa

metadata = sa.MetaData()


class UtcTime(sa.TypeDecorator[datetime]):
    """SQLite drops the zone, and PostgreSQL answers in the session's."""

    impl = sa.DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return None if value is None else value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        if value is None:
            return None
        return value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)


# Each sorting index also holds the filters' columns, so a filter that matches little reads no rows.
_FILTERED = ("status", "verdict", "folded_name", "model_id")

jobs = sa.Table(
    "jobs",
    metadata,
    sa.Column("seq", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("id", sa.String(32), nullable=False),
    sa.Column("kind", sa.String(32), nullable=False),
    sa.Column("parent_id", sa.String(32)),
    sa.Column("status", sa.String(16), nullable=False),
    sa.Column("attempts", sa.Integer, nullable=False, default=0),
    sa.Column("created_at", UtcTime, nullable=False),
    sa.Column("finished_at", UtcTime),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column(
        "folded_name",
        sa.Text,
        nullable=False,
        default=lambda context: context.get_current_parameters()["name"].casefold(),
    ),
    sa.Column("model_id", sa.String(64), nullable=False, default=""),
    sa.Column("pipeline", sa.Text, nullable=False, default="tuned"),
    sa.Column("threads", sa.Integer, nullable=False, default=1),
    # Copied from the result, for lists.
    sa.Column("model_format", sa.String(16)),
    sa.Column("verdict", sa.String(16)),
    sa.Column("max_abs_error", sa.Double),
    sa.Column("speedup", sa.Double),
    sa.Column("compiled_ms", sa.Double),
    sa.Column("compiled_p05_ms", sa.Double),
    sa.Column("compiled_p95_ms", sa.Double),
    sa.Column("eager_ms", sa.Double),
    sa.Column("overlapped", sa.Boolean),
    sa.Column("precision", sa.String(16)),
    sa.Column("relative_error", sa.Double),
    # Documents, which gain fields with no migration.
    sa.Column("request", sa.JSON, nullable=False, default=dict),
    sa.Column("progress", sa.JSON, nullable=False, default=list),
    sa.Column("problem", sa.JSON(none_as_null=True)),
    sa.UniqueConstraint("id", name="jobs_id"),
    sa.Index("jobs_by_parent", "parent_id"),
    sa.Index("jobs_of_model", "kind", "model_id", "created_at", "seq", "status", "verdict", "folded_name"),
    sa.Index("jobs_of_name", "kind", "name", "created_at", "seq", *_FILTERED),
    sa.Index("jobs_by_created", "kind", "created_at", "seq", *_FILTERED),
    sa.Index("jobs_by_name", "kind", "folded_name", "seq", "status", "verdict", "model_id"),
    sa.Index("jobs_by_error", "kind", "max_abs_error", "seq", *_FILTERED),
    sa.Index("jobs_by_speedup", "kind", "speedup", "seq", *_FILTERED),
)

files = sa.Table(
    "files",
    metadata,
    sa.Column("sha256", sa.String(64), primary_key=True),
    sa.Column("size", sa.BigInteger, nullable=False),
)

job_files = sa.Table(
    "job_files",
    metadata,
    sa.Column("job_id", sa.ForeignKey("jobs.id", name="job_files_job", ondelete="CASCADE"), primary_key=True),
    sa.Column("role", sa.String(64), primary_key=True),
    sa.Column("sha256", sa.ForeignKey("files.sha256", name="job_files_file"), nullable=False),
    sa.Index("job_files_by_file", "sha256"),
)

# `run_id` is no foreign key: a model goes on serving when the run that proved it is deleted.
served_models = sa.Table(
    "served_models",
    metadata,
    sa.Column("name", sa.String(128), primary_key=True),
    sa.Column("version", sa.Integer, nullable=False),
    sa.Column("run_id", sa.String(32), nullable=False),
    sa.Column("loaded", sa.Boolean, nullable=False),
    sa.Column("created_at", UtcTime, nullable=False),
    sa.Column("model_id", sa.ForeignKey("files.sha256", name="served_model_file"), nullable=False),
    sa.Column("inputs_id", sa.ForeignKey("files.sha256", name="served_inputs_file")),
    sa.Column("definition", sa.JSON, nullable=False),
)

# Requests to serve a run's model that no client is waiting on. One with a server is being carried out there.
rollouts = sa.Table(
    "rollouts",
    metadata,
    sa.Column("run_id", sa.ForeignKey("jobs.id", name="rollout_run", ondelete="CASCADE"), primary_key=True),
    sa.Column("server_id", sa.String(32)),
    sa.Column("plan", sa.JSON, nullable=False),
    sa.Column("outcome", sa.JSON(none_as_null=True)),
)

# A `server_id` is no foreign key: rows that name an expired server stay until they are reclaimed.
servers = sa.Table(
    "servers",
    metadata,
    sa.Column("id", sa.String(32), primary_key=True),
    sa.Column("workers", sa.Integer, nullable=False),
    sa.Column("lease_ends", sa.Double, nullable=False),  # Unix time, by the database's clock
)

# The jobs that have not ended. One with a server is running there.
queue = sa.Table(
    "queue",
    metadata,
    sa.Column("job_id", sa.ForeignKey("jobs.id", name="queue_job", ondelete="CASCADE"), primary_key=True),
    sa.Column("server_id", sa.String(32)),
    sa.Column("request_id", sa.Text),
)

# Files that a server is writing or removing just now.
file_holds = sa.Table(
    "file_holds",
    metadata,
    sa.Column("id", sa.String(32), primary_key=True),
    sa.Column("sha256", sa.ForeignKey("files.sha256", name="held_file"), primary_key=True),
    sa.Column("server_id", sa.String(32), nullable=False),
    sa.Column("removing", sa.Boolean, nullable=False),
)

# One row, which saves adding up `files` at each write.
totals = sa.Table("totals", metadata, sa.Column("stored_bytes", sa.BigInteger, nullable=False))
