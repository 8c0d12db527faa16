"""Recommendations and plans: the selector's forecasts for a table and a budget."""

import math
from dataclasses import dataclass
from typing import Any

from curvecast.core.errors import InvalidInput
from curvecast.core.learner_specs import get_learner_specs
from curvecast.schemas.forecasts import (
    BlendForecast,
    BlendOption,
    BlendPoint,
    Plan,
    PlanOption,
    RankingEntry,
    Recommendation,
    RowsForecast,
)
from curvecast.schemas.requests import Budget
from curvecast.schemas.tables import Description
from curvecast.selector.blend_forecasts import BlendForecasts
from curvecast.selector.forecast_table import Forecast, ForecastTable
from curvecast.selector.observations import has_pilots
from curvecast.selector.planning import BudgetChoice, Planner
from curvecast.selector.ranking import rank_candidates, rank_points
from curvecast.services.forecaster import Forecaster
from curvecast.services.shell_commands import format_slurm_script, format_train_command
from curvecast.tabular.options import ReadOptions

_MORE_ROWS_FACTORS = (2, 10)
# The blend's curve runs to this multiple of the time limit.
_CURVE_HORIZON = 10


@dataclass(frozen=True)
class ForecastRequest:
    """The input of a recommendation or a plan."""

    description: Description
    budget: Budget
    file_name: str
    options: ReadOptions
    """Like `file_name`, it is used only to format the training command."""


def get_forecast_warnings(forecast_table: ForecastTable) -> list[str]:
    """Warn if the table is unlike those in the store, or if a learner is not installed."""
    warnings = []
    if beyond := ", ".join(forecast_table.quality.out_of_range):
        warnings.append(
            f"The table has {beyond} than any in the store, so trust the forecasts less."
        )
    # An unregistered learner, such as that of a removed plugin, is omitted without a warning.
    forecast_learners = {
        candidate.learner for candidate in forecast_table.operating_points.candidates
    }
    uninstalled = [
        f"{name} is not installed, so it is omitted. {spec.install_hint}"
        for name, spec in get_learner_specs().items()
        if name in forecast_learners and not spec.is_installed
    ]
    if forecast_table.quality is forecast_table.prior and has_pilots(forecast_table.meta_features):
        warnings.append("The active selector cannot use pilot runs. Run `curvecast retrain`.")
    return [*warnings, " ".join(uninstalled)] if uninstalled else warnings


def build_recommendation(request: ForecastRequest, forecaster: Forecaster) -> Recommendation:
    """Forecast the blend, and rank the candidates, for the table and the budget of `request`."""
    reply, budget = _ReplyBuilder(request, forecaster), request.budget
    forecasts = rank_candidates(reply.table, budget.resource_limits)
    ranking = [
        RankingEntry(**reply.build_entry_fields(forecast), rank=rank)
        for rank, forecast in enumerate(forecasts, 1)
    ]
    first, min_seconds, warnings = ranking[0], None, []
    if first.memory_mb > budget.resource_limits.memory_mb:
        warnings.append(
            f"Nothing is forecast to fit in {budget.memory:,.0f} MB. "
            f"The minimum sufficient memory is {first.memory_mb:,} MB."
        )
    elif not first.fits:
        min_seconds = math.ceil(first.required_seconds * 10 + 0.1) / 10
        warnings.append(
            f"Nothing is forecast to finish in {budget.time_limit:g} s. "
            f"The minimum sufficient time limit is {min_seconds:g} s."
        )
    [point, *_], _ = rank_points(reply.table, budget.resource_limits)
    row_counts = [factor * request.description.dataset.rows for factor in _MORE_ROWS_FACTORS]
    return Recommendation(
        **reply.build_common_fields(budget.cores, budget.time_limit, warnings),
        cores=budget.cores,
        time_limit=budget.time_limit,
        overhead_seconds=first.overhead_seconds,
        least_time_limit=min_seconds,
        more_rows=[
            RowsForecast(rows=n, score=reply.table.estimate_score_on_rows(point, n))
            for n in row_counts
        ],
        ranking=ranking,
    )


