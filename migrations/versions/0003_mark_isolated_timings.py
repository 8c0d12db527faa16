"""Flag the timings of runs that had a dedicated process"""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column(
        "timings", sa.Column("isolated", sa.Boolean(), nullable=False, server_default=sa.false())
    )
