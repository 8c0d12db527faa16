"""Gradients, row weights and leaf values for the next round of boosting."""

import math
from typing import Any

import numpy as np
from numba import float64, int64, uint64

from curvecast.core.arrays import Float32Array, FloatArray, Int32Array, IntArray
from curvecast.core.jit import Float32Matrix, FloatMatrix, IntMatrix, helper, kernel
from curvecast.learners.communicator import Communicator
from curvecast.learners.trees.entries import (
    ENTRY,
    SIGNED_SHIFT,
    NodeRows,
    Packing,
    TreeRows,
    ValueRows,
)
from curvecast.models.trees import TreeHeader, TreeModel, make_baseline_scores
from curvecast.tabular.dataset import Dataset

HESSIAN_SCALE = 4
"""A hessian is at most a quarter of its row's weight, so its unit is finer by this factor."""
_ERROR_SMOOTHING = 1e-5
_BLOCK_ROWS = 256
_TAYLOR = tuple(1 / math.factorial(power) for power in range(6, -1, -1))


def make_newton_packing(rows: TreeRows, total_rows: int) -> Packing:
    """Return the finest format in which the gradient and hessian sums each fit 32 bits."""
    return (
        rows.packing if isinstance(rows, ValueRows) else Packing(SIGNED_SHIFT, 2**30 / total_rows)
    )


def get_first_scored_class(n_classes: int) -> int:
    """Return the first class that needs trees: 1 of two, where only the score difference counts."""
    return int(n_classes == 2)


def compute_baseline(rows: TreeRows, comm: Communicator) -> tuple[float, ...]:
    """Return the mean z-score, or the log odds of each class against class 0.

    One pseudo-row, spread over all classes, keeps the value finite for an absent class.
    """
    [totals] = rows.make_root(comm).totals
    if isinstance(rows, ValueRows):
        amount, size = divmod(int(totals[0]), 2**SIGNED_SHIFT)
        return (rows.packing.scale * amount / size,)
    weights = rows.packing.unpack_amounts(totals) + 1 / rows.n_slots
    return comm.broadcast(tuple(np.log(weights / weights[0]).astype(np.float32).tolist()))


def start_boosting(
    train: Dataset, baseline: tuple[float, ...], start: TreeModel | None
) -> tuple[TreeHeader, FloatArray]:
    """Return the model's header, and the scores of `train` by `start` or else by `baseline`."""
    link: Any = "softmax" if train.values is None else "identity"
    header = TreeHeader(n_columns=train.n_columns, baseline=baseline, link=link)
    if start:
        return header, start.compute_scores(train.features)
    return header, make_baseline_scores(header, train.n_rows)


class Gradients:
    """The packed gradient and hessian of each row, for each class that has trees."""

    def __init__(self, rows: TreeRows, packing: Packing) -> None:
        self._rows = rows.targets, rows.weights, rows.rows_before, packing.unit
        self._scale = packing.scale if isinstance(rows, ValueRows) else None
        self._scratch = np.empty((rows.n_slots + 1, _BLOCK_ROWS))
        n_trees = rows.n_slots - get_first_scored_class(rows.n_slots)
        self.values = np.empty((n_trees, len(rows.targets)), np.int64)
        self.totals = np.empty((n_trees, 1), np.int64)
        """The sums of `values` over this rank's rows."""

    def update(self, scores: FloatArray, key: int) -> None:
        """Overwrite `values` and `totals` for the (n_outputs, n_rows) `scores`."""
        arguments = scores, *self._rows, key % 2**32
        if self._scale is None:
            _pack_gradients(*arguments, self._scratch, self.values, self.totals)
        else:
            self.totals[0, 0] = _pack_residuals(*arguments, 1 / self._scale, self.values[0])

    def make_roots(self, comm: Communicator) -> NodeRows:
        """Return one root with all rows for each tree of the round."""
        n_trees, n_rows = self.values.shape
        entries = np.zeros((n_trees, n_rows), ENTRY)
        entries["row"], entries["value"] = np.arange(n_rows, dtype=np.uint32), self.values
        totals = self.totals.copy()
        comm.sum(totals)
        spans = (np.arange(n_trees)[:, None] + np.arange(2)) * n_rows
        return NodeRows(entries.reshape(-1), spans, totals)


@helper
def _compute_exp(x: float) -> float:
    """Return exp(`x`) for `x` <= 0 to 7 digits. It vectorises, and rounds alike on all machines."""
    x = x if x > -700.0 else -700.0
    exponent = np.floor(x * 1.4426950408889634 + 0.5)
    remainder = x - exponent * 0.6931471805599453
    series = 0.0
    for coefficient in _TAYLOR:
        series = series * remainder + coefficient
    return series * np.int64((int64(exponent) + 1023) << 52).view(np.float64)


@helper
def _fill_softmax(scores: FloatArray, start: int, n: int, probabilities: FloatArray) -> None:
    """Fill `probabilities[:-1, :n]` for `n` rows from `start`. The last row is scratch space."""
    normalizer = probabilities[len(scores)]
    for i in range(n):
        normalizer[i] = -np.inf
    for k in range(len(scores)):
        class_scores = scores[k, start:]
        for i in range(n):
            normalizer[i] = class_scores[i] if class_scores[i] > normalizer[i] else normalizer[i]
    for k in range(len(scores)):
        class_scores = scores[k, start:]
        for i in range(n):
            probabilities[k, i] = _compute_exp(class_scores[i] - normalizer[i])
    for i in range(n):
        normalizer[i] = 0.0
    for k in range(len(scores)):
        for i in range(n):
            normalizer[i] += probabilities[k, i]
    for i in range(n):
        normalizer[i] = 1 / normalizer[i]
    for k in range(len(scores)):
        for i in range(n):
            probabilities[k, i] *= normalizer[i]


