"""Detection of target leakage."""

import numpy as np

from curvecast.core.arrays import Int32Array, IntArray
from curvecast.tabular.options import ORDERED_KINDS
from curvecast.tabular.table import Table

_SAMPLE_ROWS = 1_000
_MAX_ERROR_RATIO = 0.05
"""Relative to the errors of a column that is independent of the target."""
_MIN_CHANCE_ERRORS = 15


def find_leaks(table: Table) -> list[str]:
    """Return the columns of `table` by which, once sorted, adjacent labels rarely differ."""
    rows = _sample_balanced_rows(table.labels, table.n_classes)
    coded = table.cells.coded
    names = [column.name for column in table.used_columns if column.name not in coded] + [*coded]
    values = np.vstack([table.cells.numbers[rows].T, *(c.codes[rows] for c in coded.values())])
    values = np.nan_to_num(values, nan=np.inf)
    order = np.argsort(values, axis=1)
    labels = table.labels[rows]
    label_changes = np.diff(labels[order], axis=1) != 0
    priors = np.bincount(labels) / len(labels)
    chance_errors = (1 - priors @ priors) * len(labels)

    # In an ordered column that leaks, each class is one run. For unordered levels only ties count.
    max_errors = _MAX_ERROR_RATIO * chance_errors
    leaks_by_order = label_changes.sum(axis=1) - (len(priors) - 1) <= max_errors
    ordered_names = {column.name for column in table.columns if column.kind in ORDERED_KINDS}
    leaks_by_order &= np.array([name in ordered_names for name in names])
    sorted_values = np.take_along_axis(values, order, axis=1)
    tied = sorted_values[:, 1:] == sorted_values[:, :-1]
    tie_rate = tied.mean(axis=1)
    leaks_by_level = (label_changes & tied).sum(axis=1) <= max_errors * tie_rate
    leaks_by_level &= tie_rate > 0.5
    leaks = (leaks_by_order | leaks_by_level) & (chance_errors >= _MIN_CHANCE_ERRORS)
    return [name for name, leak in zip(names, leaks, strict=True) if leak]


def _sample_balanced_rows(labels: Int32Array, n_classes: int) -> IntArray:
    """Return shuffled row indices, with frequent classes downsampled so that rare ones count."""
    rng = np.random.default_rng(0)
    probabilities = max(_SAMPLE_ROWS / n_classes, 10) / np.bincount(labels)
    return rng.permutation(np.flatnonzero(rng.random(len(labels)) < probabilities[labels]))
