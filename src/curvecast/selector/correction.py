"""Correct the store's forecast for a table by the fits that were run on it.

The level follows the observed losses. Each candidate's distance from that level is a robust
regression on the prior and on the observations. The shape of each curve stays the prior's.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from curvecast.core.arrays import BoolArray, FloatArray, IntArray
from curvecast.metrics.metric import Metric
from curvecast.selector.error_scale import build_scale_terms, compute_scale, fit_scale_weights
from curvecast.selector.meta_dataset import Candidate, MetaFeatures
from curvecast.selector.observations import (
    CHANCE_AUC_LOSS,
    MIN_LOG_SCALE_LOSS,
    PILOT_NAMES,
    Observations,
    compute_skill_fraction,
    get_values,
)
from curvecast.selector.operating_points import OperatingPoints
from curvecast.selector.quality import QualityForecast

# The pilot that is most like each learner. Any other learner is compared with boosting.
_SIMILAR_LEARNERS = {
    "forest": ("bagged_trees", "random_forest", "extra_trees", "tree"),
    "logistic": ("logistic", "sfo_logistic"),
    "lda": ("lda",),
    "qda": ("qda", "naive_bayes"),
    "svm": ("svm", "knn", "gaussian_process"),
    "mlp": ("mlp",),
}
_SIMILAR_PILOTS = {name: pilot for pilot, names in _SIMILAR_LEARNERS.items() for name in names}
# Differences in log-scale loss above this are compressed: a far worse candidate's do not matter.
_COMPRESSION_SCALE = 0.3
_SHARED_PENALTY, _CANDIDATE_PENALTY = 10, 200
# Reweighting makes the loss quadratic below this residual and linear above.
_HUBER_THRESHOLD, _N_REWEIGHTINGS = 0.08, 4
_IMPUTED_WEIGHT = 0.3
_N_PRIOR_LEVEL_CANDIDATES = 5
_HALF_RELIABILITY_ROWS = 600
_N_ERROR_SAMPLES = 200
# The scale is fitted to the errors that it standardises, so those of a new table are larger.
_ERROR_INFLATION = 1.08
_MAX_ROWS = 300_000
# Undoing the compression is exponential, and standardised errors have heavy tails, so both are
# bounded in log-scale loss.
_MAX_INCREASE, _MAX_ERROR = 1.5, 3
# That of the highest log loss, with every probability clipped to the machine epsilon.
_MAX_LOG_SCALE_LOSS = np.log(-np.log(np.finfo(np.float64).eps))


@dataclass(frozen=True)
class CorrectionInput:
    """The regressors for one table, one metric and one number of training rows."""

    level: float
    shared_terms: FloatArray
    """(n_candidates, n_shared_terms), whose weights all candidates share."""
    table_terms: FloatArray
    """(n_table_terms,), with weights for each candidate."""
    scale_terms: FloatArray
    best_points: IntArray
    """The index of each candidate's operating point with the lowest prior loss."""
    shapes: FloatArray
    """(n_points,): the prior loss minus that at the candidate's best point."""
    max_losses: FloatArray
    """(n_candidates,): the upper bound of each candidate's corrected loss at its best point."""
    skill_fraction: float
    """Of the forecast's distance from chance, the part that is not the luck of the best fit."""
    observations: Observations

    @classmethod
    def build(
        cls,
        features: MetaFeatures,
        prior_losses: FloatArray,
        points: OperatingPoints,
        metric: Metric,
        train_rows: float,
        use_pilots: bool,
    ) -> CorrectionInput:
        """`prior_losses` is the store's forecast at `points`, from the same `features`."""
        seen = Observations.from_features(features, metric, train_rows, use_pilots)
        best_points = np.array([span.start + prior_losses[span].argmin() for span in points.spans])
        prior = prior_losses[best_points]
        prior_level = np.sort(prior)[:_N_PRIOR_LEVEL_CANDIDATES].mean()
        level = prior_level if np.isnan(seen.level) else seen.level
        reliability = seen.scored_rows / (seen.scored_rows + _HALF_RELIABILITY_ROWS)
        # Without skill every candidate scores as chance does, so `signal` scales the offsets.
        signal, contrasts = np.tanh(2 * seen.skill), _compress(seen.contrasts)
        names = "rows", "columns", "classes", "nominal_fraction", "nominal_levels_max"
        rows, columns, classes, nominal, max_levels = np.nan_to_num(get_values(features, *names))
        target_shape = (classes == 2) + np.arcsinh(features.get("target_skew") or 0) / 2
        offsets = (
            *(1, 20 / rows**0.5, target_shape, nominal, np.log(columns) / 4),
            *(
                np.log(max(max_levels, 1)) / 4,
                seen.horizon / 2,
                1 - reliability,
                np.log1p(min(train_rows, _MAX_ROWS) / 5_000) / 2,
            ),
        )
        disagreement = signal * _compress(prior_level - level)
        context = np.r_[
            signal * np.array(offsets),
            min(seen.skill, 4) / 3,
            2 * np.array([seen.slope * seen.horizon, seen.slope, seen.blend_gain]),
            disagreement * np.array([1, 1 - reliability]),
        ]
        similar = [
            PILOT_NAMES[metric.task].index(_find_similar_pilot(c)) for c in points.candidates
        ]
        last_gains = 2 * np.minimum(seen.last_gains[similar], _COMPRESSION_SCALE)
        own = np.column_stack([_compress(prior - prior_level), contrasts[similar], last_gains])
        return cls(
            level=level,
            shared_terms=np.hstack([own, reliability * own, np.tile(context, (len(own), 1))]),
            table_terms=np.r_[
                context / 2, 2 * signal, 3 * contrasts, 1.5 * (1 - reliability) * contrasts
            ],
            scale_terms=build_scale_terms(features, seen, level, use_pilots),
            best_points=best_points,
            shapes=prior_losses - prior[points.candidate_index],
            max_losses=np.maximum(prior, level) + _MAX_INCREASE,
            skill_fraction=compute_skill_fraction(features, use_pilots)
            if metric is Metric.ROC_AUC
            else 1,
            observations=seen,
        )


