"""Censored regression of one cost (time or memory) of one candidate, at each operating point."""

from dataclasses import dataclass, field, replace

import numpy as np

from curvecast.core.arrays import BoolArray, Float32Array, FloatArray, IntArray
from curvecast.selector.archive import stored_as
from curvecast.selector.cost_features import IS_SUPERLINEAR
from curvecast.selector.regression import INTERVAL_QUANTILES, NystroemBasis

_CONTENT_PENALTY = 0.1
_GAUSS_NEWTON_STEPS = 6
# Superlinear terms must reduce the error to this fraction. Otherwise they only fit noise, and
# diverge on a large table.
_MAX_SUPERLINEAR_ERROR_RATIO = 0.75


@dataclass(frozen=True)
class CostScale:
    """Two thresholds in the unit of a cost, which weight its errors."""

    noise_floor: float
    """Errors on smaller costs are noise, and change no ranking."""
    saturation: float
    """Weights grow up to this cost, since large costs vary more and are those that hit limits."""


@dataclass(frozen=True)
class ScalingLaw:
    """A sum of shape terms times a content factor. Each array has one row per operating point.

    The logarithm of the factor is a kernel regression on similar training tables. It decays to 0
    far from them, so it cannot diverge.
    """

    term_weights: FloatArray = field(metadata=stored_as("terms"))
    content_weights: Float32Array = field(metadata=stored_as("content"))
    interval_factors: FloatArray = field(metadata=stored_as("spread"))
    """(n_points, 2): multiply a forecast by these to get the bounds of its interval."""


@dataclass(frozen=True)
class CostData:
    """The training data of a `ScalingLaw`. Each array has one row per run."""

    terms: FloatArray
    kernel: FloatArray
    costs: FloatArray
    """(n_runs, n_points)."""
    censored: BoolArray
    """Mask of the `costs` that are only lower bounds."""
    calibrates_interval: BoolArray
    """Mask of the runs whose errors set the interval. CPU time varies less than wall time."""

    def __getitem__(self, runs: BoolArray) -> CostData:
        return CostData(*(values[runs] for values in vars(self).values()))


def fit_scaling_law(
    data: CostData, folds: IntArray | None, basis: NystroemBasis, scale: CostScale
) -> tuple[ScalingLaw, FloatArray]:
    """Fit a law to `data`, and return it with each run's out-of-fold error at its last point.

    `folds` has each run's fold. With None, the interval has no width and the errors are NaN.
    """
    term_weights, content_weights = _fit_weights(data, basis, scale)
    factors, errors = np.ones(2), np.full(len(data.costs), np.nan)
    if folds is not None:
        factors, errors = _fit_interval(data, folds, basis, scale)
    repeats = len(term_weights), 1
    content_rows = np.tile(content_weights.astype(np.float32), repeats)
    return ScalingLaw(term_weights, content_rows, np.tile(factors, repeats)), errors


def compute_cost_error(costs: FloatArray, forecasts: FloatArray, scale: CostScale) -> FloatArray:
    """Return the absolute log ratio of `costs` to `forecasts`, with the noise floor added."""
    return abs(np.log((costs + scale.noise_floor) / (forecasts + scale.noise_floor)))


def fit_term_weights(terms: FloatArray, costs: FloatArray, censored: BoolArray) -> FloatArray:
    """Return the non-negative weights of `terms` that minimise the squared error of log `costs`.

    `terms` is (n_runs, k * n_terms). A `censored` cost is a lower bound, and NaN is missing.
    """
    usable = costs > 0
    if not (usable & ~censored).any():
        return np.zeros(terms.shape[1])
    terms, costs, censored = terms[usable], costs[usable], censored[usable]
    is_linear = ~np.resize(IS_SUPERLINEAR, terms.shape[1])
    restricted, restricted_error = _run_gauss_newton(terms * is_linear, costs, censored)
    full, full_error = _run_gauss_newton(terms, costs, censored)
    return full if full_error < _MAX_SUPERLINEAR_ERROR_RATIO * restricted_error else restricted


def _run_gauss_newton(
    terms: FloatArray, costs: FloatArray, censored: BoolArray
) -> tuple[FloatArray, float]:
    """Return the weights and their error, by damped steps of non-negative least squares."""
    from scipy.optimize import nnls  # Slow to import, and only fitting needs it.

    weights, forecast, active = None, costs, ~censored
    for _ in range(_GAUSS_NEWTON_STEPS):
        jacobian = terms[active] / forecast[active, None]
        norms = np.maximum(np.linalg.norm(jacobian, axis=0), 1e-300)
        targets = 1 + np.log(costs / forecast)[active]
        step = nnls(jacobian / norms, targets, maxiter=50 * terms.shape[1])[0] / norms
        weights = step if weights is None else (weights + step) / 2
        forecast = np.maximum(terms @ weights, costs * 1e-3)
        active = ~censored | (forecast < costs)
    assert weights is not None
    return weights, float(np.sum(np.log(costs / forecast)[active] ** 2))


def _fit_weights(
    data: CostData, basis: NystroemBasis, scale: CostScale
) -> tuple[FloatArray, FloatArray]:
    """Return the term weights of each operating point, and the content weights that all share."""
    costs, censored = data.costs.T, data.censored.T
    forecasts = data.terms @ fit_term_weights(data.terms, costs[-1], censored[-1])
    # A lower bound is informative only where the forecast is below it.
    usable = (costs[-1] > 0) & (forecasts > 0) & ~(censored[-1] & (costs[-1] < forecasts))
    kernel, forecasts = data.kernel[usable], forecasts[usable]
    # Kernel ridge regression of log(cost / forecast), in which small forecasts have less weight.
    weighted = kernel.T * forecasts / (forecasts + scale.noise_floor)
    system = weighted @ kernel + _CONTENT_PENALTY * basis.gram_matrix
    content_weights = np.linalg.solve(system, weighted @ np.log(costs[-1][usable] / forecasts))
    scaled = data.terms * np.exp(data.kernel @ content_weights)[:, None]
    term_weights = [fit_term_weights(scaled, *point) for point in zip(costs, censored, strict=True)]
    return np.array(term_weights), content_weights


def _fit_interval(
    data: CostData, folds: IntArray, basis: NystroemBasis, scale: CostScale
) -> tuple[FloatArray, FloatArray]:
    """Return the interval quantiles of measured cost over out-of-fold forecast, and the errors."""
    middle_and_last = [data.costs.shape[1] // 2, -1]
    costs, censored = data.costs[:, middle_and_last], data.censored[:, middle_and_last]
    data, forecasts = replace(data, costs=costs, censored=censored), np.zeros_like(costs)
    for holdout in (folds == fold for fold in np.unique(folds)):
        term_weights, content_weights = _fit_weights(data[~holdout], basis, scale)
        factors = np.exp(data.kernel[holdout] @ content_weights)
        forecasts[holdout] = data.terms[holdout] @ term_weights.T * factors[:, None]
    usable = (forecasts > 0) & (costs > np.where(censored, forecasts, 0))
    errors = np.where(censored, np.nan, compute_cost_error(costs, forecasts, scale))[:, -1]
    usable &= data.calibrates_interval[:, None]
    if not usable.any():
        return np.ones(2), errors
    ratios = ((costs + scale.noise_floor) / (forecasts + scale.noise_floor))[usable]
    weights = np.minimum(forecasts[usable], scale.saturation)
    low, high = np.quantile(ratios, INTERVAL_QUANTILES, weights=weights, method="inverted_cdf")
    return np.array([min(low, 1), max(high, 1)]), errors
