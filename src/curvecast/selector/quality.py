"""Forecasts of the loss at every operating point, for every metric.

A table's log-scale loss at a point is the table's level (its difficulty) plus the point's excess
loss over the best candidates. The two depend on different features, so each has its regression.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from curvecast.core.arrays import BoolArray, Float32Array, FloatArray, IntArray
from curvecast.metrics.metric import Metric
from curvecast.selector.archive import stored_as
from curvecast.selector.loss_matrix import build_loss_matrices, impute_losses
from curvecast.selector.meta_dataset import (
    MetaFeatures,
    SplitRecord,
    compute_split_weights,
    encode_families,
)
from curvecast.selector.observations import Observations
from curvecast.selector.operating_points import OperatingPoints
from curvecast.selector.quality_features import (
    PROXY_METRICS,
    build_features,
    get_proxy_metric,
    hide_class_balance,
    list_proxy_metrics,
    stack_meta_features,
)
from curvecast.selector.regression import KernelRidgeModel

_TOP_K = 3
# Excess losses above this are compressed, so that a few outliers do not dominate the fit.
_EXCESS_SCALE = 0.1
_N_COMPONENTS = 40
_N_FOLDS = 5
# Penalties on the linear terms. The level follows the probes closely; the excess losses do not.
_LEVEL_ALPHA, _EXCESS_ALPHA = 3, 30
_MAX_ERROR_SAMPLES, _MIN_ERROR_SCALE = 200, 0.01
_SHAPE_NAMES = ("rows", "columns", "classes")


@dataclass(frozen=True)
class QualityForecast:
    """The forecast losses on one table, and samples of their error."""

    log_scale_losses: FloatArray
    """(n_points,)."""
    errors: FloatArray
    """(n_samples, n_points): out-of-fold errors on training tables, rescaled to this table."""
    out_of_range: list[str]
    """How the table's shape is outside the range of the training tables, such as "more rows"."""
    observations: Observations | None = None
    """What corrected the forecast, if it was."""

    def compute_covariance(self, points: IntArray) -> FloatArray:
        """Return the uncentred covariance of the errors at the indices `points`."""
        errors = self.errors[:, points]
        return errors.T @ errors / len(errors)


@dataclass(frozen=True)
class _Coefficients:
    """The coefficients for one metric. Compressed excess losses are `design @ excess @ basis`."""

    level: Float32Array
    excess: Float32Array = field(metadata=stored_as("scores"))
    basis: Float32Array

    def predict(self, design: FloatArray) -> FloatArray:
        compressed = design @ self.excess @ self.basis
        return design @ self.level + _EXCESS_SCALE * np.sinh(compressed / _EXCESS_SCALE)


@dataclass(frozen=True)
class _ErrorModel:
    """Standardised out-of-fold errors for one metric, and a model of their scale."""

    samples: NDArray[np.float16]
    """(n_samples, n_points), each row divided by the error scale of its table."""
    scale_weights: FloatArray = field(metadata=stored_as("size"))
    """The weights of `_build_scale_terms`."""


@dataclass(frozen=True)
class QualityModel:
    """Forecasts the log-scale losses of a table from its meta-features."""

    metrics: NDArray[np.str_]
    feature_names: NDArray[np.str_] = field(metadata=stored_as("names"))
    shape_range: FloatArray
    """(2, 3): the minimum and maximum rows, columns and classes of the training tables."""
    regressions: tuple[KernelRidgeModel, ...]
    """One per proxy metric."""
    coefficients: tuple[_Coefficients, ...]
    errors: tuple[_ErrorModel, ...]

    def predict(self, meta_features: MetaFeatures, metric: Metric) -> QualityForecast:
        """Forecast the loss in `metric` at every operating point."""
        names, index = self.feature_names.tolist(), self.metrics.tolist().index(metric)
        proxy = get_proxy_metric(metric)
        features = build_features(proxy, stack_meta_features([meta_features], names), names)
        design = self.regressions[list_proxy_metrics(metric.task).index(proxy)].build_design(
            features
        )
        losses = self.coefficients[index].predict(design)
        shapes = stack_meta_features([meta_features], _SHAPE_NAMES)
        out_of_range = [
            f"{'more' if size > high else 'fewer'} {name}"
            for name, size, low, high in zip(
                _SHAPE_NAMES, shapes[0], *self.shape_range, strict=True
            )
            if size > high or size < low
        ]
        scale = _build_scale_terms(shapes, losses, metric) @ self.errors[index].scale_weights
        return QualityForecast(losses[0], self.errors[index].samples * scale, out_of_range)


