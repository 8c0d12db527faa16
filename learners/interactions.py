"""Find the pairs of columns that explain what an additive model of single columns does not."""

from itertools import combinations, product

import numpy as np

from curvecast.core.arrays import Float32Array, FloatArray, IntArray
from curvecast.models.constructed_columns import OPERATORS, apply_formulas
from curvecast.tabular.dataset import Dataset

_N_BINS, _N_PAIRED_COLUMNS, _PRIOR_ROWS = 12, 12, 10
_MIN_Z_SCORE = 2.5


class InteractionScreen:
    """Ranks constructed columns on a `sample`, whose `targets` are (n_outputs, n_rows)."""

    def __init__(self, sample: Dataset, targets: FloatArray) -> None:
        self._sample, self._residuals = sample, targets - targets.mean(axis=1, keepdims=True)
        self._codes = [
            np.fmin(values, n_levels).astype(np.int64) if n_levels else _bin_by_quantile(values)
            for values, n_levels in zip(sample.features.T, sample.levels, strict=True)
        ]
        relevance = [self._score_groups(codes) for codes in self._codes]
        self._ranking = np.argsort(np.negative(relevance), kind="stable")
        for column in np.tile(self._ranking[: 3 * _N_PAIRED_COLUMNS], 2):  # Backfitting.
            codes = self._codes[column]
            means = self._sum_groups(codes) / (np.bincount(codes) + _PRIOR_ROWS)
            self._residuals -= means[:, codes]

    def select_crosses(self, count: int) -> list[tuple[int, int]]:
        """Return up to `count` pairs of nominal columns, the best first."""
        pairs, levels = self._list_pairs(is_nominal=True), self._sample.levels
        keys = (self._codes[a] + self._codes[b] * (levels[a] + 1) for a, b in pairs)
        scores = [self._score_groups(np.unique(key, return_inverse=True)[1]) for key in keys]
        return [pairs[index] for index in _select_best(scores, count)]

    def select_formulas(self, count: int) -> IntArray:
        """Return up to `count` formulas on two numeric columns, the best first."""
        choices = product(range(len(OPERATORS)), self._list_pairs(is_nominal=False))
        formulas = np.array([(index, *pair) for index, pair in choices], np.int64).reshape(-1, 3)
        results = apply_formulas(self._sample.features, formulas).T
        scores = [self._score_groups(_bin_by_quantile(values)) for values in results]
        return formulas[_select_best(scores, count)]

    def _list_pairs(self, is_nominal: bool) -> list[tuple[int, int]]:
        columns = self._ranking[(self._sample.levels[self._ranking] > 0) == is_nominal]
        return list(combinations(columns[:_N_PAIRED_COLUMNS].tolist(), 2))

    def _sum_groups(self, codes: IntArray) -> FloatArray:
        return np.array([np.bincount(codes, residuals) for residuals in self._residuals])

    def _score_groups(self, codes: IntArray) -> float:
        """Return the z-score of how well the other rows of its group predict a row's residual."""
        counts, squares = np.bincount(codes), (self._residuals**2).sum(axis=0)
        shrinkage = 1 / (counts + _PRIOR_ROWS)
        products = (self._sum_groups(codes) ** 2).sum(axis=0) - np.bincount(codes, squares)
        variance = 2 * (counts * (counts - 1) * shrinkage**2).sum() / len(self._residuals)
        return (products * shrinkage).sum() / (np.sqrt(variance) * squares.mean() + 1e-12)


def _bin_by_quantile(values: Float32Array) -> IntArray:
    """Missing values get a bin of their own."""
    edges = np.sort(values)[len(values) * np.arange(1, _N_BINS) // _N_BINS]
    return np.where(np.isnan(values), _N_BINS, (values > edges[:, None]).sum(axis=0))


def _select_best(scores: list[float], count: int) -> list[int]:
    ranking = np.argsort(np.negative(scores), kind="stable")[:count]
    return [index for index in ranking.tolist() if scores[index] > _MIN_Z_SCORE]
