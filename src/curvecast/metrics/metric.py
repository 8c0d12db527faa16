"""The metric names. They are separate from `scores`, so that using one does not import NumPy."""

import math
from enum import StrEnum

from curvecast.core.errors import InvalidInput
from curvecast.tabular.task import Task


class Metric(StrEnum):
    ROC_AUC = "roc_auc"
    LOG_LOSS = "log_loss"
    ACCURACY = "accuracy"
    BALANCED_ACCURACY = "balanced_accuracy"
    PRECISION = "precision"
    RECALL = "recall"
    SPECIFICITY = "specificity"
    F1 = "f1"
    MCC = "mcc"
    YOUDEN = "youden"
    DISCRIMINANT_POWER = "discriminant_power"
    AUPRC = "auprc"
    ONE_MINUS_RMSE = "one_minus_rmse"
    RMSA = "rmsa"
    COMBO = "combo"
    RMSE = "rmse"
    MAE = "mae"
    R2 = "r2"
    RMSLE = "rmsle"
    MAPE = "mape"

    @property
    def task(self) -> Task:
        is_regression = self.is_error_size or self is Metric.R2
        return Task.REGRESSION if is_regression else Task.CLASSIFICATION

    @property
    def is_error_size(self) -> bool:
        """Whether its values mean little without that of a constant prediction beside them."""
        return self in (Metric.RMSE, Metric.MAE, Metric.RMSLE, Metric.MAPE)

    @property
    def higher_is_better(self) -> bool:
        return self is not Metric.LOG_LOSS and not self.is_error_size

    @property
    def bounds(self) -> tuple[float, float]:
        if self is Metric.DISCRIMINANT_POWER:
            return -math.inf, math.inf
        if self is Metric.R2:
            return -math.inf, 1
        if not self.higher_is_better:
            return 0, math.inf
        return (-1 if self in (Metric.MCC, Metric.YOUDEN) else 0), 1


TASK_METRICS = {task: tuple(metric for metric in Metric if metric.task is task) for task in Task}
DEFAULT_METRICS = (Metric.ROC_AUC, Metric.LOG_LOSS, Metric.RMSE)


def get_default_metric(n_outputs: int) -> Metric:
    """Return the metric for a model with one output per class or, in regression, only one."""
    return {1: Metric.RMSE, 2: Metric.ROC_AUC}.get(n_outputs, Metric.LOG_LOSS)


def resolve_metric(metric: Metric | None, n_outputs: int) -> Metric:
    """Return `metric` or else the default. Raise `InvalidInput` if it is the other task's."""
    default = get_default_metric(n_outputs)
    if metric and metric.task is not default.task:
        raise InvalidInput(
            f"`metric` {metric} is for {metric.task}, but the task is {default.task}. Choose from "
            f"{', '.join(TASK_METRICS[default.task])}, or train with `task` set to {metric.task}."
        )
    return metric or default


def convert_score_to_loss(metric: Metric, value: float) -> float:
    """Return the loss, for which lower is better, of the score `value`."""
    return 1 - value if metric.higher_is_better else value


def convert_loss_to_score(metric: Metric, loss: float) -> float:
    """Invert `convert_score_to_loss`."""
    return 1 - loss if metric.higher_is_better else loss