@dataclass(frozen=True)
class QualityFit:
    """The log-scale losses of the training splits in one metric. All are (n_splits, n_points)."""

    forecasts: FloatArray
    """Each by a model that was fitted without the split's family."""
    losses: FloatArray
    is_measured: BoolArray
    """False where no run reached the point, so that `losses` is imputed."""


def assign_folds(splits: Sequence[SplitRecord]) -> IntArray:
    """Return a fold index for each of `splits`. No family is divided."""
    return encode_families(splits) % _N_FOLDS


def fit_quality_model(
    splits: Sequence[SplitRecord], points: OperatingPoints, metrics: Sequence[Metric]
) -> tuple[QualityModel, dict[Metric, QualityFit]]:
    """Return the model and, by metric, its out-of-fold forecasts beside the losses of `splits`.

    Folds partition the families. `metrics` must start with the `PROXY_METRICS` that the other
    metrics need, in that order.
    """
    names = sorted({name for split in splits for name in split.meta_features})
    values = stack_meta_features([split.meta_features for split in splits], names)
    shapes = values[:, list(map(names.index, _SHAPE_NAMES))]
    folds, weights = assign_folds(splits), compute_split_weights(splits)
    proxies = [proxy for proxy in PROXY_METRICS if proxy in metrics]
    features = {m: build_features(m, hide_class_balance(m, values, names), names) for m in proxies}
    regressions = {proxy: KernelRidgeModel.fit(features[proxy]) for proxy in features}
    designs = {proxy: regressions[proxy].build_design(features[proxy]) for proxy in features}
    levels, excesses, is_measured = {}, {}, {}
    for metric, losses in zip(metrics, build_loss_matrices(splits, points, metrics), strict=True):
        levels[metric] = _compute_levels(losses, points)
        is_measured[metric] = ~np.isnan(losses)
        excesses[metric] = impute_losses(losses - levels[metric])

    def fit_coefficients(train: BoolArray) -> Iterator[_Coefficients]:
        solvers = {  # Metrics with the same proxy share them.
            (proxy, alpha): regressions[proxy].build_solver(design[train], weights[train], alpha)
            for proxy, design in designs.items()
            for alpha in (_LEVEL_ALPHA, _EXCESS_ALPHA)
        }
        for metric in metrics:
            proxy, compressed = get_proxy_metric(metric), _compress_excess(excesses[metric][train])
            basis = np.linalg.eigh(compressed.T @ compressed)[1][:, -_N_COMPONENTS:].T
            level = solvers[proxy, _LEVEL_ALPHA] @ levels[metric][train]
            excess = solvers[proxy, _EXCESS_ALPHA] @ (compressed @ basis.T)
            yield _Coefficients(*(array.astype(np.float32) for array in (level, excess, basis)))

    forecasts = {metric: np.zeros_like(excesses[metric]) for metric in metrics}
    for test in (folds == fold for fold in np.unique(folds)):
        for metric, coefficients in zip(metrics, fit_coefficients(~test), strict=True):
            forecasts[metric][test] = coefficients.predict(designs[get_proxy_metric(metric)][test])
    error_models = []
    for metric in metrics:
        errors = levels[metric] + excesses[metric] - forecasts[metric]
        terms = _build_scale_terms(shapes, forecasts[metric], metric)
        error_models.append(_fit_error_model(errors, terms, excesses[metric], weights))
    model = QualityModel(
        metrics=np.array(metrics),
        feature_names=np.array(names),
        shape_range=np.array([shapes.min(axis=0), shapes.max(axis=0)]),
        regressions=tuple(regressions.values()),
        coefficients=tuple(fit_coefficients(weights > 0)),
        errors=tuple(error_models),
    )
    fits = {m: QualityFit(forecasts[m], levels[m] + excesses[m], is_measured[m]) for m in metrics}
    return model, fits


