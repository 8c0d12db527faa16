"""A bounded row sample that has enough rows of each class, whatever the batch size."""

from dataclasses import replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from curvecast.core.arrays import IntArray
from curvecast.tabular.dataset import RARE_CLASS_ROWS, SAMPLE_ROWS
from curvecast.tabular.row_statistics import rank_within_class
from curvecast.tabular.table import Table

_MAX_SAMPLE_CELLS = 10_000_000
_MIN_SAMPLE_ROWS = 200
_MIN_CLASS_ROWS = 5
_MAX_KEY = 2**64 - 1


class RowSampler:
    """Bottom-k sampling: row i gets the i-th key of a seeded stream, and the lowest keys stay.

    `target` is the index of the class column, if any. Unless `is_bounded`, every row is retained.
    """

    def __init__(self, n_columns: int, target: int | None, is_bounded: bool) -> None:
        self._size = _get_sample_size(n_columns)
        self._target = target
        self._is_bounded = is_bounded
        self._generator = np.random.PCG64(0)
        self._batches: list[pl.DataFrame] = []
        self._keys: list[NDArray[np.uint64]] = []
        self._class_cutoffs: dict[str, int] = {}

    def add(self, batch: pl.DataFrame) -> None:
        """Offer the rows of `batch` to the sample."""
        if not self._is_bounded:
            self._batches.append(batch)
            return
        keys = self._generator.random_raw(batch.height)
        if self._class_cutoffs:
            cutoffs = self._get_labels(batch).replace_strict(
                self._class_cutoffs, default=_MAX_KEY, return_dtype=pl.UInt64
            )
            selected = np.flatnonzero(keys <= cutoffs.to_numpy())
            batch, keys = _copy_rows(batch, selected), keys[selected]
        self._batches.append(batch)
        self._keys.append(keys)
        if sum(map(len, self._keys)) > 1.5 * self._size:
            self._shrink()

    def collect_rows(self) -> pl.DataFrame:
        """Return the sampled rows, in file order."""
        if sum(map(len, self._keys)) > self._size:
            self._shrink()
        return pl.concat(self._batches) if self._batches else pl.DataFrame()

    def _get_labels(self, rows: pl.DataFrame) -> pl.Series:
        if self._target is None:
            return pl.repeat("", rows.height, eager=True)
        return rows.to_series(self._target)

    def _shrink(self) -> None:
        rows, keys = pl.concat(self._batches), np.concatenate(self._keys)
        keyed = pl.DataFrame({"label": self._get_labels(rows), "key": keys})
        cutoff = int(np.partition(keys, self._size - 1)[self._size - 1])
        # The quota only falls as classes appear, so no row that it needs was dropped earlier.
        quota = _get_class_quota(self._size, keyed["label"].n_unique())
        class_key = pl.col("key").sort().get(quota - 1, null_on_oob=True)
        class_cutoff = class_key.over("label").fill_null(_MAX_KEY).clip(cutoff)
        row_cutoffs = keyed.select(class_cutoff).to_series()
        self._class_cutoffs = dict(keyed.with_columns(key=row_cutoffs).unique().iter_rows())
        selected = np.flatnonzero(keys <= row_cutoffs.to_numpy())
        self._batches, self._keys = [_copy_rows(rows, selected)], [keys[selected]]


def sample_table(table: Table) -> Table:
    """Return a sample of a loaded `table` like that which `RowSampler` takes of a file."""
    if table.n_rows <= (size := _get_sample_size(len(table.columns) + 1)):
        return table
    order = np.random.default_rng(0).permutation(table.n_rows)
    is_rare = rank_within_class(table.labels[order]) < _get_class_quota(size, table.n_classes)
    sample = table.take(np.sort(order[is_rare | (np.arange(table.n_rows) < size)]))
    return replace(sample, class_counts=table.class_counts, total_rows=table.total_rows)


def reweight_sample(table: Table) -> Table:
    """Weight the rows of a sampled `table` so that each class has its frequency in the file."""
    if table.n_rows == table.file_rows:
        return table
    sample_counts = np.bincount(table.labels, minlength=table.n_classes)
    factors = (np.array(table.class_counts) / np.maximum(sample_counts, 1))[table.labels]
    weights = factors if table.weights is None else factors * table.weights
    return replace(table, weights=weights * table.n_rows / table.file_rows)


def _get_sample_size(n_columns: int) -> int:
    return min(SAMPLE_ROWS, max(_MAX_SAMPLE_CELLS // n_columns, _MIN_SAMPLE_ROWS))


def _get_class_quota(size: int, n_classes: int) -> int:
    return min(max(size // (8 * n_classes), _MIN_CLASS_ROWS), RARE_CLASS_ROWS)


def _copy_rows(rows: pl.DataFrame, selected: IntArray) -> pl.DataFrame:
    """Copy the `selected` rows. Polars strings are views, which would retain the whole batch."""
    return rows[selected].with_columns(pl.col(pl.String) + "")
