"""The `embedding_mlp` learner."""

import math
from collections.abc import Iterator
from typing import ClassVar

import numpy as np
from pydantic import Field

from curvecast.core.arrays import Float32Array, IntArray
from curvecast.core.limits import MAX_COUNT
from curvecast.core.threads import limit_threads
from curvecast.learners.libraries.training import IterativeLearner, Steps
from curvecast.learners.network.training import NetworkTrainer, Parameters, TrainingRows
from curvecast.learners.protocol import Context, iter_step_ranges
from curvecast.learners.space import Choice, Range, Space
from curvecast.models.embedding_network import EmbeddingNetwork, EmbeddingRegressor
from curvecast.models.estimators import Estimator
from curvecast.models.robust_inputs import RobustEncoder
from curvecast.tabular.dataset import Dataset
from curvecast.tabular.row_statistics import encode_targets, get_row_weights

_EPOCH_ROWS, _MIN_BATCHES = 4096, 4
# A wide table gets fewer waves per column, since the first layer's cost grows with their total.
_MAX_WAVES, _MIN_EMBEDDED_VALUES = 192, 3
_WARMUP_STEPS, _INITIAL_WAVE_SCALE = 8, 0.3
# A step has at most about 2 ** this many rows over all members, which bounds its time.
_STEP_ROW_BITS = 16


