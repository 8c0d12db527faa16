"""Compare the forecasts of time and memory on a held-out split with its measurements."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from curvecast.selector.cost_features import CostFeatures
from curvecast.selector.forecast_table import ForecastTable
from curvecast.selector.meta_dataset import CostCurve, MetaFeatures, SplitRecord
from curvecast.selector.paper_models import BUDGETS
from curvecast.selector.ranking import ResourceLimits, rank_points
from curvecast.selector.selector import Selector

_MIN_SECONDS = 0.1


@dataclass(frozen=True)
class ForecastObservation:
    """A forecast, the bounds of its interval, and the measured value."""

    forecast: float
    low: float
    high: float
    measured: float

    @property
    def is_covered(self) -> bool:
        """Whether the interval covers the measured value."""
        return self.low <= self.measured <= self.high

    def is_within(self, factor: float) -> bool:
        """Return whether the measured value is within `factor` of the forecast, either way."""
        return self.forecast / factor <= self.measured <= self.forecast * factor


def iter_time_forecasts(
    selector: Selector, split: SplitRecord, meta_features: MetaFeatures
) -> Iterator[tuple[CostCurve, ForecastObservation]]:
    """Yield each cost curve of `split` with its final time, forecast from `meta_features`."""
    points = selector.operating_points
    for index, run in points.iter_runs(split):
        span = points.spans[index]
        features = CostFeatures.from_meta_features(meta_features, run.train_rows)
        for curve in filter(lambda curve: curve.iterations, run.costs):
            seconds = selector.cost.predict_seconds(features, curve.cores, span)
            seconds *= selector.hosts.get_slowdown(curve.machine)[index]
            forecast = np.interp(curve.iterations[-1], points.iteration[span], seconds)
            low, high = selector.cost.compute.interval_factors[span][-1] * forecast
            yield curve, ForecastObservation(forecast, low, high, curve.seconds[-1])


def observe_times(
    selector: Selector, split: SplitRecord, exact: bool, meta_features: MetaFeatures
) -> Iterator[ForecastObservation]:
    """Yield the final times that are long enough to judge, of the curves with this `exact` flag."""
    for curve, time in iter_time_forecasts(selector, split, meta_features):
        if curve.is_exact == exact and time.measured > _MIN_SECONDS:
            yield time


def observe_memory(selector: Selector, split: SplitRecord) -> Iterator[ForecastObservation]:
    """Yield the final memory of the first isolated cost curve of each run of `split`."""
    points = selector.operating_points
    for index, run in points.iter_runs(split):
        if curve := next((c for c in run.costs if c.is_isolated and c.iterations), None):
            span = points.spans[index]
            features = CostFeatures.from_meta_features(split.meta_features, run.train_rows)
            memory_mb = selector.cost.predict_memory_mb(features, curve.cores, span)
            forecast = np.interp(curve.iterations[-1], points.iteration[span], memory_mb)
            low, high = selector.cost.memory.interval_factors[span][-1] * forecast
            yield ForecastObservation(forecast, low, high, curve.memory_mb[-1] + 1)


def iter_overruns(split: SplitRecord, table: ForecastTable) -> Iterator[bool]:
    """Yield whether the first pick exceeds the time limit, for each budget where it was timed."""
    runs = dict(table.operating_points.iter_runs(split))
    for cores, time_limit in BUDGETS:
        [point, *_], fits = rank_points(table, ResourceLimits(cores, time_limit))
        run, iteration = (
            runs.get(int(table.operating_points.candidate_index[point])),
            table.operating_points.iteration[point],
        )
        curve = next((c for c in run.costs if c.cores == cores), None) if run else None
        if fits[point] and curve and curve.iterations:
            # A truncated run is extrapolated at its mean time per iteration.
            scale = 1 if curve.finished else max(iteration / max(curve.iterations[-1], 1), 1)
            seconds = scale * np.interp(iteration, curve.iterations, curve.seconds)
            yield bool(seconds + table.overhead_seconds[point] > time_limit)
