"""A model's holdout results for a report: its scores, and pictures of its errors."""

from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from curvecast.core.arrays import Array, FloatArray, IntArray
from curvecast.metrics.metric import Metric
from curvecast.metrics.objectives import Objective, RegressionObjective

_JACKKNIFE_BLOCKS, _T_95 = 10, 2.262
_ROC_POINTS, _CALIBRATION_BINS = 60, 10
_MAX_CONFUSION_CLASSES = 100
_SCATTER_POINTS, _RESIDUAL_QUANTILES = 400, 101


class IntervalCoverage(BaseModel):
    """How prediction intervals of one level did on rows that did not set their width."""

    level: float
    coverage: float = Field(description="The fraction of the rows inside their interval.")
    mean_width: float


class Assessment(BaseModel):
    rows: int = Field(description="The number of scored rows.")
    score: float | None
    low: float | None = Field(description="With `high`, a 95% interval, by the jackknife.")
    high: float | None
    scores: dict[Metric, float | None]
    confusion: list[list[int]] | None = Field(
        default=None,
        description="Row counts by true class, then by predicted class. Null above 100 classes.",
    )
    roc: list[tuple[float, float]] | None = Field(
        default=None, description="False and true positive rates. Null for more than two classes."
    )
    calibration: list[tuple[float, float]] = Field(
        default=[],
        description="Mean predicted probability and observed frequency, by decile of the rows: for "
        "the second of two classes, or else for the most probable class.",
    )
    scatter: list[tuple[float, float]] = Field(
        default=[], description="In regression, the actual and predicted values of up to 400 rows."
    )
    residuals: list[float] = Field(
        default=[], description="In regression, percentiles 0 to 100 of actual minus predicted."
    )
    intervals: list[IntervalCoverage] = Field(default=[], description="In regression, by level.")


def assess_predictions(
    objective: Objective, outputs: Array, predicted: Array | None = None
) -> Assessment:
    """Assess the (n_rows, n_outputs) `outputs`, with an interval for the objective's metric.

    The `predicted` labels default to the most probable classes.
    """
    predicted = outputs.argmax(axis=1) if predicted is None else predicted
    scores = objective.compute_scores(outputs, predicted)
    score = scores[objective.metric]
    low, high = _compute_jackknife_interval(objective, score, outputs, predicted)
    if isinstance(objective, RegressionObjective):
        fields = _describe_residuals(objective.targets, objective.scale.decode(outputs[:, 0]))
    else:
        fields = {
            "confusion": _count_confusion(objective, predicted, outputs.shape[1]),
            "roc": _compute_roc_curve(objective, outputs[:, 1]) if outputs.shape[1] == 2 else None,
            "calibration": _compute_calibration_curve(objective, outputs),
        }
    return Assessment(rows=len(objective), score=score, low=low, high=high, scores=scores, **fields)


def _compute_jackknife_interval(
    objective: Objective, value: float | None, outputs: Array, predicted: Array
) -> tuple[float | None, float | None]:
    # The rows are in stratified order, and stratified blocks would understate the variance.
    block = np.random.default_rng(0).permutation(len(objective)) % _JACKKNIFE_BLOCKS
    masks, metric = (block != excluded for excluded in range(_JACKKNIFE_BLOCKS)), objective.metric
    scores = [objective[m].compute_score(metric, outputs[m], predicted[m]) for m in masks]
    if value is None or None in scores:
        return None, None
    margin = _T_95 * float(np.sqrt((_JACKKNIFE_BLOCKS - 1) * np.var(np.array(scores))))
    return max(value - margin, metric.bounds[0]), min(value + margin, metric.bounds[1])


def _describe_residuals(values: FloatArray, predicted: FloatArray) -> dict[str, Any]:
    rows = np.random.default_rng(0).permutation(len(values))[:_SCATTER_POINTS]
    quantiles = np.quantile(values - predicted, np.linspace(0, 1, _RESIDUAL_QUANTILES))
    return {
        "scatter": np.column_stack([values[rows], predicted[rows]]).tolist(),
        "residuals": quantiles.tolist(),
    }


def _count_confusion(
    objective: Objective, predicted: Array, n_classes: int
) -> list[list[int]] | None:
    if n_classes > _MAX_CONFUSION_CLASSES:
        return None
    cells = np.bincount(objective.targets * n_classes + predicted, minlength=n_classes**2)
    return cells.reshape(n_classes, n_classes).tolist()


def _compute_roc_curve(
    objective: Objective, probability: Array
) -> list[tuple[float, float]] | None:
    order = np.argsort(-probability)
    ends = np.flatnonzero(np.append(np.diff(probability[order]) != 0, True))
    class_weights = np.eye(2)[objective.targets[order]] * objective.normalized_weights[order, None]
    cumulative_weights = np.cumsum(class_weights, axis=0)[ends]
    if not cumulative_weights[-1].all():
        return None
    rates = cumulative_weights / cumulative_weights[-1]
    indices = np.unique(np.searchsorted(rates.sum(axis=1), np.linspace(0, 2, _ROC_POINTS) - 1e-9))
    return [(0, 0), *map(tuple, rates[indices].round(4).tolist())]


def _compute_calibration_curve(
    objective: Objective, probabilities: Array
) -> list[tuple[float, float]]:
    if probabilities.shape[1] == 2:
        confidence, label = probabilities[:, 1], np.asarray(1)
    else:
        confidence, label = probabilities.max(axis=1), probabilities.argmax(axis=1)
    weights, is_observed = objective.normalized_weights, objective.targets == label

    def compute_mean(values: Array, rows: IntArray) -> float:
        return round(float(np.average(values[rows], weights=weights[rows])), 4)

    deciles = np.array_split(np.argsort(confidence), _CALIBRATION_BINS)
    nonempty = [rows for rows in deciles if weights[rows].any()]
    return [(compute_mean(confidence, rows), compute_mean(is_observed, rows)) for rows in nonempty]