class EmbeddingMlp(IterativeLearner):
    """An ensemble of small neural networks on periodic embeddings of the numeric columns."""

    version = 1
    space: ClassVar[Space] = {
        "learning_rate": Range(0.001, 0.02),
        "weight_decay": Range(0.02, 2),
        "dropout": Range(0, 0.5, log=False),
        "hidden_units": Choice((128, 64, 256)),
        "n_frequencies": Range(1, 16, is_integer=True),
        "frequency_scale": Range(0.03, 3),
    }

    max_iter: int = Field(
        32,
        ge=1,
        le=MAX_COUNT,
        description=f"Epochs. Of n > {_EPOCH_ROWS} rows, one reads sqrt({_EPOCH_ROWS} n).",
    )
    n_members: int = Field(4, ge=1, le=64, description="Number of networks that are averaged.")
    hidden_units: int = Field(128, ge=1, le=2048, description="Units in each of the two layers.")
    n_frequencies: int = Field(8, ge=0, le=64, description="Sine waves for each numeric column.")
    frequency_scale: float = Field(
        0.1, ge=0, le=100, description="Initial deviation of the cycles per interquartile range."
    )
    dropout: float = Field(0.15, ge=0, le=0.9, description="Fraction of the units dropped.")
    learning_rate: float = Field(0.004, gt=0, le=1, description="AdamW's largest step size.")
    weight_decay: float = Field(0.25, ge=0, le=100, description="AdamW's decay of the weights.")
    batch_size: int | None = Field(
        None, ge=1, le=65_536, description="Rows per minibatch; null for 64 to 256, by row count."
    )

    @property
    def iteration_param(self) -> str:
        return "max_iter"

    def iter_steps(self, rows: Dataset, context: Context, initial: Estimator | None) -> Steps:
        encoder, rng = RobustEncoder.fit(rows), np.random.default_rng(context.seed)
        training_rows = self._make_training_rows(rows, encoder)
        batch_size = min(self.batch_size or int(np.clip(rows.n_rows // 16, 64, 256)), rows.n_rows)
        epoch_rows = min(rows.n_rows, math.isqrt(_EPOCH_ROWS * rows.n_rows))
        n_batches = max(round(epoch_rows / batch_size), _MIN_BATCHES)
        parameters = self._draw_parameters(training_rows, rng)
        trainer = NetworkTrainer(training_rows, parameters, batch_size, self.dropout, rng)
        batches = _iter_batches(rows.n_rows, self.n_members, batch_size, rng)
        network_class = EmbeddingNetwork if rows.values is None else EmbeddingRegressor
        max_epochs = 2 ** max(_STEP_ROW_BITS - (epoch_rows * self.n_members).bit_length(), 0)
        for start, stop in iter_step_ranges(self.max_iter, context, max_epochs):
            with limit_threads(1):  # More threads slow down products this small.
                for step in range(start * n_batches, stop * n_batches):
                    rate = self.learning_rate * _compute_schedule(step, n_batches)
                    trainer.run_step(next(batches), rate, self.weight_decay)
            yield stop, network_class(encoder, training_rows.sources, *trainer.copy_averages())

    def _make_training_rows(self, rows: Dataset, encoder: RobustEncoder) -> TrainingRows:
        inputs = encoder.transform(rows.features)
        sample = np.sort(inputs[:_EPOCH_ROWS, : len(encoder.design.numeric)], axis=0)
        n_values = 1 + np.count_nonzero(sample[1:] != sample[:-1], axis=0)
        embedded = np.flatnonzero(n_values >= _MIN_EMBEDDED_VALUES)
        sources = np.tile(embedded, min(self.n_frequencies, _MAX_WAVES // max(len(embedded), 1)))
        targets = encode_targets(rows)
        weights = get_row_weights(rows).astype(np.float32)
        is_regression = rows.values is not None
        return TrainingRows(inputs, sources, targets.astype(np.float32), weights, is_regression)

    def _draw_parameters(self, rows: TrainingRows, rng: np.random.Generator) -> Parameters:
        def draw_normal(*shape: int, deviation: float) -> Float32Array:
            return deviation * rng.standard_normal((self.n_members, *shape), np.float32)

        n_waves, n_hidden, n_outputs = len(rows.sources), self.hidden_units, rows.targets.shape[1]
        n_embedded = rows.inputs.shape[1] + n_waves
        biases = np.average(rows.targets, axis=0, weights=rows.weights).astype(np.float64)
        if not rows.is_regression:
            priors = biases.clip(1e-6, 1 - 1e-6)
            biases = np.log(priors / (1 - priors) if n_outputs == 1 else priors)
        scales = np.ones((self.n_members, n_embedded), np.float32)
        scales[:, rows.inputs.shape[1] :] = _INITIAL_WAVE_SCALE
        return Parameters(
            scales=scales,
            frequencies=draw_normal(n_waves, deviation=self.frequency_scale),
            phases=rng.random((self.n_members, n_waves), np.float32),
            first_weights=draw_normal(n_embedded, n_hidden, deviation=max(n_embedded, 1) ** -0.5),
            first_biases=draw_normal(n_hidden, deviation=0.6),
            second_weights=draw_normal(n_hidden, n_hidden, deviation=n_hidden**-0.5),
            second_biases=draw_normal(n_hidden, deviation=0),
            output_weights=draw_normal(n_hidden, n_outputs, deviation=0.3 * n_hidden**-0.5),
            output_biases=np.tile(biases.astype(np.float32), (self.n_members, 1)),
        )


def _iter_batches(
    n_rows: int, n_members: int, batch_size: int, rng: np.random.Generator
) -> Iterator[IntArray]:
    """Yield (n_members, batch_size) row indices forever. Each member has its own order."""
    while True:
        order = np.array([rng.permutation(n_rows) for _ in range(n_members)])
        for stop in range(batch_size, n_rows + 1, batch_size):
            yield order[:, stop - batch_size : stop].copy()


def _compute_schedule(step: int, steps_per_epoch: int) -> float:
    """Return the learning rate's multiplier: a cosine that restarts as the epochs double.

    It does not depend on the last epoch, so a shorter run is a prefix of a longer one.
    """
    position = 2 ** (math.log2(max(step / steps_per_epoch, 1)) % 1) - 1
    return min((step + 1) / _WARMUP_STEPS, 1) * (1 + math.cos(math.pi * position)) / 2
