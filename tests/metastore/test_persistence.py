"""Stored data survives migrations, backups, and a move between SQLite and PostgreSQL."""

import json
from pathlib import Path
from uuid import uuid4

import numpy as np
import pytest
from alembic import command
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import insert, select, text

import curvecast
from curvecast.core.errors import InvalidInput
from curvecast.core.files import DataDirectories
from curvecast.core.settings import Settings
from curvecast.metastore.api_keys import find_key
from curvecast.metastore.artifacts import ArtifactStore
from curvecast.metastore.backup import create_backup, restore_backup
from curvecast.metastore.base import Base
from curvecast.metastore.bootstrap import make_alembic_config, upgrade_schema
from curvecast.metastore.jobs import register_node
from curvecast.metastore.models import (
    Host,
    Job,
    Run,
    SelectorVersion,
    StoredDataset,
    StoredModel,
    Timing,
)
from curvecast.metastore.predictions import pack_predictions, unpack_predictions
from curvecast.metastore.selectors import add_selector, get_active_selector
from curvecast.metastore.snapshot import import_measurements, import_snapshot
from curvecast.metastore.store import Store
from curvecast.schemas.reports import TrainingReport
from curvecast.selector.selector import Selector
from curvecast.services.meta_dataset import load_meta_dataset
from tests.metastore.records import make_dataset

SAVED_DEPLOYMENTS = sorted((Path(__file__).parents[1] / "fixtures").glob("site-*"))


def read_contents(artifact_store):
    with artifact_store.store.read() as session:
        tables = Base.metadata.sorted_tables
        rows = [
            session.execute(select(table).order_by(*table.primary_key)).all() for table in tables
        ]
    root = artifact_store.directories.root
    return rows, {
        path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()
    }


@pytest.mark.parametrize("backup_directory", SAVED_DEPLOYMENTS, ids=lambda path: path.name)
def test_deployment_saved_by_a_release_is_fully_restored(backup_directory, store, tmp_path):
    artifact_store = ArtifactStore(store, DataDirectories(tmp_path / "data"))
    restore_backup(backup_directory, artifact_store, Settings().snapshot)
    expected = json.loads((backup_directory / "expected.json").read_text())
    with store.read() as session:
        assert find_key(session, expected["key"]).owner == "ada"
        assert Selector.from_bytes(get_active_selector(session).archive).operating_points.candidates
        dataset = session.scalars(select(StoredDataset)).one()
        assert (dataset.private, dataset.private_by_default) == (False, False)
        table = artifact_store.get_path(dataset)
        models = session.scalars(select(StoredModel)).all()
        assert {str(model.id) for model in models} == expected["probabilities"].keys()
        for model in models:
            assert TrainingReport.model_validate(model.report).classes == ["c0", "c1"]
            probabilities = curvecast.load(artifact_store.get_path(model)).predict_proba(table)[
                :20, 1
            ]
            assert probabilities == pytest.approx(
                expected["probabilities"][str(model.id)], abs=1e-5
            )
    assert sum(len(split.runs) for split in load_meta_dataset(store)[0]) == expected["runs"]


def test_backup_round_trip_preserves_rows_and_files_and_never_overwrites(store, tmp_path):
    artifact_store = ArtifactStore(store, DataDirectories(tmp_path / "data"))
    restore_backup(SAVED_DEPLOYMENTS[-1], artifact_store, Settings().snapshot)
    create_backup(artifact_store, tmp_path / "backup")
    upgrade_schema(other_store := Store.connect(f"sqlite:///{tmp_path / 'other.sqlite'}"))
    restored_store = ArtifactStore(other_store, DataDirectories(tmp_path / "other"))
    restore_backup(tmp_path / "backup", restored_store, Settings().snapshot)
    assert read_contents(restored_store) == read_contents(artifact_store)
    with pytest.raises(InvalidInput, match="restoring would replace"):
        restore_backup(tmp_path / "backup", artifact_store, Settings().snapshot)
    with pytest.raises(InvalidInput, match="is not empty"):
        create_backup(artifact_store, tmp_path)


def test_migration_from_first_schema_keeps_foreign_keys_and_sets_owner(store):
    dataset_id, job_id = uuid4(), uuid4()
    with store.write() as session:
        Base.metadata.drop_all(session.connection())
        session.execute(text("DROP TABLE alembic_version"))
        command.upgrade(make_alembic_config(session.connection()), "0001")
        numeric_columns = "priority, cores, attempt, lost_attempts, done, total, created_at"
        columns = (
            f"id, dataset_id, kind, status, spec, run_ids, cancel_requested, {numeric_columns}"
        )
        job = f"'{job_id.hex}', '{dataset_id.hex}', 'measure', 'queued', '{{}}', '[]', false"
        dataset = f"'{dataset_id.hex}', 'name', 'family', 'file', 1, '{{}}', '{{}}', 0"
        session.execute(text(f"INSERT INTO datasets VALUES ({dataset})"))
        session.execute(text(f"INSERT INTO jobs ({columns}) VALUES ({job}{', 1' * 7})"))
    upgrade_schema(store)
    with store.read() as session:
        job, dataset = session.get(Job, job_id), session.get(StoredDataset, dataset_id)
        assert job.dataset_id == dataset_id
        assert job.owner == dataset.owner == "local"
        assert dataset.private is False


