"""The trainer."""

from typing import ClassVar

import numpy as np
from pydantic import Field

from curvecast.learners.libraries.training import SingleStepLearner
from curvecast.learners.protocol import Context
from curvecast.learners.space import Range, Space
from curvecast.models.design_matrix import DesignMatrixEncoder
from curvecast.tabular.dataset import Dataset
from curvecast.tabular.row_statistics import get_row_weights
from curvecast_centroid.model import CentroidEstimator


class NearestCentroid(SingleStepLearner):
    """Predicts the class with the nearest mean, on standardised and one-hot columns."""

    version = 1
    space: ClassVar[Space] = {"temperature": Range(0.2, 20)}

    temperature: float = Field(2, gt=0, description="Divides the squared distances.")

    def fit(self, rows: Dataset, context: Context) -> CentroidEstimator:
        design = DesignMatrixEncoder.fit(rows)
        membership = (rows.labels == np.arange(rows.n_classes)[:, None]) * get_row_weights(rows)
        centroids = membership @ design.transform(rows.features) / membership.sum(axis=1)[:, None]
        return CentroidEstimator(design, centroids, self.temperature)
