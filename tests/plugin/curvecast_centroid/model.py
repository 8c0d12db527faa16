"""The fitted model. Predicting imports only this module."""

from dataclasses import dataclass

from curvecast.core.arrays import Float32Array, FloatArray
from curvecast.models.design_matrix import DesignMatrixModel
from curvecast.models.estimators import Estimator, apply_softmax


@dataclass(frozen=True)
class CentroidEstimator(DesignMatrixModel, Estimator):
    """A softmax of the negative squared distances to the (n_classes, width) `centroids`."""

    centroids: FloatArray
    temperature: float

    def predict(self, features: Float32Array, threads: int) -> FloatArray:
        return self.design.map_blocks(self._predict_block, features, self.centroids.size)

    def _predict_block(self, matrix: FloatArray) -> FloatArray:
        distances = ((matrix[:, None] - self.centroids) ** 2).sum(axis=2)
        return apply_softmax(-distances / self.temperature)
