"""The standardization of a regression target, so that no learner depends on its unit."""

from dataclasses import dataclass

import numpy as np

from curvecast.core.arrays import Array, FloatArray


@dataclass(frozen=True)
class TargetScale:
    """Models fit and predict z-scores. The fields are stored in encoder.json."""

    mean: float = 0.0
    std: float = 1.0
    is_non_negative: bool = False
    """No value in the table is negative, so no prediction is."""

    @classmethod
    def fit(cls, values: FloatArray, rows: Array) -> TargetScale:
        """Take the mean and the standard deviation from only the `rows` of `values`."""
        selected = values[rows]
        std = float(selected.std() or abs(selected[0]) or 1)
        return cls(float(selected.mean()), std, bool(values.min() >= 0))

    def encode(self, values: FloatArray) -> FloatArray:
        return (values - self.mean) / self.std

    def decode(self, z_scores: Array) -> FloatArray:
        values = z_scores.astype(np.float64) * self.std + self.mean
        return np.maximum(values, 0) if self.is_non_negative else values
