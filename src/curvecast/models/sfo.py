"""The fitted model of `sfo_logistic`, which is also its checkpoint, and its artifacts.

Each input of the model is one column, mapped into [0, 1]: the binorm encoding.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from curvecast.core.arrays import Float32Array, FloatArray, IntArray, RecordArray, iter_row_blocks
from curvecast.core.errors import InvalidInput
from curvecast.core.jit import Float32Matrix, FloatMatrix, UInt64Array, kernel
from curvecast.models.protocol import Artifacts, ClassifierMixin

INPUT = np.dtype([("column", "<u4"), ("low", "<f4"), ("high", "<f4"), ("fill", "<f4")])
"""A ramp from 0 at `low` to 1 at `high`, or if they are equal, an indicator of that value.

A missing value gives `fill`, so an indicator of infinity with `fill` 1 is a missing indicator.
"""
Inputs = RecordArray

_FIT_FILES = {"final": "answer.bin", "best": "best.bin", "latest": "latest.bin"}
"""The artifact that stores each `LinearFit` field of `SfoModel`."""
_MAX_COEFFICIENT = 1e100
"""No sum of coefficients below this magnitude overflows."""
_SCORE_RANGE = 35.0
"""Scores are clipped to this distance below the maximum score of their row."""


def make_inputs(column: IntArray, low: ArrayLike, high: ArrayLike, fill: ArrayLike) -> Inputs:
    """Return one `INPUT` record for each index in `column`. The other fields are broadcast."""
    inputs = np.empty(len(column), INPUT)
    inputs["column"], inputs["low"], inputs["high"], inputs["fill"] = column, low, high, fill
    return inputs


def split_row_blocks(n_rows: int, width: int) -> Iterator[slice]:
    """Split `n_rows` rows of `width` values into slices that fit the CPU cache."""
    return iter_row_blocks(n_rows, width, block_cells=2**16, min_rows=64)


def evaluate_inputs(inputs: Inputs, features: Float32Array, rows: IntArray) -> FloatArray:
    """Return the (n_rows, n_inputs) values of `inputs` for the indices `rows` of `features`."""
    values = np.empty((len(rows), len(inputs)))
    low, high, fill = (inputs[field].astype(np.float64) for field in ("low", "high", "fill"))
    _fill_input_values(features, rows, inputs["column"].astype(np.uint64), low, high, fill, values)
    return values


def compute_linear_scores(
    inputs: Inputs, coefficients: FloatArray, features: Float32Array, rows: IntArray
) -> FloatArray:
    """Return (n_rows, n_outputs) scores for the indices `rows` of `features`.

    `coefficients` is (1 + n_inputs, n_outputs), with the intercept first.
    """
    scores = np.empty((len(rows), coefficients.shape[1]))
    for block in split_row_blocks(len(rows), len(inputs)):
        _fill_scores(evaluate_inputs(inputs, features, rows[block]), coefficients, scores[block])
    return scores


@kernel(writes=["values"])
def _fill_input_values(
    features: Float32Matrix,
    rows: IntArray,
    columns: UInt64Array,
    low: FloatArray,
    high: FloatArray,
    fill: FloatArray,
    values: FloatMatrix,
) -> None:
    for i in range(len(rows)):
        row, out = features[rows[i]], values[i]
        for j in range(len(columns)):
            out[j] = row[columns[j]]
        for j in range(len(columns)):  # Separate from the gather, so that it vectorises.
            x = out[j]
            ramp = (x - low[j]) / (high[j] - low[j])
            ramp = ramp if ramp > 0 else 0.0
            ramp = ramp if ramp < 1 else 1.0
            indicator = 1.0 if x == low[j] else 0.0
            value = indicator if low[j] == high[j] else ramp
            out[j] = value if x == x else fill[j]


@kernel(writes=["scores"])
def _fill_scores(values: FloatMatrix, coefficients: FloatMatrix, scores: FloatMatrix) -> None:
    """Multiply without BLAS, whose rounding of a row depends on the other rows in the batch."""
    n_rows, n_outputs = scores.shape
    for i in range(n_rows):
        for k in range(n_outputs):
            scores[i, k] = coefficients[0, k]
    if n_outputs == 1:
        for j in range(values.shape[1]):
            coefficient = coefficients[j + 1, 0]
            for i in range(n_rows):
                scores[i, 0] += values[i, j] * coefficient
        return
    for i in range(n_rows):
        for j in range(values.shape[1]):
            value = values[i, j]
            if value != 0:
                for k in range(n_outputs):
                    scores[i, k] += value * coefficients[j + 1, k]


@dataclass(frozen=True)
class LinearFit:
    """The selected inputs and their coefficients."""

    inputs: Inputs
    coefficients: FloatArray
    """(1 + n_inputs, n_outputs), the intercept first. Two classes share one output."""


class SfoProgress(BaseModel):
    """The state of training, stored as `sfo.json`. The field names are its stored keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    n_columns: PositiveInt
    n_classes: int | None = Field(ge=2)
    """None in regression."""
    iteration: NonNegativeInt = 0
    best_iteration: NonNegativeInt = 0
    best_loss: float
    l2: float = Field(ge=0)
    """The L2 penalty for the next step, estimated from the latest fit."""
    finished: bool = False
    """Whether the stopping rule ended training at this iteration."""


