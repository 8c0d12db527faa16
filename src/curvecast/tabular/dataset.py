"""Encoded rows, the input of every learner."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from curvecast.core.arrays import Array, Float32Array, FloatArray, Int32Array
from curvecast.tabular.target_scale import TargetScale
from curvecast.tabular.task import Task

VALIDATION_FRACTION = 0.2
TEST_FRACTION = 0.2
MAX_SCORED_TEST_ROWS = 100_000
"""More test rows cost time without making the score of a trained model more informative."""
SAMPLE_ROWS, RARE_CLASS_ROWS = 60_000, 1_000
"""The most rows that a description uses, and how many it adds of each of a few rare classes."""


@dataclass(frozen=True)
class Dataset:
    """A contiguous range of `total_rows` encoded rows: all of them, or one rank's shard."""

    features: Float32Array
    """(n_rows, n_columns), C order. Finite, or NaN where a value is missing or unknown."""
    levels: Int32Array
    """(n_columns,). 0 if numeric; k if nominal, coded 0..k-1 by descending frequency."""
    labels: Int32Array
    """(n_rows,), coded 0..n_classes-1. A rare class may have no row here.

    In regression the classes are quantile bins of `values`. They stratify samples and screen
    columns, and no learner fits them.
    """
    n_classes: int
    weights: FloatArray | None = None
    """(n_rows,), non-negative. None means unit weights."""
    rows_before: int = 0
    """Rows in the shards of lower ranks, which is the global index of the first row."""
    rows_after: int = 0
    """Rows in the shards of higher ranks."""
    values: FloatArray | None = None
    """(n_rows,): the target of a regression, in its own unit."""
    scale: TargetScale = TargetScale()  # noqa: RUF009 - Immutable.

    @property
    def task(self) -> Task:
        return Task.CLASSIFICATION if self.values is None else Task.REGRESSION

    @property
    def n_outputs(self) -> int:
        """The width of a model's predictions."""
        return self.n_classes if self.values is None else 1

    @property
    def targets(self) -> Array:
        """(n_rows,): what a learner fits, which is `labels` or the z-scores of `values`."""
        return self.labels if self.values is None else self.scale.encode(self.values)

    @property
    def n_rows(self) -> int:
        return len(self.labels)

    @property
    def n_columns(self) -> int:
        return len(self.levels)

    @property
    def total_rows(self) -> int:
        return self.rows_before + self.n_rows + self.rows_after

    def take(self, rows: slice | Array) -> Dataset:
        """Return the selected `rows` as an unsharded dataset. A slice returns views."""
        return replace(
            self,
            features=self.features[rows],
            labels=self.labels[rows],
            weights=None if self.weights is None else self.weights[rows],
            values=None if self.values is None else self.values[rows],
            rows_before=0,
            rows_after=0,
        )

    def split_validation(self, uses_validation: bool) -> tuple[Dataset, Dataset]:
        """Return the training rows and, after them, validation rows if `uses_validation`."""
        fraction = get_validation_fraction(uses_validation) / (1 - TEST_FRACTION)
        n_train = self.n_rows - int(fraction * self.n_rows)
        return self.take(slice(n_train)), self.take(slice(n_train, None))

    def shard(self, rank: int, n_ranks: int) -> Dataset:
        """Return the rows of `rank` out of `n_ranks`, which may be empty."""
        start = self.n_rows * rank // n_ranks
        stop = self.n_rows * (rank + 1) // n_ranks
        rows = self.take(slice(start, stop))
        return replace(rows, rows_before=start, rows_after=self.n_rows - stop)


def concatenate_datasets(parts: Sequence[Dataset]) -> Dataset:
    """Return the rows of all `parts`, which come from one table, as an unsharded dataset."""
    names = [
        n for n in ("features", "labels", "weights", "values") if getattr(parts[0], n) is not None
    ]
    arrays: dict[str, Any] = {n: np.concatenate([getattr(p, n) for p in parts]) for n in names}
    return replace(parts[0], **arrays, rows_before=0, rows_after=0)


def get_validation_fraction(uses_validation: bool) -> float:
    """Return the fraction of rows to hold out for validation: 0 unless `uses_validation`."""
    return VALIDATION_FRACTION if uses_validation else 0.0