def test_migration_and_backup_keep_each_privacy_setting(store, tmp_path):
    with store.write() as session:
        Base.metadata.drop_all(session.connection())
        session.execute(text("DROP TABLE alembic_version"))
        command.upgrade(make_alembic_config(session.connection()), "0003")
        for name, private in (("shared", "false"), ("private", "true")):
            values = (
                f"'{uuid4().hex}', '{name}', '', '{name}', 1, '{{}}', '{{}}', 0, 'ada', {private}"
            )
            session.execute(text(f"INSERT INTO datasets VALUES ({values})"))
    upgrade_schema(store)
    source = ArtifactStore(store, DataDirectories(tmp_path / "data"))
    with store.write() as session:
        session.add(
            make_dataset(name="default", file="default", private=True, private_by_default=True)
        )
    for name in ("shared", "private", "default"):
        (source.directories.datasets / name).touch()
    create_backup(source, tmp_path / "backup")
    upgrade_schema(other_store := Store.connect(f"sqlite:///{tmp_path / 'other.sqlite'}"))
    target = ArtifactStore(other_store, DataDirectories(tmp_path / "other"))
    restore_backup(tmp_path / "backup", target, Settings().snapshot)
    with other_store.read() as session:
        rows = session.scalars(select(StoredDataset))
        assert {row.name: (row.private, row.private_by_default) for row in rows} == {
            "shared": (False, False),
            "private": (True, False),
            "default": (True, True),
        }


def test_migration_keeps_a_dataset_with_many_numeric_classes_as_classification(store):
    with store.write() as session:
        Base.metadata.drop_all(session.connection())
        session.execute(text("DROP TABLE alembic_version"))
        command.upgrade(make_alembic_config(session.connection()), "0003")
        for n_classes in (2, 26):
            description = json.dumps({"dataset": {"classes": n_classes}}).replace(":", r"\:")
            values = (
                f"'{uuid4().hex}', '{n_classes}', '', '{n_classes}', 1, '{{}}', '{description}'"
            )
            session.execute(text(f"INSERT INTO datasets VALUES ({values}, 0, 'ada', false)"))
    upgrade_schema(store)
    with store.read() as session:
        options = {row.name: row.read_options for row in session.scalars(select(StoredDataset))}
    assert options == {"2": {}, "26": {"task": "classification"}}


def add_own_selector(session):
    add_selector(session, SelectorVersion(active=False, summary={}, archive=b"local"))


def add_own_run(session):
    row = session.execute(select(Run.__table__).limit(1)).mappings().one()
    session.execute(insert(Run.__table__), [dict(row, id="own")])


def repeat_shipped_run(session):
    session.scalar(select(Timing).limit(1)).seconds += 0.5


@pytest.mark.parametrize(
    ("add_data", "expected_name"),
    [
        (add_own_selector, "selectors"),
        (add_own_run, "measurements"),
        (repeat_shipped_run, "measurements"),
    ],
)
def test_restore_refuses_a_store_with_data_of_its_own(add_data, expected_name, store, tmp_path):
    artifact_store = ArtifactStore(store, DataDirectories(tmp_path / "data"))
    with store.write() as session:
        import_snapshot(session, Settings().snapshot)
        add_data(session)
    before = read_contents(artifact_store)
    with pytest.raises(InvalidInput, match=f"has {expected_name} of its own"):
        restore_backup(SAVED_DEPLOYMENTS[-1], artifact_store, Settings().snapshot)
    assert read_contents(artifact_store) == before


def test_restore_accepts_a_store_with_only_the_snapshot_and_a_worker(store, tmp_path):
    with store.write() as session:
        import_snapshot(session, Settings().snapshot)
        register_node(
            session, "node", 1, Host(id="own", processor="", cores=1, memory_gb=1, pace=1)
        )
    restore_backup(
        SAVED_DEPLOYMENTS[-1], ArtifactStore(store, DataDirectories(tmp_path)), Settings().snapshot
    )
    with store.read() as session:
        assert session.scalars(select(StoredDataset.owner)).all() == ["ada"]


def test_import_measurements_is_idempotent_and_rejects_an_incomplete_snapshot(store, tmp_path):
    with pytest.raises(InvalidInput, match="not a complete snapshot"), store.write() as session:
        import_measurements(session, tmp_path)
    with store.write() as session:
        first_counts, second_counts = (
            import_measurements(session, Settings().snapshot) for _ in range(2)
        )
    assert first_counts["runs"] > 100
    assert set(second_counts.values()) == {0}


@given(st.integers(2, 30), st.integers(1, 50), st.floats(0.05, 5))
def test_packed_predictions_round_trip_within_tolerance(n_classes, n_rows, concentration):
    rows = np.random.default_rng(0).dirichlet(np.full(n_classes, concentration), n_rows + 3)
    validation, test = unpack_predictions(pack_predictions("run", 1, rows[:3], rows[3:]))
    assert np.vstack([validation, test]) == pytest.approx(rows, rel=0.035, abs=1e-8)
