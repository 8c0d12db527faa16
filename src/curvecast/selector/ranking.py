"""Rank the candidates, each at its best operating point within the resource limits."""

import math
from dataclasses import dataclass

import numpy as np
from pydantic import Field

from curvecast.core.arrays import BoolArray, FloatArray, IntArray
from curvecast.selector.forecast_table import Estimate, Forecast, ForecastTable, make_estimate
from curvecast.selector.regression import INTERVAL_QUANTILES

# An entry ties with the first one if it beats it with at least this probability.
_TIE_PROBABILITY = 0.4


class RankedForecast(Forecast):
    """A forecast, compared with the limits and with the other entries of its ranking."""

    fits: bool = Field(
        description="The overhead plus the upper bound of `seconds` is within the time limit, and "
        "`memory_mb` is within the memory limit."
    )
    difference: Estimate = Field(
        description="Its score minus the first entry's on the same test rows. Errors common to "
        "both cancel, so the interval is narrower than that of `score`."
    )
    chance_best: float = Field(
        default=0, description="Probability of the best score among the entries that fit."
    )
    ties_first: bool = Field(
        default=False, description="It beats the first entry with a probability of at least 40%."
    )


@dataclass(frozen=True)
class ResourceLimits:
    """The cores, time and memory available for training one model."""

    cores: int
    seconds: float
    memory_mb: float = math.inf
    include_overhead: bool = True
    """Whether overhead counts. False if the rows are loaded and the ranks are already running."""
    refit: bool = False
    """Whether a model is refitted on all the rows, if that is within the limits too."""


def find_feasible_points(
    table: ForecastTable, limits: ResourceLimits, refit: bool = False
) -> tuple[BoolArray, FloatArray, FloatArray]:
    """Return the mask of the points within `limits`, and each point's seconds and excess memory."""
    overhead = limits.include_overhead * table.overhead_seconds
    seconds = table.predict_max_seconds(limits.cores, refit) + overhead
    excess_memory = np.maximum(table.predict_memory_mb(limits.cores, refit) - limits.memory_mb, 0)
    return (seconds <= limits.seconds) & (excess_memory == 0), seconds, excess_memory


def find_refits(table: ForecastTable, limits: ResourceLimits) -> BoolArray:
    """Return the mask of the points that are refitted on all the rows within `limits`."""
    return find_feasible_points(table, limits, refit=limits.refit)[0] & limits.refit


def rank_points(
    table: ForecastTable, limits: ResourceLimits, penalty: FloatArray | None = None
) -> tuple[IntArray, BoolArray]:
    """Return each eligible candidate's best point in ranking order, and a mask of all that fit.

    `penalty`, (n_points,), replaces the ranking penalty of `table`.
    """
    fits, seconds, excess_memory = find_feasible_points(table, limits)
    if penalty is None:
        penalty = table.compute_ranking_penalty(limits.cores, limits.seconds)
    quality_keys = np.where(fits, [table.get_losses(find_refits(table, limits)), penalty], np.inf)
    order = np.lexsort((seconds, excess_memory, *quality_keys))
    order = order[table.is_eligible[order]]
    firsts = np.unique(table.operating_points.candidate_index[order], return_index=True)[1]
    return order[np.sort(firsts)], fits


def rank_candidates(table: ForecastTable, limits: ResourceLimits) -> list[RankedForecast]:
    """Rank the entries within `limits` by forecast score, then the others by ascending excess."""
    (points, fits), refits = rank_points(table, limits), find_refits(table, limits)
    if not len(points):
        return []
    # Each row is one simulated outcome: the forecast plus the errors on one training table.
    losses = table.get_losses(refits)[points]
    outcomes = losses + table.quality.errors[:, points]
    scores, simulated = table.to_scores(losses), table.to_scores(outcomes)
    bounds = np.quantile(simulated - simulated[:, :1], INTERVAL_QUANTILES, axis=0).T
    entries = [
        RankedForecast(
            **dict(table.build_forecast(point, limits.cores, bool(refits[point]))),
            fits=fits[point],
            difference=make_estimate(difference, interval, table.score_decimals),
        )
        for point, difference, interval in zip(points, scores - scores[0], bounds, strict=True)
    ]
    outcomes = outcomes[:, fits[points]]
    for index, entry in enumerate(entries[: outcomes.shape[1]]):
        entry.chance_best = round(float(np.mean(outcomes.argmin(axis=1) == index)), 3)
        entry.ties_first = bool(np.mean(outcomes[:, index] < outcomes[:, 0]) >= _TIE_PROBABILITY)
    return entries
