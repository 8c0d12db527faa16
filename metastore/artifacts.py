"""Stored datasets and models. Each is a row in SQL and a file in the data directory."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO
from uuid import UUID, uuid4

from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from curvecast.core.errors import TooLarge
from curvecast.core.files import DataDirectories
from curvecast.core.scratch import create_scratch_directory, iter_orphaned_directories
from curvecast.metastore.base import Document
from curvecast.metastore.jobs import IS_OPEN, release_dataset
from curvecast.metastore.models import Job, Predictions, StoredDataset, StoredModel
from curvecast.metastore.queries import get_row
from curvecast.metastore.store import Store, acquire_lock

_SUFFIX_PATTERN = re.compile(r"(\.[a-z0-9]{1,10}){1,2}\Z")
_INCOMING_PREFIX = "incoming"


@dataclass(frozen=True)
class ArtifactStore:
    """Keeps the rows in `store` consistent with their files in `directories`."""

    store: Store
    directories: DataDirectories

    @contextmanager
    def create_temporary_path(self, name: str) -> Iterator[Path]:
        """Yield a temporary path with the suffixes of `name`. Its file is deleted unless added."""
        # The suffixes hint at the format. No other part of `name` is used in a path.
        suffixes = _SUFFIX_PATTERN.search(name.lower())
        with create_scratch_directory(self.directories.scratch, _INCOMING_PREFIX) as directory:
            yield directory / (uuid4().hex + (suffixes[0] if suffixes else ""))

    @contextmanager
    def receive_upload(self, stream: BinaryIO, name: str) -> Iterator[Path]:
        """Copy `stream` to a temporary file with the suffixes of `name`, and yield its path."""
        with self.create_temporary_path(name) as path:
            with path.open("wb") as file:
                shutil.copyfileobj(stream, file, 1 << 20)
            yield path

    def add_artifact[Row: (StoredDataset, StoredModel)](
        self, path: Path, row: Row, quota_bytes: int | None = None
    ) -> Row:
        """Store the temporary file `path` and its `row` atomically, and return `row`.

        Raise `TooLarge` if the owner's files would exceed `quota_bytes`.
        """
        row.file, row.size_bytes = path.name, path.stat().st_size
        # After a crash before the commit, this marker identifies the file that may have no row.
        path.with_name(f"{path.name}.moving").touch()
        stored_path = shutil.move(path, self.get_path(row))
        try:
            with self.store.write() as session:
                acquire_lock(session, "storage")
                check_storage_quota(session, row.owner, row.size_bytes, quota_bytes)
                session.add(row)
        except Exception:
            self._remove_file_if_orphaned(
                Path(stored_path).name
            )  # A commit can succeed and still raise.
            raise
        return row

    def get_artifact[Row: (StoredDataset, StoredModel)](
        self, model: type[Row], row_id: UUID, owner: str | None = None
    ) -> Row:
        """Return the `model` row `row_id`. Raise `NotFound` if `owner` has no such row."""
        with self.store.read() as session:
            return get_row(session, model, row_id, owner)

    def list_shared_dataset_ids(self) -> list[UUID]:
        """Return the ids of the datasets that are not private, oldest first."""
        with self.store.read() as session:
            query = select(StoredDataset.id).where(~StoredDataset.private)
            return list(session.scalars(query.order_by(StoredDataset.created_at)))

    def get_path(self, row: StoredDataset | StoredModel) -> Path:
        """Return the path of the file of `row`."""
        return self._get_directory(type(row)) / row.file

    def update_dataset_description(
        self, dataset_id: UUID, options: Document, description: Document
    ) -> StoredDataset:
        """Replace the read `options` and the `description` of a dataset."""
        with self.store.write() as session:
            dataset = release_dataset(session, dataset_id)
            dataset.read_options, dataset.description = options, description
        return dataset

    def refresh_dataset_description(self, dataset: StoredDataset, description: Document) -> None:
        """Replace the `description` of `dataset`, unless it was deleted or its options changed."""
        with self.store.write() as session:
            stored = session.get(StoredDataset, dataset.id, with_for_update=True)
            if stored and stored.read_options == dataset.read_options:
                stored.description = description

    def delete_model(self, model_id: UUID, owner: str) -> None:
        with self.store.write() as session:
            self._delete_artifact(
                session, get_row(session, StoredModel, model_id, owner, for_update=True)
            )

    def delete_dataset(self, dataset_id: UUID, owner: str, keep_models: bool) -> None:
        """Delete a dataset and whatever could reveal its rows.

        That is its predictions, its jobs' details and, unless `keep_models`, its models.
        """
        with self.store.write() as session:
            dataset = release_dataset(session, dataset_id, owner)
            for job in session.scalars(select(Job).filter_by(dataset_id=dataset_id)).all():
                session.execute(delete(Predictions).where(Predictions.run_id.in_(job.run_ids)))
                job.spec, job.result = {}, None
                job.error = job.error and "The cause was deleted with the dataset."
            models = session.scalars(select(StoredModel).filter_by(dataset_id=dataset_id)).all()
            for model in () if keep_models else models:
                self._delete_artifact(session, model)
            self._delete_artifact(session, dataset)
        self.store.truncate_write_ahead_log()

    def remove_orphaned_files(self) -> None:
        """Remove the temporary files of killed processes and the checkpoints of ended jobs."""
        for directory in iter_orphaned_directories(self.directories.scratch, _INCOMING_PREFIX):
            for marker in directory.glob("*.moving"):
                self._remove_file_if_orphaned(marker.stem)
        # The iterator removes each directory after it yields it.
        list(iter_orphaned_directories(self.directories.scratch, "stage"))
        for directory in self.directories.checkpoints.glob("[0-9a-f]" * 32):
            with self.store.read() as session:
                open_job_id = session.scalar(
                    select(Job.id).where(Job.id == UUID(directory.name), IS_OPEN)
                )
            if not open_job_id:
                shutil.rmtree(directory, ignore_errors=True)

    def _delete_artifact(self, session: Session, row: StoredDataset | StoredModel) -> None:
        session.delete(row)
        session.flush()
        # Before the commit: a row without its file can be deleted again, but not the reverse.
        self.get_path(row).unlink(missing_ok=True)

    def _get_directory(self, model: type[StoredDataset | StoredModel]) -> Path:
        return self.directories.datasets if model is StoredDataset else self.directories.models

    def _remove_file_if_orphaned(self, file: str) -> None:
        with self.store.read() as session:
            for model in (StoredDataset, StoredModel):
                if not session.scalar(select(func.count()).select_from(model).filter_by(file=file)):
                    (self._get_directory(model) / file).unlink(missing_ok=True)


def check_storage_quota(
    session: Session, owner: str, additional_bytes: int, quota_bytes: int | None
) -> None:
    """Raise `TooLarge` if storing `additional_bytes` would put `owner` over `quota_bytes`."""
    if quota_bytes is None:
        return
    used_bytes = sum(
        session.scalar(select(func.sum(model.size_bytes)).where(model.owner == owner)) or 0
        for model in (StoredDataset, StoredModel)
    )
    if used_bytes + additional_bytes > quota_bytes:
        raise TooLarge(
            f"Storing {additional_bytes:,} more bytes exceeds the `stored_bytes` quota of "
            f"{quota_bytes:,} bytes ({used_bytes:,} in use). Delete datasets or models."
        )
