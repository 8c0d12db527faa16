"""Filter methods for feature selection. Each returns (n_features,) scores; higher is better."""

import numpy as np

from curvecast.core.arrays import Array, Float32Array, FloatArray
from curvecast.tabular.dataset import Dataset

_MAX_COMPARED_ROWS = 2_000
_N_BINS = 8
_MAX_PAIR_FEATURES, _MAX_TRIPLE_FEATURES = 4_000, 512
_N_NEIGHBORS = 10


def score_chi_square(rows: Dataset) -> FloatArray:
    """Return the standardized chi-square statistic between each binned feature and the class."""
    codes = np.fmin(rows.features, _N_BINS - 1)
    quantile_bins = (_compute_ranks(rows) + 1) / 2 * _N_BINS
    bins = np.where(rows.levels > 0, codes, quantile_bins).astype(np.int64)
    cells = (np.arange(rows.n_columns) * _N_BINS + bins) * rows.n_classes + rows.labels[:, None]
    flat = np.bincount(cells.ravel(), minlength=rows.n_columns * _N_BINS * rows.n_classes)
    counts = flat.reshape(rows.n_columns, _N_BINS, rows.n_classes)
    expected = counts.sum(axis=2, keepdims=True) * counts.sum(axis=1, keepdims=True) / rows.n_rows
    chi_square = ((counts - expected) ** 2 / np.maximum(expected, 1e-9)).sum(axis=(1, 2))
    degrees_of_freedom = np.maximum(counts.any(axis=2).sum(axis=1) - 1, 1) * (rows.n_classes - 1)
    return (chi_square - degrees_of_freedom) / np.sqrt(2 * degrees_of_freedom)


def score_interactions(rows: Dataset) -> FloatArray:
    """Score each feature by how well its product with one or two others predicts the target.

    This detects interactions such as parity, in which no feature has a marginal effect.
    """
    rows = rows.take(slice(_MAX_COMPARED_ROWS))
    values = _standardize_columns(_compute_ranks(rows))[:, :_MAX_PAIR_FEATURES]
    is_majority = rows.labels == np.bincount(rows.labels).argmax()
    targets = is_majority if rows.values is None else rows.labels
    signed = values * _standardize_columns(targets[:, None])
    scores = np.zeros(rows.n_columns)
    scores[: values.shape[1]] = _get_max_off_diagonal(signed.T @ values)
    for first in range(rows.n_columns - 2 if rows.n_columns <= _MAX_TRIPLE_FEATURES else 0):
        later = slice(first + 1, None)
        best = _get_max_off_diagonal((signed[:, later] * values[:, [first]]).T @ values[:, later])
        scores[later] = np.maximum(scores[later], best)
        scores[first] = max(scores[first], best.max())
    return scores


def score_relief(rows: Dataset) -> FloatArray:
    """Run Relief with recursive elimination. A feature's score is the rounds that it survives."""
    rows = rows.take(slice(_MAX_COMPARED_ROWS))
    values = _standardize_columns(_compute_ranks(rows))
    is_same_class = rows.labels[:, None] == rows.labels
    k = min(_N_NEIGHBORS, rows.n_rows - 1)
    scores, active = np.zeros(rows.n_columns), np.arange(rows.n_columns)
    while len(active) > 1:
        features = values[:, active]
        distances = (features**2).sum(axis=1) - 2 * features @ features.T
        np.fill_diagonal(distances, np.inf)
        weights = np.zeros(len(active))
        for sign, is_eligible in ((1, ~is_same_class), (-1, is_same_class)):
            nearest = np.argpartition(np.where(is_eligible, distances, np.inf), k - 1)[:, :k]
            weights += sign * sum(np.abs(features - features[i]).sum(axis=0) for i in nearest.T)
        scores[active] += 1 + np.argsort(np.argsort(weights)) / len(active) / 1000
        active = active[np.argsort(-weights)[: len(active) * 2 // 3]]
    return scores


FILTERS = (score_chi_square, score_relief, score_interactions)


def _compute_ranks(rows: Dataset) -> Float32Array:
    """Return each column's midranks, scaled to lie from -1 to 1. A missing value gets 0."""
    sorted_features, is_present = np.sort(rows.features, axis=0), ~np.isnan(rows.features)
    doubled_ranks = [
        np.searchsorted(sorted_column, column) + np.searchsorted(sorted_column, column, "right")
        for sorted_column, column in zip(sorted_features.T, rows.features.T, strict=True)
    ]
    ranks = np.column_stack(doubled_ranks) / np.maximum(is_present.sum(axis=0), 1) - 1
    return np.where(is_present, ranks, 0).astype(np.float32)


def _standardize_columns(values: Array) -> Float32Array:
    numbers = values.astype(np.float32)
    return (numbers - numbers.mean(axis=0)) / np.maximum(numbers.std(axis=0), 1e-6)


def _get_max_off_diagonal(products: Float32Array) -> Float32Array:
    """Return each row's largest absolute off-diagonal entry. Overwrites the diagonal."""
    np.fill_diagonal(products, 0)
    return np.abs(products).max(axis=1)
