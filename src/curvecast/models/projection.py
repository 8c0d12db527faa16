"""A linear projection of the design matrix, whose result does not depend on BLAS's blocking."""

from dataclasses import dataclass

import numpy as np

from curvecast.core.arrays import Float32Array, FloatArray, iter_row_blocks
from curvecast.models.design_matrix import DesignMatrixEncoder, DesignMatrixModel

_VALUE_STEPS, _MAX_ABS_VALUE = 2**8, 16


@dataclass(frozen=True)
class SvdProjection(DesignMatrixModel):
    """Projects the design matrix on unit vectors, such as its top right singular vectors."""

    components: FloatArray
    """(design.width, n_components)."""

    def transform(self, features: Float32Array) -> Float32Array:
        """Return the (n_rows, n_components) coordinates of `features`."""
        projected = np.empty((len(features), self.components.shape[1]), np.float32)
        for block in iter_row_blocks(len(features), self.design.width):
            projected[block] = encode_fixed_point(self.design, features[block]) @ self.components
        return projected


def encode_fixed_point(design: DesignMatrixEncoder, features: Float32Array) -> FloatArray:
    """Return the design matrix of `features`, rounded so that sums of products are exact."""
    values = design.transform(features).clip(-_MAX_ABS_VALUE, _MAX_ABS_VALUE)
    return np.rint(values * _VALUE_STEPS) / _VALUE_STEPS
