"""Every metric as a logarithmic loss, the scale on which tables can be compared."""

import math

import numpy as np
from numpy.typing import ArrayLike

from curvecast.core.arrays import FloatArray
from curvecast.metrics.metric import Metric

# Below this, differences between losses are noise.
LOSS_FLOOR = 0.005


def to_log_scale_loss(metric: Metric, scores: ArrayLike | None, unit: float = 1) -> FloatArray:
    """Return log(loss + `LOSS_FLOOR`) for `scores` by `metric`. None becomes NaN.

    The loss of an error size is its squared ratio to `unit`, the score of a constant prediction.
    """
    values = np.asarray(scores, np.float64)
    if metric.is_error_size:
        values = (values / unit) ** 2
    if metric is Metric.DISCRIMINANT_POWER:
        return -values  # A log odds ratio already.
    return np.log((1 - values if metric.higher_is_better else values) + LOSS_FLOOR)


def from_log_scale_loss(
    metric: Metric, log_scale_losses: FloatArray, unit: float = 1
) -> FloatArray:
    """Invert `to_log_scale_loss`, clipping to the bounds of `metric`."""
    if metric is Metric.DISCRIMINANT_POWER:
        return -log_scale_losses
    losses = np.maximum(np.exp(log_scale_losses) - LOSS_FLOOR, 0)
    if metric.is_error_size:
        return unit * np.sqrt(losses)
    return np.maximum(1 - losses, metric.bounds[0]) if metric.higher_is_better else losses


def compute_regret(log_scale_losses: FloatArray, best: FloatArray | float) -> FloatArray:
    """Return (loss - best loss) / loss, with `LOSS_FLOOR` added to both. `best` is log-scale."""
    return 1 - np.exp(best - log_scale_losses)


def count_decimals(unit: float, decimals: int = 4) -> int:
    """Return the decimals that are to a score of the size `unit` what `decimals` are to 1."""
    return decimals - math.floor(math.log10(unit))
