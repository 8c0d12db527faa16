"""What real fits on a table say about it: its pilot runs or, without them, its probes."""

from dataclasses import dataclass

import numpy as np

from curvecast.core.arrays import FloatArray
from curvecast.metrics.loss_scale import LOSS_FLOOR, to_log_scale_loss
from curvecast.metrics.metric import Metric
from curvecast.selector.meta_dataset import MetaFeatures, get_score_unit
from curvecast.selector.quality_features import PROBE_LOSS_NAMES, get_proxy_metric
from curvecast.tabular.dataset import RARE_CLASS_ROWS, SAMPLE_ROWS
from curvecast.tabular.task import Task

# Each pilot, the probe that stands in for it, and its gain from more rows relative to boosting's.
_CLASSIFICATION_SOURCES = {
    "boosting": ("boosting_large", 1),
    "forest": ("forest", 1),
    "logistic": ("linear_large", 0.3),
    "lda": ("lda", 0.1),
    "qda": ("qda", 0.3),
    "svm": ("rbf", 1),
    "mlp": ("extra_trees", 1),
}
_SOURCES = {
    Task.CLASSIFICATION: _CLASSIFICATION_SOURCES,
    Task.REGRESSION: {
        name: _CLASSIFICATION_SOURCES[name]
        for name in ("boosting", "forest", "logistic", "svm", "mlp")
    }
    | {"log": ("log_boosting", 1)},
}
PILOT_NAMES = {task: tuple(sources) for task, sources in _SOURCES.items()}
MIN_LOG_SCALE_LOSS = np.log(LOSS_FLOOR)
CHANCE_AUC_LOSS = np.log(0.5 + LOSS_FLOOR)
# The slope of a learning curve decays as rows to this power, and is less ahead than behind.
_DECAY_EXPONENT, _FORWARD_SLOPE_RATIO, _MIN_SLOPE = -0.35, 0.7, -0.8
# A measured slope is noisy, so it is mixed with a typical one, which grows with the skill.
_SLOPE_PER_SKILL, _TYPICAL_SLOPE_WEIGHT = -0.12, 0.2
# A lead that was scored on this many rows is halved.
_HALF_LEAD_ROWS = 30
_SOFTMIN_TEMPERATURE, _MISSING_CONTRAST = 0.1, 0.5
_MAX_PROBE_SCORED_ROWS = 2_000
# Up to this z-score, an AUC above 0.5 may be luck, and only the minimum of its skill is forecast.
_CHANCE_Z_SCORE, _MIN_SKILL_FRACTION = 2.1, 0.25
# By chance, the best fit's z-score exceeds a single one's, and the mean of all varies less.
_BEST_FIT_BIAS, _MEAN_FIT_DEVIATION = 1.0, 0.75
# Cross-validation fits and scores on the same rows, so by chance its AUC varies this much more.
_CROSS_VALIDATION_INFLATION = 1.55


@dataclass(frozen=True)
class Observations:
    """The log-scale losses of the fits on one table, projected to one number of training rows."""

    level: float
    """The soft minimum of the losses. NaN if no fit has a score in this metric."""
    contrasts: FloatArray
    """Each loss minus `level`, in the order of `PILOT_NAMES`."""
    skill: float
    """How far `level` is below the loss of a constant prediction; 0 or more."""
    slope: float
    """Of boosting's loss against the logarithm of its rows; 0 or less."""
    horizon: float
    """How far the best fits were projected, in units that `slope` multiplies."""
    scored_rows: float
    blend_gain: float
    """The loss of the pilots' blend minus that of the best pilot."""
    last_gains: FloatArray
    """How much each fit was still improving when its iterations ran out."""

    @classmethod
    def from_features(
        cls, features: MetaFeatures, metric: Metric, train_rows: float, use_pilots: bool
    ) -> Observations:
        """Project the pilots in `features`, or the probes, to `train_rows` rows."""
        read = _read_pilots if use_pilots else _read_probes
        fits = read(features, metric)
        if not (has_scores := bool(np.isfinite(fits.losses).any())) or not (
            use_pilots or metric in PROBE_LOSS_NAMES
        ):
            fits, has_scores = read(features, get_proxy_metric(metric)), False
        skill = _compute_skill(features, metric, use_pilots)
        typical_slope = _SLOPE_PER_SKILL * min(skill, 3)
        measured = np.clip(np.nan_to_num(fits.slope, nan=typical_slope), _MIN_SLOPE, 0)
        slope = measured + _TYPICAL_SLOPE_WEIGHT * (typical_slope - measured)
        ratios = np.nan_to_num(train_rows / fits.rows, nan=1).clip(1e-3)
        horizons = (ratios**_DECAY_EXPONENT - 1) / _DECAY_EXPONENT
        gains = (
            _FORWARD_SLOPE_RATIO
            * slope
            * horizons
            * [gain for _, gain in _SOURCES[metric.task].values()]
        )
        losses = np.maximum(fits.losses + gains, MIN_LOG_SCALE_LOSS)
        if np.isnan(losses).all():
            return cls(np.nan, np.zeros(len(losses)), skill, slope, 0, 0, 0, np.zeros(len(losses)))
        third = np.sort(losses)[2]
        reliabilities = fits.scored_rows / (fits.scored_rows + _HALF_LEAD_ROWS)
        losses = np.where(losses < third, third + (losses - third) * reliabilities, losses)
        weights = np.nan_to_num(np.exp((np.nanmin(losses) - losses) / _SOFTMIN_TEMPERATURE))
        level = np.average(np.nan_to_num(losses), weights=weights)
        return cls(
            level=level if has_scores else np.nan,
            contrasts=np.nan_to_num(losses - level, nan=_MISSING_CONTRAST),
            skill=skill,
            slope=slope,
            horizon=np.average(horizons, weights=weights),
            scored_rows=np.nanmax(fits.scored_rows),
            blend_gain=np.nan_to_num(fits.blend_loss - np.nanmin(fits.losses)),
            last_gains=use_pilots
            * np.nan_to_num(
                get_values(
                    features, *(f"pilot_{name}_last_gain" for name in PILOT_NAMES[metric.task])
                )
            ),
        )


