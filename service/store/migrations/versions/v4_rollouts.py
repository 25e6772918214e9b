"""Requests to serve a model that outlive their HTTP request, and the precision of each run."""

import sqlalchemy as sa
from alembic import op

revision = "4"
down_revision = "3"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("precision", sa.String(16)))
    op.add_column("jobs", sa.Column("relative_error", sa.Double))
    op.create_table(
        "rollouts",
        sa.Column(
            "run_id",
            sa.String(32),
            sa.ForeignKey("jobs.id", name="rollout_run", ondelete="CASCADE"),
            primary_key=True,
        ),
        sa.Column("server_id", sa.String(32)),
        sa.Column("plan", sa.JSON, nullable=False),
        sa.Column("outcome", sa.JSON(none_as_null=True)),
    )
