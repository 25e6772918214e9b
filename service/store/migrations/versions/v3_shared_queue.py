"""What several servers need to share a store: who is alive, who runs which job, and who moves which file."""

import sqlalchemy as sa
from alembic import op

revision = "3"
down_revision = "2"


def upgrade() -> None:
    op.create_table(
        "servers",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("workers", sa.Integer, nullable=False),
        sa.Column("lease_ends", sa.Double, nullable=False),
    )
    op.create_table(
        "queue",
        sa.Column(
            "job_id",
            sa.String(32),
            sa.ForeignKey("jobs.id", name="queue_job", ondelete="CASCADE"),
            primary_key=True,
        ),
        sa.Column("server_id", sa.String(32)),
        sa.Column("request_id", sa.Text),
    )
    op.create_table(
        "file_holds",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("sha256", sa.String(64), sa.ForeignKey("files.sha256", name="held_file"), primary_key=True),
        sa.Column("server_id", sa.String(32), nullable=False),
        sa.Column("removing", sa.Boolean, nullable=False),
    )
    op.create_table("totals", sa.Column("stored_bytes", sa.BigInteger, nullable=False))
    op.execute("INSERT INTO totals (stored_bytes) SELECT coalesce(sum(size), 0) FROM files")
    op.execute("UPDATE jobs SET status = 'queued' WHERE status = 'running'")
    op.execute("INSERT INTO queue (job_id) SELECT id FROM jobs WHERE status = 'queued'")
