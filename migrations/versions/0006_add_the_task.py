"""Add each measured table's task, and keep stored datasets as classification"""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

# A target with no more classes than this is still inferred to be classes.
_FEW_CLASSES = 10


def upgrade() -> None:
    task = sa.Column("task", sa.String(), nullable=False, server_default="classification")
    op.add_column("measured_tables", task)
    documents = (sa.column(name, sa.JSON) for name in ("read_options", "description"))
    datasets, connection = sa.table("datasets", sa.column("id"), *documents), op.get_bind()
    for dataset_id, options, description in connection.execute(sa.select(datasets)).all():
        n_classes = description.get("dataset", {}).get("classes", 0)
        if n_classes > _FEW_CLASSES or "number" in options.get("kinds", {}).values():
            update = datasets.update().where(datasets.c.id == dataset_id)
            connection.execute(update.values(read_options=options | {"task": "classification"}))