@dataclass(frozen=True)
class _Weights:
    shared: FloatArray
    by_candidate: FloatArray
    """(n_table_terms, n_candidates)."""

    def predict(self, inputs: CorrectionInput, points: OperatingPoints) -> FloatArray:
        """Return the log-scale loss at each of `points`."""
        compressed = inputs.shared_terms @ self.shared + inputs.table_terms @ self.by_candidate
        best_losses = inputs.level + _COMPRESSION_SCALE * np.sinh(compressed / _COMPRESSION_SCALE)
        losses = np.minimum(best_losses, inputs.max_losses)[points.candidate_index] + inputs.shapes
        losses += (1 - inputs.skill_fraction) * (CHANCE_AUC_LOSS - losses)
        losses = np.minimum(losses, _MAX_LOG_SCALE_LOSS)
        # Not a plain maximum, under which the candidates near a perfect score would tie.
        return np.maximum(losses, MIN_LOG_SCALE_LOSS + 1e-3 * np.exp(losses - MIN_LOG_SCALE_LOSS))


@dataclass(frozen=True)
class CorrectionModel:
    """The correction of one metric, from pilots or from probes, and samples of its errors."""

    weights: _Weights
    scale_weights: FloatArray
    level_errors: FloatArray
    """(n_samples,): standardised out-of-fold errors at the first pick."""
    relative_errors: NDArray[np.float16]
    """(n_samples, n_candidates): each candidate's standardised error minus the first pick's."""

    def predict(
        self, inputs: CorrectionInput, prior: QualityForecast, points: OperatingPoints
    ) -> QualityForecast:
        """Return the corrected `prior`."""
        losses, candidates = self.weights.predict(inputs, points), points.candidate_index
        best_losses = losses[inputs.best_points]
        relative = self.relative_errors * _get_spread(best_losses)
        standardised = self.level_errors[:, None] + relative - relative[:, [best_losses.argmin()]]
        shape_errors = prior.errors - prior.errors[:, inputs.best_points[candidates]]
        errors = compute_scale(inputs.scale_terms, self.scale_weights) * standardised[:, candidates]
        errors += inputs.skill_fraction * np.resize(shape_errors, errors.shape)
        errors = errors.clip(-_MAX_ERROR, _MAX_ERROR)
        return QualityForecast(losses, errors, prior.out_of_range, inputs.observations)


@dataclass(frozen=True)
class Corrections:
    """Each tuple has a model for every metric of the quality model, or is empty."""

    from_probes: tuple[CorrectionModel, ...]
    from_pilots: tuple[CorrectionModel, ...]


