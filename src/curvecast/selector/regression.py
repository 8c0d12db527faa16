"""Feature scaling and kernel ridge regression, shared by the quality and cost models."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from curvecast.core.arrays import Array, Float32Array, FloatArray
from curvecast.selector.archive import stored_as

INTERVAL_QUANTILES = (0.1, 0.9)
"""The bounds of every prediction interval."""
_MAX_Z_SCORE = 4
_MAX_LANDMARKS, _KERNEL_PENALTY = 800, 0.3


@dataclass(frozen=True)
class Scaler:
    """Standardises columns. A constant column has an infinite `std`, so it maps to 0."""

    mean: FloatArray = field(metadata=stored_as("middle"))
    std: FloatArray = field(metadata=stored_as("deviation"))

    @classmethod
    def fit(cls, values: FloatArray) -> Scaler:
        """Fit on the finite entries of `values`, (n_rows, n_features)."""
        masked = np.ma.masked_invalid(values)
        std = masked.std(axis=0).filled(0)
        return cls(masked.mean(axis=0).filled(0), np.where(std > 1e-9, std, np.inf))

    def transform(self, values: FloatArray) -> FloatArray:
        """Return the clipped z-scores of `values`. NaN is imputed with the mean."""
        return np.clip(np.nan_to_num((values - self.mean) / self.std), -_MAX_Z_SCORE, _MAX_Z_SCORE)


@dataclass(frozen=True)
class NystroemBasis:
    """A Laplace kernel on a bounded number of landmarks, so fitting time is linear in the rows."""

    points: Float32Array
    """(n_landmarks, n_features), scaled so that a difference of 1 in every feature is large."""

    @classmethod
    def fit(cls, points: ArrayLike, max_landmarks: int) -> Self:
        """Sample up to `max_landmarks` distinct rows of `points`, with a fixed seed."""
        distinct = np.unique(np.asarray(points).astype(np.float32), axis=0)
        return cls(np.random.default_rng(0).permutation(distinct)[:max_landmarks])

    def compute_kernel(self, points: Array) -> FloatArray:
        """Return the (n_points, n_landmarks) similarities: 1 at a landmark, decaying to 0."""
        distances = [abs(self.points - point).mean(axis=1, dtype=float) for point in points]
        return np.exp(-np.reshape(distances, (len(points), len(self.points))))

    @cached_property
    def gram_matrix(self) -> FloatArray:
        """The kernel between landmarks, with jitter. Its quadratic form is the ridge penalty."""
        return self.compute_kernel(self.points) + 1e-6 * np.eye(len(self.points))


@dataclass(frozen=True)
class KernelRidgeModel:
    """Ridge regression on the scaled features and on the kernel similarity to training tables.

    The kernel terms fit local structure, and the linear terms extrapolate beyond the training
    tables. The instance has no coefficients, so all targets with the same features share it.
    """

    scaler: Scaler
    landmarks: NystroemBasis

    @classmethod
    def fit(cls, features: FloatArray) -> KernelRidgeModel:
        """Fit the scaler and sample the landmarks from `features`, (n_rows, n_features)."""
        scaler = Scaler.fit(features)
        return cls(scaler, NystroemBasis.fit(scaler.transform(features), _MAX_LANDMARKS))

    def build_design(self, features: FloatArray) -> FloatArray:
        """Return the design matrix of `features`: kernel terms, linear terms and an intercept."""
        scaled = self.scaler.transform(features)
        kernel = self.landmarks.compute_kernel(scaled)
        return np.column_stack([kernel, scaled, np.ones(len(scaled))])

    def build_solver(self, design: FloatArray, weights: FloatArray, alpha: float) -> FloatArray:
        """Return the (n_terms, n_rows) matrix that maps training targets to coefficients.

        `weights` are those of the rows of `design`, and `alpha` penalises the linear terms.
        """
        n_landmarks = len(self.landmarks.points)
        penalty = np.diag([*np.full(design.shape[1] - 1, alpha), 0.0])
        penalty[:n_landmarks, :n_landmarks] = _KERNEL_PENALTY * self.landmarks.gram_matrix
        return np.linalg.solve(design.T * weights @ design + penalty, design.T * weights)
