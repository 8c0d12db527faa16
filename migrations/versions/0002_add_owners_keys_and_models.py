"""Add owners, keys and models"""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    # Columns are added in place: copying a table, SQLite would clear the references to it.
    for table in ("datasets", "jobs"):
        op.add_column(
            table, sa.Column("owner", sa.String(), nullable=False, server_default="local")
        )
        op.drop_index(f"ix_{table}_created_at", table)
        op.create_index(f"ix_{table}_owner_created_at", table, ["owner", "created_at"])
    for table, flag in (("datasets", "private"), ("jobs", "bad_input")):
        op.add_column(
            table, sa.Column(flag, sa.Boolean(), nullable=False, server_default=sa.false())
        )
    op.add_column("jobs", sa.Column("idempotency_key", sa.String()))
    op.add_column("jobs", sa.Column("request_digest", sa.String()))
    op.add_column("jobs", sa.Column("model_id", sa.Uuid()))
    op.create_index(
        "ix_jobs_owner_idempotency_key", "jobs", ["owner", "idempotency_key"], unique=True
    )
    op.create_index(
        "ix_jobs_owner_priority_started_at", "jobs", ["owner", "priority", "started_at"]
    )
    op.add_column("nodes", sa.Column("seen_at", sa.Double()))
    op.create_table(
        "api_keys",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("owner", sa.String(), nullable=False),
        sa.Column("admin", sa.Boolean(), nullable=False),
        sa.Column("digest", sa.String(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("revoked_at", sa.Double()),
        sa.PrimaryKeyConstraint("id", name="pk_api_keys"),
        sa.UniqueConstraint("digest", name="uq_api_keys_digest"),
    )
    op.create_table(
        "models",
        sa.Column("id", sa.Uuid(), nullable=False),
        sa.Column("owner", sa.String(), nullable=False, server_default="local"),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("dataset_id", sa.Uuid()),
        sa.Column("job_id", sa.Uuid(), nullable=False),
        sa.Column("file", sa.String(), nullable=False),
        sa.Column("size_bytes", sa.BigInteger(), nullable=False),
        sa.Column("summary", sa.JSON(), nullable=False),
        sa.Column("report", sa.JSON(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_models"),
        sa.ForeignKeyConstraint(
            ["dataset_id"], ["datasets.id"], name="fk_models_dataset_id", ondelete="SET NULL"
        ),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name="fk_models_job_id"),
        sa.UniqueConstraint("job_id", name="uq_models_job_id"),
    )
    op.create_index("ix_models_dataset_id", "models", ["dataset_id"])
    op.create_index("ix_models_owner_created_at", "models", ["owner", "created_at"])
