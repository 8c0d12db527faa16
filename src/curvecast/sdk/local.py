"""The backend that runs on this machine. Each method imports only the services that it uses."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from curvecast.core.deadline import Deadline
from curvecast.core.errors import StopRequested
from curvecast.core.settings import Settings
from curvecast.sdk.backend import OnStatus, TableInput, format_search_status

if TYPE_CHECKING:
    from curvecast.schemas.forecasts import Plan, Recommendation
    from curvecast.schemas.reports import SearchReport, TrainingReport, TrialSummary
    from curvecast.schemas.requests import Budget, PlanBudget, SearchSpec, TrainSpec
    from curvecast.schemas.tables import Description
    from curvecast.services.forecaster import Forecaster
    from curvecast.services.recommendation import ForecastRequest


@dataclass(frozen=True)
class LocalBackend:
    """Implements `Backend` by calling the services in this process."""

    start_time: float | None = None
    """The `time.monotonic` value from which time limits count. Default: the start of each call."""
    reuse_process: bool = False
    """Whether to keep a race's process idle for the next race."""

    def describe(self, source: TableInput) -> Description:
        from curvecast.services.description import describe_source

        return describe_source(source.table, source.options, Settings().limits)

    def recommend(self, source: TableInput, budget: Budget) -> Recommendation:
        from curvecast.services.recommendation import build_recommendation

        return build_recommendation(*self._prepare_forecast(source, budget))

    def plan(self, source: TableInput, budget: PlanBudget) -> Plan:
        from curvecast.services.recommendation import build_plan

        return build_plan(*self._prepare_forecast(source, budget), budget.target_score)

    def search(self, source: TableInput, spec: SearchSpec, on_status: OnStatus) -> SearchReport:
        deadline, settings = Deadline(spec.time_limit, started=self.start_time), Settings()
        with deadline.restart_after_compilation():
            from curvecast.metastore.bootstrap import open_store
            from curvecast.services.measuring.tables import make_table_source
            from curvecast.services.search import run_search

        # Creating the store is a one-time cost, so it does not count against the time limit.
        with deadline.exclude_elapsed_time(not settings.has_store()):
            store = open_store(settings)
        table, report = make_table_source(source.table, source.options), None
        with suppress(KeyboardInterrupt):
            for report in run_search(table, spec, store, settings, deadline):
                on_status(format_search_status(report))
        if report is None:
            raise KeyboardInterrupt
        return report

    def train(
        self, source: TableInput, spec: TrainSpec, model_path: Path, on_status: OnStatus
    ) -> TrainingReport:
        deadline = Deadline(spec.effective_time_limit, started=self.start_time)
        from curvecast.services.training.train import TrainingJob, train_model

        def report_trial(trial: TrialSummary) -> None:
            time_left = (
                f" {max(deadline.remaining_seconds, 0):.0f} s left"
                if spec.effective_time_limit
                else ""
            )
            on_status(f"Trial {trial.number + 1}: {trial.learner}.{time_left}")

        name = Path(source.file_name).stem
        job = TrainingJob(
            source.table, source.options, spec, model_path, name, reuses_rank=self.reuse_process
        )
        try:
            return train_model(job, Settings(), deadline, report_trial)
        except StopRequested:
            raise KeyboardInterrupt from None

    def _prepare_forecast(
        self, source: TableInput, budget: Budget
    ) -> tuple[ForecastRequest, Forecaster]:
        from curvecast.services.description import describe_source, get_pilot_work
        from curvecast.services.forecaster import load_local_forecaster
        from curvecast.services.recommendation import ForecastRequest

        work = get_pilot_work(budget.pilot_time, settings := Settings())
        description = describe_source(source.table, source.options, settings.limits, work)
        request = ForecastRequest(description, budget, source.file_name, source.options)
        return request, load_local_forecaster(settings)
