"""The tables to measure: finding their files and families, and registering them in the store."""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from curvecast.core.errors import InvalidInput
from curvecast.metastore import measurements
from curvecast.metastore.models import MeasuredTable, MetaFeatures
from curvecast.metastore.store import Store
from curvecast.selector.metafeatures import META_FEATURES_VERSION
from curvecast.services.description import compute_split_meta_features
from curvecast.tabular.dataset import TEST_FRACTION, VALIDATION_FRACTION
from curvecast.tabular.options import ReadOptions
from curvecast.tabular.split import split_table
from curvecast.tabular.table import Table


@dataclass(frozen=True)
class TableSource:
    path: Path
    options: ReadOptions
    name: str
    family: str
    file_name: str
    """The name that the user gave it, which for an upload differs from `path`."""
    private: bool = False
    """If set, nothing about the table may enter the store."""


def register_table(table: Table, source: TableSource, store: Store, seed: int = 0) -> str:
    """Store `table` with the meta-features of the split for `seed`, and return its id."""
    table_id = table.fingerprint()
    with store.read() as session:
        if measurements.has_meta_features(session, table_id, seed, META_FEATURES_VERSION):
            return table_id
    split = split_table(table, seed, validation=VALIDATION_FRACTION, test=TEST_FRACTION)
    values = compute_split_meta_features(table, split, table.n_rows)
    record = MeasuredTable(
        id=table_id,
        name=source.name,
        family=source.family,
        rows=table.n_rows,
        columns=len(table.columns),
        classes=len(table.classes),
        task=table.task,
    )
    meta_features = MetaFeatures(
        table_id=table_id, seed=seed, version=META_FEATURES_VERSION, values=values
    )
    with store.write() as session:
        measurements.save_table(session, record, meta_features)
    return table_id


_INDEX_FILE = "index.csv"
_SUFFIXES = {"csv", "tsv", "parquet", "feather", "arrow", "xlsx", "arff", "libsvm", "svm", "gz"}


def find_tables(path: Path, options: ReadOptions) -> list[TableSource]:
    """Return the file `path`, or the tables in the directory `path` from the smallest up."""
    if path.is_file():
        return [make_table_source(path, options)]
    families = _read_families(path)
    files = [
        file
        for file in path.iterdir()
        if file.is_file()
        and file.suffix.lower()[1:] in _SUFFIXES
        and not file.name.startswith((".", "~$"))
        and not (families and file.name == _INDEX_FILE)
    ]
    if not files:
        raise InvalidInput(f"{path} contains no file that ends in {', '.join(sorted(_SUFFIXES))}.")
    files.sort(key=lambda file: (file.stat().st_size, file.name))
    return [_make_file_source(file, options, families) for file in files]


def make_table_source(table: Any, options: ReadOptions) -> TableSource:
    """`table` is a path or a data frame."""
    if isinstance(table, Path):
        return _make_file_source(table, options, _read_families(table.parent))
    return TableSource(table, options, "table", "table", "table.parquet")


def _make_file_source(path: Path, options: ReadOptions, families: dict[str, str]) -> TableSource:
    name = Path(path.name.removesuffix(".gz")).stem
    return TableSource(path, options, name, families.get(name) or name, str(path))


def _read_families(directory: Path) -> dict[str, str]:
    if not (directory / _INDEX_FILE).is_file():
        return {}
    with (directory / _INDEX_FILE).open(newline="", encoding="utf-8-sig", errors="replace") as file:
        rows = csv.DictReader(file)
        is_index = {"name", "family"} <= set(rows.fieldnames or ())
        return {row["name"]: row["family"] for row in rows} if is_index else {}
