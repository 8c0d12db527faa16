"""The interface of an objective."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from curvecast.core.arrays import Array, FloatArray, Int32Array
from curvecast.metrics.calibration import Calibration
from curvecast.metrics.metric import TASK_METRICS, Metric

MAX_MEMBERS, MIN_MEMBER_WEIGHT = 8, 0.02


@dataclass(frozen=True)
class Objective(ABC):
    """The true targets of some rows, with the scores and the loss of a model's outputs on them.

    `outputs` are (n_rows, n_outputs): probabilities, or z-scores. `predicted` labels replace the
    most probable classes. A term is the one number per row on which its loss depends. Terms are
    linear in the outputs, so those of a blend are the weighted mean of its members'.
    """

    targets: Array
    weights: FloatArray | None
    metric: Metric
    """What the user asked to optimize."""

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: slice | Array) -> Self:
        weights = None if self.weights is None else self.weights[rows]
        return replace(self, targets=self.targets[rows], weights=weights)

    @cached_property
    def normalized_weights(self) -> FloatArray:
        """(n_rows,), summing to 1 unless all weights are 0."""
        weights = np.ones(len(self)) if self.weights is None else self.weights
        return weights / max(weights.sum(), 1e-300)

    @property
    def metrics(self) -> tuple[Metric, ...]:
        """All those of the task."""
        return TASK_METRICS[self.metric.task]

    @property
    def guiding_metric(self) -> Metric:
        """The metric by which a race decides what to try next."""
        return self.metric

    def compute_scores(
        self, outputs: Array, predicted: Array | None = None
    ) -> dict[Metric, float | None]:
        """Return the score by each of `metrics`."""
        return {metric: self.compute_score(metric, outputs, predicted) for metric in self.metrics}

    def compute_loss(self, terms: Array) -> float:
        """Return the weighted mean of `compute_losses`."""
        return float(self.normalized_weights @ self.compute_losses(terms))

    def get_unit(self, metric: Metric) -> float:
        """Return the `unit` with which `to_log_scale_loss` converts a score by `metric`."""
        return 1

    def fit_decision_weights(self, outputs: Array) -> list[float]:
        """Return the class weights that maximize `metric`, or none if the argmax already does."""
        return []

    @abstractmethod
    def compute_score(
        self, metric: Metric, outputs: Array, predicted: Array | None = None
    ) -> float | None:
        """Return the score by `metric`, or None if these rows do not define it."""

    @abstractmethod
    def compute_baseline_scores(self) -> dict[Metric, float | None]:
        """Return the scores of the best constant prediction."""

    @abstractmethod
    def select_terms(self, outputs: Array) -> Array:
        """Return the (n_rows,) terms of `outputs`."""

    @abstractmethod
    def compute_losses(self, terms: Array) -> Array:
        """Return each row's loss, which early stopping, calibration and blending minimize."""

    @abstractmethod
    def fit_calibration(self, outputs: Array, initial: Calibration | None = None) -> Calibration:
        """Return the calibration of `outputs` with the lowest loss. `initial` is a first guess."""

    @abstractmethod
    def fit_blend_weights(self, terms: Array) -> FloatArray:
        """Return weights for the (n_models, n_rows) `terms` that sum to 1, most of them 0."""

    def compute_class_variances(
        self, outputs: Array, labels: Int32Array, n_classes: int
    ) -> FloatArray:
        """Return v, such that the default metric's loss has the variance sum(v / n).

        n[c] is the number of scored rows with the class, or the quantile bin, c in `labels`.
        """
        losses = self.compute_losses(self.select_terms(outputs))
        fractions = np.bincount(labels, self.normalized_weights, n_classes)
        return fractions**2 * self._compute_variances(losses, labels, n_classes)

    def _compute_variances(self, values: Array, labels: Int32Array, n_classes: int) -> FloatArray:
        def average_by_class(terms: Array) -> FloatArray:
            totals = np.maximum(np.bincount(labels, self.normalized_weights, n_classes), 1e-300)
            return np.bincount(labels, self.normalized_weights * terms, n_classes) / totals

        return average_by_class((values - average_by_class(values)[labels]) ** 2)