@helper
def _fill_logistic(scores: FloatArray, start: int, n: int, probabilities: FloatArray) -> None:
    """Fill `probabilities[1, :n]` as `_fill_softmax` does for two classes, at half the cost."""
    first, second = scores[0, start:], scores[1, start:]
    for i in range(n):
        margin = second[i] - first[i]
        odds = _compute_exp(-abs(margin))
        probabilities[1, i] = (1.0 if margin > 0 else odds) / (1 + odds)


@helper
def _compute_dither(position: int) -> float:
    """Return the golden-ratio sequence at `position`. Adding it makes rounding down unbiased."""
    return np.uint32(uint64(position) * uint64(0x9E3779B9)) * 2.0**-32


@kernel(writes=["packed"])
def _pack_residuals(
    scores: FloatMatrix,
    targets: FloatArray,
    weights: Float32Array,
    rows_before: int,
    unit: float,
    key: int,
    inverse_scale: float,
    packed: IntArray,
) -> int:
    """Fill `packed` for half the squared error, whose hessian is 1, and return its sum."""
    total, predicted = 0, scores[0]
    for i in range(len(targets)):
        dither, weight = _compute_dither(key + rows_before + i), weights[i] * unit
        gradient = np.floor((targets[i] - predicted[i] * inverse_scale) * weight + dither)
        packed[i] = (int64(gradient) << SIGNED_SHIFT) + int64(HESSIAN_SCALE * weight + dither)
        total += packed[i]
    return total


@kernel(writes=["probabilities", "packed", "totals"])
def _pack_gradients(
    scores: FloatMatrix,
    labels: Int32Array,
    weights: Float32Array,
    rows_before: int,
    unit: float,
    key: int,
    probabilities: FloatMatrix,
    packed: IntMatrix,
    totals: IntMatrix,
) -> None:
    """Fill `packed` and `totals` for the log loss."""
    first_class = len(scores) - len(packed)
    for tree in range(len(packed)):
        totals[tree, 0] = 0
    for start in range(0, len(labels), _BLOCK_ROWS):
        n = min(_BLOCK_ROWS, len(labels) - start)
        if first_class:
            _fill_logistic(scores, start, n, probabilities)
        else:
            _fill_softmax(scores, start, n, probabilities)
        block_labels, block_weights = labels[start:], weights[start:]
        for tree in range(len(packed)):
            k, values, total = first_class + tree, packed[tree, start:], 0
            for i in range(n):
                dither = _compute_dither(key + rows_before + start + i)
                probability, weight = probabilities[uint64(k), i], block_weights[i] * unit
                gradient = np.floor((float64(block_labels[i] == k) - probability) * weight + dither)
                hessian = probability * (1 - probability) * HESSIAN_SCALE * weight + dither
                values[i] = (int64(gradient) << SIGNED_SHIFT) + int64(hessian)
                total += values[i]
            totals[tree, 0] += total


def compute_leaf_values(
    totals: IntArray, l2: float, max_step: float, learning_rate: float
) -> Float32Array:
    """Return each node's Newton step, clipped to `max_step` and scaled by `learning_rate`.

    `totals` is (n_nodes, 1) packed sums. `l2` is in the fixed-point unit of the hessian.
    """
    values = np.empty(totals.shape, np.float32)
    _fill_leaf_values(totals, l2, max_step, learning_rate, values)
    return values


@helper
def compute_newton_step(total: int, l2: float) -> float:
    """Return the step for the packed sum `total`. `l2` is in the unit of its hessian."""
    gradient, hessian = total >> SIGNED_SHIFT, total & ((1 << SIGNED_SHIFT) - 1)
    return HESSIAN_SCALE * gradient / max(hessian + l2, 1.0)


@kernel(writes=["values"])
def _fill_leaf_values(
    totals: IntMatrix, l2: float, max_step: float, rate: float, values: Float32Matrix
) -> None:
    for node in range(len(totals)):
        step = compute_newton_step(totals[node, 0], l2)
        values[node, 0] = rate * min(max(step, -max_step), max_step)


def compute_adaboost_weights(
    scores: FloatArray, labels: Int32Array, weights: Float32Array, comm: Communicator
) -> FloatArray:
    """Return `weights`, each divided by exp(the row's score for its label), up to a constant."""
    votes = scores[labels, np.arange(len(labels))]
    min_vote = min(comm.gather(votes.min(where=weights > 0, initial=np.inf)))
    exponents = np.minimum(min_vote - votes, 0)
    _exp_in_place(exponents)
    return exponents * weights


def compute_adaboost_vote(error: float, n_classes: int) -> float:
    """Return the SAMME weight of a tree with the weighted `error`.

    It is twice AdaBoost's alpha, since only the predicted class receives it.
    """
    odds = (1 - error + _ERROR_SMOOTHING) / (error + _ERROR_SMOOTHING)
    return max(math.log(odds * max(n_classes - 1, 1)), 0.0)


@kernel(writes=["values"])
def _exp_in_place(values: FloatArray) -> None:
    for i in range(len(values)):
        values[i] = _compute_exp(values[i])
