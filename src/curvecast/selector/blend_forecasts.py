"""Forecasts of the blend that a race delivers, against its cores and time limit.

The blend's loss is that of the best single model that the race can afford, plus an offset. The
offset is a regression on stored races, and falls as the race gets to more of the top candidates.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from curvecast.core.arrays import BoolArray, FloatArray, IntArray
from curvecast.core.learner_specs import LIBRARY_IMPORT_SECONDS, get_learner_specs
from curvecast.metrics.metric import Metric
from curvecast.selector.blend_model import BlendModel, build_blend_terms
from curvecast.selector.forecast_table import Estimate, ForecastTable
from curvecast.selector.observations import MIN_LOG_SCALE_LOSS

# The time that a race takes to start, blend and save, besides the overhead of a single model.
# On one core, its process cannot start while the table is read.
_RACE_OVERHEAD_SECONDS, _ONE_CORE_OVERHEAD_SECONDS = 1.5, 2.5
# A race that has no model at its limit fails, so the shortest limit allows for a slow start.
_START_MARGIN = 2
# A model is affordable if its time is at most this fraction of the race's.
_AFFORDABLE_FRACTION = 0.5
_N_TOP_CANDIDATES, _LOSS_TOLERANCE = 8, 0.02
_TIME_LIMIT_RATIO = 1.25


@dataclass(frozen=True)
class RaceBudgets:
    """What races of several time limits can afford. Arrays have one entry per limit."""

    points: IntArray
    """The best affordable operating point."""
    work_ratios: FloatArray
    """The race's core-seconds over those of one fit of each top candidate."""


class BlendForecasts:
    """The blend of the table that `table` forecasts, with at most `memory_mb` for each model."""

    def __init__(
        self, table: ForecastTable, models: Sequence[BlendModel], memory_mb: float = math.inf
    ) -> None:
        self._table, self._memory_mb = table, memory_mb
        self._model = next((m for m in models if Metric(str(m.metric)) is table.metric), None)

    def get_min_seconds(self, cores: int) -> float:
        """Return the shortest time limit in which a race has a model, or else infinity."""
        seconds = self._table.predict_max_seconds(cores) + self._table.overhead_seconds
        fastest = seconds.min(initial=np.inf, where=self._is_allowed(cores))
        return _START_MARGIN * _get_overhead_seconds(cores) + fastest

    def list_time_limits(self, cores: int, max_seconds: float) -> list[float]:
        """Return ascending time limits, from the shortest up to `max_seconds`, which comes last."""
        limits, seconds = [], self.get_min_seconds(cores)
        while seconds < math.inf and (seconds := math.ceil(seconds)) < max_seconds:
            limits.append(float(seconds))
            seconds *= _TIME_LIMIT_RATIO
        return [*limits, max_seconds]

    def find_affordable(
        self, losses: FloatArray, cores: int, limits: Sequence[float]
    ) -> RaceBudgets:
        """Return what each of `limits` affords, given the log-scale `losses` of the points."""
        table, time_limits = self._table, np.array(limits, np.float64)[:, None]
        points, specs = table.operating_points, get_learner_specs()
        is_library = [c.learner in specs and specs[c.learner].is_library for c in points.candidates]
        race_seconds = np.maximum(
            time_limits - _get_overhead_seconds(cores) - table.overhead_seconds.min(), 0
        )
        seconds, is_allowed = table.predict_seconds(cores), self._is_allowed(cores)
        seconds = seconds + LIBRARY_IMPORT_SECONDS * np.array(is_library)[points.candidate_index]
        is_affordable = is_allowed & (seconds <= _AFFORDABLE_FRACTION * race_seconds)
        best = np.where(is_affordable, losses, np.inf).argmin(axis=1)
        fastest = np.where(is_allowed, seconds, np.inf).argmin()
        top = sorted(points.spans, key=lambda span: losses[span].min())[:_N_TOP_CANDIDATES]
        enough = [s.start + np.argmax(losses[s] <= losses[s].min() + _LOSS_TOLERANCE) for s in top]
        top_seconds = max(table.predict_seconds(1)[enough].sum(), 1e-3)
        return RaceBudgets(
            np.where(is_affordable.any(axis=1), best, fastest),
            cores * race_seconds[:, 0] / top_seconds,
        )

    def predict_losses(self, cores: int, limits: Sequence[float]) -> FloatArray:
        """Return the blend's log-scale loss for each of the time `limits`."""
        return self._predict(cores, limits)[0]

    def estimate_scores(self, cores: int, limits: Sequence[float]) -> list[Estimate]:
        """Return the blend's score for each of the time `limits`, with its interval."""
        losses, points = self._predict(cores, limits)
        errors = self._table.quality.errors[:, points]
        return self._table.estimate_scores(losses, errors)

    def _predict(self, cores: int, limits: Sequence[float]) -> tuple[FloatArray, IntArray]:
        quality = self._table.quality
        budgets = self.find_affordable(quality.log_scale_losses, cores, limits)
        losses = quality.log_scale_losses[budgets.points]
        if self._model and quality.observations:
            features = self._table.meta_features
            terms = build_blend_terms(
                features, quality.observations, quality.log_scale_losses, budgets.work_ratios
            )
            losses = np.maximum(losses + terms @ self._model.weights, MIN_LOG_SCALE_LOSS)
        return losses, budgets.points

    def _is_allowed(self, cores: int) -> BoolArray:
        return self._table.is_eligible & (self._table.predict_memory_mb(cores) <= self._memory_mb)


def _get_overhead_seconds(cores: int) -> float:
    return _RACE_OVERHEAD_SECONDS if cores > 1 else _ONE_CORE_OVERHEAD_SECONDS
