"""Conformal prediction intervals, scaled by a model of the size of the error."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from curvecast.core.arrays import Float32Array, FloatArray, IntArray
from curvecast.core.errors import InvalidInput
from curvecast.metrics.assessment import IntervalCoverage
from curvecast.models.protocol import Artifacts, Model, pack_arrays, select_by_prefix, unpack_arrays
from curvecast.models.reductions import load_model
from curvecast.tabular.target_scale import TargetScale

SPREAD_LEARNER = "boosted_stumps"
REPORTED_LEVELS = (0.5, 0.8, 0.9, 0.95)


@dataclass(frozen=True)
class SpreadModel:
    """Predicts the logarithm of the absolute error from some features and the prediction."""

    columns: IntArray
    artifacts: Artifacts

    def predict(self, features: Float32Array, outputs: FloatArray) -> FloatArray:
        return self._model.predict(build_spread_inputs(features, self.columns, outputs))[:, 0]

    @cached_property
    def _model(self) -> Model:
        return load_model(SPREAD_LEARNER, {}, self.artifacts)


def build_spread_inputs(
    features: Float32Array, columns: IntArray, outputs: FloatArray
) -> Float32Array:
    return np.hstack([features[:, columns], outputs], dtype=np.float32)


@dataclass(frozen=True)
class IntervalModel:
    """An interval is the prediction plus or minus the row's spread times a quantile of `ratios`."""

    ratios: Float32Array
    """Ascending: each held-out row's absolute error, as a z-score, over its spread."""
    exponent: float
    """The spread is the predicted error to this power. With 0 all intervals are equally wide."""
    spread_models: tuple[SpreadModel, ...]

    def predict_spreads(self, features: Float32Array, outputs: FloatArray) -> FloatArray:
        """Return the (n_rows,) spreads of the rows with these `features` and model `outputs`."""
        logs = [model.predict(features, outputs) for model in self.spread_models]
        return np.exp(self.exponent * np.mean(logs, axis=0)) if logs else np.ones(len(features))

    def has_level(self, level: float) -> bool:
        return self._get_rank(level) <= len(self.ratios)

    def check_level(self, level: float) -> None:
        """Raise `InvalidInput` unless the held-out rows suffice for intervals of `level`."""
        if not 0 < level < 1:
            raise InvalidInput(
                f"`interval` must be between 0 and 1, such as 0.9, but is {level:g}."
            )
        if not self.has_level(level):
            raise InvalidInput(
                f"An `interval` of {level:g} needs {math.ceil(level / (1 - level) - 1e-9):,} "
                f"held-out rows, and the model had {len(self.ratios):,}. Choose a lower one."
            )

    def compute_bounds(
        self, predicted: FloatArray, spreads: FloatArray, level: float, scale: TargetScale
    ) -> tuple[FloatArray, FloatArray]:
        """Return the lower and upper bounds around `predicted`, in the target's unit."""
        radii = spreads * float(self.ratios[self._get_rank(level) - 1]) * scale.std
        return np.maximum(
            predicted - radii, 0 if scale.is_non_negative else -np.inf
        ), predicted + radii

    def measure_coverage(
        self, values: FloatArray, predicted: FloatArray, spreads: FloatArray, scale: TargetScale
    ) -> list[IntervalCoverage]:
        """Return how often the intervals around `predicted` hold `values`, at the usual levels."""
        results = []
        for level in filter(self.has_level, REPORTED_LEVELS):
            low, high = self.compute_bounds(predicted, spreads, level, scale)
            coverage = float(np.mean((low <= values) & (values <= high)))
            results.append(
                IntervalCoverage(level=level, coverage=coverage, mean_width=(high - low).mean())
            )
        return results

    def to_bytes(self) -> bytes:
        arrays = {
            "ratios": self.ratios,
            "exponent": self.exponent,
            "n_models": len(self.spread_models),
        }
        for index, model in enumerate(self.spread_models):
            arrays[f"columns_{index}"] = model.columns
            arrays |= {
                f"{index}/{k}": np.frombuffer(v, np.uint8) for k, v in model.artifacts.items()
            }
        return pack_arrays(**arrays)

    @classmethod
    def from_bytes(cls, content: bytes) -> IntervalModel:
        arrays = unpack_arrays(content)
        files = {name: array.tobytes() for name, array in arrays.items()}
        models = tuple(
            SpreadModel(arrays[f"columns_{index}"], select_by_prefix(f"{index}/", files))
            for index in range(int(arrays["n_models"]))
        )
        return cls(arrays["ratios"], float(arrays["exponent"]), models)

    def _get_rank(self, level: float) -> int:
        """A new row is as likely to take any of the n + 1 ranks among the n held-out rows."""
        return max(math.ceil(level * (len(self.ratios) + 1) - 1e-9), 1)
