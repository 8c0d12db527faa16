"""The fitted kernel machines of `kernel_ridge`."""

from dataclasses import dataclass

import numpy as np

from curvecast.core.arrays import Array, Float32Array, FloatArray, iter_row_blocks
from curvecast.metrics.calibration import Calibration
from curvecast.models.estimators import Estimator, add_negative_class
from curvecast.models.robust_inputs import RobustInputModel

_BLOCK_CELLS = 2**17


def apply_metric(inputs: Array, metric: Array) -> Array:
    """Map `inputs` to the space of Euclidean distances. A vector `metric` is a diagonal matrix."""
    return inputs @ metric if metric.ndim == 2 else inputs * metric


def compute_distances(left: Array, right: Array) -> Float32Array:
    """Return the Euclidean distances between the rows of `left` and `right`."""
    squares = (-2 * left) @ right.T
    squares += np.vecdot(left, left)[:, None]
    squares += np.vecdot(right, right)
    distances = squares.astype(np.float32, copy=False)
    return np.sqrt(np.abs(distances, out=distances), out=distances)


def convert_to_kernel(distances: Float32Array) -> Float32Array:
    """Replace `distances` with the Laplace kernel, and return them."""
    return np.exp(np.negative(distances, out=distances), out=distances)


def convert_to_probabilities(outputs: FloatArray, softness: float) -> FloatArray:
    """Normalize the softplus of `outputs`, which estimate class indicators and may be negative."""
    indicators = add_negative_class(outputs[:, 0]) if outputs.shape[1] == 1 else outputs
    positive = np.logaddexp(0, np.maximum(indicators / softness, -30))
    return positive / positive.sum(axis=1, keepdims=True)


@dataclass(frozen=True)
class LaplaceRegressor(RobustInputModel, Estimator):
    """A weighted sum of exp(-distance) to each centre, in a learned metric."""

    metric: Float32Array
    centers: Float32Array
    """(n_centers, width): training rows, with `metric` applied."""
    coefficients: Float32Array
    intercepts: FloatArray

    def predict(self, features: Float32Array, threads: int) -> FloatArray:
        """In float32, BLAS's rounding would make a row's result depend on its batch."""
        metric, centers = self.metric.astype(np.float64), self.centers.astype(np.float64)
        coefficients, outputs = self.coefficients.astype(np.float64), []
        for block in iter_row_blocks(len(features), len(centers), _BLOCK_CELLS, 64):
            points = apply_metric(self.encoder.transform(features[block]), metric)
            outputs.append(convert_to_kernel(compute_distances(points, centers)) @ coefficients)
        return np.concatenate(outputs) + self.intercepts


@dataclass(frozen=True)
class LaplaceClassifier(LaplaceRegressor):
    """A regression of the class indicators, with calibrated probabilities."""

    softness: float
    power: float

    def predict(self, features: Float32Array, threads: int) -> FloatArray:
        probabilities = convert_to_probabilities(super().predict(features, threads), self.softness)
        return Calibration(self.power).apply(probabilities)

    @classmethod
    def get_regressor_class(cls) -> type[Estimator]:
        return LaplaceRegressor
