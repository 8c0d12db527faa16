"""Convert the store's rows to the meta-dataset that a selector is trained on."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from curvecast.metastore import measurements
from curvecast.metastore.measurements import TableRows
from curvecast.metastore.models import MIN_RACE_SEED, RunOutcome, TimingBasis
from curvecast.metastore.store import Store
from curvecast.metrics.metric import TASK_METRICS, get_default_metric
from curvecast.selector.meta_dataset import (
    Candidate,
    CostCurve,
    Machine,
    RaceRecord,
    RunRecord,
    SplitRecord,
)
from curvecast.tabular.task import Task


def load_meta_dataset(
    store: Store, task: Task = Task.CLASSIFICATION
) -> tuple[list[SplitRecord], int]:
    """Return every measured split of `task` in `store`, and the number of its outdated runs."""
    splits: list[SplitRecord] = []
    versions = []
    with store.read_consistent() as session:
        for rows in measurements.iter_tables(session, task):
            runs = _select_latest_runs(rows)
            splits += _iter_split_records(rows, runs)
            versions += [(run.learner, _get_versions(run)) for run in runs]
    latest = dict(sorted(versions))
    return splits, sum(version != latest[learner] for learner, version in versions)


def _get_versions(run: Any) -> tuple[int, int, int]:
    return run.learner_version, run.encoder_version, run.split_version


def _select_latest_runs(rows: TableRows) -> list[Any]:
    usable = [r for r in rows.runs if r.id in rows.points or r.outcome is not RunOutcome.FAILED]
    latest = dict(sorted((run.candidate_id, _get_versions(run)) for run in usable))
    return [run for run in usable if _get_versions(run) == latest[run.candidate_id]]


def _iter_split_records(rows: TableRows, runs: Sequence[Any]) -> Iterator[SplitRecord]:
    by_seed = defaultdict(list)
    for run in runs:
        by_seed[run.seed].append(run)
    for seed, seed_runs in sorted(by_seed.items()):
        if seed in rows.meta_features:
            yield SplitRecord(
                family=rows.table.family,
                meta_features=rows.meta_features[seed],
                runs=[_build_run_record(run, rows) for run in seed_runs if not run.baseline],
                name=rows.table.name,
                table=rows.table.id,
                seed=seed,
                is_evaluable=seed < MIN_RACE_SEED,
                baselines={
                    run.baseline: _build_run_record(run, rows) for run in seed_runs if run.baseline
                },
                pilots=rows.pilots.get((seed, 1), {}),
                sample=next((v for (s, d), v in rows.pilots.items() if s == seed and d > 1), {}),
                races=_build_race_records([race for race in rows.races if race.seed == seed]),
            )


def _build_race_records(races: Sequence[Any]) -> list[RaceRecord]:
    latest = max((race.version for race in races), default=0)
    return [
        RaceRecord(
            Machine(r.host_id, r.pace), r.cores, r.limit_seconds, r.train_rows, r.test_scores
        )
        for r in races
        if r.version == latest
    ]


def _build_run_record(run: Any, rows: TableRows) -> RunRecord:
    points = rows.points.get(run.id, [])
    metric = get_default_metric(rows.table.classes or 1)
    metrics = TASK_METRICS[metric.task]
    scores = np.array([list(map(p.test_scores.get, metrics)) for p in points], np.float64)
    fields = run.iteration_param, run.planned_iterations, run.uses_validation
    timings = _select_valid_timings(rows.timings.get(run.id, []))
    return RunRecord(
        candidate=Candidate(run.learner, run.params, *fields),
        train_rows=run.train_rows,
        iterations=[point.iteration for point in points],
        scores=dict(zip(metrics, scores.reshape(-1, len(metrics)).T, strict=True)),
        finished=run.outcome is RunOutcome.FINISHED,
        costs=[_build_cost_curve(timing, rows) for timing in timings],
        validation_scores=[point.validation_scores.get(metric) for point in points],
    )


def _select_valid_timings(timings: Sequence[Any]) -> list[Any]:
    uncontended = (timing for timing in timings if timing.basis is not TimingBasis.CONTENDED)
    valid = [timing for timing in uncontended if timing.outcome != RunOutcome.FAILED]
    latest = max((timing.speed_version for timing in valid), default=0)
    return [timing for timing in valid if timing.speed_version == latest]


def _build_cost_curve(timing: Any, rows: TableRows) -> CostCurve:
    points = rows.timing_points.get(timing.id, [])
    return CostCurve(
        machine=Machine(timing.host_id, timing.pace),
        cores=timing.cores,
        iterations=[point.iteration for point in points],
        seconds=[point.seconds for point in points],
        communication_seconds=[point.communication_seconds for point in points],
        memory_mb=[point.memory_mb for point in points],
        predict_seconds_per_row=[point.predict_seconds_per_row for point in points],
        finished=timing.outcome is RunOutcome.FINISHED,
        spent_seconds=timing.seconds,
        startup_seconds=timing.startup_seconds,
        is_exact=timing.basis is TimingBasis.MEASURED,
        is_isolated=timing.isolated,
    )
