"""Permutation importance: the increase in the loss when one column is shuffled."""

from collections.abc import Iterator

import numpy as np

from curvecast.core.arrays import Float32Array, FloatArray, IntArray
from curvecast.metrics.objectives import make_objective
from curvecast.models.protocol import Model
from curvecast.tabular.dataset import Dataset
from curvecast.tabular.row_statistics import compute_between_class_fractions

_MAX_ROWS, _MAX_COLUMNS, _BATCH_CELLS = 400, 40, 100_000


def iter_permutation_importances(
    model: Model, holdout: Dataset, column_of_feature: IntArray
) -> Iterator[dict[int, float]]:
    """Yield the importances of `model` on `holdout`, by column index, a few columns at a time.

    `column_of_feature` maps each feature to its source column. The columns with the largest
    between-class variance come first, so that the caller may stop early.
    """
    rows = holdout.take(slice(_MAX_ROWS))
    objective, order = make_objective(rows), np.random.default_rng(0).permutation(rows.n_rows)

    def compute_losses(tables: list[Float32Array]) -> FloatArray:
        blocks = np.split(model.predict(np.vstack(tables)), len(tables))
        # The constant bounds the log loss of a class with no probability.
        return np.array([objective.compute_loss(objective.select_terms(b) + 1e-5) for b in blocks])

    def shuffle_column(column: int) -> Float32Array:
        return np.where(column_of_feature == column, rows.features[order], rows.features)

    ranked_columns = column_of_feature[_rank_features(rows)].tolist()
    columns = list(dict.fromkeys(ranked_columns))[:_MAX_COLUMNS]
    [baseline_loss] = compute_losses([rows.features])
    batch_size = min(max(_BATCH_CELLS // rows.features.size, 1), 5)
    for start in range(0, len(columns), batch_size):
        batch = columns[start : start + batch_size]
        increases = compute_losses(list(map(shuffle_column, batch))) - baseline_loss
        yield dict(zip(batch, increases.round(5).tolist(), strict=True))


def _rank_features(rows: Dataset) -> IntArray:
    """Sort the features of `rows` by decreasing fraction of between-class variance."""
    values = np.nan_to_num(rows.features).astype(np.float64)
    values -= values.mean(axis=0)
    return np.argsort(-compute_between_class_fractions(values.T, rows.labels))
