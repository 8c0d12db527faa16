"""Unsaved rows with placeholder values."""

from curvecast.metastore.models import StoredDataset


def make_dataset(**fields):
    defaults = {"name": "table", "family": "table", "file": "table.csv", "size_bytes": 1}
    return StoredDataset(**defaults | fields, read_options={}, description={})
