"""Statistics of encoded rows that the learners, the models and the meta-features share."""

import numpy as np

from curvecast.core.arrays import FloatArray, Int32Array, IntArray
from curvecast.tabular.dataset import Dataset


def get_row_weights(rows: Dataset) -> FloatArray:
    """Return the weights of `rows`, or ones if it has none."""
    return np.ones(rows.n_rows) if rows.weights is None else rows.weights


def compute_between_class_fractions(deviations: FloatArray, labels: Int32Array) -> FloatArray:
    """Return the fraction of each column's variance that is between classes; 0 if it is constant.

    `deviations` is (n_columns, n_rows): the values minus their column's mean.
    """
    membership = (labels[:, None] == np.unique(labels)).astype(np.float64)
    between = ((deviations @ membership) ** 2 / membership.sum(axis=0)).sum(axis=1)
    return between / (np.vecdot(deviations, deviations) + 1e-300)


def rank_within_class(labels: Int32Array) -> IntArray:
    """Return, for each of `labels`, the number of earlier ones that equal it."""
    order, counts = np.argsort(labels, kind="stable"), np.bincount(labels)
    ranks = np.empty(len(labels), np.int64)
    ranks[order] = np.arange(len(labels)) - np.repeat(np.cumsum(counts) - counts, counts)
    return ranks


def compute_skewness(values: FloatArray) -> float:
    """Return the third moment of the z-scores of `values`; 0 if they are constant."""
    return float(np.mean(((values - values.mean()) / (values.std() or 1)) ** 3))


def encode_targets(rows: Dataset, classes: IntArray | None = None) -> FloatArray:
    """Return (n_rows, n_outputs): the z-scores or, for classes, the indicators of `classes`.

    By default those are all classes, or only the second of two.
    """
    if rows.values is not None:
        return rows.targets[:, None]
    classes = np.arange(int(rows.n_classes == 2), rows.n_classes) if classes is None else classes
    return (rows.labels[:, None] == classes).astype(np.float64)