def build_plan(
    request: ForecastRequest, forecaster: Forecaster, target_score: float | None
) -> Plan:
    """Compare budgets up to that of `request`, and find the cheapest that reaches `target_score`.

    Cost is measured in core-seconds.
    """
    reply, warnings = _ReplyBuilder(request, forecaster), []
    planner = Planner(reply.table, reply.blend, request.budget.resource_limits)
    if (sufficient := planner.find_sufficient_budget()) is None:
        raise InvalidInput(
            "Nothing is forecast to fit in the largest budget. Raise `time_limit` or `memory`."
        )
    for_target = None if target_score is None else planner.find_budget_for_score(target_score)
    if target_score is not None and for_target is None:
        warnings.append(f"No budget is forecast to reach {reply.table.metric} {target_score:g}.")

    def build_option(choice: BudgetChoice) -> PlanOption:
        forecast = reply.table.build_forecast(choice.point_index, choice.cores, choice.refit)
        blend = reply.build_blend_option(choice.cores, choice.seconds)
        fields = reply.build_entry_fields(forecast)
        return PlanOption(cores=choice.cores, time_limit=choice.seconds, blend=blend, **fields)

    selected = for_target or sufficient
    return Plan(
        **reply.build_common_fields(selected.cores, selected.seconds, warnings),
        grid=list(map(build_option, planner.build_grid())),
        enough=build_option(sufficient),
        for_target=for_target and build_option(for_target),
        sbatch=format_slurm_script(build_option(selected)),
    )


class _ReplyBuilder:
    """The parts that a recommendation and a plan share."""

    def __init__(self, request: ForecastRequest, forecaster: Forecaster) -> None:
        self._request, self._version = request, forecaster.version
        description, budget = request.description, request.budget
        features = description.meta_features | description.pilots
        self.table = forecaster.build_forecast_table(features, budget.metric)
        if (
            self.table.metric.is_error_size
            and description.baseline_scores[self.table.metric] is None
        ):
            raise InvalidInput(
                f"`metric` {self.table.metric} is undefined for this target: rmsle needs values of "
                "at least 0, and mape values other than 0. Choose rmse or mae."
            )
        self.blend = BlendForecasts(
            self.table, self.table.selector.blend, budget.resource_limits.memory_mb
        )

    def build_common_fields(
        self, cores: int, seconds: float, warnings: list[str]
    ) -> dict[str, Any]:
        """Return the fields of both replies, for the budget `cores`, `seconds`."""
        description, metric = self._request.description, self.table.metric
        option, baseline = (
            self.build_blend_option(cores, seconds),
            description.baseline_scores[metric],
        )
        limits = self.blend.list_time_limits(
            cores, _CURVE_HORIZON * self._request.budget.time_limit
        )
        limits = sorted({*limits, seconds})
        curve = [
            BlendPoint(seconds=limit, score=score.value, low=score.low, high=score.high)
            for limit, score in zip(limits, self.blend.estimate_scores(cores, limits), strict=True)
        ]
        sign, score = (1, option.score.low) if metric.higher_is_better else (-1, option.score.high)
        if baseline is not None and sign * score <= sign * baseline:
            warnings = [
                *warnings,
                f"Nothing is expected to clearly beat a constant prediction, whose {metric} is "
                f"{baseline:.3g}. The columns may say little about the target.",
            ]
        return {
            "blend": BlendForecast(**dict(option), curve=curve),
            "baseline_score": baseline,
            "dataset": description.dataset,
            "metric": metric,
            "selector_version": self._version,
            "warnings": [*description.warnings, *get_forecast_warnings(self.table), *warnings],
        }

    def build_blend_option(self, cores: int, seconds: float) -> BlendOption:
        [score], memory = self.blend.estimate_scores(cores, [seconds]), self._request.budget.memory
        flags = {"cores": cores, "time": f"{seconds:.10g}s", "memory": memory and f"{memory:.10g}M"}
        return BlendOption(
            score=score,
            fits=self.blend.get_min_seconds(cores) <= seconds,
            code=self._format_command(flags),
        )

    def build_entry_fields(self, forecast: Forecast) -> dict[str, Any]:
        """Return the fields of `forecast`, with those that depend on the input file."""
        flags: dict[str, Any] = {"learner": forecast.learner, "params": forecast.params}
        flags |= {"no-refit": not forecast.refit or None, "cores": forecast.useful_cores}
        is_extrapolated = forecast.extrapolated or self._request.description.dataset.sampled
        return dict(forecast) | {
            "extrapolated": is_extrapolated,
            "code": self._format_command(flags),
        }

    def _format_command(self, flags: dict[str, Any]) -> str:
        request, dataset = self._request, self._request.description.dataset
        options = request.options.model_copy(update={"target": dataset.target})
        flags = flags | {"metric": self.table.metric}
        return format_train_command(request.file_name, options, flags, dataset.sampled)
