"""Fixed-point sums over rows, which do not depend on how the rows are sharded.

Two classes have one output, the log odds of class 1. More classes have one output each. In
regression the labels are floats, and the one output is their prediction.
"""

import math
from typing import Annotated

import numpy as np
from numba import int64

from curvecast.core.arrays import Array, Float32Array, FloatArray, Int32Array, IntArray
from curvecast.core.jit import (
    FloatMatrix,
    FloatTensor,
    IntMatrix,
    IntTensor,
    UInt8Matrix,
    UInt64Array,
    kernel,
)

UNIT = 2.0**26
"""Weights average 1, so even 2**29 rows at the largest loss fit 63 bits."""
MAX_ROW_LOSS = 200.0
_MAX_RESIDUAL = 3_000.0
"""In z-scores. Only a holdout row can exceed it, and its square must not overflow a sum."""
WEIGHT, VALUE, EXPECTED, OBSERVED = range(4)

_CellSums = Annotated[IntArray, 5]


def apply_loss(
    scores: FloatArray, labels: Array, weights: Float32Array, residuals: IntArray
) -> int:
    """Like `apply_softmax_loss`. In regression the loss is half the squared error."""
    apply = _apply_squared_loss if labels.dtype.kind == "f" else apply_softmax_loss
    return apply(scores, labels, weights, residuals)


def compute_curvatures(predictions: FloatArray, labels: Array) -> FloatArray:
    """Return the second derivative of each row's loss at the `predictions` from `apply_loss`."""
    return (
        np.ones_like(predictions) if labels.dtype.kind == "f" else predictions * (1 - predictions)
    )


@kernel(writes=["residuals"])
def _apply_squared_loss(
    scores: FloatMatrix, labels: FloatArray, weights: Float32Array, residuals: IntMatrix
) -> int:
    total_loss = 0
    for i in range(len(scores)):
        residual = min(max(labels[i] - scores[i, 0], -_MAX_RESIDUAL), _MAX_RESIDUAL)
        residuals[i, 0] = int64(weights[i] * UNIT * residual)
        total_loss += int64(weights[i] * UNIT * residual * residual / 2)
    return total_loss


@kernel(writes=["moments"])
def add_to_moments(
    values: FloatMatrix, residuals: IntMatrix, weights: Float32Array, moments: IntMatrix
) -> None:
    """Add to the (5, n_inputs) `moments` the weighted 1, x, x², r and x r of each row."""
    for i in range(len(values)):
        weight, residual = weights[i] * UNIT, residuals[i, 0]
        for j in range(values.shape[1]):
            x = values[i, j]
            moments[0, j] += int64(weight)
            moments[1, j] += int64(weight * x)
            moments[2, j] += int64(weight * x * x)
            moments[3, j] += residual
            moments[4, j] += int64(residual * x)


@kernel(writes=["scores", "residuals"])
def apply_softmax_loss(
    scores: FloatMatrix, labels: Int32Array, weights: Float32Array, residuals: IntMatrix
) -> int:
    """Convert (n_rows, n_outputs) `scores` to probabilities in place. Return the total log loss.

    `residuals` is filled with weight * (label - probability). It and the loss are in fixed point.
    """
    n_outputs = scores.shape[1]
    total_loss = 0
    for i in range(len(scores)):
        weight = weights[i] * UNIT
        if n_outputs == 1:
            score = scores[i, 0]
            odds = math.exp(-abs(score))
            scores[i, 0] = (1.0 if score > 0 else odds) / (1 + odds)
            loss = math.log(1 + odds) + (score if score > 0 else 0.0) - labels[i] * score
            residuals[i, 0] = int64(weight * (labels[i] - scores[i, 0]))
        else:
            max_score, total = scores[i, 0], 0.0
            for k in range(n_outputs):
                max_score = scores[i, k] if scores[i, k] > max_score else max_score
            loss = max_score - scores[i, labels[i]]
            for k in range(n_outputs):
                scores[i, k] = math.exp(scores[i, k] - max_score)
                total += scores[i, k]
            loss += math.log(total)
            for k in range(n_outputs):
                scores[i, k] /= total
                residuals[i, k] = int64(weight * ((k == labels[i]) - scores[i, k]))
        total_loss += int64(weight * (loss if loss < MAX_ROW_LOSS else MAX_ROW_LOSS))
    return total_loss


@kernel(writes=["scores"])
def add_bin_scores(
    bins: UInt8Matrix, columns: UInt64Array, tables: FloatTensor, scores: FloatMatrix
) -> None:
    """Add to `scores` each row's entries in the (n_columns, n_bins, n_outputs) lookup `tables`."""
    n_outputs = scores.shape[1]
    for i in range(len(bins)):
        if n_outputs == 1:
            score = scores[i, 0]
            for j in range(len(columns)):
                score += tables[j, bins[i, columns[j]], 0]
            scores[i, 0] = score
            continue
        for j in range(len(columns)):
            bin_ = bins[i, columns[j]]
            for k in range(n_outputs):
                scores[i, k] += tables[j, bin_, k]


@kernel(writes=["histograms"])
def add_to_bins(
    bins: UInt8Matrix, columns: UInt64Array, amounts: IntMatrix, histograms: IntTensor
) -> None:
    """Add the (n_rows, width) `amounts` to the (n_columns, n_bins, width) `histograms`."""
    width = amounts.shape[1]
    for i in range(len(bins)):
        first, last = amounts[i, 0], amounts[i, width - 1]
        if width == 1:
            for j in range(len(columns)):
                histograms[j, bins[i, columns[j]], 0] += first
        elif width == 2:
            for j in range(len(columns)):
                bin_ = bins[i, columns[j]]
                histograms[j, bin_, 0] += first
                histograms[j, bin_, 1] += last
        else:
            for j in range(len(columns)):
                bin_ = bins[i, columns[j]]
                for k in range(width):
                    histograms[j, bin_, k] += amounts[i, k]


@kernel(writes=["cells"])
def add_to_cells(
    values: FloatMatrix,
    probabilities: FloatMatrix,
    labels: Int32Array,
    weights: Float32Array,
    cells: _CellSums,
) -> None:
    """Add each row to the cell of its input value's nearest level and its probability's bin.

    `cells` is (n_inputs, n_outputs, n_levels, n_bins, 4). It sums the weight, alone and times the
    value, the probability and the label. Values of 0 are skipped, so an indicator costs only its
    non-zero rows and fills a one-dimensional histogram.
    """
    n_inputs, n_outputs, n_levels, n_bins, _ = cells.shape
    for i in range(len(values)):
        weight = weights[i] * UNIT
        amount = int64(weight)
        for j in range(n_inputs):
            if values[i, j] == 0:
                continue
            level, value = int64(values[i, j] * (n_levels - 1) + 0.5), int64(weight * values[i, j])
            for k in range(n_outputs):
                bin_ = int64(probabilities[i, k] * n_bins)
                bin_ = bin_ if bin_ < n_bins else n_bins - 1
                cells[j, k, level, bin_, WEIGHT] += amount
                cells[j, k, level, bin_, VALUE] += value
                cells[j, k, level, bin_, EXPECTED] += int64(weight * probabilities[i, k])
                cells[j, k, level, bin_, OBSERVED] += amount * (labels[i] == k + (n_outputs == 1))