def select_algorithms(train: FloatArray, losses: FloatArray, test: FloatArray) -> IntArray:
    """Fit only the excess-loss regression, and return the best algorithm for each row of `test`.

    `train` and `test` are any feature matrices. `losses` is (n_train, n_algorithms), log-scale.
    """
    excess = losses - np.sort(losses, axis=1)[:, :_TOP_K].mean(axis=1, keepdims=True)
    model = KernelRidgeModel.fit(train)
    solver = model.build_solver(model.build_design(train), np.ones(len(train)), _EXCESS_ALPHA)
    return (model.build_design(test) @ solver @ _compress_excess(excess)).argmin(axis=1)


def _compress_excess(excess: FloatArray) -> FloatArray:
    return _EXCESS_SCALE * np.arcsinh(excess / _EXCESS_SCALE)


def _compute_levels(losses: FloatArray, points: OperatingPoints) -> FloatArray:
    """Return the (n_splits, 1) mean loss of each split's `_TOP_K` best candidates."""
    best_losses = [np.fmin.reduce(losses[:, span], axis=1) for span in points.spans]
    levels = np.ma.masked_invalid(np.sort(best_losses, axis=0)[:_TOP_K]).mean(axis=0)
    return levels.filled(np.ma.filled(levels.mean(), 0))[:, None]


def _fit_error_model(
    errors: FloatArray, terms: FloatArray, excess: FloatArray, weights: FloatArray
) -> _ErrorModel:
    """Regress the size of `errors` on `terms`, then sample standardised rows by `weights`."""
    from scipy.optimize import nnls  # Slow to import, and only fitting needs it.

    # Errors matter at the points that can rank first, which are those with a low mean `excess`.
    point_weights = np.exp(-2 * np.maximum(excess.mean(axis=0), 0))
    scale_weights = nnls(terms, np.average(abs(errors), axis=1, weights=point_weights))[0] + 1e-6
    scale_weights[0] = max(scale_weights[0], _MIN_ERROR_SCALE)
    standardised = errors / (terms @ scale_weights)[:, None]
    n_samples, rng = min(_MAX_ERROR_SAMPLES, len(errors)), np.random.default_rng(0)
    rows = rng.choice(len(errors), n_samples, replace=False, p=weights / weights.sum())
    # Rounding halves their compressed size.
    return _ErrorModel((np.round(32 * standardised[rows]) / 32).astype(np.float16), scale_weights)


def _build_scale_terms(shapes: FloatArray, losses: FloatArray, metric: Metric) -> FloatArray:
    """Return the regressors of the error scale, from `shapes` and the forecast log-scale `losses`.

    Errors are larger with few test rows and with a small loss, and differ for two classes.
    `shapes` is (n_tables, 3): rows, columns and classes.
    """
    level = np.sort(losses, axis=1)[:, :_TOP_K].mean(axis=1)
    easiness = np.clip(-level * (metric is not Metric.DISCRIMINANT_POWER), 0, 3)
    rows, _, classes = shapes.T
    terms = np.column_stack([np.ones(len(rows)), rows**-0.5, easiness, easiness * rows**-0.5])
    return np.hstack([terms, terms * (classes == 2)[:, None], terms * (classes > 2)[:, None]])
