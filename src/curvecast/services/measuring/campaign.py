"""Measure several tables in this process, resumably, and report their stored curves."""

from collections.abc import Callable, Sequence
from typing import Any

from pydantic import BaseModel, Field

from curvecast.core.errors import InvalidInput
from curvecast.core.settings import Settings
from curvecast.metastore import measurements
from curvecast.metastore.models import MeasuredTable, RaceRun, Run, RunOutcome, Timing, TimingBasis
from curvecast.metastore.store import Store
from curvecast.metrics.metric import Metric, get_default_metric
from curvecast.models.blend import BLEND
from curvecast.schemas.requests import MeasureSpec
from curvecast.services.measuring.measure import MeasurementProgress, measure_table
from curvecast.services.measuring.tables import TableSource


class MeasuredRace(BaseModel, from_attributes=True):
    seed: int
    cores: int
    limit_seconds: float
    test_scores: dict[Metric, float | None]


class TableReport(BaseModel):
    name: str
    unreadable: bool = False
    positive_class: str | None = None
    warnings: list[str]
    curves: list[MeasuredCurve]
    races: list[MeasuredRace] = []


class CampaignReport(BaseModel):
    tables: list[TableReport]


def run_campaign(
    sources: Sequence[TableSource],
    spec: MeasureSpec,
    store: Store,
    settings: Settings,
    on_progress: Callable[[int, MeasurementProgress], None],
) -> CampaignReport:
    """Measure each of `sources`. Report an unreadable table and continue, unless all are.

    `on_progress` gets the table's index in `sources` after each run.
    """
    reports, errors = [], []
    for index, source in enumerate(sources):
        updates = []
        try:
            for progress in measure_table(source, spec, store, settings):
                on_progress(index, progress)
                updates.append(progress)
        except InvalidInput as error:
            errors.append(error)
            reports.append(
                TableReport(name=source.name, unreadable=True, warnings=[str(error)], curves=[])
            )
        else:
            reports.append(_build_table_report(source, updates, store))
    if len(errors) == len(sources):
        raise errors[0]
    return CampaignReport(tables=reports)


def _build_table_report(
    source: TableSource, updates: list[MeasurementProgress], store: Store
) -> TableReport:
    is_complete = updates and updates[-1].done == updates[-1].total
    warnings = [] if is_complete else ["The time limit was reached. Measure again to resume."]
    run_ids = list(dict.fromkeys(update.result.run_id for update in updates))
    warnings += [
        f"A race failed. {u.result.error}"
        for u in updates
        if u.result.learner == BLEND and u.result.error
    ]
    with store.read() as session:
        races = [session.get(RaceRun, run_id) for run_id in run_ids]
    return TableReport(
        name=source.name,
        races=[MeasuredRace.model_validate(race) for race in races if race],
        positive_class=updates[0].positive_class if updates else None,
        warnings=warnings,
        curves=read_curves(store, run_ids),
    )


class MeasuredPoint(BaseModel):
    iteration: int
    seconds: float = Field(description="Training time up to this iteration.")
    score: float | None = Field(description="The curve's metric on the test rows.")
    scores: dict[Metric, float | None] = Field(description="Every metric on the test rows.")
    memory_mb: float


class MeasuredCurve(BaseModel):
    learner: str
    params: dict[str, Any]
    seed: int
    cores: int
    metric: Metric
    outcome: RunOutcome
    error: str | None
    times: TimingBasis = Field(
        description="Only `measured` times are exact. No selector uses `contended` ones."
    )
    points: list[MeasuredPoint]


def read_curves(store: Store, run_ids: Sequence[str]) -> list[MeasuredCurve]:
    """Return a curve of score against time for each timing of each run in `run_ids`."""
    with store.read() as session:
        return [
            _join_scores_and_times(
                run,
                timing,
                get_default_metric(session.get_one(MeasuredTable, run.table_id).classes or 1),
            )
            for run in measurements.get_runs(session, run_ids)
            for timing in run.timings
        ]


def _join_scores_and_times(run: Run, timing: Timing, metric: Metric) -> MeasuredCurve:
    scores = {point.iteration: point.test_scores for point in run.points}
    points = [
        MeasuredPoint(
            iteration=cost.iteration,
            seconds=cost.seconds,
            score=scores[cost.iteration][metric],
            scores=scores[cost.iteration],
            memory_mb=cost.memory_mb,
        )
        for cost in timing.points
        if cost.iteration in scores
    ]
    return MeasuredCurve(
        learner=run.candidate.learner,
        params=run.candidate.params,
        seed=run.seed,
        cores=timing.cores,
        metric=metric,
        outcome=timing.outcome,
        error=run.error,
        times=timing.basis,
        points=points,
    )
