"""Several networks that train together by AdamW, each on its own minibatches."""

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from curvecast.core.arrays import Float32Array, IntArray
from curvecast.learners.network import layers

# The multipliers of the learning rate for the input scales, and for the frequencies and phases.
_SCALE_RATE, _WAVE_RATE = 20, 3
# The running mean of the parameters spans about one part in this many of the steps so far.
_AVERAGING_RATIO = 6
_MASK_OFFSETS = 2**14


class Parameters(NamedTuple):
    """The arrays of an `EmbeddingNetwork`, or their gradients."""

    scales: Float32Array
    frequencies: Float32Array
    phases: Float32Array
    first_weights: Float32Array
    first_biases: Float32Array
    second_weights: Float32Array
    second_biases: Float32Array
    output_weights: Float32Array
    output_biases: Float32Array


@dataclass(frozen=True)
class TrainingRows:
    inputs: Float32Array
    sources: IntArray
    """The input of each wave."""
    targets: Float32Array
    """(n_rows, n_outputs): z-scores, or class indicators. Two classes have one output."""
    weights: Float32Array
    is_regression: bool


class NetworkTrainer:
    def __init__(
        self,
        rows: TrainingRows,
        initial: Parameters,
        batch_size: int,
        dropout: float,
        rng: np.random.Generator,
    ) -> None:
        self._rows, self._rng, self._n_steps = rows, rng, 0
        self._offsets = [0, *accumulate(array.size for array in initial)]
        self._state = np.zeros((5, self._offsets[-1]), np.float32)
        self._state[0] = np.concatenate([array.ravel() for array in initial])
        self._parameters, self._gradients, self._averages = (
            Parameters(
                *(
                    self._state[row, start:stop].reshape(array.shape)
                    for array, (start, stop) in zip(initial, pairwise(self._offsets), strict=True)
                )
            )
            for row in (0, 1, 4)
        )
        n_members, n_embedded, n_hidden = initial.first_weights.shape
        self._input_buffers = np.empty((3, n_members, batch_size, n_embedded), np.float32)
        self._hidden_buffers = np.empty((5, n_members, batch_size, n_hidden), np.float32)
        # A window of one long mask is as random as training needs, and costs nothing to draw.
        is_kept = rng.random(self._hidden_buffers[0].size + _MASK_OFFSETS, np.float32) >= dropout
        self._mask = is_kept * np.float32(1 / (1 - dropout))

    def copy_averages(self) -> Parameters:
        """Return the running mean of the parameters, which predicts better than the last ones."""
        return Parameters(*(array.copy() for array in self._averages))

    def run_step(self, indices: IntArray, learning_rate: float, weight_decay: float) -> None:
        """Train on the (n_members, batch_size) row `indices`."""
        self.add_gradients(indices)
        self._n_steps += 1
        first_bias = 1 - float(layers.FIRST_MOMENT_DECAY) ** self._n_steps
        second_bias = 1 - float(layers.SECOND_MOMENT_DECAY) ** self._n_steps
        step_size = learning_rate * math.sqrt(second_bias) / first_bias
        averaging = _AVERAGING_RATIO / (self._n_steps + _AVERAGING_RATIO - 1)
        scales_end, waves_end, end = self._offsets[1], self._offsets[3], self._offsets[-1]
        retention = max(1 - learning_rate * weight_decay, 0)
        for start, stop, multiplier, factor in (
            (0, scales_end, _SCALE_RATE, retention),
            (scales_end, waves_end, _WAVE_RATE, 1),
            (waves_end, end, 1, retention),
        ):
            layers.apply_adamw(self._state, start, stop, multiplier * step_size, factor, averaging)

    def add_gradients(self, indices: IntArray) -> Parameters:
        """Return the gradients of each member's mean loss on its row `indices`."""
        rows, p, g = self._rows, self._parameters, self._gradients
        gathered, embedded, input_gradients = self._input_buffers
        first, first_slopes, second, second_slopes, gradients = self._hidden_buffers
        first_offset, second_offset = self._rng.integers(_MASK_OFFSETS, size=2).tolist()
        embedding = p.scales, p.frequencies, p.phases
        layers.embed_inputs(rows.inputs, indices, rows.sources, *embedding, gathered, embedded)
        np.matmul(embedded, p.first_weights, out=first)
        layers.activate(first, p.first_biases, self._mask[first_offset:], first_slopes)
        np.matmul(first, p.second_weights, out=second)
        layers.activate(second, p.second_biases, self._mask[second_offset:], second_slopes)
        errors = self._compute_errors(second @ p.output_weights + p.output_biases[:, None], indices)

        errors.sum(axis=1, out=g.output_biases)
        np.matmul(second.mT, errors, out=g.output_weights)
        # NumPy does not call BLAS for an inner dimension of 1.
        product = np.multiply if errors.shape[2] == 1 else np.matmul
        product(errors, p.output_weights.mT, out=gradients)
        layers.backpropagate_activation(second_slopes, gradients, g.second_biases)
        np.matmul(first.mT, gradients, out=g.second_weights)
        gradients = np.matmul(gradients, p.second_weights.mT, out=second)
        layers.backpropagate_activation(first_slopes, gradients, g.first_biases)
        np.matmul(embedded.mT, gradients, out=g.first_weights)
        np.matmul(gradients, p.first_weights.mT, out=input_gradients)
        layers.backpropagate_embedding(gathered, input_gradients, *embedding, *g[:3])
        return g

    def _compute_errors(self, outputs: Float32Array, indices: IntArray) -> Float32Array:
        """Return the gradient by `outputs` of the log loss, or of half the squared error."""
        rows = self._rows
        if outputs.shape[2] > 1:
            outputs = np.exp(np.maximum(outputs - outputs.max(axis=2, keepdims=True), -30))
            outputs /= outputs.sum(axis=2, keepdims=True)
        elif not rows.is_regression:
            outputs = (1 + np.tanh(outputs / 2)) / 2
        return (outputs - rows.targets[indices]) * (rows.weights[indices, None] / indices.shape[1])
