"""Gaussian class models: linear and quadratic discriminant analysis, and naive Bayes.

scikit-learn's discriminants accept no weights, reject a class of one row, and shrink only a dense
covariance. Here a covariance S becomes (1 - r) S + r I and stays in low-rank form, so its cost
depends on the smaller of the row and column counts.
"""

from typing import ClassVar

import numpy as np
from pydantic import Field
from scipy import sparse
from sklearn.naive_bayes import GaussianNB

from curvecast.core.arrays import FloatArray, iter_row_blocks
from curvecast.learners.libraries.training import SingleStepLearner
from curvecast.learners.protocol import Context
from curvecast.learners.space import Range, Space
from curvecast.models.design_matrix import DesignMatrixEncoder
from curvecast.models.estimators import DenseNetwork, NaiveBayesEstimator, QdaEstimator
from curvecast.tabular.dataset import Dataset
from curvecast.tabular.row_statistics import get_row_weights


class NaiveBayes(SingleStepLearner):
    """An independent normal distribution for each class and column."""

    version = 1
    space: ClassVar[Space] = {"var_smoothing": Range(1e-09, 1)}

    var_smoothing: float = Field(
        1e-9, ge=1e-12, le=1e6, description="Added to each variance of a standardised column."
    )

    def fit(self, rows: Dataset, context: Context) -> NaiveBayesEstimator:
        design = DesignMatrixEncoder.fit(rows)
        bayes = GaussianNB(var_smoothing=0)
        bayes.fit(design.transform(rows.features), rows.labels, rows.weights)
        variances = bayes.var_ + self.var_smoothing
        return NaiveBayesEstimator(design, bayes.class_prior_, bayes.theta_, variances)


class Lda(SingleStepLearner):
    """A normal distribution for each class, all with the same covariance."""

    version = 1
    space: ClassVar[Space] = {"shrinkage": Range(0.0001, 1)}

    shrinkage: float = Field(1e-4, ge=1e-6, le=1, description="Shrinkage towards the identity.")

    def fit(self, rows: Dataset, context: Context) -> DenseNetwork:
        design = DesignMatrixEncoder.fit(rows)
        priors, means, residuals = _center_by_class(rows, design)
        axes, _ = _invert_covariance(residuals, 1, self.shrinkage)
        weights = means.T / self.shrinkage - axes @ (means @ axes).T
        biases = np.log(priors) - (means.T * weights).sum(axis=0) / 2
        return DenseNetwork(design, (np.vstack([weights, biases]),))


class Qda(SingleStepLearner):
    """A normal distribution for each class, each with a separate covariance."""

    version = 1
    space: ClassVar[Space] = {"reg_param": Range(0.001, 1)}

    reg_param: float = Field(0.1, ge=1e-6, le=1, description="Shrinkage towards the identity.")

    def fit(self, rows: Dataset, context: Context) -> QdaEstimator:
        design = DesignMatrixEncoder.fit(rows)
        priors, means, residuals = _center_by_class(rows, design)
        inverses = [
            _invert_covariance(residuals[rows.labels == label], prior, self.reg_param)
            for label, prior in enumerate(priors)
        ]
        axes, log_determinants = zip(*inverses, strict=True)
        ends = np.cumsum([array.shape[1] for array in axes])
        biases = np.log(priors) - np.array(log_determinants) / 2
        return QdaEstimator(design, self.reg_param, means, biases, np.hstack(axes), ends)


def _center_by_class(rows: Dataset, design: DesignMatrixEncoder) -> tuple[FloatArray, ...]:
    """Return the priors, the class means, and residuals R such that R'R is the covariance."""
    weights = get_row_weights(rows) / rows.n_rows
    membership = sparse.csc_array((weights, (rows.labels, np.arange(rows.n_rows))))
    priors = membership.sum(axis=1)
    residuals = design.transform(rows.features)
    means = membership @ residuals / priors[:, None]
    for block in iter_row_blocks(*residuals.shape):
        residuals[block] -= means[rows.labels[block]]
    residuals *= np.sqrt(weights)[:, None]
    return priors, means, residuals


def _invert_covariance(residuals: FloatArray, prior: float, r: float) -> tuple[FloatArray, float]:
    """Invert C = (1 - `r`) R'R / `prior` + `r` I, where R is `residuals`.

    Return A, such that the inverse is I / r - AA', and the log determinant of C / r.
    """
    is_wide = residuals.shape[1] > len(residuals)
    gram = residuals @ residuals.T if is_wide else residuals.T @ residuals
    variances, vectors = np.linalg.eigh(gram / prior)
    variances = np.maximum(variances, 0)
    axes = residuals.T @ vectors / np.sqrt(prior) if is_wide else vectors * np.sqrt(variances)
    shrunk = (1 - r) * variances + r
    return axes * np.sqrt((1 - r) / (r * shrunk)), np.log(shrunk / r).sum()