@dataclass(frozen=True)
class _Fits:
    """Arrays are in the order of `PILOT_NAMES`, with NaN for a fit that was not run."""

    losses: FloatArray
    rows: FloatArray
    scored_rows: FloatArray
    slope: float
    blend_loss: float = np.nan


def has_pilots(features: MetaFeatures) -> bool:
    return "pilot_total_rows" in features


def compute_skill_fraction(features: MetaFeatures, use_pilots: bool) -> float:
    """Return how much of a two-class AUC's distance from 0.5 to believe, given its noise."""
    rows, classes, minority = get_values(features, "rows", "classes", "minority_fraction")
    fits = (_read_pilots if use_pilots else _read_probes)(features, Metric.ROC_AUC)
    if classes != 2 or not (is_scored := ~np.isnan(fits.losses)).any():
        return 1
    rare_rows = fits.scored_rows[is_scored] * minority
    if not use_pilots:  # See `_sample_holdout` and `_iter_rotations`.
        sample_rows = min(rows, SAMPLE_ROWS)
        sampled = max(minority * sample_rows, min(minority * rows, RARE_CLASS_ROWS))
        rare_rows[:] = min(sampled * min(np.clip(rows / 4, 1_500, 5_000) / sample_rows, 1), 1_000)
    # The variance of an AUC under chance is (1 / positives + 1 / negatives) / 12.
    z_scores = (0.5 + LOSS_FLOOR - np.exp(fits.losses[is_scored])) * np.sqrt(
        12 * rare_rows * (1 - minority)
    )
    z_scores /= _CROSS_VALIDATION_INFLATION
    z_score = max(
        z_scores.max() - _BEST_FIT_BIAS, z_scores.mean() / _MEAN_FIT_DEVIATION, _CHANCE_Z_SCORE
    )
    return max(1 - (_CHANCE_Z_SCORE / z_score) ** 4, _MIN_SKILL_FRACTION)


def get_values(features: MetaFeatures, *names: str) -> FloatArray:
    """Return the entries `names` of `features`, with NaN where one is undefined or absent."""
    return np.array([features.get(name) for name in names], np.float64)


def _read_pilots(features: MetaFeatures, metric: Metric) -> _Fits:
    names = (*PILOT_NAMES[metric.task], "boosting_quarter", "blend")
    scores, rows, scored_rows = (
        get_values(features, *(f"pilot_{name}_{key}" for name in names))
        for key in (metric, "rows", "scored_rows")
    )
    losses = to_log_scale_loss(metric, scores, get_score_unit(features, metric))
    slope = (losses[0] - losses[-2]) / np.maximum(np.log(rows[0] / rows[-2]), 0.1)
    return _Fits(losses[:-2], rows[:-2], scored_rows[:-2], slope, losses[-1])


def _read_probes(features: MetaFeatures, metric: Metric) -> _Fits:
    names = [*(probe for probe, _ in _SOURCES[metric.task].values()), "boosting_quarter"]
    key = PROBE_LOSS_NAMES[get_proxy_metric(metric)]
    losses = np.log(get_values(features, *(f"probe_{name}_{key}" for name in names)) + LOSS_FLOOR)
    standard, large = get_values(features, "probed_rows", "probed_rows_large")
    rows = np.array([large if name.endswith("_large") else standard for name in names[:-1]])
    scored_rows = np.full(len(rows), min(large * 4 / 3, _MAX_PROBE_SCORED_ROWS))
    return _Fits(
        losses[:-1], rows, scored_rows, (losses[0] - losses[-1]) / np.log(4 * large / standard)
    )


def _compute_skill(features: MetaFeatures, metric: Metric, use_pilots: bool) -> float:
    """Measure it by log loss or AUC, since a label metric can hide the signal in a rare class."""
    if metric.task is Task.REGRESSION:
        metric, chance_loss = Metric.RMSE, np.log(1 + LOSS_FLOOR)
    elif get_proxy_metric(metric) is Metric.LOG_LOSS:
        [entropy_bits] = get_values(features, "class_entropy")
        metric, chance_loss = Metric.LOG_LOSS, np.log(entropy_bits * np.log(2) + LOSS_FLOOR)
    else:
        metric, chance_loss = Metric.ROC_AUC, CHANCE_AUC_LOSS
    losses = (_read_pilots if use_pilots else _read_probes)(features, metric).losses
    return float(np.fmax(chance_loss - np.fmin.reduce(losses), 0))
