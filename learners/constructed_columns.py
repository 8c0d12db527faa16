"""Fit constructed columns, with the same result on any number of ranks."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Literal

import numpy as np

from curvecast.core.arrays import Float32Array, FloatArray, IntArray
from curvecast.core.threads import limit_threads
from curvecast.learners.communicator import SingleProcessCommunicator
from curvecast.learners.interactions import InteractionScreen
from curvecast.learners.kernels.sampling import draw_integers, make_key, normalize_weights
from curvecast.learners.protocol import Context
from curvecast.learners.shards import gather_sample
from curvecast.models.constructed_columns import ConstructedColumns, compute_keys
from curvecast.models.projection import SvdProjection, encode_fixed_point
from curvecast.tabular.dataset import Dataset
from curvecast.tabular.row_statistics import encode_targets, get_row_weights

Construction = Literal["statistics", "arithmetic", "projections"]

_SAMPLE_CELLS, _SAMPLE_ROWS = 2**18, (256, 4096)
_MAX_CROSSES, _MAX_FORMULAS, _N_PRINCIPAL_COMPONENTS = 12, 16, 4
_MAX_OUTPUTS, _MAX_SCREENED_OUTPUTS = 16, 4
_MAX_TABLE_SIZE, _N_BLOCKS, _PRIOR_ROWS = 2**16, 16, 4
# With fewer rows per column, a discriminant would overfit the rows that the learner then fits.
_MIN_DISCRIMINANT_ROWS_PER_COLUMN = 10
_FIXED_POINT_UNIT = 2**12


def construct_columns(
    train: Dataset, kinds: Collection[Construction], context: Context, max_one_hot: int = 0
) -> tuple[ConstructedColumns, Dataset]:
    """Return the columns of `kinds`, and `train` extended with them.

    With `statistics`, a column of 3 to `max_one_hot` levels gets indicators instead of them.
    """
    no_rows, comm = np.empty((0, 3), np.int64), context.comm
    columns = ConstructedColumns(train.levels, no_rows, np.empty(0, np.float32), no_rows)
    if not train.levels.any():
        kinds = set(kinds) - {"statistics"}
    if not kinds:
        return columns, train
    sample = gather_sample(train, np.clip(_SAMPLE_CELLS // train.n_columns, *_SAMPLE_ROWS), comm)
    if sample.weights is not None and sample.weights.any():
        sample = sample.take(np.flatnonzero(sample.weights))
    classes = _select_classes(sample)
    targets = encode_targets(sample, classes).T
    screen, lookups = InteractionScreen(sample, targets[:_MAX_SCREENED_OUTPUTS]), []
    if "arithmetic" in kinds:
        columns = replace(columns, formulas=comm.broadcast(screen.select_formulas(_MAX_FORMULAS)))
    if "projections" in kinds:
        columns = replace(columns, projection=comm.broadcast(_fit_directions(sample, targets)))
    if "statistics" in kinds:
        pairs = comm.broadcast(screen.select_crosses(max(_MAX_CROSSES // len(targets), 2)))
        pairs += [(j, j) for j in np.flatnonzero(train.levels > max(max_one_hot, 2)).tolist()]
        statistics = _TargetStatistics(train, classes, context)
        lookups = [lookup for pair in pairs for lookup in statistics.iter_lookups(*pair)]
        lookups += _iter_indicators(train, max_one_hot)
    if not lookups:
        return columns, columns.extend(train)
    crosses, tables, training_values = zip(*lookups, strict=True)
    columns = replace(
        columns, crosses=np.array(crosses), tables=np.concatenate(tables, dtype=np.float32)
    )
    extended = columns.extend(train)
    for index, values in enumerate(training_values, train.n_columns):
        extended.features[:, index] = values
    return columns, extended


_Lookup = tuple[IntArray, FloatArray, Float32Array]
"""A cross, its table, and the column's values on this rank's training rows."""


def _select_classes(sample: Dataset) -> IntArray:
    """Return the classes that get statistics: the second of two, or else the most frequent."""
    counts = np.bincount(sample.labels, minlength=sample.n_classes)
    return np.array([1]) if len(counts) == 2 else np.argsort(-counts, kind="stable")[:_MAX_OUTPUTS]


class _TargetStatistics:
    """The mean target by level, shrunk to the overall mean.

    A training row must not see its own target. So the rows are assigned to random blocks, and each
    gets the statistics of the blocks before its own.
    """

    def __init__(self, train: Dataset, classes: IntArray, context: Context) -> None:
        self._train, self._comm = train, context.comm
        self._blocks = np.empty(train.n_rows, np.int64)
        draw_integers(make_key(context.seed), train.rows_before, self._blocks)
        self._blocks %= _N_BLOCKS
        terms = np.vstack([np.ones(train.n_rows), encode_targets(train, classes).T])
        # Sums of integers are exact in float64, and so do not depend on their order.
        self._terms = np.rint(terms * normalize_weights(train, self._comm) * _FIXED_POINT_UNIT)
        self._comm.sum(totals := self._terms.sum(axis=1))
        self._means = totals[1:] / totals[0]

    def iter_lookups(self, first: int, second: int) -> Iterator[_Lookup]:
        """Yield a lookup for each output, by the levels of the columns `first` and `second`."""
        train = self._train
        n_keys = math.prod(int(train.levels[column]) + 1 for column in {first, second})
        max_size = _MAX_TABLE_SIZE if first == second else 4 * train.total_rows + 1
        cross = np.array([first, second, size := min(n_keys, max_size, _MAX_TABLE_SIZE)])
        cells = self._blocks * size + compute_keys(train.features, train.levels, cross[None])[:, 0]
        sums = (self._accumulate_blocks(cells, terms, size) for terms in self._terms)
        weights = next(sums) + (prior_weight := _PRIOR_ROWS * _FIXED_POINT_UNIT)
        for mean, totals in zip(self._means, sums, strict=True):
            statistics = (totals + prior_weight * mean) / weights
            yield cross, statistics[-size:].copy(), statistics[cells].astype(np.float32)

    def _accumulate_blocks(self, cells: IntArray, terms: FloatArray, size: int) -> FloatArray:
        """Return (`_N_BLOCKS` + 1) tables, flattened: table b sums the blocks before b."""
        sums = np.bincount(cells + size, terms, (_N_BLOCKS + 1) * size).astype(np.float64)
        self._comm.sum(sums)
        return sums.reshape(-1, size).cumsum(axis=0).ravel()


def _iter_indicators(train: Dataset, max_levels: int) -> Iterator[_Lookup]:
    for column in np.flatnonzero((train.levels > 2) & (train.levels <= max_levels)):
        size = train.levels[column] + 1
        for level, table in enumerate(np.eye(size)[:-1]):
            values = (train.features[:, column] == level).astype(np.float32)
            yield np.array([column, column, size]), table, values


def _fit_directions(sample: Dataset, targets: FloatArray) -> SvdProjection:
    """Return the top principal components, and the linear discriminant of each of `targets`."""
    from curvecast.learners.projection import fit_projection, round_components  # It imports SciPy.

    principal = fit_projection(sample, _N_PRINCIPAL_COMPONENTS, SingleProcessCommunicator())
    if sample.n_rows < _MIN_DISCRIMINANT_ROWS_PER_COLUMN * (width := principal.design.width):
        return principal
    matrix, weights = encode_fixed_point(principal.design, sample.features), get_row_weights(sample)
    weights = weights / (weights.mean() or 1)
    with limit_threads(1):
        matrix -= weights @ matrix / len(matrix)
        weighted = matrix.T * weights
        directions = np.linalg.solve(
            weighted @ matrix + width * np.eye(width), weighted @ targets.T
        )
    directions = round_components(directions / (np.linalg.norm(directions, axis=0) + 1e-12))
    return replace(principal, components=np.hstack([principal.components, directions]))
