"""Search over budgets: how many cores and how much time the blend of a table needs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain, count, takewhile

import numpy as np

from curvecast.core.arrays import BoolArray, FloatArray
from curvecast.metrics.loss_scale import compute_regret
from curvecast.selector.blend_forecasts import BlendForecasts
from curvecast.selector.forecast_table import ForecastTable, list_core_counts
from curvecast.selector.ranking import (
    ResourceLimits,
    find_feasible_points,
    find_refits,
    rank_points,
)

# A budget is sufficient if its regret against the best forecast is at most this.
_NEGLIGIBLE_REGRET = 0.02
_GRID_SECONDS = (1, 3, 10, 30, 60, 180, 600, 1800, 3600)


@dataclass(frozen=True)
class BudgetChoice:
    """A budget, and the operating point that ranks first in it."""

    cores: int
    seconds: float
    point_index: int
    refit: bool


class Planner:
    """Compares the budgets up to `limits`, by the forecasts in `blend`."""

    def __init__(self, table: ForecastTable, blend: BlendForecasts, limits: ResourceLimits) -> None:
        self._table, self._limits = table, limits
        self._time_limits = {
            cores: blend.list_time_limits(cores, limits.seconds)
            for cores in list_core_counts(limits.cores)
            if self._is_feasible(cores, limits.seconds)
        }
        self._losses = {n: blend.predict_losses(n, t) for n, t in self._time_limits.items()}

    def build_grid(self) -> list[BudgetChoice]:
        """Return each feasible pair of core count and round time limit."""
        max_seconds, hours = self._limits.seconds, (3600 * 2**power for power in count(1))
        shorter = list(takewhile(lambda limit: limit < max_seconds, chain(_GRID_SECONDS, hours)))
        return [
            self._choose_point(cores, limit)
            for cores in self._time_limits
            for limit in [*shorter, max_seconds]
            if self._is_feasible(cores, limit)
        ]

    def find_sufficient_budget(self) -> BudgetChoice | None:
        """Return the cheapest budget with negligible regret, or None if no model fits."""
        best_loss = min((losses.min() for losses in self._losses.values()), default=np.inf)
        return self._find_cheapest(lambda x: compute_regret(x, best_loss) <= _NEGLIGIBLE_REGRET)

    def find_budget_for_score(self, target_score: float) -> BudgetChoice | None:
        """Return the cheapest budget whose forecast reaches `target_score`, or None."""
        sign = 1 if self._table.metric.higher_is_better else -1
        return self._find_cheapest(lambda x: sign * (self._table.to_scores(x) - target_score) >= 0)

    def _find_cheapest(self, accept: Callable[[FloatArray], BoolArray]) -> BudgetChoice | None:
        """Return the budget with the fewest core-seconds whose log-scale loss passes `accept`."""
        budgets = [
            (cores * limits[index], cores, limits[index])
            for cores, limits in self._time_limits.items()
            for index in np.flatnonzero(accept(self._losses[cores]))[:1]
        ]
        return self._choose_point(*min(budgets)[1:]) if budgets else None

    def _is_feasible(self, cores: int, seconds: float) -> bool:
        limits = replace(self._limits, cores=cores, seconds=seconds)
        return bool((find_feasible_points(self._table, limits)[0] & self._table.is_eligible).any())

    def _choose_point(self, cores: int, seconds: float) -> BudgetChoice:
        limits = replace(self._limits, cores=cores, seconds=seconds)
        point = int(rank_points(self._table, limits)[0][0])
        return BudgetChoice(cores, seconds, point, bool(find_refits(self._table, limits)[point]))
