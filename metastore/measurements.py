"""Queries on measured tables, runs and timings."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from curvecast.metastore.base import Document
from curvecast.metastore.models import (
    Candidate,
    Host,
    MeasuredTable,
    MetaFeatures,
    PilotResults,
    Predictions,
    RaceRun,
    Run,
    RunOutcome,
    RunPoint,
    SearchResult,
    Timing,
    TimingBasis,
    TimingPoint,
)
from curvecast.metastore.store import acquire_lock


def has_meta_features(session: Session, table_id: str, seed: int, version: int) -> bool:
    return session.get(MetaFeatures, (table_id, seed, version)) is not None


def save_table(session: Session, table: MeasuredTable, meta_features: MetaFeatures) -> None:
    """Store `table` and its `meta_features`. An existing table keeps its name and family."""
    acquire_lock(session, "measurements")
    if session.get(MeasuredTable, table.id) is None:
        session.add(table)
        session.flush()
    session.merge(meta_features)


def save_run(
    session: Session, candidate: Candidate, run: Run, predictions: Predictions | None = None
) -> None:
    """Store `run` and its `predictions`, unless a stored run with its id progressed further."""
    acquire_lock(session, "measurements")
    session.merge(candidate)
    stored = session.get(Run, run.id)
    if stored is None or _get_run_progress(run) >= _get_run_progress(stored):
        session.merge(run)
        if predictions is not None:
            session.flush()
            session.merge(predictions)


def save_host(session: Session, host: Host) -> None:
    """Store `host`. An existing host keeps its first calibration."""
    acquire_lock(session, "measurements")
    if session.get(Host, host.id) is None:
        session.add(host)
        session.flush()


def save_timing(session: Session, timing: Timing) -> None:
    """Store `timing`, unless a stored timing with its id is of higher quality."""
    acquire_lock(session, "measurements")
    stored = session.get(Timing, timing.id)
    if stored is None or _get_timing_quality(timing) >= _get_timing_quality(stored):
        session.merge(timing)


def save_row(session: Session, row: PilotResults | RaceRun) -> None:
    """Insert `row`, or replace the one that a concurrent job stored."""
    acquire_lock(session, "measurements")
    session.merge(row)


def save_search_results(
    session: Session, results: Iterable[tuple[Candidate, SearchResult]]
) -> None:
    """Insert or replace each candidate and search result in `results`."""
    acquire_lock(session, "measurements")
    for candidate, result in results:
        session.merge(candidate)
        session.merge(result)


def get_runs(session: Session, run_ids: Sequence[str]) -> list[Run]:
    """Return the runs that exist, in the order of `run_ids`."""
    runs_by_id = {run.id: run for run in session.scalars(select(Run).where(Run.id.in_(run_ids)))}
    return [runs_by_id[run_id] for run_id in run_ids if run_id in runs_by_id]


@dataclass(frozen=True)
class TableRows:
    """All measurements of one table, as Core rows, which load much faster than ORM objects."""

    table: Any
    meta_features: dict[int, Document]
    """The newest version for each seed."""
    runs: Sequence[Any]
    points: dict[str, list[Any]]
    """Curve points by run id."""
    timings: dict[str, list[Any]]
    """Timings by run id."""
    timing_points: dict[str, list[Any]]
    """Timing points by timing id."""
    pilots: dict[tuple[int, int], Document]
    """The newest version for each seed and divisor."""
    races: Sequence[Any]


def iter_tables(session: Session, task: str) -> Iterator[TableRows]:
    """Yield the measurements of each table of `task`, in order of table id."""
    connection = session.connection()

    def fetch_groups(query: Any, table_id: str, *order: Any) -> dict[str, list[Any]]:
        rows = connection.execute(query.where(Run.table_id == table_id).order_by(*order))
        return {key: list(group) for key, group in groupby(rows, attrgetter(order[0].key))}

    runs = select(Run, Candidate.learner, Candidate.params).join(Candidate).order_by(Run.id)
    points = select(RunPoint).join(Run)
    timings = select(Timing, Host.pace).join_from(Timing, Host).join_from(Timing, Run)
    timing_points = select(TimingPoint).join(Timing).join(Run)
    features = select(MetaFeatures.seed, MetaFeatures.values).order_by(MetaFeatures.version)
    pilots = select(PilotResults).order_by(PilotResults.version)
    races = select(RaceRun, Host.pace).join(Host).order_by(RaceRun.id)
    for table in connection.execute(
        select(MeasuredTable).filter_by(task=task).order_by(MeasuredTable.id)
    ).all():
        feature_rows = connection.execute(features.filter_by(table_id=table.id))
        pilot_rows = connection.execute(pilots.filter_by(table_id=table.id))
        yield TableRows(
            table,
            {row.seed: row._mapping["values"] for row in feature_rows},
            connection.execute(runs.where(Run.table_id == table.id)).all(),
            fetch_groups(points, table.id, RunPoint.run_id, RunPoint.iteration),
            fetch_groups(timings, table.id, Timing.run_id, Timing.cores, Timing.id),
            fetch_groups(timing_points, table.id, TimingPoint.timing_id, TimingPoint.iteration),
            {(row.seed, row.divisor): row._mapping["values"] for row in pilot_rows},
            connection.execute(races.where(RaceRun.table_id == table.id)).all(),
        )


def _get_run_progress(run: Run) -> tuple[bool, int]:
    """Return a sort key: finished runs rank highest, then those with more iterations."""
    return run.outcome is RunOutcome.FINISHED, run.points[-1].iteration if run.points else 0


def _get_timing_quality(timing: Timing) -> tuple[float, ...]:
    """Return a sort key by which the more informative of two timings is greater."""
    finished = timing.outcome is RunOutcome.FINISHED
    return (
        timing.outcome is not RunOutcome.FAILED,
        timing.basis is not TimingBasis.CONTENDED,
        timing.basis is not TimingBasis.CPU_TIME,
        finished,
        0 if finished else timing.limit_seconds,
        timing.basis is TimingBasis.MEASURED,
        timing.isolated,
    )
