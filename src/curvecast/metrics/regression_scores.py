"""Regression metrics, in the target's own unit."""

import numpy as np

from curvecast.core.arrays import FloatArray
from curvecast.core.errors import InvalidInput
from curvecast.metrics.metric import Metric


def compute_row_errors(metric: Metric, values: FloatArray, predicted: FloatArray) -> FloatArray:
    """Return the error of each row whose mean `metric` is a monotonic function of."""
    match metric:
        case Metric.MAE:
            return np.abs(values - predicted)
        case Metric.MAPE:
            return np.abs((values - predicted) / values)
        case Metric.RMSLE:
            return (np.log1p(values) - np.log1p(np.maximum(predicted, 0))) ** 2
        case _:
            return (values - predicted) ** 2


def score_values(
    metric: Metric, values: FloatArray, predicted: FloatArray, weights: FloatArray
) -> float | None:
    """Return `metric`, or None if `values` do not define it. `weights` are sample weights."""
    if not weights.all():
        values, predicted, weights = (x[weights > 0] for x in (values, predicted, weights))
    if not len(values) or _find_undefined_cause(metric, values):
        return None
    error = float(np.average(compute_row_errors(metric, values, predicted), weights=weights))
    if metric is Metric.R2:
        variance = np.average((values - np.average(values, weights=weights)) ** 2, weights=weights)
        return 1 - error / float(variance)
    return error**0.5 if metric in (Metric.RMSE, Metric.RMSLE) else error


def check_metric_is_defined(metric: Metric, values: FloatArray) -> None:
    """Raise `InvalidInput` if the target `values` do not define `metric`."""
    if cause := _find_undefined_cause(metric, values):
        raise InvalidInput(f"`metric` {metric} is undefined, since {cause}. Choose rmse or mae.")


def _find_undefined_cause(metric: Metric, values: FloatArray) -> str | None:
    if metric is Metric.RMSLE and values.min() < 0:
        return "the target has a negative value"
    if metric is Metric.MAPE and not values.all():
        return "the target is 0 in some rows"
    return "the target is constant" if metric is Metric.R2 and not np.ptp(values) else None
