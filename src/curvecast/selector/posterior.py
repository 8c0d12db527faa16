"""Forecast losses, updated by measured ones.

The selector's errors are correlated: where one boosted model beats its forecast, so will the
others. The update is that of a Gaussian with the covariance of those errors.
"""

import numpy as np

from curvecast.core.arrays import FloatArray

OBSERVATION_VARIANCE = 0.002


class ForecastPosterior:
    """A Gaussian over the log-scale losses at n operating points: `mean` is (n,)."""

    def __init__(self, mean: FloatArray, covariance: FloatArray) -> None:
        self.mean, self.covariance = mean.copy(), covariance.copy()

    def update(self, index: int, observed_loss: float) -> None:
        """Condition on a noisy observation of the log-scale loss at operating point `index`."""
        column = self.covariance[:, index].copy()
        gain = column / (column[index] + OBSERVATION_VARIANCE)
        self.mean += gain * (observed_loss - self.mean[index])
        self.covariance -= np.outer(gain, column)
