"""Fit prediction intervals to a regression model's errors on held-out rows.

The rows are cut in two. Each half trains a model of the error's size, which scales the errors of
the other half. So no error is compared with a spread that was fitted to it.
"""

from collections import deque
from dataclasses import replace

import numpy as np

from curvecast.core.arrays import Array, FloatArray, IntArray
from curvecast.learners.protocol import Context
from curvecast.learners.registry import make_learner
from curvecast.metrics.assessment import IntervalCoverage
from curvecast.models.intervals import (
    SPREAD_LEARNER,
    IntervalModel,
    SpreadModel,
    build_spread_inputs,
)
from curvecast.tabular.dataset import Dataset
from curvecast.tabular.row_statistics import compute_between_class_fractions, get_row_weights
from curvecast.tabular.target_scale import TargetScale

FIT_SECONDS = 0.15
"""About the longest that `fit_intervals` takes once the spread learner is imported."""
_MAX_ROWS, _MAX_CELLS, _MAX_COLUMNS, _MIN_ADAPTIVE_ROWS = 10_000, 2_000_000, 24, 60
# Added to each error as a fraction of their mean, so that exact predictions do not dominate.
_ERROR_FLOOR = 0.1
# The highest exponent wins whose intervals at this level are within a tolerance of the narrowest.
_EXPONENTS, _TUNED_LEVEL, _WIDTH_TOLERANCE = np.linspace(0, 1, 5), 0.9, 0.02


def fit_intervals(
    rows: Dataset, outputs: Array, is_adaptive: bool = True
) -> tuple[IntervalModel, list[IntervalCoverage]]:
    """Fit intervals to the `outputs` of a model that never saw `rows`, and estimate their coverage.

    Unless `is_adaptive`, they are equally wide, which takes no time.
    """
    indices = np.random.default_rng(0).permutation(np.flatnonzero(get_row_weights(rows)))[
        :_MAX_ROWS
    ]
    rows, outputs = rows.take(indices), outputs[indices].astype(np.float64)
    assert rows.values is not None
    values, predicted = rows.values, rows.scale.decode(outputs[:, 0])
    errors, logs = abs(values - predicted) / rows.scale.std, np.zeros(rows.n_rows)
    halves = np.arange(0, rows.n_rows, 2), np.arange(1, rows.n_rows, 2)
    models = []
    if is_adaptive and rows.n_rows >= _MIN_ADAPTIVE_ROWS and errors.any():
        log_errors = np.log(errors / errors.mean() + _ERROR_FLOOR)
        for train, test in (halves, halves[::-1]):
            models.append(_fit_spread_model(rows.take(train), outputs[train], log_errors[train]))
            logs[test] = models[-1].predict(rows.features[test], outputs[test])

    def fit_quantiles(selected: IntArray) -> IntervalModel:
        exponent = _choose_exponent(errors[selected], logs[selected]) if models else 0
        ratios = np.sort((errors * np.exp(-exponent * logs))[selected]).astype(np.float32)
        return IntervalModel(ratios, exponent, tuple(models) if exponent else ())

    by_half = []
    for train, test in (halves, halves[::-1]) if rows.n_rows > 1 else ():
        spreads = np.exp((half := fit_quantiles(train)).exponent * logs[test])
        by_half.append(half.measure_coverage(values[test], predicted[test], spreads, rows.scale))
    coverages = [
        IntervalCoverage(
            level=a.level,
            coverage=(a.coverage + b.coverage) / 2,
            mean_width=(a.mean_width + b.mean_width) / 2,
        )
        for a, b in zip(*by_half, strict=False)
    ]
    return fit_quantiles(np.arange(rows.n_rows)), coverages


def _fit_spread_model(rows: Dataset, outputs: FloatArray, log_errors: FloatArray) -> SpreadModel:
    columns = _select_columns(rows, log_errors)
    train = replace(
        rows,
        features=build_spread_inputs(rows.features, columns, outputs),
        levels=np.append(rows.levels[columns], np.int32(0)),
        weights=None,
        values=log_errors,
        scale=TargetScale(),
    )
    params = {
        "n_estimators": int(np.clip(rows.n_rows**0.5, 10, 50)),
        "learning_rate": 0.12,
        "max_depth": 2 if rows.n_rows < 1_000 else 4,
        "min_child_weight": min(rows.n_rows / 4, 30),
        "max_bins": 32,
    }
    steps = make_learner(SPREAD_LEARNER, params).improve(train, train.take(slice(0)), Context())
    return SpreadModel(columns, deque(steps, 1)[0].to_artifacts())


def _select_columns(rows: Dataset, log_errors: FloatArray) -> IntArray:
    """Return the columns whose means differ most between large and small errors."""
    sample = slice(max(_MAX_CELLS // rows.n_columns, _MIN_ADAPTIVE_ROWS))
    values = np.nan_to_num(rows.features[sample]).astype(np.float64)
    is_large = (log_errors[sample] > np.median(log_errors)).astype(np.int32)
    fractions = compute_between_class_fractions((values - values.mean(axis=0)).T, is_large)
    return np.sort(np.argsort(-fractions, kind="stable")[:_MAX_COLUMNS])


def _choose_exponent(errors: FloatArray, log_spreads: FloatArray) -> float:
    """Equal coverage everywhere can cost width, so temper the spread as far as it does."""
    spreads = np.exp(np.outer(_EXPONENTS, log_spreads))
    widths = np.quantile(errors / spreads, _TUNED_LEVEL, axis=1) * spreads.mean(axis=1)
    return float(_EXPONENTS[widths <= min(widths[0], (1 + _WIDTH_TOLERANCE) * widths.min())][-1])
