"""Inputs of the quality model: a subset of the meta-features, and contrasts between probes."""

from collections.abc import Sequence

import numpy as np

from curvecast.core.arrays import FloatArray
from curvecast.metrics.loss_scale import LOSS_FLOOR
from curvecast.metrics.metric import Metric
from curvecast.selector.meta_dataset import MEASURED_TRAIN_FRACTION, MetaFeatures
from curvecast.tabular.task import Task

PROBE_LOSS_NAMES = {
    Metric.ROC_AUC: "auc_loss",
    Metric.LOG_LOSS: "log_loss",
    Metric.ACCURACY: "error",
    Metric.RMSE: "mse",
}
PROXY_METRICS = tuple(PROBE_LOSS_NAMES)
"""The metrics that probes are scored by. Each is the proxy for the metrics that behave like it."""
_LOG_FEATURES = ("rows", "columns", "classes", "minority_fraction", "probed_rows_large")
_RAW_FEATURES = ("nominal_fraction", "binary_fraction", "missing_fraction", "class_balance")
_TARGET_FEATURES = ("target_skew", "target_kurtosis", "target_mode_fraction")
# Differences between the probes' log-scale losses matter most below this, and are compressed above.
_CONTRAST_SCALE = 0.3


def list_proxy_metrics(task: Task) -> list[Metric]:
    return [metric for metric in PROXY_METRICS if metric.task is task]


def get_proxy_metric(metric: Metric) -> Metric:
    """Return the member of `PROXY_METRICS` that behaves most like `metric`."""
    if metric.task is Task.REGRESSION:
        return Metric.RMSE
    if metric in (Metric.ROC_AUC, Metric.AUPRC):
        return Metric.ROC_AUC
    if metric in (Metric.LOG_LOSS, Metric.ONE_MINUS_RMSE, Metric.RMSA):
        return Metric.LOG_LOSS
    return Metric.ACCURACY


def stack_meta_features(tables: Sequence[MetaFeatures], names: Sequence[str]) -> FloatArray:
    """Return a (n_tables, n_names) matrix, with NaN where a value is undefined or absent."""
    return np.array([[table.get(name) for name in names] for table in tables], np.float64)


def hide_class_balance(proxy: Metric, values: FloatArray, names: Sequence[str]) -> FloatArray:
    """For AUC, return `values` with NaN for what reveals the class balance, so no fit can use it.

    A rare class lowers the log loss and the error rate even of a useless model, but not its AUC.
    """
    suffixes = "_log_loss", "_error", "minority_fraction", "class_balance"
    is_hidden = [proxy is Metric.ROC_AUC and name.endswith(suffixes) for name in names]
    return np.where(is_hidden, np.nan, values)


def build_features(proxy: Metric, values: FloatArray, names: Sequence[str]) -> FloatArray:
    """Return a few dozen features per table for the metric `proxy`. They may contain NaN.

    `values` is the (n_tables, n_names) matrix of the meta-features in `names`.
    """

    def get_columns(*selected: str) -> FloatArray:
        return values[:, [names.index(name) for name in selected]]

    def get_probe_losses(loss_name: str) -> FloatArray:
        selected = [n for n in names if n.startswith("probe_") and n.endswith(f"_{loss_name}")]
        return np.log(get_columns(*selected) + LOSS_FLOOR)

    def average_best(losses: FloatArray) -> FloatArray:
        return np.sort(losses, axis=1)[:, :3].mean(axis=1, keepdims=True)

    losses = get_probe_losses(loss_name := PROBE_LOSS_NAMES[proxy])
    log_levels = np.log(np.maximum(get_columns("nominal_levels_max"), 1))
    is_binary = get_columns("classes") == 2
    shape = np.log(get_columns(*_LOG_FEATURES)), log_levels, get_columns(*_RAW_FEATURES), is_binary
    difficulty = [
        average_best(get_probe_losses(PROBE_LOSS_NAMES[m])) for m in list_proxy_metrics(proxy.task)
    ]
    if proxy.task is Task.REGRESSION:
        difficulty.append(np.arcsinh(get_columns(*_TARGET_FEATURES)))
    quarter, standard, large, linear = (
        np.log(get_columns(f"probe_{name}_{loss_name}") + LOSS_FLOOR)
        for name in ("boosting_quarter", "boosting", "boosting_large", "linear_large")
    )
    rows, probed, probed_large = (
        np.log(get_columns(name)) for name in ("rows", "probed_rows", "probed_rows_large")
    )
    # Extrapolate the learning curve, in log-log space, to the training rows that no probe used.
    slope = np.minimum(large - quarter, 0) / (probed_large - probed + np.log(4))
    unused = np.maximum(rows + np.log(MEASURED_TRAIN_FRACTION) - probed_large, 0)
    trends = slope * unused, slope * (unused + probed_large - probed), (large - linear) * unused
    contrasts = np.arcsinh((losses - average_best(losses)) / _CONTRAST_SCALE)
    return np.hstack([*shape, *difficulty, contrasts, large - standard, unused, *trends])
