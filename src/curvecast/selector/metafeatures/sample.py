"""Subsample the rows, columns and classes for the statistics, to bound their cost."""

import numpy as np

from curvecast.core.arrays import Array, Float32Array, FloatArray, Int32Array, IntArray
from curvecast.tabular.dataset import Dataset

MAX_CELLS = 1_000_000
MAX_COLUMNS_PER_KIND = 128
MAX_CLASSES = 26


def subsample_evenly(values: Array, limit: int) -> Array:
    """Return at most `limit` evenly spaced entries of `values`, along its first axis."""
    return values if len(values) <= limit else values[np.arange(limit) * len(values) // limit]


def select_top_classes(labels: Int32Array) -> IntArray:
    """Return the sorted codes of the `MAX_CLASSES` most frequent classes in `labels`."""
    counts = np.bincount(labels)
    return np.sort(np.argsort(-counts, kind="stable")[: min(MAX_CLASSES, np.count_nonzero(counts))])


def take_prefixes(train: Dataset, validation: Dataset, n_rows: int) -> list[Dataset]:
    """Return the same leading fraction of both parts, with about `n_rows` in total at most."""
    fraction = min(1.0, n_rows / (train.n_rows + validation.n_rows))
    return [part.take(slice(int(np.ceil(fraction * part.n_rows)))) for part in (train, validation)]


def build_sample(train: Dataset, validation: Dataset) -> Dataset:
    """Concatenate `train` and `validation`, within `MAX_CELLS` and `MAX_COLUMNS_PER_KIND`."""
    kinds = np.flatnonzero(train.levels == 0), np.flatnonzero(train.levels > 0)
    columns = np.concatenate([subsample_evenly(kind, MAX_COLUMNS_PER_KIND) for kind in kinds])
    parts = take_prefixes(train, validation, MAX_CELLS // len(columns))
    features = np.concatenate([part.features.take(columns, axis=1) for part in parts])
    labels = np.concatenate([part.labels for part in parts])
    return Dataset(features, train.levels[columns], labels, train.n_classes)


def group_by_class(sample: Dataset) -> list[FloatArray]:
    """Return the numeric columns of `sample`, (n_columns, n_rows), for each frequent class."""
    numeric = sample.features.compress(sample.levels == 0, axis=1)
    return [
        numeric[sample.labels == label].T.astype(np.float64, order="C")
        for label in select_top_classes(sample.labels)
    ]


def centre_columns(columns: FloatArray) -> tuple[FloatArray, FloatArray, IntArray]:
    """Return the deviations (0 for NaN), means and counts of `columns`, (n_columns, n_rows)."""
    missing = np.isnan(columns)
    counts = columns.shape[1] - missing.sum(axis=1)
    deviations = np.where(missing, 0.0, columns)
    means = deviations.sum(axis=1) / np.maximum(counts, 1)
    deviations -= means[:, None]
    deviations[missing] = 0.0
    return deviations, means, counts


def encode_levels(column: Float32Array, n_levels: int) -> IntArray:
    """Encode a nominal `column` as 1..`n_levels`, merging rare levels into the last. NaN is 0."""
    return np.fmax(np.minimum(column + 1, n_levels), 0).astype(np.intp)
