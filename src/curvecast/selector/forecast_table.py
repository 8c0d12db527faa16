"""The forecast score and cost of every operating point on one table, independent of the budget."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from curvecast.core.arrays import BoolArray, FloatArray
from curvecast.metrics.loss_scale import count_decimals, from_log_scale_loss
from curvecast.metrics.metric import Metric
from curvecast.selector.cost_features import CostFeatures
from curvecast.selector.meta_dataset import Machine, MetaFeatures, get_score_unit
from curvecast.selector.quality import QualityForecast
from curvecast.selector.regression import INTERVAL_QUANTILES
from curvecast.selector.selector import Selector
from curvecast.tabular.dataset import MAX_SCORED_TEST_ROWS, TEST_FRACTION, get_validation_fraction

# More cores count as useful only if they save more than this fraction of the time.
_MIN_TIME_SAVING = 0.1


class Estimate(BaseModel):
    """A forecast and its 80% interval."""

    value: float
    low: float
    high: float


class CurvePoint(BaseModel):
    """The score and the cumulative training time at one iteration."""

    seconds: float
    score: float
    iteration: int


class ForecastPoint(CurvePoint):
    """A point of a forecast curve, with the 80% interval of its score."""

    low: float
    high: float


class Forecast(BaseModel):
    """The forecast for one candidate, trained to one iteration."""

    learner: str
    params: dict[str, Any] = Field(description="With `learner`, makes `train` fit this model.")
    score: Estimate = Field(description="Score on test rows.")
    refit: bool = Field(description="There is time to refit it on all the rows after scoring it.")
    seconds: Estimate = Field(description="Training time, including any refit.")
    overhead_seconds: float = Field(description="Time for startup, reading, scoring and saving.")
    memory_mb: int = Field(description="Memory for data and training, excluding the interpreter.")
    memory: Estimate = Field(description="`memory_mb` with its interval.")
    useful_cores: int = Field(description="More cores than this save under 10% of the time.")
    extrapolated: bool = Field(
        description="The file is a sample, or the store has no run of this candidate with as many "
        "rows, columns, classes or cores."
    )
    curve: list[ForecastPoint] = Field(description="The full curve, also past the time limit.")

    @property
    def required_seconds(self) -> float:
        """The shortest time limit that this model fits in."""
        return self.overhead_seconds + self.seconds.high


class ForecastTable:
    """Forecasts of `metric` and of cost on `machine`, for the table with these `meta_features`.

    Each array has one entry per operating point. `meta_features` may include pilot results.
    `learners` names the eligible learners; None means all of them. A model is fitted on
    `train_fraction` of the rows, and with `refit` then on all of them.
    """

    def __init__(
        self,
        selector: Selector,
        meta_features: MetaFeatures,
        metric: Metric,
        machine: Machine,
        learners: Collection[str] | None = None,
        train_fraction: float = 1 - TEST_FRACTION,
    ) -> None:
        self.metric, self.meta_features, self.selector = metric, meta_features, selector
        self.unit = get_score_unit(meta_features, metric)
        self.score_decimals = count_decimals(self.unit)
        self.operating_points = points = selector.operating_points
        is_eligible = [learners is None or c.learner in learners for c in points.candidates]
        self.is_eligible = np.array(is_eligible)[points.candidate_index]
        """Whether the learner is among `learners`. Rankings and plans omit the others."""
        rows, self._cost = meta_features["rows"] or 0, selector.cost
        self.prior = selector.quality.predict(meta_features, metric)
        """The store's forecast, before the correction by the table's own pilots or probes."""
        self.quality, self.refit_quality = map(
            self._forecast_on_rows, (train_fraction * rows, rows)
        )
        self._slowdown = selector.hosts.get_slowdown(machine)[points.candidate_index]
        self._features = {
            refit: self._list_cost_features(1 if refit else train_fraction)
            for refit in (False, True)
        }
        test_rows = min(rows * TEST_FRACTION, MAX_SCORED_TEST_ROWS)
        self.overhead_seconds = self._slowdown * self._map_candidates(
            lambda features, span: self._cost.predict_overhead(features, test_rows, span)
        )
        self.predict_seconds_per_row = self._slowdown * self._map_candidates(
            lambda features, span: self._cost.prediction[span] @ features.terms
        )
        self._cache: dict[tuple[object, ...], FloatArray] = {}

    def predict_seconds(self, cores: int, refit: bool = False) -> FloatArray:
        """Return the training time on `cores` cores, with `refit` that of both fits."""
        if (key := ("seconds", cores, refit)) not in self._cache:
            seconds = self._slowdown * self._map_candidates(
                lambda features, span: self._cost.predict_seconds(features, cores, span), refit
            )
            self._cache[key] = seconds + (self.predict_seconds(cores) if refit else 0)
        return self._cache[key]

    def predict_memory_mb(self, cores: int, refit: bool = False) -> FloatArray:
        """Return the peak memory on `cores` cores, rounded up."""
        if (key := ("memory", cores, refit)) not in self._cache:
            memory_mb = self._map_candidates(
                lambda features, span: self._cost.predict_memory_mb(features, cores, span), refit
            )
            self._cache[key] = np.ceil(memory_mb)
        return self._cache[key]

    def predict_max_seconds(self, cores: int, refit: bool = False) -> FloatArray:
        """Return the upper bound of the interval of the training time on `cores` cores."""
        return self.predict_seconds(cores, refit) * self._cost.compute.interval_factors[:, 1]

    def get_losses(self, refits: BoolArray) -> FloatArray:
        """Return the log-scale losses, after a refit at the points in the mask `refits`."""
        return np.where(refits, self.refit_quality.log_scale_losses, self.quality.log_scale_losses)

    def compute_ranking_penalty(self, cores: int, seconds: float) -> FloatArray:
        """Return a sort key that takes precedence over the loss. It is 0 without a paper model."""
        if not (paper_models := self.selector.paper_models):
            return np.zeros(len(self.operating_points))
        preferences = paper_models[0].predict_preferences(self.meta_features, cores, seconds)
        return -preferences[self.operating_points.candidate_index]

    def estimate_score_on_rows(self, point: int, n_rows: int) -> Estimate:
        """Return the score at the operating point `point`, after training on `n_rows` rows."""
        quality = self._forecast_on_rows(n_rows)
        return self.estimate_scores(quality.log_scale_losses[[point]], quality.errors[:, [point]])[
            0
        ]

    def to_scores(self, losses: FloatArray) -> FloatArray:
        """Convert log-scale `losses` to scores, which in regression are in the target's unit."""
        return from_log_scale_loss(self.metric, losses, self.unit)

    def estimate_scores(self, losses: FloatArray, errors: FloatArray) -> list[Estimate]:
        """Convert log-scale `losses`, (n,), and sampled `errors`, (n_samples, n), to scores."""
        rows = self._compute_score_bounds(losses, errors).T.tolist()
        return [make_estimate(value, bounds, self.score_decimals) for value, *bounds in rows]

    def build_forecast(self, point: int, cores: int, refit: bool = False) -> Forecast:
        """Return the forecast for the operating point with index `point`, on `cores` cores."""
        points, cost = self.operating_points, self._cost
        index = int(points.candidate_index[point])
        candidate, span = points.candidates[index], points.spans[index]
        seconds, scores = self.predict_seconds(cores, refit), self._get_scores(refit)
        columns = seconds[span].round(4), points.iteration[span], *scores[:, span]
        rows = zip(*(column.tolist() for column in columns), strict=True)
        memory_mb = self.predict_memory_mb(cores, refit)[point]
        return Forecast(
            learner=candidate.learner,
            params=candidate.get_params(int(points.iteration[point])),
            score=make_estimate(scores[0, point], scores[1:, point], self.score_decimals),
            refit=refit,
            seconds=make_estimate(
                seconds[point], seconds[point] * cost.compute.interval_factors[point]
            ),
            overhead_seconds=round(self.overhead_seconds[point], 2),
            memory_mb=int(memory_mb),
            memory=make_estimate(
                memory_mb, np.ceil(memory_mb * cost.memory.interval_factors[point])
            ),
            useful_cores=self._count_useful_cores(point, cores, refit),
            extrapolated=cost.is_extrapolated(self._features[False][index], cores, point),
            curve=[
                ForecastPoint(seconds=elapsed, iteration=iteration, score=score, low=low, high=high)
                for elapsed, iteration, score, low, high in rows
            ],
        )

    def _forecast_on_rows(self, n_rows: float) -> QualityForecast:
        return self.selector.correct_forecast(self.prior, self.meta_features, self.metric, n_rows)

    def _list_cost_features(self, fraction: float) -> list[CostFeatures]:
        rows = self.meta_features["rows"] or 0
        by_validation = [
            CostFeatures.from_meta_features(self.meta_features, rows * (fraction - validation))
            for validation in map(get_validation_fraction, (False, True))
        ]
        return [by_validation[c.uses_validation] for c in self.operating_points.candidates]

    def _get_scores(self, refit: bool) -> FloatArray:
        if (key := ("scores", refit)) not in self._cache:
            quality = self.refit_quality if refit else self.quality
            self._cache[key] = self._compute_score_bounds(quality.log_scale_losses, quality.errors)
        return self._cache[key]

    def _compute_score_bounds(self, losses: FloatArray, errors: FloatArray) -> FloatArray:
        """Return (3, n): the forecast score, and the lower and upper bounds of its interval."""
        bounds = losses + np.quantile(errors, INTERVAL_QUANTILES, axis=0)
        scores = self.to_scores(np.vstack([losses, bounds]))
        return np.array([scores[0], scores.min(axis=0), scores.max(axis=0)]).round(
            self.score_decimals
        )

    def _map_candidates(
        self, predict: Callable[[CostFeatures, slice], FloatArray], refit: bool = False
    ) -> FloatArray:
        spans = self.operating_points.spans
        return np.concatenate(list(map(predict, self._features[refit], spans, strict=True)))

    def _count_useful_cores(self, point: int, max_cores: int, refit: bool) -> int:
        counts = list_core_counts(max_cores)
        seconds = np.array([self.predict_seconds(count, refit)[point] for count in counts])
        return counts[np.argmax(seconds * (1 - _MIN_TIME_SAVING) <= seconds.min())]


def list_core_counts(max_cores: int) -> list[int]:
    """Return the powers of two below `max_cores`, followed by `max_cores`."""
    return sorted({2**power for power in range(max_cores.bit_length())} | {max_cores})


def make_estimate(
    value: float, bounds: Sequence[float] | FloatArray, decimals: int = 4
) -> Estimate:
    """Round `value` and its `bounds`, which are widened to include it."""
    low, high = min(value, *bounds), max(value, *bounds)
    return Estimate(
        value=round(value, decimals), low=round(low, decimals), high=round(high, decimals)
    )
