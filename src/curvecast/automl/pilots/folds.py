"""The encoded rows of the pilots: folds that respect groups, order and weights, and subsamples."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from curvecast.automl.pilots.sizing import N_FOLDS, FoldShape
from curvecast.core.arrays import FloatArray, IntArray
from curvecast.metrics.objectives import Objective, make_objective
from curvecast.models.design_matrix import MAX_DENSE_INDICATORS
from curvecast.tabular.dataset import Dataset
from curvecast.tabular.encoder import Encoder, encode_dataset
from curvecast.tabular.row_statistics import get_row_weights, rank_within_class
from curvecast.tabular.split import requires_holdout, split_folds, split_holdout
from curvecast.tabular.table import Table

# Rare classes together fill up to this fraction of a subsample, if they have the rows.
_RARE_CLASS_FRACTION = 1 / 3
# Scoring sorts the rows once for each class.
_MAX_SCORED_CELLS, _MIN_SCORED_ROWS = 150_000, 2_000
# With two classes, more rows of the common one than this add little, and work is better spent on
# more folds.
_MAX_ROWS_PER_RARE_ROW, _MIN_CAPPED_ROWS = 25, 500


@dataclass(frozen=True)
class PilotFolds:
    """Encoded rows, and the indices of each fold's training and holdout rows, shuffled."""

    rows: Dataset
    train: list[IntArray]
    holdout: list[IntArray]

    @classmethod
    def from_table(cls, table: Table) -> PilotFolds:
        """Split and encode `table`. Omit the rows without weight, and any fold left empty."""
        if requires_holdout(table):
            split, masks = split_holdout(table, 0, 1 / N_FOLDS, test=0)
        else:
            split, masks = split_folds(table, 0, N_FOLDS, test=0)
        encoder = Encoder.fit(table, split.train[~masks[0]] if len(masks) == 1 else split.train)
        rows = encode_dataset(table, encoder, split.train)
        is_weighted = get_row_weights(rows) > 0
        masks = [m for m in masks if (m & is_weighted).any() and (~m & is_weighted).any()]
        train, holdout = (
            [np.flatnonzero((m == side) & is_weighted) for m in masks] for side in (False, True)
        )
        return cls(rows, train, holdout)

    @property
    def shape(self) -> FoldShape:
        """The size of a fold, as far as its rows are worth using."""
        levels, n_classes = self.rows.levels, self.rows.n_outputs
        n_numeric, n_nominal = int((levels == 0).sum()), int((levels > 0).sum())
        n_indicators = min(int(levels.sum()), max(MAX_DENSE_INDICATORS, 4 * n_nominal))
        max_scored_rows = max(_MAX_SCORED_CELLS // n_classes, _MIN_SCORED_ROWS)
        return FoldShape(
            rows=max(map(self._count_useful_rows, self.train)),
            holdout_rows=min(max(map(self._count_useful_rows, self.holdout)), max_scored_rows),
            columns=len(levels),
            one_hot_columns=n_numeric + n_indicators,
            classes=n_classes,
        )

    def subsample(self, indices: IntArray, n_rows: int) -> IntArray:
        """Return about `n_rows` of `indices`. A smaller subsample is part of a larger one.

        A rare class is oversampled, since its rows dominate the error of a fit and of a score.
        """
        if len(indices) <= n_rows:
            return indices
        labels, n_classes = self.rows.labels[indices], self.rows.n_classes
        counts = np.bincount(labels, minlength=n_classes)
        n_protected = np.minimum(counts, max(_RARE_CLASS_FRACTION * n_rows / n_classes, 1))
        quotas = np.ceil(np.maximum(n_protected, counts * n_rows / len(indices)))
        positions = rank_within_class(labels) / np.maximum(quotas[labels], 1)
        return indices[np.argsort(positions, kind="stable")[: np.count_nonzero(positions < 1)]]

    @cached_property
    def objective(self) -> Objective:
        return make_objective(self.rows)

    def get_objective(self, indices: IntArray) -> Objective:
        """Return that of `indices`, with weights that restore the table's class weights."""
        labels, weights = self.rows.labels[indices], get_row_weights(self.rows)[indices]
        sample_weights = np.bincount(labels, weights, self.rows.n_classes)
        weights = weights * self._class_weights[labels] / sample_weights[labels]
        return replace(self.objective[indices], weights=weights / weights.mean())

    def get_train_rows(self, fold: int, n_rows: int) -> Dataset:
        """Return about `n_rows` of the training rows of `fold`."""
        indices = self.subsample(self.train[fold], n_rows)
        if len(indices) == len(self.train[fold]):
            return self.rows.take(indices)
        return replace(self.rows.take(indices), weights=self.get_objective(indices).weights)

    @cached_property
    def _class_weights(self) -> FloatArray:
        return np.bincount(
            self.rows.labels, get_row_weights(self.rows), self.rows.n_classes
        ).astype(np.float64)

    def _count_useful_rows(self, indices: IntArray) -> int:
        if self.rows.n_outputs != 2:
            return len(indices)
        n_rare = int(np.bincount(self.rows.labels[indices], minlength=2).min())
        return min(len(indices), max(_MAX_ROWS_PER_RARE_ROW * n_rare, _MIN_CAPPED_ROWS))
