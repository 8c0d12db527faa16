import polars as pl
import pytest
from alembic import command
from sqlalchemy import func, select

from curvecast.core.errors import InvalidInput
from curvecast.core.settings import Settings
from curvecast.metastore.bootstrap import make_alembic_config
from curvecast.metastore.models import RunPoint, SelectorVersion
from curvecast.metastore.selectors import add_selector, get_active_selector
from curvecast.metastore.snapshot import export_snapshot, import_snapshot
from curvecast.services.retraining import retrain_selector


def test_migrated_schema_matches_the_models(store):
    with store.write() as session:
        command.check(make_alembic_config(session.connection()))


def test_snapshot_round_trips_and_is_imported_once(store, tmp_path):
    for _ in range(2):
        with store.write() as session:
            import_snapshot(session, Settings().snapshot)
    with store.read() as session:
        assert get_active_selector(session).version == 1
        export_snapshot(session, tmp_path / "copy")
    for file in Settings().snapshot.glob("*.parquet"):
        exported = pl.read_parquet(tmp_path / "copy" / file.name)
        assert exported.equals(pl.read_parquet(file)), file.name


def test_snapshot_import_leaves_a_locally_trained_selector_active(store):
    with store.write() as session:
        add_selector(session, SelectorVersion(active=True, summary={}, archive=b"local"))
        import_snapshot(session, Settings().snapshot)
        assert get_active_selector(session).archive == b"local"
        assert session.scalar(select(func.count()).select_from(RunPoint)) > 0


def test_failed_retraining_leaves_the_selector_active(store):
    with store.write() as session:
        add_selector(session, SelectorVersion(active=True, summary={}, archive=b"local"))
    with pytest.raises(InvalidInput, match="Measure more tables"):
        retrain_selector(store)
    with store.read() as session:
        assert get_active_selector(session).archive == b"local"
