"""The `kernel_ridge` learner: a recursive feature machine.

Each iteration solves a ridge regression with a Laplace kernel. The next one measures distances by
the mean outer product of that model's gradients, which stretches the directions that matter.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
from pydantic import Field
from scipy.linalg import blas, cho_factor, cho_solve, solve_triangular

from curvecast.core.arrays import Array, Float32Array, FloatArray, iter_row_blocks
from curvecast.core.threads import limit_threads
from curvecast.learners.libraries.training import IterativeLearner, Steps
from curvecast.learners.protocol import Context
from curvecast.learners.space import Range, Space
from curvecast.metrics.metric import Metric
from curvecast.metrics.objectives import make_objective
from curvecast.models.estimators import Estimator
from curvecast.models.laplace_kernel import (
    LaplaceClassifier,
    LaplaceRegressor,
    apply_metric,
    compute_distances,
    convert_to_kernel,
    convert_to_probabilities,
)
from curvecast.models.robust_inputs import RobustEncoder
from curvecast.tabular.dataset import Dataset
from curvecast.tabular.row_statistics import encode_targets, get_row_weights

_MAX_ROWS_PER_CENTER = 16
_HOLDOUT_FRACTION, _MAX_HOLDOUT_ROWS = 0.2, 600
_ALPHAS, _ALPHA_ROWS = (0.001, 0.004, 0.015, 0.05, 0.15, 0.5, 2), 600
_GRADIENT_ROWS, _MAX_GRADIENT_OUTPUTS, _MAX_FULL_METRIC_WIDTH = 800, 6, 256
_SOFTNESSES = 0.003, 0.015, 0.06, 0.25, 2
_MIN_DISTANCE, _MIN_WEIGHT = 3e-3, 1e-6
# A smaller penalty would be lost in the rounding of a float32 factorization.
_MIN_PENALTY_PER_ROW = 5e-7


@dataclass(frozen=True)
class _Problem:
    """Shuffled rows. Those from `n_fitted` on take no part in the metric, and so can calibrate."""

    inputs: Float32Array
    metric: Float32Array
    targets: Float32Array
    """(n_rows, n_outputs), minus `intercepts`."""
    intercepts: FloatArray
    weights: Float32Array
    n_fitted: int

    @classmethod
    def from_rows(cls, rows: Dataset, encoder: RobustEncoder) -> Self:
        targets, weights = encode_targets(rows), get_row_weights(rows)
        intercepts = np.average(targets, axis=0, weights=weights)
        return cls(
            encoder.transform(rows.features),
            np.ones(encoder.width, np.float32),
            np.asarray(targets - intercepts, np.float32),
            intercepts,
            np.maximum(weights, _MIN_WEIGHT).astype(np.float32),
            rows.n_rows - min(math.ceil(_HOLDOUT_FRACTION * rows.n_rows), _MAX_HOLDOUT_ROWS),
        )

    @cached_property
    def points(self) -> Float32Array:
        return apply_metric(self.inputs, self.metric)

    def normalize_metric(self, bandwidth: float) -> Self:
        """Scale `metric` so that the typical distance between two rows is 1 / `bandwidth`."""
        variance = apply_metric(self.inputs[:_ALPHA_ROWS], self.metric).var(axis=0).sum()
        return replace(
            self, metric=self.metric / np.float32(bandwidth * np.sqrt(2 * variance) or 1)
        )


class KernelRidge(IterativeLearner):
    """Kernel ridge regression with a Laplace kernel, whose metric is learned from its gradients."""

    version = 1
    space: ClassVar[Space] = {
        "bandwidth": Range(0.5, 10),
        "metric_power": Range(0.15, 0.6),
        "alpha": Range(0.001, 2),
    }

    max_iter: int = Field(
        4, ge=1, le=1000, description="Fits. Each but the first has a new metric."
    )
    alpha: float | None = Field(
        None, ge=1e-3, le=1e6, description="L2 penalty; null to choose it by marginal likelihood."
    )
    bandwidth: float = Field(
        3, ge=0.05, le=20, description="The kernel's length scale, in typical distances of rows."
    )
    metric_power: float = Field(
        0.35,
        ge=0,
        le=1,
        description="Inputs are multiplied by the gradients' matrix to this power.",
    )
    diagonal: bool = Field(
        False, description=f"Only rescale the inputs, as is done above {_MAX_FULL_METRIC_WIDTH}."
    )
    max_centers: int = Field(
        2000,
        ge=2,
        le=20_000,
        description="More rows than this get a subset of centres, which takes about as long.",
    )

    @property
    def iteration_param(self) -> str:
        return "max_iter"

    def iter_steps(self, rows: Dataset, context: Context, initial: Estimator | None) -> Steps:
        encoder, rng = RobustEncoder.fit(rows), np.random.default_rng(context.seed)
        rows = rows.take(rng.permutation(rows.n_rows)[: _MAX_ROWS_PER_CENTER * self.max_centers])
        problem, alpha = _Problem.from_rows(rows, encoder), self.alpha
        n_centers = min(rows.n_rows, math.isqrt(self.max_centers**3 // rows.n_rows) + 1)
        solve = _solve_exactly if n_centers == rows.n_rows else _solve_on_centers
        for iteration in range(1, self.max_iter + 1):
            with limit_threads(1):  # BLAS's rounding depends on the thread count.
                problem = problem.normalize_metric(self.bandwidth)
                alpha = alpha or _choose_alpha(problem)
                partial, coefficients = solve(problem, alpha, n_centers)
                centers = problem.points[:n_centers]
                fields = encoder, problem.metric, centers, coefficients, problem.intercepts
                estimator = LaplaceRegressor(*fields)
                if rows.values is None:
                    estimator = LaplaceClassifier(*fields, *_fit_link(problem, partial, rows))
            yield iteration, estimator
            if iteration < self.max_iter:
                with limit_threads(1):
                    problem = replace(problem, metric=self._refit_metric(problem, partial, rng))

    def _refit_metric(
        self, problem: _Problem, coefficients: Array, rng: np.random.Generator
    ) -> Float32Array:
        if (n_outputs := coefficients.shape[1]) > _MAX_GRADIENT_OUTPUTS:
            coefficients = coefficients @ rng.standard_normal(
                (n_outputs, _MAX_GRADIENT_OUTPUTS), np.float32
            )
        centers, sample = problem.points[: len(coefficients)], problem.points[:_GRADIENT_ROWS]
        distances = compute_distances(sample, centers)
        # The kernel has no gradient at its centre.
        slopes = np.exp(-distances) * (distances > _MIN_DISTANCE) / (distances + 1e-12)
        by_output = [
            slopes @ (centers * column[:, None]) - sample * (slopes @ column)[:, None]
            for column in coefficients.T
        ]
        gradients = apply_metric(np.vstack(by_output), problem.metric.T).astype(np.float64)
        gradients /= abs(gradients).max(initial=0) or 1
        if self.diagonal or gradients.shape[1] > _MAX_FULL_METRIC_WIDTH:
            return (((gradients**2).sum(axis=0) + 1e-9) ** self.metric_power).astype(np.float32)
        products = gradients.T @ gradients
        # Shrunk towards its diagonal, since the other entries overfit a small table.
        values, vectors = np.linalg.eigh(products + np.diag(products.diagonal()))
        return (vectors * (abs(values) + 1e-9) ** self.metric_power).astype(np.float32)


def _compute_kernel(left: Float32Array, right: Float32Array) -> Float32Array:
    """In float32, the distances of duplicate rows would make the matrix indefinite."""
    kernel, centers = np.empty((len(left), len(right)), np.float32), right.astype(np.float64)
    for block in iter_row_blocks(*kernel.shape, 2**17, 64):  # The passes stay in the CPU cache.
        kernel[block] = convert_to_kernel(
            compute_distances(left[block].astype(np.float64), centers)
        )
    return kernel


def _factorize(kernel: Array, penalties: Array) -> Array:
    """Return the lower Cholesky factor of `kernel` plus a diagonal. It overwrites `kernel`."""
    np.fill_diagonal(kernel, 1 + np.maximum(penalties, _MIN_PENALTY_PER_ROW * len(kernel)))
    return cho_factor(kernel.T, lower=True, overwrite_a=True, check_finite=False)[0]


def _choose_alpha(problem: _Problem) -> float:
    """Return the penalty with the best Gaussian marginal likelihood on the first rows."""
    points, targets = problem.points[:_ALPHA_ROWS], problem.targets[:_ALPHA_ROWS]
    kernel, weights = _compute_kernel(points, points), problem.weights[:_ALPHA_ROWS]

    def compute_loss(alpha: float) -> float:
        factor = _factorize(kernel.copy(), alpha / weights)
        squares = (solve_triangular(factor, targets, lower=True, check_finite=False) ** 2).sum()
        return math.log(squares + 1e-30) + 2 * np.log(factor.diagonal()).mean()

    return min(_ALPHAS, key=compute_loss)


def _solve_exactly(problem: _Problem, alpha: float, n_centers: int) -> tuple[Array, Array]:
    """Return the coefficients of a fit to the first `n_fitted` rows, and of a fit to all."""
    factor = _factorize(_compute_kernel(problem.points, problem.points), alpha / problem.weights)
    whitened = solve_triangular(factor, problem.targets, lower=True, check_finite=False)
    # The leading block of a Cholesky factor is the factor of the leading block.
    is_fitted = np.arange(n_centers)[:, None] < problem.n_fitted
    both = np.hstack([whitened * is_fitted, whitened])
    solution = solve_triangular(factor, both, lower=True, trans="T", check_finite=False)
    partial, coefficients = np.hsplit(solution, 2)
    return partial[: problem.n_fitted], coefficients


def _solve_on_centers(problem: _Problem, alpha: float, n_centers: int) -> tuple[Array, Array]:
    """Like `_solve_exactly`, with only the first `n_centers` rows as centres (Nyström)."""
    centers, roots = problem.points[:n_centers], np.sqrt(problem.weights)[:, None]
    gram = np.asfortranarray(alpha * _compute_kernel(centers, centers), np.float64)
    np.fill_diagonal(gram, alpha * (1 + _MIN_DISTANCE))
    moments, solutions = np.zeros((n_centers, problem.targets.shape[1])), []
    for part in (slice(problem.n_fitted), slice(problem.n_fitted, None)):
        points, scales, targets = problem.points[part], roots[part], problem.targets[part]
        for block in iter_row_blocks(len(points), n_centers):
            kernel = _compute_kernel(points[block], centers) * scales[block].astype(np.float64)
            gram = blas.dsyrk(1, kernel.T, 1, gram, lower=True, overwrite_c=True)
            moments += kernel.T @ (targets[block] * scales[block])
        factor = cho_factor(gram, lower=True, check_finite=False)
        solutions.append(cho_solve(factor, moments, check_finite=False).astype(np.float32))
    return solutions[0], solutions[1]


def _fit_link(problem: _Problem, partial: Array, rows: Dataset) -> tuple[float, float]:
    """Return the softness and inverse temperature that suit the rows after `n_fitted`.

    `partial` has the coefficients of the fit without those rows.
    """
    points, holdout = problem.points, rows.take(slice(problem.n_fitted, None))
    kernel = _compute_kernel(points[problem.n_fitted :], points[: len(partial)])
    outputs = kernel @ partial + problem.intercepts
    objective, fits = make_objective(holdout, Metric.LOG_LOSS), []
    for softness in _SOFTNESSES:
        probabilities = convert_to_probabilities(outputs, softness)
        calibration = objective.fit_calibration(probabilities)
        loss = objective.compute_loss(objective.select_terms(calibration.apply(probabilities)))
        fits.append((loss, softness, calibration.power))
    return min(fits)[1:]
