"""Jobs, files, and which job uses which file."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    filtered = ("status", "verdict", "folded_name", "model_id")
    op.create_table(
        "jobs",
        sa.Column("seq", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("id", sa.String(32), nullable=False),
        sa.Column("kind", sa.String(32), nullable=False),
        sa.Column("parent_id", sa.String(32)),
        sa.Column("status", sa.String(16), nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("finished_at", sa.DateTime(timezone=True)),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("folded_name", sa.Text, nullable=False),
        sa.Column("model_id", sa.String(64), nullable=False),
        sa.Column("pipeline", sa.Text, nullable=False),
        sa.Column("threads", sa.Integer, nullable=False),
        sa.Column("model_format", sa.String(16)),
        sa.Column("verdict", sa.String(16)),
        sa.Column("max_abs_error", sa.Double),
        sa.Column("speedup", sa.Double),
        sa.Column("compiled_ms", sa.Double),
        sa.Column("compiled_p05_ms", sa.Double),
        sa.Column("compiled_p95_ms", sa.Double),
        sa.Column("eager_ms", sa.Double),
        sa.Column("overlapped", sa.Boolean),
        sa.Column("request", sa.JSON, nullable=False),
        sa.Column("progress", sa.JSON, nullable=False),
        sa.Column("problem", sa.JSON),
        sa.UniqueConstraint("id", name="jobs_id"),
    )
    op.create_index("jobs_by_parent", "jobs", ["parent_id"])
    op.create_index(
        "jobs_of_model", "jobs", ["kind", "model_id", "created_at", "seq", "status", "verdict", "folded_name"]
    )
    op.create_index("jobs_of_name", "jobs", ["kind", "name", "created_at", "seq", *filtered])
    op.create_index("jobs_by_created", "jobs", ["kind", "created_at", "seq", *filtered])
    op.create_index("jobs_by_name", "jobs", ["kind", "folded_name", "seq", "status", "verdict", "model_id"])
    op.create_index("jobs_by_error", "jobs", ["kind", "max_abs_error", "seq", *filtered])
    op.create_index("jobs_by_speedup", "jobs", ["kind", "speedup", "seq", *filtered])
    op.create_table(
        "files",
        sa.Column("sha256", sa.String(64), primary_key=True),
        sa.Column("size", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "job_files",
        sa.Column(
            "job_id",
            sa.String(32),
            sa.ForeignKey("jobs.id", name="job_files_job", ondelete="CASCADE"),
            primary_key=True,
        ),
        sa.Column("role", sa.String(64), primary_key=True),
        sa.Column(
            "sha256", sa.String(64), sa.ForeignKey("files.sha256", name="job_files_file"), nullable=False
        ),
    )
    op.create_index("job_files_by_file", "job_files", ["sha256"])
