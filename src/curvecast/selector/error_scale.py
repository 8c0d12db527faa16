"""The expected size of a corrected forecast's error: independent sources, added in quadrature."""

import numpy as np

from curvecast.core.arrays import FloatArray
from curvecast.selector.meta_dataset import MetaFeatures
from curvecast.selector.observations import MIN_LOG_SCALE_LOSS, Observations, get_values
from curvecast.tabular.dataset import TEST_FRACTION

_MIN_VARIANCE, _MAX_TERM = 1e-5, 3


def build_scale_terms(
    features: MetaFeatures, seen: Observations, level: float, use_pilots: bool
) -> FloatArray:
    """Return a size for each source of error, given the log-scale loss `level`."""
    names = "rows", "minority_rows", "classes"
    rows, minority_rows, classes = get_values(features, *names)
    is_binary, signal = classes == 2, np.tanh(2 * seen.skill)
    # The score of an easy table rests on the few rows that a model gets wrong.
    # Likewise, a squared error rests on the few rows in a heavy tail.
    tail_weight = max((features.get("target_kurtosis") or 0) / 3, 1)
    effective_rows = 2 * minority_rows if is_binary else rows / tail_weight
    count_noise = np.sqrt(np.exp(min(seen.skill, 4)) / max(effective_rows, 1))
    # Near the floor of the loss there is little room for error.
    headroom = np.clip(1 - np.exp(MIN_LOG_SCALE_LOSS - level), 0.1, 1)
    names = "pilot_holdout_error", "pilot_total_error", "pilot_total_rows"
    pilot_error, total_error, total_rows = get_values(features, *names)
    test_error = total_error * np.sqrt(total_rows / (TEST_FRACTION * rows))
    loss = max(np.exp(level), 1e-3)
    terms = (
        *(use_pilots * np.nan_to_num([pilot_error, test_error]) / loss),
        *(headroom * count_noise * np.array([is_binary, not is_binary, signal])),
        *(headroom * signal * np.array([1, min(seen.skill, 3), rows**-0.5, seen.horizon])),
        *(seen.slope * np.array([1, seen.horizon])),
        seen.blend_gain,
    )
    return np.minimum(np.abs(terms), _MAX_TERM)


def compute_scale(terms: FloatArray, weights: FloatArray) -> FloatArray:
    """Return the expected absolute error for `terms`, (..., n_terms)."""
    return np.sqrt(terms**2 @ weights + _MIN_VARIANCE)


def fit_scale_weights(terms: FloatArray, errors: FloatArray, row_weights: FloatArray) -> FloatArray:
    """Return the non-negative weights that maximise the Laplace likelihood of `errors`."""
    from scipy.optimize import minimize  # Slow to import, and only fitting needs it.

    units = 1 / np.maximum((terms**2).mean(axis=0), 1e-9)

    def compute_objective(log_weights: FloatArray) -> tuple[float, FloatArray]:
        weights = units * np.exp(log_weights)
        scales = compute_scale(terms, weights)
        slopes = row_weights * (1 - abs(errors) / scales) / (2 * scales**2)
        objective = row_weights @ (abs(errors) / scales + np.log(scales))
        return float(objective), slopes @ terms**2 * weights

    start, bounds = np.full(len(units), -5.0), [(-20, 3)] * len(units)
    result = minimize(compute_objective, start, jac=True, method="L-BFGS-B", bounds=bounds)
    return units * np.exp(result.x)
