"""The results of `recommend` and `plan`."""

from typing import Any

from pydantic import BaseModel, Field

from curvecast.metrics.metric import Metric
from curvecast.schemas.tables import DatasetSummary
from curvecast.selector.forecast_table import Estimate
from curvecast.selector.ranking import RankedForecast


class BlendOption(BaseModel):
    """The forecast for the blend that `train` delivers in one budget."""

    score: Estimate = Field(description="Score on test rows.")
    fits: bool = Field(description="A race is forecast to have a model within the limits.")
    code: str = Field(description="A shell command that trains it.")


class BlendPoint(BaseModel):
    """The blend's score for one time limit, with its 80% interval."""

    seconds: float
    score: float
    low: float
    high: float


class BlendForecast(BlendOption):
    """The blend in the budget of a request, and against the time limit."""

    curve: list[BlendPoint] = Field(description="On the same cores, also past the time limit.")


class RowsForecast(BaseModel):
    """The forecast for the first entry's model, had the table more rows."""

    rows: int
    score: Estimate
    extrapolated: bool = Field(default=True, description="Always true: no run had these rows.")


class _Forecasts(BaseModel):
    blend: BlendForecast = Field(description="What `train` delivers with no `learner`.")
    baseline_score: float | None = Field(description="The score of a constant prediction.")
    dataset: DatasetSummary
    metric: Metric


class RankingEntry(RankedForecast):
    """One candidate's forecast and its rank, from 1."""

    rank: int
    code: str = Field(description="A shell command that trains this model.")


class Recommendation(_Forecasts):
    """The forecast for the blend in one budget, and the learners ranked by their forecasts."""

    cores: int
    time_limit: float
    overhead_seconds: float = Field(description="The overhead of the first entry.")
    least_time_limit: float | None = Field(
        description="If no candidate fits in `time_limit`, the minimum limit in which one does."
    )
    selector_version: int
    warnings: list[str]
    more_rows: list[RowsForecast] = Field(description="At twice and ten times the rows.")
    ranking: list[RankingEntry]


class PlanOption(BaseModel):
    """A budget, its blend, and the first entry that `recommend` returns for it."""

    cores: int
    time_limit: float
    blend: BlendOption
    learner: str
    params: dict[str, Any]
    score: Estimate
    seconds: Estimate
    memory_mb: int
    extrapolated: bool
    code: str = Field(description="A shell command that trains this model.")


class Plan(_Forecasts):
    """The forecasts for a grid of budgets. `blend` is that of `for_target`, or else `enough`."""

    grid: list[PlanOption] = Field(description="Feasible budgets, by cores, then time.")
    enough: PlanOption = Field(
        description="The cheapest budget whose blend is within 2% of the best forecast loss."
    )
    for_target: PlanOption | None = Field(
        description="The cheapest budget whose blend is expected to reach `target_score`, if any."
    )
    sbatch: str = Field(description="A Slurm script that trains `blend`.")
    selector_version: int
    warnings: list[str]
