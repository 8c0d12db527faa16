"""One objective per task: all that the race, the searches and the pilots know of a task."""

from curvecast.core.arrays import FloatArray
from curvecast.metrics.metric import Metric, get_default_metric, resolve_metric
from curvecast.metrics.objectives.base import Objective
from curvecast.metrics.objectives.classification import ClassificationObjective
from curvecast.metrics.objectives.regression import RegressionObjective
from curvecast.metrics.regression_scores import check_metric_is_defined
from curvecast.tabular.dataset import Dataset

__all__ = [
    "ClassificationObjective",
    "Objective",
    "RegressionObjective",
    "make_objective",
    "select_metric",
]


def make_objective(rows: Dataset, metric: Metric | None = None) -> Objective:
    """Return the objective of `rows` for `metric`, by default that of their task."""
    metric = metric or get_default_metric(rows.n_outputs)
    if rows.values is None:
        return ClassificationObjective(rows.labels, rows.weights, metric, rows.n_classes)
    return RegressionObjective.from_values(rows.values, rows.weights, metric, rows.scale)


def select_metric(metric: Metric | None, n_outputs: int, values: FloatArray | None) -> Metric:
    """Like `resolve_metric`, and also check that the regression target `values` define it."""
    metric = resolve_metric(metric, n_outputs)
    if values is not None:
        check_metric_is_defined(metric, values)
    return metric
