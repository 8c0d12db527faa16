"""Post-processing of a model's outputs: calibration, and decision weights for labels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from curvecast.core.arrays import Array

# A forest gives some classes a probability of exactly 0, which no temperature would change.
_PROBABILITY_FLOOR = 1e-5


@dataclass(frozen=True)
class Calibration:
    """Temperature scaling of probabilities or, with `bounds`, an affine map of z-scores."""

    power: float = 1
    """The inverse temperature, or the slope."""
    offset: float = 0
    bounds: tuple[float, float] | None = None
    """Z-scores are first clipped to these, since one wild extrapolation can ruin a blend."""

    def apply(self, outputs: Array) -> Array:
        """Return the calibrated (n_rows, n_outputs) `outputs`."""
        if self.bounds is None:
            return softmax(self.power * compute_logits(outputs)).T
        return self.power * outputs.clip(*self.bounds) + self.offset


def compute_logits(probabilities: Array) -> Array:
    """Return (n_classes, n_rows): NumPy is slow to reduce over a short last axis."""
    logits = np.log(np.ascontiguousarray(probabilities.T) + _PROBABILITY_FLOOR)
    return logits - logits.max(axis=0)


def softmax(logits: Array) -> Array:
    """Return the probabilities of `logits`. Both have the shape (n_classes, n_rows)."""
    odds = np.exp(logits - logits.max(axis=0))
    return odds / odds.sum(axis=0)


def apply_decision_weights(probabilities: Array, decision_weights: Sequence[float]) -> Array:
    """Multiply each column of `probabilities` by its class's entry in `decision_weights`.

    The row-wise argmax is the predicted class. Empty `decision_weights` change nothing.
    """
    return probabilities * np.asarray(decision_weights) if len(decision_weights) else probabilities
