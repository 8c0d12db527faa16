"""Entropies of the columns and their mutual information with the class, in bits."""

from collections.abc import Iterator

import numpy as np

from curvecast.core.arrays import Array, Float32Array, IntArray
from curvecast.selector.metafeatures.sample import encode_levels
from curvecast.selector.metafeatures.summaries import (
    Measures,
    safe_divide,
    summarise,
    summarise_with_histogram,
)
from curvecast.tabular.dataset import Dataset

NUMERIC_BINS = 10
MIN_INFORMATION = 1e-12
"""Mutual information below this is rounding error."""


def compute_entropy(counts: Array) -> float:
    """Return the entropy, in bits, of the distribution proportional to `counts`."""
    probabilities = counts[counts > 0] / counts.sum()
    return probabilities @ np.log2(1 / probabilities)


def compute_information_measures(sample: Dataset) -> Measures:
    """Discretise numeric columns of `sample` at their deciles. Missing is an additional level."""
    class_entropy = compute_entropy(np.bincount(sample.labels))
    marginal, joint, normalised = np.empty((3, sample.n_columns))
    for column, codes in enumerate(_iter_discrete_columns(sample)):
        pairs = _count_codes(codes * sample.n_classes + sample.labels)
        counts = _count_codes(codes)
        marginal[column], joint[column] = compute_entropy(counts), compute_entropy(pairs)
        normalised[column] = safe_divide(marginal[column], np.log2(np.count_nonzero(counts)))
    mutual = marginal + class_entropy - joint
    mutual[mutual < MIN_INFORMATION] = 0
    return (
        summarise_with_histogram("attribute_entropy", marginal)
        | summarise_with_histogram("joint_entropy", joint)
        | summarise_with_histogram("mutual_information", mutual)
        | summarise("normalised_entropy", normalised)
        | summarise("conditional_entropy", class_entropy - mutual)
        | {"equivalent_attributes": safe_divide(class_entropy, mutual.mean())}
        | {"noise_to_signal": safe_divide(marginal.mean() - mutual.mean(), mutual.mean())}
    )


def _count_codes(codes: IntArray) -> IntArray:
    """Count each code. Sort instead of using `bincount` if the range far exceeds the row count."""
    if codes.max() < 4 * len(codes):
        return np.bincount(codes)
    return np.unique(codes, return_counts=True)[1]


def _iter_discrete_columns(sample: Dataset) -> Iterator[IntArray]:
    columns = np.ascontiguousarray(sample.features.T)
    for column, n_levels in zip(columns, sample.levels, strict=True):
        yield encode_levels(column, n_levels) if n_levels else _encode_deciles(column)


def _encode_deciles(column: Float32Array) -> IntArray:
    n_observed = np.count_nonzero(~np.isnan(column))
    edges = np.sort(column)[np.arange(NUMERIC_BINS) * n_observed // NUMERIC_BINS]
    # The first edge is the minimum, so only NaN gets 0. A minimum that fills the first decile gets
    # a separate code. Otherwise a column that is mostly zeros would have a single bin.
    codes = (column >= edges[:, None]).sum(axis=0, dtype=np.uint8)
    if edges[0] == edges[1]:
        codes += column > edges[0]
    return codes.astype(np.intp)
