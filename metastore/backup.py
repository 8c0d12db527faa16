"""Backups: every row in one SQLite file, beside the files that the rows reference.

The format is the same for SQLite and PostgreSQL, so it also moves a deployment between them.
"""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from alembic.util import CommandError
from sqlalchemy import delete, func, insert, select
from sqlalchemy.exc import DatabaseError
from sqlalchemy.orm import Session

from curvecast.core.errors import InvalidInput
from curvecast.core.files import DataDirectories, make_private_directory
from curvecast.core.scratch import create_scratch_directory
from curvecast.metastore.artifacts import ArtifactStore
from curvecast.metastore.base import Base
from curvecast.metastore.bootstrap import upgrade_schema
from curvecast.metastore.models import (
    ApiKey,
    Job,
    Predictions,
    SearchResult,
    SelectorVersion,
    StoredDataset,
    StoredModel,
)
from curvecast.metastore.snapshot import has_measurements_beyond
from curvecast.metastore.store import Store, acquire_lock

_STORE_FILE = "store.sqlite"
_BATCH_ROWS = 2_000


def create_backup(artifact_store: ArtifactStore, directory: Path) -> None:
    """Back up `artifact_store` to an empty `directory`. Safe while the service is running."""
    if directory.exists() and any(directory.iterdir()):
        raise InvalidInput(f"{directory} is not empty. Choose a new directory.")
    partial_path = make_private_directory(directory) / "unfinished.sqlite"
    partial_path.touch(0o600)  # An existing `directory` may be readable by other users.
    with _open_sqlite_store(partial_path) as store:
        _copy_rows_and_files(artifact_store, ArtifactStore(store, DataDirectories(directory)))
    partial_path.rename(directory / _STORE_FILE)


def restore_backup(directory: Path, artifact_store: ArtifactStore, snapshot: Path) -> None:
    """Restore the backup in `directory` into `artifact_store`, migrating an earlier release's.

    Raise `InvalidInput` if `artifact_store` holds more than it has imported from `snapshot`.
    """
    if not (directory / _STORE_FILE).is_file() or not (directory / _STORE_FILE).stat().st_size:
        raise InvalidInput(f"{directory} has no {_STORE_FILE}, so it is not a complete backup.")

    def check_is_new(session: Session) -> None:
        for name in ("jobs", "storage", "measurements", "selectors"):
            acquire_lock(session, name)
        if own_data := _find_own_data(session, snapshot):
            raise InvalidInput(
                f"This deployment has {own_data} of its own, which restoring would replace. "
                "Restore into a new database or a new CURVECAST_HOME."
            )

    target = replace(artifact_store, store=artifact_store.store.add_guard(check_is_new))
    with create_scratch_directory(artifact_store.directories.scratch, "stage") as scratch:
        # Migrating a copy leaves the backup unchanged.
        path = Path(shutil.copyfile(directory / _STORE_FILE, scratch / _STORE_FILE))
        with ExitStack() as stack:
            try:
                store = stack.enter_context(_open_sqlite_store(path))
            except (DatabaseError, CommandError) as error:
                raise InvalidInput(
                    f"{directory / _STORE_FILE} is damaged, or was written by a later release: "
                    f"{getattr(error, 'orig', error)}."
                ) from None
            _copy_rows_and_files(ArtifactStore(store, DataDirectories(directory)), target)


def _find_own_data(session: Session, snapshot: Path) -> str | None:
    """Return the name of some data in the store that was not imported from `snapshot`."""
    for model in (StoredDataset, StoredModel, Job, ApiKey, SearchResult, Predictions):
        if session.scalar(select(func.count()).select_from(model)):
            return model.__tablename__.replace("_", " ")
    if session.scalar(select(SelectorVersion.version).filter_by(snapshot_digest=None)):
        return "selectors"
    return "measurements" if has_measurements_beyond(session, snapshot) else None


@contextmanager
def _open_sqlite_store(file: Path) -> Iterator[Store]:
    store = Store.connect(f"sqlite:///{file}")
    try:
        upgrade_schema(store)
        yield store
    finally:
        store.engine.dispose()


def _copy_rows_and_files(source: ArtifactStore, target: ArtifactStore) -> None:
    with source.store.read_consistent() as source_session, target.store.write() as target_session:
        _copy_rows(source_session, target_session)
        for model in (StoredDataset, StoredModel):
            for row in source_session.scalars(select(model)):
                shutil.copyfile(source.get_path(row), target.get_path(row))  # type: ignore[arg-type]


def _copy_rows(source_session: Session, target_session: Session) -> None:
    for table in reversed(Base.metadata.sorted_tables):
        target_session.execute(delete(table))
    for table in Base.metadata.sorted_tables:
        # A campaign must be inserted before the members that reference it.
        order = [Job.campaign_id.is_not(None)] if table is Job.__table__ else []
        query = select(table).order_by(*order).execution_options(yield_per=_BATCH_ROWS)
        for batch in source_session.execute(query).mappings().partitions():
            target_session.execute(insert(table), list(map(dict, batch)))
