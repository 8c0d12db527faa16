"""The objective of regression. Its loss is the user's metric, relative to a constant's.

Calibration and blending are least-squares problems. For a metric other than the squared error they
are reweighted a few times, and a step is taken only if the metric agrees.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from curvecast.core.arrays import Array, FloatArray
from curvecast.metrics.calibration import Calibration
from curvecast.metrics.metric import Metric
from curvecast.metrics.objectives.base import MAX_MEMBERS, MIN_MEMBER_WEIGHT, Objective
from curvecast.metrics.regression_scores import compute_row_errors, score_values
from curvecast.tabular.target_scale import TargetScale

# A member may extrapolate beyond the targets by this fraction of their range.
_EXTRAPOLATION_MARGIN = 0.3
_N_REWEIGHTINGS = 4
# Absolute errors below this fraction of their mean are treated as squared.
_HUBER_FRACTION = 0.3
# Prior standard deviations, of a calibration's offset relative to the error, and of its slope.
_OFFSET_PRIOR, _SLOPE_PRIOR, _SLOPE_BOUNDS = 0.1, 0.15, (0.05, 5.0)
# The penalty on squared blend weights, in units of the best model's loss on one row.
_RIDGE_ROWS = 10
_MAX_FIRST_STEP_LOSS_RATIO = 1.05


@dataclass(frozen=True)
class RegressionObjective(Objective):
    """The targets are in their own unit, and a term is a predicted z-score."""

    scale: TargetScale
    bounds: tuple[float, float]
    """Those of `Calibration`. A subset of the rows inherits them."""

    @classmethod
    def from_values(
        cls, values: FloatArray, weights: FloatArray | None, metric: Metric, scale: TargetScale
    ) -> RegressionObjective:
        low, high = scale.encode(np.array([values.min(), values.max()]))
        margin = _EXTRAPOLATION_MARGIN * (high - low) + 1e-3
        bounds = round(float(low - margin), 4), round(float(high + margin), 4)
        return cls(values, weights, metric, scale, bounds)

    def compute_score(
        self, metric: Metric, outputs: Array, predicted: Array | None = None
    ) -> float | None:
        values = self.scale.decode(outputs[:, 0])
        return score_values(metric, self.targets, values, self.normalized_weights)

    def compute_baseline_scores(self) -> dict[Metric, float | None]:
        return {metric: self._score_constant(metric) for metric in self.metrics} | {Metric.R2: 0.0}

    def get_unit(self, metric: Metric) -> float:
        return (metric.is_error_size and self._score_constant(metric)) or 1

    def select_terms(self, outputs: Array) -> Array:
        return outputs[:, 0]

    def compute_losses(self, terms: Array) -> Array:
        errors = compute_row_errors(self.metric, self.targets, self.scale.decode(terms))
        return errors / self._baseline_error

    def fit_calibration(self, outputs: Array, initial: Calibration | None = None) -> Calibration:
        """Shrink each step by its sandwich variance, so that no outlier decides it."""
        inputs = outputs[:, 0].astype(np.float64).clip(*self.bounds)
        slope, offset, loss = 1.0, 0.0, self.compute_loss(inputs)
        for _ in range(self._n_steps):
            residuals, weights = self._linearize(slope * inputs + offset)
            center = weights @ inputs
            offset_prior = _OFFSET_PRIOR * float(weights @ residuals**2) ** 0.5
            shift = _shrink_coefficient(np.ones(len(inputs)), residuals, weights, offset_prior)
            change = _shrink_coefficient(inputs - center, residuals, weights, _SLOPE_PRIOR)
            new_slope = float(np.clip(slope + change, *_SLOPE_BOUNDS))
            new_offset = offset + shift - (new_slope - slope) * center
            if (new_loss := self.compute_loss(new_slope * inputs + new_offset)) >= loss:
                break
            slope, offset, loss = new_slope, new_offset, new_loss
        return Calibration(float(f"{slope:.8g}"), float(f"{offset:.8g}"), self.bounds)

    def fit_blend_weights(self, terms: Array) -> FloatArray:
        """Start from the best model. The first step may lose a little, for its regularization."""
        losses = np.array([self.compute_loss(row) for row in terms])
        weights, max_loss = (
            np.eye(len(terms))[losses.argmin()],
            _MAX_FIRST_STEP_LOSS_RATIO * losses.min(),
        )
        for _ in range(self._n_steps):
            residuals, row_weights = self._linearize(blend := weights @ terms)
            errors = (blend + residuals - terms) * np.sqrt(row_weights)
            proposal = _minimize_on_simplex(errors @ errors.T, _RIDGE_ROWS / max(len(self), 1))
            if (loss := self.compute_loss(proposal @ terms)) > max_loss:
                break
            weights, max_loss = proposal, loss
        return weights

    @property
    def _n_steps(self) -> int:
        return 1 if self.metric in (Metric.RMSE, Metric.R2) else _N_REWEIGHTINGS

    @cached_property
    def _baseline_error(self) -> float:
        errors = compute_row_errors(self.metric, self.targets, self._fit_constant(self.metric))
        return float(self.normalized_weights @ errors) or self.scale.std

    def _score_constant(self, metric: Metric) -> float | None:
        return score_values(
            metric, self.targets, self._fit_constant(metric), self.normalized_weights
        )

    def _fit_constant(self, metric: Metric) -> FloatArray:
        """Return the constant prediction that is best by `metric`, for each row."""
        values, weights = self.targets, self.normalized_weights
        if metric is Metric.RMSLE:
            constant = np.expm1(weights @ np.log1p(np.maximum(values, 0)))
        elif metric in (Metric.MAE, Metric.MAPE) and weights.any():
            weights = weights / abs(values) if metric is Metric.MAPE and values.all() else weights
            constant = np.quantile(values, 0.5, weights=weights, method="inverted_cdf")
        else:
            constant = weights @ values
        return np.full(len(values), constant)

    def _linearize(self, terms: Array) -> tuple[FloatArray, FloatArray]:
        """Return the residuals and row weights of the squared loss that approximates ours."""
        predicted, weights = self.scale.decode(terms), self.normalized_weights
        residuals = self.targets - predicted
        if self.metric is Metric.RMSLE:
            slopes = 1 + (predicted := np.maximum(predicted, 0))
            residuals = (np.log1p(self.targets) - np.log1p(predicted)) * slopes
            weights = weights / slopes**2
        elif self.metric in (Metric.MAE, Metric.MAPE):
            units = abs(self.targets) if self.metric is Metric.MAPE else 1
            errors = abs(residuals) / units
            floor = _HUBER_FRACTION * (weights @ errors) or 1
            weights = weights / np.maximum(errors, floor) / units**2
        return residuals / self.scale.std, weights / max(weights.sum(), 1e-300)


def _shrink_coefficient(
    inputs: FloatArray, residuals: FloatArray, weights: FloatArray, prior_std: float
) -> float:
    """Return the posterior mean of the regression of `residuals` on `inputs`."""
    products, curvature = weights * inputs * residuals, weights @ inputs**2
    precision = (curvature * prior_std) ** 2 + products @ products
    return float(products.sum() * curvature * prior_std**2 / precision) if precision else 0.0


def _minimize_on_simplex(gram: FloatArray, relative_ridge: float) -> FloatArray:
    """Minimize w'`gram`w plus a ridge, dropping the lightest model until the weights are valid."""
    ridge = relative_ridge * gram.diagonal().min() + 1e-12 * gram.diagonal() + 1e-30
    system, active = gram + np.diag(ridge), np.arange(len(gram))
    while True:
        solution = np.linalg.solve(system[np.ix_(active, active)], np.ones(len(active)))
        solution /= solution.sum()
        if solution.min() >= MIN_MEMBER_WEIGHT and len(active) <= MAX_MEMBERS:
            return np.bincount(active, solution, len(gram))
        active = np.delete(active, solution.argmin())
