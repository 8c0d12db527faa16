"""Learners based on the similarity of rows: SVMs, Gaussian processes and nearest neighbours."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import sklearn.neighbors  # noqa: F401 (`KnnEstimator` searches faster once this is imported.)
from pydantic import Field
from scipy.linalg import solve, solve_triangular
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import pairwise_kernels, rbf_kernel
from sklearn.svm import SVC, SVR

from curvecast.core.arrays import FloatArray, Int32Array, IntArray
from curvecast.core.limits import MAX_COUNT, MAX_MAGNITUDE, MIN_POSITIVE
from curvecast.learners.libraries.training import SingleStepLearner
from curvecast.learners.protocol import Context
from curvecast.learners.space import Choice, Range, Space
from curvecast.models.design_matrix import DesignMatrixEncoder
from curvecast.models.estimators import Estimator
from curvecast.models.kernel_machines import GaussianProcessEstimator, KernelRegressor, SvmEstimator
from curvecast.models.neighbors import KnnEstimator, KnnRegressor
from curvecast.tabular.dataset import Dataset
from curvecast.tabular.row_statistics import get_row_weights

N_CALIBRATION_FOLDS = 4
MIN_CALIBRATION_ROWS = 500
MAX_ROWS_TO_PRECOMPUTE = 4000
"""BLAS computes a full kernel matrix much faster than libsvm computes the entries it needs."""
JITTER = 1e-6
"""Keeps the covariance of duplicate rows positive definite."""

Gamma = Annotated[
    Literal["scale"] | Annotated[float, Field(gt=0, le=MAX_MAGNITUDE)],
    Field(description="Kernel coefficient; `scale` is 1 / the columns' summed variance."),
]


def _resolve_gamma(gamma: Gamma, matrix: FloatArray) -> float:
    return float(1 / (matrix.var(axis=0).sum() or 1)) if gamma == "scale" else gamma


class Svm(SingleStepLearner):
    """A support vector regression, or a machine for each pair of classes, on z-scores."""

    version = 1
    space: ClassVar[Space] = {"C": Range(0.1, 100), "gamma": Range(0.0001, 1)}

    C: float = Field(
        1, ge=MIN_POSITIVE, le=MAX_MAGNITUDE, description="Penalty on margin violations."
    )
    kernel: Literal["rbf", "linear", "poly", "sigmoid"] = Field("rbf", description="The kernel.")
    gamma: Gamma = "scale"
    degree: int = Field(3, ge=1, le=6, description="Degree of the `poly` kernel.")
    coef0: float = Field(
        0,
        ge=-MAX_MAGNITUDE,
        le=MAX_MAGNITUDE,
        description="Constant in the `poly` and `sigmoid` kernels.",
    )
    epsilon: float = Field(
        0.1,
        ge=0,
        le=MAX_MAGNITUDE,
        description="In regression, errors below this z-score are free.",
    )

    def fit(self, rows: Dataset, context: Context) -> Estimator:
        design = DesignMatrixEncoder.fit(rows)
        if rows.values is not None:
            svr, fields = self._run_libsvm(partial(SVR, epsilon=self.epsilon), rows, design)
            return KernelRegressor(
                **fields, coefficients=svr.dual_coef_[0], intercept=svr.intercept_[0]
            )
        margins = np.empty((rows.n_rows, rows.n_classes))
        is_holdout = np.zeros(rows.n_rows, bool)
        for fold in _make_calibration_folds(rows.labels, np.random.default_rng(context.seed)):
            train = rows.take(np.setdiff1d(np.arange(rows.n_rows), fold))
            margins[fold] = self._fit_svc(train, design).compute_margins(rows.features[fold])
            is_holdout[fold] = True
        log_priors = np.log(np.bincount(rows.labels, rows.weights) / rows.n_rows)
        holdout = rows.take(np.flatnonzero(is_holdout))
        slope, prior_scale = _fit_calibration(margins[is_holdout], holdout, log_priors)
        return replace(self._fit_svc(rows, design), slope=slope, biases=prior_scale * log_priors)

    def _run_libsvm(
        self, make_machine: Callable[..., Any], rows: Dataset, design: DesignMatrixEncoder
    ) -> tuple[Any, dict[str, Any]]:
        """Return the fitted machine, and the fields of its estimator that describe the kernel."""
        points = design.transform(rows.features)
        kernel_params = self.model_dump(include={"degree", "coef0"})
        kernel_params["gamma"] = _resolve_gamma(self.gamma, points)
        if rows.n_rows <= MAX_ROWS_TO_PRECOMPUTE:
            gram = pairwise_kernels(points, metric=self.kernel, filter_params=True, **kernel_params)
            machine = make_machine(C=self.C, kernel="precomputed")
            machine.fit(gram, rows.targets, rows.weights)
        else:
            machine = make_machine(C=self.C, kernel=self.kernel, **kernel_params)
            machine.fit(points, rows.targets, rows.weights)
        vectors = points[machine.support_]
        return machine, {
            "design": design,
            "kernel": self.kernel,
            "vectors": vectors,
        } | kernel_params

    def _fit_svc(self, rows: Dataset, design: DesignMatrixEncoder) -> SvmEstimator:
        svc, fields = self._run_libsvm(partial(SVC, random_state=0), rows, design)
        intercepts = np.zeros((rows.n_classes, rows.n_classes))
        # With two classes, scikit-learn negates libsvm's intercept to favour the second class.
        sign = -1 if rows.n_classes == 2 else 1
        intercepts[np.triu_indices(rows.n_classes, 1)] = sign * svc.intercept_
        return SvmEstimator(
            **fields,
            class_ends=np.cumsum(svc.n_support_),
            alphas=np.abs(svc.dual_coef_.T),
            intercepts=intercepts,
            slope=1,
            biases=np.zeros(rows.n_classes),
        )


def _make_calibration_folds(labels: Int32Array, rng: np.random.Generator) -> list[IntArray]:
    """Return the fewest stratified folds with enough rows. None has the only row of a class."""
    order = np.lexsort((rng.random(len(labels)), labels))
    eligible = order[np.bincount(labels)[labels[order]] > 1]
    n_folds = N_CALIBRATION_FOLDS
    folds = [eligible[start::n_folds] for start in range(min(n_folds, len(eligible)))]
    return folds[: 1 + MIN_CALIBRATION_ROWS * n_folds // len(labels)]


def _fit_calibration(margins: FloatArray, holdout: Dataset, log_priors: FloatArray) -> FloatArray:
    """Fit softmax(a * `margins` + b * `log_priors`) to the `holdout` labels; return (a, b)."""
    weights = get_row_weights(holdout)
    true_class = np.arange(holdout.n_rows), holdout.labels

    def compute_loss(point: FloatArray) -> float:
        log_probabilities = log_softmax(point[0] * margins + point[1] * log_priors, axis=1)
        # The penalty keeps the slope finite when the holdout rows are few, or separable.
        return 0.05 * ((point - [1, 0]) ** 2).sum() - weights @ log_probabilities[true_class]

    return minimize(compute_loss, [1, 0], method="L-BFGS-B", bounds=[(1e-3, None), (None, None)]).x


class GaussianProcess(SingleStepLearner):
    """A Gaussian process with a fixed RBF kernel on standardised and one-hot columns."""

    version = 1
    space: ClassVar[Space] = {"gamma": Range(0.0001, 1), "amplitude": Range(1, 300)}

    max_samples: int = Field(
        2000, ge=2, le=MAX_COUNT, description="Rows sampled for training. Time is cubic."
    )
    gamma: Gamma = "scale"
    amplitude: float = Field(
        10,
        ge=MIN_POSITIVE,
        le=1000,
        description="Prior variance of the log odds, or its ratio to the noise.",
    )

    def fit(self, rows: Dataset, context: Context) -> Estimator:
        rng = np.random.default_rng(context.seed)
        rows = rows.take(_sample_by_weight(rows, self.max_samples, rng))
        design = DesignMatrixEncoder.fit(rows)
        points = design.transform(rows.features)
        gamma = _resolve_gamma(self.gamma, points)
        covariance = rbf_kernel(points, gamma=gamma)
        if rows.values is not None:
            covariance[np.diag_indices_from(covariance)] += 1 / self.amplitude
            mean = float(rows.targets.mean())
            duals = solve(covariance, rows.targets - mean, assume_a="pos")
            return KernelRegressor(design, "rbf", 1, 0, gamma, points, duals, mean)
        covariance[np.diag_indices_from(covariance)] += JITTER
        cholesky = np.linalg.cholesky(self.amplitude * covariance)
        # Log odds of cholesky @ w have the prior's covariance when w is standard normal. So the
        # posterior mode is a logistic regression on the Cholesky factor, with a unit L2 penalty.
        regression = LogisticRegression(fit_intercept=False, tol=1e-5, max_iter=10_000)
        whitened = regression.fit(cholesky, rows.labels).coef_.T
        coefficients = self.amplitude * solve_triangular(cholesky.T, whitened)
        return GaussianProcessEstimator(design, points, gamma, coefficients)


def _sample_by_weight(rows: Dataset, max_samples: int, rng: np.random.Generator) -> IntArray:
    """Sample row indices in proportion to their weights, plus one of each class that was missed.

    The sample is systematic along the cumulative weights, so equal weights repeat no row.
    """
    size = min(max_samples, rows.n_rows)
    order = np.lexsort((rng.random(rows.n_rows), rows.labels))
    cumulative = np.cumsum(get_row_weights(rows)[order])
    sample = order[np.searchsorted(cumulative, (np.arange(size) + 0.5) / size * cumulative[-1])]
    missed_labels = np.setdiff1d(np.arange(rows.n_classes), rows.labels[sample])
    return np.append(sample, order[np.searchsorted(rows.labels[order], missed_labels)])


class Knn(SingleStepLearner):
    """A vote among the nearest training rows, on standardised and one-hot columns."""

    version = 1
    space: ClassVar[Space] = {
        "n_neighbors": Range(1, 100, is_integer=True),
        "weights": Choice(("uniform", "distance")),
        "p": Choice((2, 1)),
    }

    n_neighbors: int = Field(5, ge=1, le=MAX_COUNT, description="Number of neighbours.")
    weights: Literal["uniform", "distance"] = Field(
        "uniform", description="Equal votes, or votes weighted by inverse distance."
    )
    p: Literal[1, 2] = Field(2, description="1 for Manhattan distance, 2 for Euclidean.")

    def fit(self, rows: Dataset, context: Context) -> KnnEstimator:
        design = DesignMatrixEncoder.fit(rows)
        rows = rows.take(np.random.default_rng(context.seed).permutation(rows.n_rows))
        weights, k = get_row_weights(rows), min(self.n_neighbors, rows.n_rows)
        by_distance = self.weights == "distance"
        estimator_class = KnnEstimator if rows.values is None else KnnRegressor
        return estimator_class(design, rows.features, rows.targets, weights, k, by_distance, self.p)
