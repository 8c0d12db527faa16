"""Fit a blend to out-of-fold predictions, and score it on rows that did not influence it.

The rows are cut into blocks. Every choice (a member's iteration, calibration and weight, and the
decision weights) is made once on all rows, for the model, and once without each block, for the
score.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from curvecast.core.arrays import Array, BoolArray, FloatArray, IntArray
from curvecast.metrics.calibration import Calibration, apply_decision_weights
from curvecast.metrics.objectives import Objective

N_BLOCKS = 4
ALL_ROWS = slice(None)


@dataclass(frozen=True)
class OutOfFoldPredictions:
    """One model's (n_rows, n_outputs) outputs on the holdout rows, and their calibration."""

    outputs: Array
    calibration: Calibration
    terms: Array
    """(n_rows,). The objective's terms of the calibrated outputs."""

    @classmethod
    def calibrate(
        cls, outputs: Array, objective: Objective, rows: slice | BoolArray = ALL_ROWS
    ) -> Self:
        """Fit the calibration on `rows` only, and apply it to all."""
        calibration = objective[rows].fit_calibration(outputs[rows])
        return cls(outputs, calibration, objective.select_terms(calibration.apply(outputs)))


@dataclass(frozen=True)
class Mixture:
    """A fitted blend, and its outputs on every holdout row."""

    weights: FloatArray
    calibration: Calibration
    decision_weights: list[float]
    outputs: Array


def assign_blocks(n_rows: int) -> IntArray:
    return np.arange(n_rows) * N_BLOCKS // n_rows


def fit_mixture(
    predictions: Sequence[OutOfFoldPredictions],
    objective: Objective,
    rows: slice | BoolArray = ALL_ROWS,
) -> Mixture:
    """Fit the weights of `predictions`, a calibration and decision weights, on `rows` only."""
    objective = objective[rows]
    weights = objective.fit_blend_weights(np.array([model.terms[rows] for model in predictions]))
    parts = (
        weight * model.calibration.apply(model.outputs)
        for weight, model in zip(weights.tolist(), predictions, strict=True)
        if weight
    )
    mean = np.asarray(sum(parts))
    calibration = objective.fit_calibration(mean[rows])
    outputs = calibration.apply(mean)
    return Mixture(weights, calibration, objective.fit_decision_weights(outputs[rows]), outputs)


def cross_fit(
    without_block: Sequence[Sequence[OutOfFoldPredictions]], objective: Objective
) -> tuple[Array, IntArray]:
    """Return each row's outputs and label, from a blend fitted without that row's block.

    `without_block[m][b]` holds model m's predictions, chosen and calibrated without block b.
    """
    blocks = assign_blocks(len(objective))
    outputs = np.empty(without_block[0][0].outputs.shape)
    labels = np.empty(len(objective), np.intp)
    for block in np.unique(blocks):
        rows = blocks == block
        mixture = fit_mixture([model[block] for model in without_block], objective, ~rows)
        outputs[rows] = mixture.outputs[rows]
        labels[rows] = apply_decision_weights(outputs[rows], mixture.decision_weights).argmax(1)
    return outputs, labels
