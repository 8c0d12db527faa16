"""The small, dense dataset on which every probe and landmarker is fitted and scored."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from math import ceil

import numpy as np
from numpy.typing import ArrayLike

from curvecast.core.arrays import Array, BoolArray, FloatArray, Int32Array, IntArray, UInt8Array
from curvecast.selector.metafeatures.grower import N_BINS
from curvecast.selector.metafeatures.sample import (
    centre_columns,
    select_top_classes,
    subsample_evenly,
)
from curvecast.tabular.dataset import Dataset, concatenate_datasets
from curvecast.tabular.row_statistics import compute_between_class_fractions, get_row_weights

TRAIN_ROWS = 600
LARGE_TRAIN_ROWS = 4 * TRAIN_ROWS
HOLDOUT_ROWS = 2_000
MAX_SCREENED = 10_000
"""The limit on numeric columns, and separately on indicators, that are screened as inputs."""
MAX_TRAIN_CELLS = TRAIN_ROWS * MAX_SCREENED
MAX_INPUTS = 128
MAX_LEVELS = 64
MAX_Z_SCORE = 6.0
# The holdout is rotated until this many rows are scored, or this many cells are processed.
_MIN_SCORED_ROWS, _MAX_ROTATED_CELLS = 1_500, 2_000_000
_N_ROTATIONS = 3
# An input is a (column, level) pair. The level is a nominal code to indicate, or one of these.
_MISSING, _RAW_VALUE = -1, -2


@dataclass(frozen=True)
class ProbeDataset:
    """The first `n_train` rows are for training, the rest the holdout. Rows are the last axis."""

    inputs: FloatArray
    """(n_inputs, n_rows). Centred. Numeric inputs have unit variance, and indicators unit range."""
    bins: UInt8Array
    """(n_inputs, n_rows): bin indices below `N_BINS`, monotonic in the values."""
    labels: Int32Array
    weights: FloatArray
    """Positive, with mean 1 in each of the two parts."""
    n_classes: int
    n_train: int
    targets: Array | None = None
    """In regression, the z-scores of the target. `labels` are then its quantile bins."""

    @property
    def train(self) -> slice:
        return slice(self.n_train)

    @property
    def holdout(self) -> slice:
        return slice(self.n_train, None)

    @property
    def one_hot(self) -> FloatArray:
        """The (n_classes, n_train) indicators of the training labels."""
        return (self.labels[self.train] == np.arange(self.n_classes)[:, None]).astype(np.float64)

    @property
    def train_weights(self) -> FloatArray:
        return self.weights[self.train]

    @property
    def prior(self) -> FloatArray:
        """The (n_classes, 1) class frequencies, smoothed so that none is zero."""
        mass = np.bincount(self.labels[self.train], self.train_weights, self.n_classes) + 0.5
        return (mass / mass.sum())[:, None]

    def truncate_train(self, n_train: int) -> ProbeDataset:
        """Return the dataset with the same holdout and at most `n_train` training rows."""
        if n_train >= self.n_train:
            return self
        rows = np.concatenate([np.arange(n_train), np.arange(self.n_train, len(self.labels))])
        return replace(
            self,
            inputs=self.inputs.take(rows, axis=1),
            bins=self.bins.take(rows, axis=1),
            labels=self.labels[rows],
            targets=None if self.targets is None else self.targets[rows],
            weights=np.r_[_normalise_weights(self.weights[:n_train]), self.weights[self.holdout]],
            n_train=n_train,
        )


def build_probe_datasets(train: Dataset, validation: Dataset, rotate: bool) -> list[ProbeDataset]:
    """Return the dataset for the given split and, if `rotate`, those for its rotations."""
    rotations = _iter_rotations(train, validation) if rotate else ()
    return [build_probe_dataset(*parts) for parts in ((train, validation), *rotations)]


def build_probe_dataset(train: Dataset, validation: Dataset) -> ProbeDataset:
    """Encode both parts. The classes and the inputs are selected using only `train`."""
    classes = select_top_classes(train.labels[get_row_weights(train) > 0])
    n_train = np.clip(MAX_TRAIN_CELLS // train.n_columns, TRAIN_ROWS, LARGE_TRAIN_ROWS)
    train = train.take(_find_rows(train, classes)[:n_train])
    holdout = _sample_holdout(validation, classes)
    labels = np.searchsorted(classes, np.concatenate([train.labels, holdout.labels]))
    columns, levels = _list_inputs(train)
    if len(columns) > MAX_INPUTS:
        best = _screen_inputs(train, columns, levels)
        columns, levels = columns[best], levels[best]
    values = np.hstack([_encode_inputs(part, columns, levels) for part in (train, holdout)])
    return ProbeDataset(
        inputs=_standardise_inputs(values, train.n_rows, is_numeric=levels == _RAW_VALUE),
        bins=_bin_inputs(values, train.n_rows),
        labels=labels.astype(np.int32),
        weights=np.concatenate([_normalise_weights(get_row_weights(p)) for p in (train, holdout)]),
        n_classes=len(classes),
        n_train=train.n_rows,
        targets=None if train.values is None else np.append(train.targets, holdout.targets),
    )


def _iter_rotations(train: Dataset, validation: Dataset) -> Iterator[tuple[Dataset, Dataset]]:
    """Swap each third of `train` in turn with `validation`, if that has too few rows to score."""
    n_rows = validation.n_rows + train.n_rows
    n_needed = ceil(_MIN_SCORED_ROWS / max(validation.n_rows, 1)) - 1
    n_rotations = min(n_needed, _MAX_ROTATED_CELLS // (n_rows * train.n_columns), train.n_rows - 1)
    if n_rotations <= 0:
        return
    rows = concatenate_datasets([validation, train])
    edges = validation.n_rows + np.arange(_N_ROTATIONS + 1) * train.n_rows // _N_ROTATIONS
    for start, stop in pairwise(edges[: n_rotations + 1]):
        yield rows.take(np.r_[:start, stop:n_rows]), rows.take(slice(start, stop))


def _normalise_weights(weights: FloatArray) -> FloatArray:
    return weights / weights.sum() * len(weights)


def _find_rows(rows: Dataset, classes: ArrayLike) -> IntArray:
    return np.flatnonzero(np.isin(rows.labels, classes) & (get_row_weights(rows) > 0))


def _sample_holdout(validation: Dataset, classes: IntArray) -> Dataset:
    """Take the first rows of each of `classes`, reweighted to the class's total weight.

    Rare classes dominate the variance of a score, so they get as many rows as frequent ones.
    """
    by_class = [_find_rows(validation, label) for label in classes]
    quotas = np.arange(1, HOLDOUT_ROWS + 1)
    totals = np.minimum(quotas[:, None], [len(rows) for rows in by_class]).sum(axis=1)
    quota = quotas[totals <= HOLDOUT_ROWS][-1]
    weights = get_row_weights(validation).copy()
    for rows in by_class:
        if len(rows) > quota:
            weights[rows] *= weights[rows].sum() / weights[rows[:quota]].sum()
    selected = np.concatenate([rows[:quota] for rows in by_class])
    return replace(validation, weights=weights).take(selected)


def _list_inputs(train: Dataset) -> tuple[IntArray, IntArray]:
    """Return the column and level of each input that varies on `train`; at least one."""
    features = train.features
    varies = np.fmin.reduce(features) < np.fmax.reduce(features)
    numeric = subsample_evenly(np.flatnonzero(varies & (train.levels == 0)), MAX_SCREENED)
    nominal = subsample_evenly(np.flatnonzero(varies & (train.levels > 0)), MAX_SCREENED)
    missing = np.isnan(features)
    incomplete = np.flatnonzero(missing.any(axis=0) & ~missing.all(axis=0))
    inputs = [(numeric, _RAW_VALUE), (subsample_evenly(incomplete, MAX_SCREENED), _MISSING)]
    codes = features.take(nominal, axis=1)
    for level in range(min(MAX_LEVELS, MAX_SCREENED // max(len(nominal), 1))):
        repeats = np.count_nonzero(codes == level, axis=0) > 1
        inputs.append((nominal[repeats & ((level == 0) | (train.levels[nominal] > 2))], level))
    columns = np.concatenate([selected for selected, _ in inputs])
    levels = np.concatenate([np.full(len(selected), level) for selected, level in inputs])
    return (columns, levels) if len(columns) else (np.array([0]), np.array([_MISSING]))


def _encode_inputs(rows: Dataset, columns: IntArray, levels: IntArray) -> FloatArray:
    values = rows.features.T[columns].astype(np.float64, order="C")
    indicators = levels != _RAW_VALUE
    raw, level = values[indicators], levels[indicators, None]
    values[indicators] = np.where(level == _MISSING, np.isnan(raw), raw == level)
    return values


def _screen_inputs(train: Dataset, columns: IntArray, levels: IntArray) -> IntArray:
    """Return the indices of the inputs with the largest fraction of between-class variance."""
    fractions = np.empty(len(columns))
    for start in range(0, len(columns), MAX_INPUTS):
        block = slice(start, start + MAX_INPUTS)
        deviations = centre_columns(_encode_inputs(train, columns[block], levels[block]))[0]
        fractions[block] = compute_between_class_fractions(deviations, train.labels)
    return np.sort(np.argsort(-fractions, kind="stable")[:MAX_INPUTS])


def _standardise_inputs(values: FloatArray, n_train: int, is_numeric: BoolArray) -> FloatArray:
    deviations, means, _ = centre_columns(values[:, :n_train])
    scales = np.where(is_numeric, deviations.std(axis=1), 1.0)
    z = ((values - means[:, None]) / scales[:, None]).clip(-MAX_Z_SCORE, MAX_Z_SCORE)
    return np.where(np.isnan(z), 0.0, z)


def _bin_inputs(values: FloatArray, n_train: int) -> UInt8Array:
    """Bin `values` at quantiles of the first `n_train` rows. NaN goes in the top bin."""
    ordered = np.sort(values[:, :n_train], axis=1)
    bins = np.empty(values.shape, dtype=np.uint8)
    for column, observed in enumerate(ordered):
        observed = observed[~np.isnan(observed)]
        if len(edges := np.unique(observed)) >= N_BINS:
            edges = np.unique(subsample_evenly(observed, N_BINS - 1))
        # The bin counts the edges below a value, and NaN is at or below none of them.
        bins[column] = len(edges) - (values[column] <= edges[:, None]).sum(axis=0, dtype=np.uint8)
    return bins
