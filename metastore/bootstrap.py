"""Opening the store: connect, migrate the schema and import the snapshot."""

from importlib.resources import files

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import Connection
from sqlalchemy.exc import ArgumentError, DatabaseError

from curvecast.core.settings import Settings
from curvecast.metastore.snapshot import import_snapshot
from curvecast.metastore.store import Store, acquire_lock


def open_store(settings: Settings) -> Store:
    """Connect, migrate and import `settings.snapshot`. Concurrent calls are safe."""
    try:
        store = Store.connect(settings.get_store_url())
        upgrade_schema(store)
    except CommandError as error:
        raise ConnectionError(
            f"The store was migrated by a later release. Upgrade curvecast. {error}."
        ) from None
    except (ArgumentError, DatabaseError, ImportError, ValueError) as error:
        cause = getattr(error, "orig", error)
        raise ConnectionError(
            f"The store cannot be opened. Check CURVECAST_DATABASE_URL. {cause}"
        ) from None
    with store.write() as session:
        import_snapshot(session, settings.snapshot)
    return store


def make_alembic_config(connection: Connection) -> Config:
    """Return an Alembic configuration that runs this package's revisions on `connection`."""
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(files("curvecast.migrations")).replace("%", "%%"))
    return config


def upgrade_schema(store: Store) -> None:
    """Apply all pending revisions to `store`."""
    with store.write() as session:
        acquire_lock(session, "schema")
        command.upgrade(make_alembic_config(session.connection()), "head")
