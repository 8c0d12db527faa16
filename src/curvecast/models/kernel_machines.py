"""The fitted support vector machines and Gaussian processes."""

from dataclasses import dataclass
from itertools import pairwise, starmap

import numpy as np

from curvecast.core.arrays import (
    Float32Array,
    FloatArray,
    IntArray,
)
from curvecast.models.design_matrix import DesignMatrixModel
from curvecast.models.estimators import Estimator, apply_softmax


def compute_rbf_kernel(left: FloatArray, right: FloatArray, gamma: float) -> FloatArray:
    """Return the RBF kernel between the rows of `left` and `right`, rounded as in scikit-learn."""
    kernel = -2 * (left @ right.T)
    kernel += np.einsum("ij,ij->i", left, left)[:, None]
    kernel += np.einsum("ij,ij->i", right, right)
    np.maximum(kernel, 0, out=kernel)
    kernel *= -gamma
    return np.exp(kernel, out=kernel)


@dataclass(frozen=True)
class GaussianProcessEstimator(DesignMatrixModel, Estimator):
    """Predicts from the posterior mode. The variance would need a matrix for each class."""

    points: FloatArray
    gamma: float
    coefficients: FloatArray

    def predict(self, features: Float32Array, threads: int) -> FloatArray:
        logits = self.design.map_blocks(self._compute_logits, features, len(self.points))
        return apply_softmax(logits)

    def _compute_logits(self, matrix: FloatArray) -> FloatArray:
        return compute_rbf_kernel(matrix, self.points, self.gamma) @ self.coefficients

    @classmethod
    def get_regressor_class(cls) -> type[Estimator]:
        return KernelRegressor


@dataclass(frozen=True)
class _KernelMachine(DesignMatrixModel, Estimator):
    kernel: str
    degree: int
    coef0: float
    gamma: float
    vectors: FloatArray
    """The support vectors. Those of a classifier are sorted by class."""

    @classmethod
    def get_regressor_class(cls) -> type[Estimator]:
        return KernelRegressor

    def _compute_kernel(self, matrix: FloatArray) -> FloatArray:
        match self.kernel:
            case "rbf":
                return compute_rbf_kernel(matrix, self.vectors, self.gamma)
            case "linear":
                return matrix @ self.vectors.T
            case "poly":
                return (matrix @ self.vectors.T * self.gamma + self.coef0) ** self.degree
            case "sigmoid":
                return np.tanh(matrix @ self.vectors.T * self.gamma + self.coef0)
        raise ValueError(f"The model has the unknown kernel {self.kernel!r}.")


@dataclass(frozen=True)
class KernelRegressor(_KernelMachine):
    """A weighted sum of kernel values: a support vector regression, or a Gaussian process."""

    coefficients: FloatArray
    intercept: float

    def predict(self, features: Float32Array, threads: int) -> FloatArray:
        return self.design.map_blocks(self._predict_block, features, len(self.vectors))

    def _predict_block(self, matrix: FloatArray) -> FloatArray:
        return self._compute_kernel(matrix) @ self.coefficients + self.intercept


@dataclass(frozen=True)
class SvmEstimator(_KernelMachine):
    """One-vs-one support vector machines, with a calibrated softmax of their margins."""

    class_ends: IntArray
    alphas: FloatArray
    """(n_vectors, n_classes - 1). The dual coefficient of a vector against each other class."""
    intercepts: FloatArray
    """(n_classes, n_classes), upper triangular. A positive value favours the row's class."""
    slope: float
    biases: FloatArray

    def predict(self, features: Float32Array, threads: int) -> FloatArray:
        return apply_softmax(self.slope * self.compute_margins(features) + self.biases)

    def compute_margins(self, features: Float32Array) -> FloatArray:
        """Return the minimum pairwise margin of each class, as (n_rows, n_classes)."""
        row_cells = len(self.vectors) + self.intercepts.size
        return self.design.map_blocks(self._compute_block_margins, features, row_cells // 4)

    def _compute_block_margins(self, matrix: FloatArray) -> FloatArray:
        kernel = self._compute_kernel(matrix)
        off_diagonal = ~np.eye(len(self.intercepts), dtype=bool)
        scores = np.tile(self.intercepts, (len(matrix), 1, 1))
        for label, span in enumerate(starmap(slice, pairwise([0, *self.class_ends]))):
            scores[:, label, off_diagonal[label]] += kernel[:, span] @ self.alphas[span]
        return (scores - scores.mT).min(axis=2, where=off_diagonal, initial=np.inf)
