"""The regression of a blend's log-scale loss on that of the best single model."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from curvecast.core.arrays import FloatArray, IntArray
from curvecast.selector.meta_dataset import MetaFeatures
from curvecast.selector.observations import MIN_LOG_SCALE_LOSS, Observations

# Half of the gain from time is reached at this ratio of the race's work to the top candidates'.
_HALF_GAIN_WORK_RATIO = 3
_PENALTY, _HUBER_THRESHOLD, _N_REWEIGHTINGS = 3, 0.05, 6
# Two races on one table share the error of its level, so their difference is this much more exact.
_DIFFERENCE_WEIGHT = 2


@dataclass(frozen=True)
class BlendModel:
    """The weights of `build_blend_terms` for one metric."""

    metric: NDArray[np.str_]
    weights: FloatArray


def build_blend_terms(
    features: MetaFeatures, seen: Observations, single_losses: FloatArray, work_ratios: FloatArray
) -> FloatArray:
    """Return (n_budgets, n_terms). The first term falls from its maximum to 0 with the work."""
    # Neither a table without signal nor one that is already solved has anything to gain.
    room = np.tanh(2 * seen.skill) * np.tanh(single_losses.min() - MIN_LOG_SCALE_LOSS)
    shortfalls = 1 / (1 + work_ratios / _HALF_GAIN_WORK_RATIO)
    smallness = min(10 / (features["rows"] or 1) ** 0.5, 1)
    constants = room, room * smallness, room * min(seen.skill, 3) / 3, seen.slope, seen.blend_gain
    return np.column_stack([room * shortfalls, np.tile(constants, (len(shortfalls), 1))])


def fit_blend_weights(terms: FloatArray, offsets: FloatArray, tables: IntArray) -> FloatArray:
    """Regress each race's `offsets` on its `terms`. `tables` has the index of each one's split.

    The first weight is at least 0, so that no forecast gets worse with more time.
    """
    from scipy.optimize import lsq_linear  # Slow to import, and only fitting needs it.

    is_same = tables[:, None] == tables
    means = is_same / is_same.sum(axis=1, keepdims=True)
    deviations = _DIFFERENCE_WEIGHT * (np.eye(len(tables)) - means)
    transform = np.vstack([means / is_same.sum(axis=1, keepdims=True) ** 0.5, deviations])
    design, targets, n_terms = transform @ terms, transform @ offsets, terms.shape[1]
    lower, weights = np.r_[0, np.full(n_terms - 1, -np.inf)], np.zeros(n_terms)
    for _ in range(_N_REWEIGHTINGS):
        roots = np.maximum(abs(targets - design @ weights), _HUBER_THRESHOLD) ** -0.5
        system = np.vstack([roots[:, None] * design, _PENALTY**0.5 * np.eye(n_terms)])
        weights = lsq_linear(system, np.r_[roots * targets, np.zeros(n_terms)], (lower, np.inf)).x
    return weights
