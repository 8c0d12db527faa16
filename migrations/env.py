"""Run migrations on the caller's connection, or on CURVECAST_DATABASE_URL from `alembic`."""

import os

from alembic import context
from sqlalchemy import Connection

import curvecast.metastore.models  # noqa: F401 (populates the metadata)
from curvecast.metastore.base import Base
from curvecast.metastore.store import Store


def run_migrations(connection: Connection) -> None:
    # Batch mode lets SQLite alter a column, by copying its table.
    context.configure(connection=connection, target_metadata=Base.metadata, render_as_batch=True)
    context.run_migrations()


if connection := context.config.attributes.get("connection"):
    run_migrations(connection)
else:
    with Store.connect(os.environ["CURVECAST_DATABASE_URL"]).write() as session:
        run_migrations(session.connection())
