"""The objective of classification. Its loss is the log loss, whatever the metric."""

from dataclasses import dataclass

import numpy as np

from curvecast.core.arrays import Array, FloatArray, Int32Array
from curvecast.metrics.calibration import Calibration, compute_logits, softmax
from curvecast.metrics.metric import Metric, get_default_metric
from curvecast.metrics.objectives.base import MAX_MEMBERS, MIN_MEMBER_WEIGHT, Objective
from curvecast.metrics.scores import score, score_all

_INVERSE_TEMPERATURE_BOUNDS = 0.05, 5.0
_MAX_NEWTON_STEPS, _TOLERANCE = 8, 0.01
# Run to convergence, blend weights would fit the noise in the rows. More rows allow more rounds.
_MIN_ROUNDS, _MAX_ROUNDS = 20, 200
# The argmax is already optimal for accuracy. Recall or precision alone has a degenerate optimum.
TUNED_METRICS = (Metric.F1, Metric.BALANCED_ACCURACY, Metric.MCC, Metric.YOUDEN)
_PRIOR_EXPONENTS = np.linspace(0, 1.25, 11)
_ODDS_FACTORS = np.exp(np.linspace(-1.5, 1.5, 13))


@dataclass(frozen=True)
class ClassificationObjective(Objective):
    """The targets are labels from 0, and a term is the probability of the true class."""

    n_classes: int

    @property
    def guiding_metric(self) -> Metric:
        """The default, since a metric of labels is too noisy."""
        return get_default_metric(self.n_classes)

    def compute_score(
        self, metric: Metric, outputs: Array, predicted: Array | None = None
    ) -> float | None:
        return score(metric, self.targets, outputs, self.weights, predicted)

    def compute_scores(
        self, outputs: Array, predicted: Array | None = None
    ) -> dict[Metric, float | None]:
        return score_all(self.targets, outputs, self.weights, predicted)

    def compute_baseline_scores(self) -> dict[Metric, float | None]:
        priors = np.bincount(self.targets, self.normalized_weights, self.n_classes)
        scores = score_all(np.arange(self.n_classes), np.tile(priors, (self.n_classes, 1)), priors)
        return {metric: value and round(value, 4) for metric, value in scores.items()}

    def select_terms(self, outputs: Array) -> Array:
        return self._select_true_class(outputs) + 1e-12

    def compute_losses(self, terms: Array) -> Array:
        return -np.log(terms)

    def fit_calibration(self, outputs: Array, initial: Calibration | None = None) -> Calibration:
        """Fit the inverse temperature by Newton's method."""
        logits, weights = compute_logits(outputs), self.normalized_weights
        # Label smoothing by one row. Without it, error-free rows would give certain predictions.
        smoothing = 1 / (len(self) + 2)
        true_logits = self._select_true_class(logits.T)
        target_logit = weights @ ((1 - smoothing) * true_logits + smoothing * logits.mean(axis=0))
        value, (low, high) = initial.power if initial else 1.0, _INVERSE_TEMPERATURE_BOUNDS
        for _ in range(_MAX_NEWTON_STEPS):
            weighted = softmax(value * logits) * logits
            means = weighted.sum(axis=0)
            curvature = weights @ ((weighted * logits).sum(axis=0) - means**2)
            step = (target_logit - weights @ means) / max(curvature, 1e-9)
            previous, value = value, float(np.clip(value + step, value / 2, value * 2))
            value = min(max(value, low), high)
            if abs(value - previous) < _TOLERANCE:
                break
        return Calibration(round(value, 3))

    def fit_blend_weights(self, terms: Array) -> FloatArray:
        """Fit a mixture by a few rounds of expectation-maximization from equal weights."""
        n_rounds = int(np.clip(np.sqrt(len(self)), _MIN_ROUNDS, _MAX_ROUNDS))
        weights = np.ones(len(terms), terms.dtype)
        row_weights = self.normalized_weights.astype(terms.dtype) + 1e-12
        for round_index in range(n_rounds):
            weights *= terms @ (row_weights / (weights @ terms))
            if round_index == n_rounds * 3 // 4:  # The last rounds make up for the removed models.
                weights[np.argsort(-weights, kind="stable")[MAX_MEMBERS:]] = 0
        weights[weights < MIN_MEMBER_WEIGHT] = 0
        return weights.astype(np.float64) / weights.sum()

    def fit_decision_weights(self, outputs: Array) -> list[float]:
        if (metric := self.metric) not in TUNED_METRICS:
            return []
        priors = np.bincount(self.targets, self.normalized_weights, self.n_classes) + 0.5 / len(
            self
        )
        if self.n_classes == 2:
            base_odds = (priors[0] / priors[1]) ** (0.5 if metric in (Metric.F1, Metric.MCC) else 1)
            grid = np.column_stack([np.ones_like(_ODDS_FACTORS), base_odds * _ODDS_FACTORS])
        else:
            grid = priors ** -_PRIOR_EXPONENTS[:, None]
        scores = np.array([self.compute_score(metric, outputs * weights) or 0 for weights in grid])
        # Smoothed, since an isolated peak is noise.
        smoothed = np.convolve(np.pad(scores, 1, mode="edge"), [0.25, 0.5, 0.25], mode="valid")
        best = grid[smoothed.argmax()]
        return [float(f"{value:.4g}") for value in best / best.sum()]

    def compute_class_variances(
        self, outputs: Array, labels: Int32Array, n_classes: int
    ) -> FloatArray:
        """For two classes it is that of the ROC AUC, by DeLong's method."""
        if n_classes > 2:
            return super().compute_class_variances(outputs, labels, n_classes)
        # Each row's fraction of the other class that ranks below it, with ties as a half.
        ranks = np.unique(outputs[:, 1], return_inverse=True)[1]
        mass = np.array(
            [np.bincount(ranks, self.normalized_weights * (labels == c)) for c in (0, 1)]
        )
        below = (mass.cumsum(axis=1) - mass / 2) / np.maximum(mass.sum(axis=1), 1e-300)[:, None]
        return self._compute_variances(below[1 - labels, ranks], labels, n_classes)

    def _select_true_class(self, values: Array) -> Array:
        return values[np.arange(len(self)), self.targets]
