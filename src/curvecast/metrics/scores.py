"""Classification metrics of predicted probabilities.

With two classes, class 1 is positive. With more, each class that has a row is scored one-vs-rest,
and the results are macro-averaged. An undefined value is excluded from every average; it is NaN
inside this module and None outside it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from curvecast.core.arrays import Array, FloatArray
from curvecast.metrics.metric import TASK_METRICS, Metric
from curvecast.tabular.task import Task

_METRICS = TASK_METRICS[Task.CLASSIFICATION]
_COMBO_METRICS = (
    Metric.ROC_AUC,
    Metric.ACCURACY,
    Metric.PRECISION,
    Metric.RECALL,
    Metric.SPECIFICITY,
    Metric.ONE_MINUS_RMSE,
    Metric.RMSA,
)


@dataclass(frozen=True)
class _ScoredRows:
    labels: Array
    probabilities: Array
    weights: FloatArray
    """(n_rows,), positive and summing to 1."""
    positive_classes: Array
    """The classes that are scored one-vs-rest."""
    predicted: Array | None
    """The predicted labels, or None for the argmax of `probabilities`."""


def score_all(
    labels: Array,
    probabilities: Array,
    weights: Array | None = None,
    predicted: Array | None = None,
) -> dict[Metric, float | None]:
    """Return every metric of `probabilities` (n_rows, n_classes), for `labels` coded from 0.

    `weights` are sample weights. The `predicted` labels default to the most probable classes.
    """
    rows = _prepare_rows(labels, probabilities, weights, predicted)
    if not len(rows.labels):
        return dict.fromkeys(_METRICS)
    values = _compute_log_loss(rows) | _compute_ranking_metrics(rows)
    values |= _compute_error_metrics(rows) | _compute_label_metrics(rows)
    values[Metric.COMBO] = [_average_finite(values[part]) for part in _COMBO_METRICS]
    return {metric: _average_finite(values[metric]) for metric in _METRICS}


def score(
    metric: Metric,
    labels: Array,
    probabilities: Array,
    weights: Array | None = None,
    predicted: Array | None = None,
) -> float | None:
    """Return the entry of `score_all` for `metric`, computing only what it needs."""
    metric = Metric(metric)
    if metric is Metric.COMBO:
        return score_all(labels, probabilities, weights, predicted)[metric]
    rows = _prepare_rows(labels, probabilities, weights, predicted)
    if not len(rows.labels):
        return None
    return _average_finite(_METRIC_GROUPS.get(metric, _compute_label_metrics)(rows)[metric])


def _prepare_rows(
    labels: Array, probabilities: Array, weights: Array | None, predicted: Array | None
) -> _ScoredRows:
    if weights is None:
        weights = np.ones(len(labels))
    elif not weights.all():
        mask = weights > 0
        labels, probabilities, weights = labels[mask], probabilities[mask], weights[mask]
        predicted = None if predicted is None else predicted[mask]
    is_binary = probabilities.shape[1] == 2
    positive_classes = np.array([1]) if is_binary else np.flatnonzero(np.bincount(labels))
    normalized_weights = weights / weights.sum(dtype=np.float64)
    return _ScoredRows(labels, probabilities, normalized_weights, positive_classes, predicted)


def _average_finite(values: ArrayLike | list[float | None]) -> float | None:
    numbers = np.asarray(values, dtype=np.float64)
    finite = numbers[np.isfinite(numbers)]
    return float(finite.mean()) if finite.size else None


def _compute_log_loss(rows: _ScoredRows) -> dict[Metric, Any]:
    true_probabilities = rows.probabilities[np.arange(len(rows.labels)), rows.labels]
    losses = -np.log(np.clip(true_probabilities, np.finfo(np.float64).eps, 1), dtype=np.float64)
    return {Metric.LOG_LOSS: np.average(losses, weights=rows.weights)}


def _compute_ranking_metrics(rows: _ScoredRows) -> dict[Metric, Any]:
    areas = np.array([_compute_areas(rows, label) for label in rows.positive_classes])
    return {Metric.ROC_AUC: areas[:, 0], Metric.AUPRC: areas[:, 1]}


@np.errstate(invalid="ignore")
def _compute_areas(rows: _ScoredRows, label: int) -> tuple[float, float]:
    """Return the area under the ROC curve and the average precision, for the class `label`."""
    probability, is_positive = rows.probabilities[:, label], rows.labels == label
    order = np.argsort(-probability)
    ranked, is_positive, weights = probability[order], is_positive[order], rows.weights[order]
    # Tied probabilities cross a threshold together, so only the last of each run counts.
    thresholds = np.flatnonzero(np.append(ranked[1:] != ranked[:-1], True))
    tp = np.cumsum(weights * is_positive)[thresholds]
    fp = np.cumsum(weights * ~is_positive)[thresholds]
    new_tp, new_fp = np.diff(tp, prepend=0), np.diff(fp, prepend=0)
    roc_auc = (new_fp * (tp - new_tp / 2)).sum() / (tp[-1] * fp[-1])
    average_precision = (new_tp * tp / (tp + fp)).sum() / tp[-1]
    return np.minimum(roc_auc, 1), np.minimum(average_precision, 1)


def _compute_error_metrics(rows: _ScoredRows) -> dict[Metric, Any]:
    is_positive = rows.labels[:, None] == rows.positive_classes
    errors = np.abs(rows.probabilities[:, rows.positive_classes] - is_positive)

    def compute_rms(values: Array) -> FloatArray:
        return np.sqrt(np.minimum(np.einsum("r,rk->k", rows.weights, values**2), 1))

    return {Metric.ONE_MINUS_RMSE: 1 - compute_rms(errors), Metric.RMSA: compute_rms(1 - errors)}


@np.errstate(invalid="ignore", divide="ignore")
def _compute_label_metrics(rows: _ScoredRows) -> dict[Metric, Any]:
    cells = _compute_confusion(rows)
    hits, misses = cells[0], cells[2]
    tp, fp, fn, tn = cells[:, rows.positive_classes]
    recall, specificity = tp / (tp + fn), tn / (tn + fp)
    return {
        Metric.ACCURACY: hits.sum() / (hits.sum() + misses.sum()),
        Metric.BALANCED_ACCURACY: hits / (hits + misses),
        Metric.PRECISION: tp / (tp + fp),
        Metric.RECALL: recall,
        Metric.SPECIFICITY: specificity,
        Metric.F1: 2 * tp / (2 * tp + fp + fn),
        Metric.MCC: (tp * tn - fp * fn) / np.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn)),
        Metric.YOUDEN: recall + specificity - 1,
        Metric.DISCRIMINANT_POWER: np.sqrt(3) / np.pi * np.log10(tp * tn / (fn * fp)),
    }


def _compute_confusion(rows: _ScoredRows) -> FloatArray:
    """Return (4, n_classes): TP, FP, FN and TN."""
    n_classes = rows.probabilities.shape[1]
    predicted = rows.probabilities.argmax(axis=1) if rows.predicted is None else rows.predicted
    is_error = predicted != rows.labels

    def sum_cells(weights: FloatArray) -> FloatArray:
        tp = np.bincount(rows.labels, weights * ~is_error, n_classes)
        fp = np.bincount(predicted, weights * is_error, n_classes)
        fn = np.bincount(rows.labels, weights * is_error, n_classes)
        return np.array([tp, fp, fn, weights.sum() - tp - fp - fn])

    # Rounding in that subtraction must not turn an empty cell into a tiny one.
    return np.where(sum_cells(np.ones(len(is_error))) > 0, sum_cells(rows.weights), 0)


_METRIC_GROUPS = {
    Metric.LOG_LOSS: _compute_log_loss,
    Metric.ROC_AUC: _compute_ranking_metrics,
    Metric.AUPRC: _compute_ranking_metrics,
    Metric.ONE_MINUS_RMSE: _compute_error_metrics,
    Metric.RMSA: _compute_error_metrics,
}