@dataclass(frozen=True)
class SfoModel(ClassifierMixin):
    """A logistic or linear model, with the state from which its training resumes."""

    progress: SfoProgress
    final: LinearFit
    """The fit that predicts: `best`, refitted if the learner's `refit` is "end"."""
    best: LinearFit
    """The last fit whose validation loss was within a tolerance of the minimum so far."""
    latest: LinearFit
    """The fit from which forward selection continues."""

    @property
    def iteration(self) -> int:
        return self.progress.iteration

    def predict(self, features: Float32Array, threads: int = 1) -> FloatArray:
        n_columns, n_classes = self.progress.n_columns, self.progress.n_classes
        if features.ndim != 2 or features.shape[1] != n_columns:
            raise InvalidInput(
                f"The model takes {n_columns} columns, but `features` has shape {features.shape}. "
                "Encode the rows with the training encoder."
            )
        predictions = np.empty((len(features), n_classes or 1))

        def predict_block(block: slice) -> None:
            rows, fit = np.ascontiguousarray(features[block], np.float32), self.final
            outputs = compute_linear_scores(
                fit.inputs, fit.coefficients, rows, np.arange(len(rows))
            )
            if n_classes is None:
                predictions[block] = outputs
                return
            scores = np.zeros((n_classes, len(rows)))
            scores[-outputs.shape[1] :] = outputs.T
            odds = np.exp(np.maximum(scores - scores.max(axis=0), -_SCORE_RANGE))
            predictions[block] = (odds / odds.cumsum(axis=0)[-1]).T

        with ThreadPoolExecutor(threads) as pool:
            map_blocks = pool.map if threads > 1 else map
            list(map_blocks(predict_block, split_row_blocks(*predictions.shape)))
        return predictions

    def to_artifacts(self) -> dict[str, bytes]:
        """Store the inputs once: those of every fit are a prefix of those of `latest`."""
        return {
            "sfo.json": self.progress.model_dump_json().encode(),
            "inputs.bin": self.latest.inputs.tobytes(),
            **{key: getattr(self, fit).coefficients.tobytes() for fit, key in _FIT_FILES.items()},
        }


def load_model(artifacts: Artifacts) -> SfoModel:
    """Build a model from `artifacts`, or raise `InvalidInput` if they are corrupt."""
    try:
        progress = SfoProgress.model_validate_json(artifacts["sfo.json"])
        inputs = np.frombuffer(artifacts["inputs.bin"], INPUT)
        _validate_inputs(inputs, progress.n_columns)
        contents = (artifacts[key] for key in _FIT_FILES.values())
        fits = [_load_fit(content, inputs, progress.n_classes or 1) for content in contents]
        if len(fits[-1].inputs) < len(inputs):
            raise ValueError("an input has no coefficient")
    except (KeyError, ValueError) as error:
        raise InvalidInput(
            f"The logistic model is damaged: {error}. Copy the file again, or retrain the model."
        ) from error
    return SfoModel(progress, *fits)


def _validate_inputs(inputs: Inputs, n_columns: int) -> None:
    """Raise `ValueError` for invalid `inputs`: the kernels check no bounds."""
    if (inputs["column"] >= n_columns).any():
        raise ValueError("an input reads a column that does not exist")
    if not (
        (inputs["low"] <= inputs["high"]) & (inputs["fill"] >= 0) & (inputs["fill"] <= 1)
    ).all():
        raise ValueError("an input has `low` above `high`, or `fill` outside [0, 1]")


def _load_fit(content: bytes, inputs: Inputs, n_classes: int) -> LinearFit:
    coefficients = np.frombuffer(content).reshape(-1, n_classes if n_classes > 2 else 1)
    if not 1 <= len(coefficients) <= len(inputs) + 1:
        raise ValueError(f"{len(coefficients)} rows of coefficients for {len(inputs)} inputs")
    if not (np.abs(coefficients) < _MAX_COEFFICIENT).all():
        raise ValueError("a coefficient is not finite")
    return LinearFit(inputs[: len(coefficients) - 1], coefficients)
