"""One coefficient per candidate and output, fitted and scored on histograms instead of rows."""

from dataclasses import dataclass

import numpy as np

from curvecast.core.arrays import FloatArray
from curvecast.learners.communicator import Communicator
from curvecast.learners.sfo.problem import WeightedRows
from curvecast.learners.sfo.sums import UNIT, VALUE, add_to_cells
from curvecast.metrics.metric import Metric
from curvecast.metrics.scores import score
from curvecast.models.sfo import Inputs, evaluate_inputs, split_row_blocks

MAX_COEFFICIENT = 30.0
MIN_CURVATURE = 1e-9
_MAX_STEPS = 20
_TOLERANCE = 1e-2
_MIN_PROBABILITY = 1e-9
_CELL_AXES = (2, 3)


@dataclass(frozen=True)
class CellStatistics:
    """Row statistics by (candidate, output, level of the input, bin of the probability).

    A cell represents its rows by their means. Its midpoint would be inaccurate for a rare class or
    a long-tailed column.
    """

    weight: FloatArray
    value: FloatArray
    observed: FloatArray
    probability: FloatArray

    @classmethod
    def from_rows(
        cls, inputs: Inputs, rows: WeightedRows, proba: FloatArray, n_bins: int, comm: Communicator
    ) -> CellStatistics:
        """Aggregate the `rows` of all ranks into `n_bins` by `n_bins` cells per input."""
        cells = np.zeros((len(inputs) + 1, proba.shape[1], n_bins, n_bins, 4), np.int64)
        for block in split_row_blocks(len(rows), len(inputs)):
            batch = rows.take(block)
            row_data = proba[block], batch.labels, batch.weights
            add_to_cells(evaluate_inputs(inputs, batch.features, batch.index), *row_data, cells[1:])
            add_to_cells(np.ones((len(batch), 1)), *row_data, cells[:1])
        comm.sum(cells)
        skipped = cells[0, :, -1] - cells[1:].sum(axis=2)
        skipped[..., VALUE] = 0
        cells[1:, :, 0] += skipped
        weight, value, expected, observed = np.moveaxis(cells[1:], -1, 0)
        mean = (expected / np.maximum(weight, 1)).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        return cls(weight / UNIT, value / np.maximum(weight, 1), observed / UNIT, mean)

    def shift_probabilities(self, shifts: FloatArray) -> FloatArray:
        """Return the probabilities after `shifts` are added to their log odds."""
        numerator = self.probability * np.exp(shifts)
        return numerator / (numerator + 1 - self.probability)


def fit_coefficients(cells: CellStatistics, l2: float) -> tuple[FloatArray, FloatArray]:
    """Return (n_candidates, n_outputs, 1, 1) coefficients, and the centres of their inputs.

    Newton's method is safeguarded by bisection, since it overshoots on a flat likelihood.
    """
    curvatures = cells.weight * cells.probability * (1 - cells.probability)
    centres = _sum_cells(curvatures * cells.value) / (_sum_cells(curvatures) + MIN_CURVATURE)
    x = cells.value - centres
    observed = _sum_cells(x * cells.observed)
    beta = np.zeros_like(centres)
    low, high = beta - MAX_COEFFICIENT, beta + MAX_COEFFICIENT
    for _ in range(_MAX_STEPS):
        shifted = cells.shift_probabilities(beta * x)
        expected = cells.weight * shifted * x
        slope = observed - _sum_cells(expected) - 2 * l2 * beta
        step = slope / (_sum_cells(expected * (1 - shifted) * x) + 2 * l2 + MIN_CURVATURE)
        low, high = np.where(slope > 0, beta, low), np.where(slope < 0, beta, high)
        beta = np.where((low <= beta + step) & (beta + step <= high), beta + step, (low + high) / 2)
        if np.abs(step).max() < _TOLERANCE:
            break
    return beta, centres


def compute_likelihood_gains(cells: CellStatistics, shifts: FloatArray) -> FloatArray:
    """Return each candidate's gain in one-vs-rest log likelihood from the log odds `shifts`."""
    gains = cells.observed * shifts - cells.weight * np.log1p(cells.probability * np.expm1(shifts))
    return gains.sum(axis=(1, *_CELL_AXES))


def compute_auc_gains(cells: CellStatistics, shifts: FloatArray) -> FloatArray:
    """Return each candidate's gain in ROC AUC from `shifts`, summed over the classes."""
    shifted, gains = cells.shift_probabilities(shifts), np.zeros(len(shifts))
    labels = np.repeat([1, 0], cells.weight[0, 0].size)
    for index in np.ndindex(*shifts.shape[:2]):
        weights = np.append(cells.observed[index], cells.weight[index] - cells.observed[index])
        for sign, probability in ((1, shifted[index]), (-1, cells.probability[index])):
            p = np.tile(probability.ravel(), 2)
            auc = score(Metric.ROC_AUC, labels, np.column_stack([1 - p, p]), weights)
            gains[index[0]] += sign * (auc or 0)
    return gains


def _sum_cells(values: FloatArray) -> FloatArray:
    return values.sum(axis=_CELL_AXES, keepdims=True)
