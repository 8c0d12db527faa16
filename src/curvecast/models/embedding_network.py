"""The fitted networks of `embedding_mlp`."""

from dataclasses import dataclass

import numpy as np

from curvecast.core.arrays import Array, Float32Array, FloatArray, IntArray, iter_row_blocks
from curvecast.models.estimators import Estimator, apply_softmax
from curvecast.models.robust_inputs import RobustInputModel

_BLOCK_CELLS = 2**17


@dataclass(frozen=True)
class EmbeddingNetwork(RobustInputModel, Estimator):
    """Several networks, whose outputs are averaged. Each array's first axis is the member.

    A network reads each input x as `scale * x`, and then each of `sources` as
    `scale * sin(2π (frequency * x + phase))`. Two layers with SiLU activations follow.
    """

    sources: IntArray
    """(n_waves,): the input that each wave embeds."""
    scales: Float32Array
    frequencies: Float32Array
    phases: Float32Array
    first_weights: Float32Array
    first_biases: Float32Array
    second_weights: Float32Array
    second_biases: Float32Array
    output_weights: Float32Array
    output_biases: Float32Array

    def predict(self, features: Float32Array, threads: int) -> FloatArray:
        blocks = iter_row_blocks(len(features), max(self.first_weights.shape[1:]), _BLOCK_CELLS, 32)
        outputs = []
        for block in blocks:
            inputs = self.encoder.transform(features[block])
            members = range(len(self.scales))
            outputs.append(sum(self._apply_link(self._run_member(m, inputs)) for m in members))
        return np.concatenate(outputs) / len(self.scales)

    def _run_member(self, member: int, inputs: Float32Array) -> FloatArray:
        turns = inputs[:, self.sources] * self.frequencies[member] + self.phases[member]
        values = np.hstack([inputs, np.sin(2 * np.pi * turns)]) * self.scales[member]
        values = _apply_silu(
            _apply_layer(values, self.first_weights[member], self.first_biases[member])
        )
        values = _apply_silu(
            _apply_layer(values, self.second_weights[member], self.second_biases[member])
        )
        return _apply_layer(values, self.output_weights[member], self.output_biases[member])

    def _apply_link(self, logits: FloatArray) -> FloatArray:
        return apply_softmax(logits)

    @classmethod
    def get_regressor_class(cls) -> type[Estimator]:
        return EmbeddingRegressor


class EmbeddingRegressor(EmbeddingNetwork):
    """An `EmbeddingNetwork` without the softmax."""

    def _apply_link(self, logits: FloatArray) -> FloatArray:
        return logits


def _apply_layer(values: Array, weights: Float32Array, biases: Float32Array) -> FloatArray:
    """In float32, BLAS's rounding would make a row's result depend on its batch."""
    return values.astype(np.float64) @ weights.astype(np.float64) + biases


def _apply_silu(values: FloatArray) -> Array:
    halves = values.astype(np.float32) / 2
    return halves + halves * np.tanh(halves)
