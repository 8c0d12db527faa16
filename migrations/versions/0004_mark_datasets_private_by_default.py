"""Flag the datasets whose owner did not choose whether they are private"""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    # Existing rows keep their setting: each private one was made so explicitly.
    op.add_column(
        "datasets",
        sa.Column("private_by_default", sa.Boolean(), nullable=False, server_default=sa.false()),
    )