def fit_correction(
    inputs: Sequence[CorrectionInput],
    losses: FloatArray,
    is_measured: BoolArray,
    weights: FloatArray,
    folds: IntArray,
    points: OperatingPoints,
) -> tuple[CorrectionModel, FloatArray]:
    """Return the model, and its (n_examples, n_points) forecasts for examples out of their fold.

    `losses` has that shape too, and is imputed where `is_measured` is false.
    """
    examples, best_points = np.arange(len(inputs)), np.array([x.best_points for x in inputs])
    targets = _compress(losses[examples[:, None], best_points] - [[x.level] for x in inputs])
    cell_weights = np.where(is_measured[examples[:, None], best_points], 1, _IMPUTED_WEIGHT)
    shared, table = (
        np.array([x.shared_terms for x in inputs]),
        np.array([x.table_terms for x in inputs]),
    )

    def fit_weights(train: BoolArray) -> _Weights:
        cells = (weights[:, None] * cell_weights)[train]
        return _fit_weights(shared[train], table[train], targets[train], cells)

    forecasts = np.zeros_like(losses)
    for fold in np.unique(folds):
        fitted = fit_weights(folds != fold)
        forecasts[folds == fold] = [
            fitted.predict(inputs[i], points) for i in examples[folds == fold]
        ]
    # A pick beyond a truncated curve has only an imputed loss, which says nothing about errors.
    picks = np.where(is_measured, forecasts, np.inf).argmin(axis=1)
    errors, scale_terms = losses - forecasts, np.array([x.scale_terms for x in inputs])
    scale_weights = fit_scale_weights(scale_terms, errors[examples, picks], weights)
    errors /= compute_scale(scale_terms, scale_weights)[:, None]
    level_errors = errors[examples, picks]
    relative = errors[examples[:, None], best_points] - level_errors[:, None]
    relative /= _get_spread(forecasts[examples[:, None], best_points])
    rows = _sample_by_quantile(level_errors, weights)
    model = CorrectionModel(
        fit_weights(weights > 0),
        scale_weights * _ERROR_INFLATION**2,
        level_errors[rows],
        (np.round(32 * relative[rows].clip(-99, 99)) / 32).astype(np.float16),
    )
    return model, forecasts


def _fit_weights(
    shared: FloatArray, table: FloatArray, targets: FloatArray, weights: FloatArray
) -> _Weights:
    """Alternate between the two ridge regressions, and reweight by the residuals each time."""
    (n_examples, n_terms), n_candidates = table.shape, targets.shape[1]
    flat, products = shared.reshape(-1, shared.shape[2]), table[:, :, None] * table[:, None, :]
    by_candidate, residuals = np.zeros((n_terms, n_candidates)), np.full(targets.shape, 0.2)
    for _ in range(_N_REWEIGHTINGS):
        robust = weights / np.maximum(abs(residuals), _HUBER_THRESHOLD)
        weighted = flat.T * robust.ravel()
        system = weighted @ flat + _SHARED_PENALTY * n_candidates * np.eye(len(weighted))
        common = np.linalg.solve(system, weighted @ (targets - table @ by_candidate).ravel())
        remainders = targets - shared @ common
        systems = (robust.T @ products.reshape(n_examples, -1)).reshape(-1, n_terms, n_terms)
        moments = ((robust * remainders).T @ table)[:, :, None]
        by_candidate = np.linalg.solve(systems + _CANDIDATE_PENALTY * np.eye(n_terms), moments)[
            ..., 0
        ].T
        residuals = remainders - table @ by_candidate
    return _Weights(common, by_candidate)


def _find_similar_pilot(candidate: Candidate) -> str:
    if candidate.params.get("target_transform"):
        return "log"
    return _SIMILAR_PILOTS.get(candidate.learner, "boosting")


def _get_spread(best_losses: FloatArray) -> FloatArray:
    """Return how much less certain each candidate's loss is for being far from the lowest."""
    excess = best_losses - best_losses.min(axis=-1, keepdims=True)
    return 1 + 3 * np.minimum(excess, 1.5)


def _sample_by_quantile(values: FloatArray, weights: FloatArray) -> IntArray:
    """Return the indices of evenly spaced weighted quantiles of `values`, in a shuffled order."""
    order, quantiles = np.argsort(values), (np.arange(_N_ERROR_SAMPLES) + 0.5) / _N_ERROR_SAMPLES
    rows = order[np.searchsorted(np.cumsum(weights[order]) / weights.sum(), quantiles)]
    return np.random.default_rng(0).permutation(rows)


def _compress(differences: FloatArray) -> FloatArray:
    return _COMPRESSION_SCALE * np.arcsinh(differences / _COMPRESSION_SCALE)
