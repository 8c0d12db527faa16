import sqlite3

import pytest

from curvecast.metastore.store import Store


def test_garbage_collected_store_closes_its_connections(tmp_path):
    store = Store.connect(f"sqlite:///{tmp_path / 'store.sqlite'}")
    with store.engine.connect() as connection:
        pooled_connection = connection.connection.driver_connection
    assert pooled_connection.execute("SELECT 1").fetchone() == (1,)
    del store
    with pytest.raises(sqlite3.ProgrammingError, match="closed"):
        pooled_connection.execute("SELECT 1")
