import pytest
from sqlalchemy import text

from curvecast.metastore.bootstrap import upgrade_schema
from curvecast.metastore.store import Store
from tests.processes import Postgres


@pytest.fixture(scope="session")
def postgres_url():
    with Postgres() as server:
        yield server.url


@pytest.fixture(params=["sqlite", "postgresql"])
def store(request, tmp_path):
    """An empty, migrated store on each database."""
    if request.param == "sqlite":
        store = Store.connect(f"sqlite:///{tmp_path / 'store.sqlite'}")
    else:
        store = Store.connect(request.getfixturevalue("postgres_url"))
        with store.write() as session:
            session.execute(text("DROP SCHEMA public CASCADE; CREATE SCHEMA public"))
    upgrade_schema(store)
    yield store
    store.engine.dispose()
