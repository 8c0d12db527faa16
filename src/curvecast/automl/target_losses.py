"""The fitting losses and target transforms that suit a regression metric or a target's shape."""

from typing import Any

import numpy as np

from curvecast.core.arrays import FloatArray
from curvecast.core.learner_specs import get_learner_spec
from curvecast.metrics.metric import Metric
from curvecast.tabular.row_statistics import compute_skewness

_MIN_SKEWNESS, _MIN_TWEEDIE_ZERO_FRACTION = 1, 0.1
# A log link gains nothing if the values are far from 0 in standard deviations.
_MAX_MEAN_TO_STD = 3


def has_long_upper_tail(values: FloatArray | None) -> bool:
    return values is not None and compute_skewness(values) > _MIN_SKEWNESS


def adapt_params(
    learner: str, params: dict[str, Any], metric: Metric, values: FloatArray | None
) -> dict[str, Any]:
    """Return `params` with the loss and the transform for `metric`, where they name none."""
    defaults = {}
    if metric is Metric.RMSLE:
        defaults["target_transform"] = "log1p"
    if metric is Metric.MAPE and values is not None and values.min() > 0:
        defaults["target_transform"] = "log_median"
    if metric in (Metric.MAE, Metric.MAPE) and "absolute_error" in get_learner_spec(learner).losses:
        defaults["loss"] = "absolute_error"
    return params if {"loss", "target_transform"} & params.keys() else params | defaults


def list_variants(
    learner: str, params: dict[str, Any], values: FloatArray | None
) -> list[dict[str, Any]]:
    """Return other `params` of `learner` that are worth trying for the shape of `values`."""
    if values is None or {"loss", "target_transform"} & params.keys():
        return []
    is_skewed = has_long_upper_tail(values)
    variants = [{"target_transform": "log"}] * is_skewed
    if values.min() >= 0 and values.mean() < _MAX_MEAN_TO_STD * values.std():
        is_count = bool((values == np.rint(values)).all())
        has_many_zeros = np.mean(values == 0) > _MIN_TWEEDIE_ZERO_FRACTION
        losses = ["poisson"] * is_count + ["tweedie"] * bool(
            has_many_zeros or (is_skewed and not is_count)
        )
        variants += [{"loss": loss} for loss in losses if loss in get_learner_spec(learner).losses]
    return [params | variant for variant in variants]
