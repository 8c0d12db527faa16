"""The fitted k-nearest-neighbour models."""

import sys
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from curvecast.core.arrays import (
    Array,
    Float32Array,
    FloatArray,
    IntArray,
)
from curvecast.core.threads import limit_threads
from curvecast.models.design_matrix import DesignMatrixModel
from curvecast.models.estimators import Estimator

GRID_STEP = 2.0**-10
"""k-NN coordinates are multiples of this, so sums of their products are exact in any order."""
MAX_KD_TREE_COLUMNS = 8
MAX_NUMPY_SEARCH_COST = 2**28
"""A brute-force neighbour search of this cost takes less time than importing scikit-learn."""


@dataclass(frozen=True)
class KnnEstimator(DesignMatrixModel, Estimator):
    """A weighted vote among the nearest training rows, by the Minkowski distance of order `p`."""

    features: Float32Array
    labels: Array
    """The classes or, in a `KnnRegressor`, the z-scores."""
    weights: FloatArray
    n_neighbors: int
    by_distance: bool
    p: int

    def predict(self, features: Float32Array, threads: int) -> FloatArray:
        # A pair of rows costs one operation per column, and about 32 to select the nearest.
        cost = len(features) * len(self.labels) * (self.design.width + 32)
        if cost <= MAX_NUMPY_SEARCH_COST and "sklearn.neighbors" not in sys.modules:
            search, row_cells = self._search_with_numpy, len(self.labels)
        else:
            search, row_cells = self._index.kneighbors, self.n_neighbors
        with limit_threads(threads):  # Building `_index` may have loaded another thread pool.
            return self.design.map_blocks(partial(self._count_votes, search), features, row_cells)

    def _count_votes(self, search: Any, matrix: FloatArray) -> FloatArray:
        distances, neighbors = search(_round_to_grid(matrix, np.zeros(len(matrix))))
        votes = self.weights[neighbors]
        if self.by_distance:
            votes /= np.maximum(distances, GRID_STEP)
        return self._average_labels(self.labels[neighbors], votes)

    def _average_labels(self, labels: Array, votes: FloatArray) -> FloatArray:
        totals = np.zeros((len(labels), self.labels.max() + 1))
        np.add.at(totals, (np.arange(len(labels))[:, None], labels), votes)
        return totals / totals.sum(axis=1, keepdims=True)

    @classmethod
    def get_regressor_class(cls) -> type[Estimator]:
        return KnnRegressor

    @cached_property
    def _points(self) -> FloatArray:
        # Which of two equidistant rows a search returns depends on the batch. An extra
        # coordinate, too small to reorder any other rows, makes the earlier row nearer.
        tie_breakers = GRID_STEP * np.linspace(0, 0.5, len(self.labels)) ** (1 / self.p)
        return _round_to_grid(self.design.transform(self.features), tie_breakers)

    @cached_property
    def _index(self) -> Any:
        from sklearn.neighbors import NearestNeighbors

        algorithm = "kd_tree" if self.design.width <= MAX_KD_TREE_COLUMNS else "brute"
        index = NearestNeighbors(n_neighbors=self.n_neighbors, algorithm=algorithm, p=self.p)
        return index.fit(self._points)

    def _search_with_numpy(self, queries: FloatArray) -> tuple[FloatArray, IntArray]:
        """Return what `_index.kneighbors` does. Only the last addition of a distance rounds."""
        points = self._points
        if self.p == 1:
            distances = np.zeros((len(queries), len(points)))
            for column in range(points.shape[1]):
                distances += np.abs(queries[:, column, None] - points[:, column].copy())
        else:
            distances = np.vecdot(queries, queries)[:, None] - 2 * (queries @ points.T)
            if self.design.width <= MAX_KD_TREE_COLUMNS:  # A k-d tree adds the tie breaker last.
                distances += np.vecdot(points[:, :-1], points[:, :-1])
                distances += points[:, -1] ** 2
            else:
                distances += np.vecdot(points, points)
        nearest = np.argpartition(distances, self.n_neighbors - 1)[:, : self.n_neighbors]
        nearest = np.take_along_axis(
            nearest, np.take_along_axis(distances, nearest, 1).argsort(), 1
        )
        distances = np.take_along_axis(distances, nearest, 1)
        return distances if self.p == 1 else np.sqrt(distances), nearest


class KnnRegressor(KnnEstimator):
    """The weighted mean of the nearest training rows."""

    def _average_labels(self, labels: Array, votes: FloatArray) -> FloatArray:
        return np.average(labels, axis=1, weights=votes)


def _round_to_grid(matrix: FloatArray, tie_breakers: FloatArray) -> FloatArray:
    return np.column_stack([np.rint(matrix / GRID_STEP) * GRID_STEP, tie_breakers])
