"""Generated tables for the tests of the meta-features."""

import numpy as np

from curvecast.selector.metafeatures.describe import describe_rows
from curvecast.tabular.dataset import Dataset


def make_dataset(features, labels, levels=None, weights=None, n_classes=None):
    features = np.ascontiguousarray(features, dtype=np.float32)
    levels = np.zeros(features.shape[1]) if levels is None else levels
    labels = np.asarray(labels, dtype=np.int32)
    n_classes = n_classes or int(labels.max()) + 1
    return Dataset(features, np.asarray(levels, dtype=np.int32), labels, n_classes, weights)


def split_rows(rows):
    """Return the first three quarters of `rows`, and the rest."""
    cut = max(1, rows.n_rows * 3 // 4)
    return rows.take(slice(cut)), rows.take(slice(cut, None))


def describe_dataset(rows):
    return describe_rows(*split_rows(rows), rows.n_rows)


def make_blobs(n_rows=800, n_columns=5, n_classes=3, seed=0):
    """Return correlated normal columns whose means depend on the class."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(n_classes, size=n_rows)
    mixing = np.eye(n_columns) + rng.normal(size=(n_columns, n_columns)) / 4
    centres = rng.normal(size=(n_classes, n_columns)) * 0.6
    return make_dataset(rng.normal(size=(n_rows, n_columns)) @ mixing + centres[labels], labels)
