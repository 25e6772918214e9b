"""The models that are served."""

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.create_table(
        "served_models",
        sa.Column("name", sa.String(128), primary_key=True),
        sa.Column("version", sa.Integer, nullable=False),
        sa.Column("run_id", sa.String(32), nullable=False),
        sa.Column("loaded", sa.Boolean, nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column(
            "model_id", sa.String(64), sa.ForeignKey("files.sha256", name="served_model_file"), nullable=False
        ),
        sa.Column("inputs_id", sa.String(64), sa.ForeignKey("files.sha256", name="served_inputs_file")),
        sa.Column("definition", sa.JSON, nullable=False),
    )
