"""Snapshots: a directory with one Parquet file per measurement table, and a selector."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from sqlalchemy import JSON, Table, insert, select
from sqlalchemy.exc import DataError, IntegrityError
from sqlalchemy.orm import Session

from curvecast.core.errors import InvalidInput
from curvecast.core.files import write_output_file
from curvecast.core.settings import SELECTOR_FILE
from curvecast.metastore.base import Base
from curvecast.metastore.models import SelectorVersion
from curvecast.metastore.selectors import add_selector, get_active_selector
from curvecast.metastore.store import acquire_lock

SUMMARY_FILE = "selector.json"

# Parent tables come first. An import skips the rows that match a stored row in these columns. For
# points the key identifies the whole curve, so that two measurements are never mixed.
_KEY_COLUMNS = {
    "measured_tables": ("id",),
    "meta_features": ("table_id", "seed", "version"),
    "candidates": ("id",),
    "hosts": ("id",),
    "runs": ("id",),
    "curve_points": ("run_id",),
    "timings": ("id",),
    "timing_points": ("timing_id",),
    "pilot_results": ("table_id", "seed", "version", "divisor"),
    "races": ("id",),
}
# A snapshot from release 0.1.0 has no file for these.
_OPTIONAL_TABLES = ("pilot_results", "races")
# These columns tell measurements apart: a repeated run has the same ids, but another duration.
_MEASUREMENT_COLUMNS = {
    "meta_features": _KEY_COLUMNS["meta_features"],
    "runs": ("id",),
    "timings": ("id", "seconds"),
    "pilot_results": _KEY_COLUMNS["pilot_results"],
    "races": ("id",),
}
_FILE_NAMES = (*(f"{name}.parquet" for name in _KEY_COLUMNS), SELECTOR_FILE, SUMMARY_FILE)


def has_measurements_beyond(session: Session, directory: Path) -> bool:
    """Return whether the store has a measurement that the snapshot in `directory` lacks."""
    return any(
        _select_keys(session, name, columns) - _read_keys(directory, name, columns)
        for name, columns in _MEASUREMENT_COLUMNS.items()
    )


def check_snapshot_directory(session: Session, directory: Path) -> None:
    """Raise `InvalidInput` if an export would replace other than a snapshot of this store."""
    if not (existing := [name for name in _FILE_NAMES if (directory / name).exists()]):
        return
    with suppress(FileNotFoundError, KeyError, pa.ArrowException):
        archive = (directory / SELECTOR_FILE).read_bytes()
        has_selector = session.scalar(select(SelectorVersion.version).filter_by(archive=archive))
        if has_selector and all(
            _read_keys(directory, name, columns) <= _select_keys(session, name, columns)
            for name, columns in _KEY_COLUMNS.items()
        ):
            return
    raise InvalidInput(
        f"{directory / existing[0]} exists, and is not part of an earlier snapshot of this store. "
        "Choose a new directory."
    )


def export_snapshot(session: Session, directory: Path, zstd_level: int = 9) -> None:
    """Write the measurements and the active selector to `directory`."""
    selector = get_active_selector(session)
    assert selector is not None
    directory.mkdir(parents=True, exist_ok=True)
    for name in _KEY_COLUMNS:
        table = Base.metadata.tables[name]
        rows = session.execute(select(table).order_by(*table.primary_key)).mappings()
        encoded_rows = [_encode_json_columns(table, dict(row)) for row in rows]
        arrow_table = pa.Table.from_pylist(encoded_rows)
        with write_output_file(directory / f"{name}.parquet") as path:
            pq.write_table(arrow_table, path, compression="zstd", compression_level=zstd_level)
    (directory / SELECTOR_FILE).write_bytes(selector.archive)
    (directory / SUMMARY_FILE).write_text(json.dumps(selector.summary, indent=2) + "\n")


def import_snapshot(session: Session, directory: Path) -> None:
    """Import the measurements and the selector in `directory`, unless already imported.

    The selector becomes active, unless the active one was trained in this deployment.
    """
    archive = (directory / SELECTOR_FILE).read_bytes()
    digest = hashlib.sha256(archive).hexdigest()
    acquire_lock(session, "measurements")
    if session.scalar(select(SelectorVersion.version).filter_by(snapshot_digest=digest)):
        return
    import_measurements(session, directory)
    active_selector = get_active_selector(session)
    snapshot_selector = SelectorVersion(
        active=active_selector is None or active_selector.snapshot_digest is not None,
        snapshot_digest=digest,
        summary=json.loads((directory / SUMMARY_FILE).read_text()),
        archive=archive,
    )
    add_selector(session, snapshot_selector)


def import_measurements(session: Session, directory: Path) -> dict[str, int]:
    """Insert the rows in `directory` that the store lacks, and return their count per table."""
    acquire_lock(session, "measurements")
    try:
        return {name: _import_table(session, name, directory) for name in _KEY_COLUMNS}
    except (FileNotFoundError, KeyError, pa.ArrowException, DataError, IntegrityError) as error:
        raise InvalidInput(
            f"{directory} is not a complete snapshot of this release ({type(error).__name__}), so "
            "nothing was imported. Create one with `curvecast snapshot`."
        ) from None


def _import_table(session: Session, table_name: str, directory: Path) -> int:
    table, key_columns = Base.metadata.tables[table_name], _KEY_COLUMNS[table_name]
    stored_keys = _select_keys(session, table_name, key_columns)
    rows = [
        row
        for row in _read_table(directory, table_name).to_pylist()
        if tuple(row[name] for name in key_columns) not in stored_keys
    ]
    if rows:
        session.execute(insert(table), rows)
    return len(rows)


def _select_keys(session: Session, table_name: str, columns: Sequence[str]) -> set[object]:
    table = Base.metadata.tables[table_name]
    return set(map(tuple, session.execute(select(*(table.c[name] for name in columns)).distinct())))


def _read_keys(directory: Path, table_name: str, columns: Sequence[str]) -> set[object]:
    if not (rows := _read_table(directory, table_name, list(columns))):
        return set()
    return set(zip(*(rows[name].to_pylist() for name in columns), strict=True))


def _read_table(directory: Path, table_name: str, columns: list[str] | None = None) -> pa.Table:
    path = directory / f"{table_name}.parquet"
    if table_name in _OPTIONAL_TABLES and not path.exists():
        return pa.table({})
    return pq.ParquetFile(path).read(columns)


def _encode_json_columns(table: Table, row: dict[str, Any]) -> dict[str, Any]:
    json_columns = (column.name for column in table.columns if isinstance(column.type, JSON))
    return row | {name: json.dumps(row[name], separators=(",", ":")) for name in json_columns}
