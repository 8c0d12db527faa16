"""Measure one table: the runs, pilots and races that the store lacks, on every split."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from threading import Event

from curvecast.core.deadline import Deadline
from curvecast.core.learner_specs import check_learner_task, get_learner_spec
from curvecast.core.settings import Settings
from curvecast.learners.candidates import load_shipped_candidates
from curvecast.learners.protocol import Learner
from curvecast.learners.registry import import_learners, make_learner
from curvecast.metastore import measurements
from curvecast.metastore.store import Store
from curvecast.runtime.staging import stage_split
from curvecast.runtime.staging_directory import create_staging_directory
from curvecast.runtime.supervisor import RankSupervisor
from curvecast.schemas.requests import CandidateSpec, MeasureSpec, TrainSpec
from curvecast.services.measuring.pilots import measure_pilots
from curvecast.services.measuring.races import measure_race
from curvecast.services.measuring.session import MeasuringSession, RunSummary
from curvecast.services.measuring.tables import TableSource, register_table
from curvecast.services.run_records import RunSpec, make_host_record
from curvecast.tabular.dataset import TEST_FRACTION, VALIDATION_FRACTION
from curvecast.tabular.read import read_table
from curvecast.tabular.split import split_table
from curvecast.tabular.task import Task


@dataclass(frozen=True)
class MeasurementProgress:
    result: RunSummary
    done: int
    total: int
    positive_class: str | None


def measure_table(
    source: TableSource,
    spec: MeasureSpec,
    store: Store,
    settings: Settings,
    stop: Event | None = None,
) -> Iterator[MeasurementProgress]:
    """Yield after each run is stored. At `spec.time_limit` it ends without an error."""
    host = make_host_record(settings)
    with store.write() as database:
        measurements.save_host(database, host)
    deadline = Deadline(spec.time_limit, stop)
    start = time.monotonic()
    table = read_table(source.path, source.options, limits=settings.limits)
    read_seconds = time.monotonic() - start
    with deadline.restart_after_compilation():
        learners = _make_learners(spec, table.task)

    n_done, n_runs = 0, spec.splits * (len(learners) * len(spec.core_counts) + len(spec.races))
    run_limit = spec.run_limit or spec.time_limit / min(n_runs, 4)
    with (
        create_staging_directory(settings.directories.scratch) as stage,
        RankSupervisor(stage, settings, deadline) as supervisor,
    ):
        for seed in range(spec.seed, spec.seed + spec.splits):
            with deadline.restart_after_compilation():
                table_id = register_table(table, source, store, seed)
            start = time.monotonic()
            split = split_table(table, seed, validation=VALIDATION_FRACTION, test=TEST_FRACTION)
            stage_split(stage, table, split)
            setup_seconds = read_seconds + time.monotonic() - start - stage.encoding_seconds
            session = MeasuringSession(supervisor, store, spec, run_limit, setup_seconds)
            for cores, (candidate, learner) in product(spec.core_counts, learners):
                run = RunSpec(table_id, candidate.learner, learner, seed, candidate.baseline)
                if (summary := session.measure_run(run, cores)) is None:
                    return
                n_done += 1
                yield MeasurementProgress(summary, n_done, n_runs, table.positive_class)
            if deadline.remaining_seconds > 0:
                with deadline.restart_after_compilation():
                    measure_pilots(table, table_id, split, seed, store)
            for limit in spec.races:
                if limit > deadline.remaining_seconds:
                    return
                race = TrainSpec(cores=spec.cores, time_limit=limit, seed=seed)
                supervisor.stop_ranks()  # Waiting ranks would take the race's cores.
                summary = measure_race(table, table_id, split, race, store, settings, stop)
                n_done += 1
                yield MeasurementProgress(summary, n_done, n_runs, table.positive_class)


def _make_learners(spec: MeasureSpec, task: Task) -> list[tuple[CandidateSpec, Learner]]:
    if not (candidates := spec.all_candidates) and spec.learners is None:
        shipped = load_shipped_candidates(task)
        names = import_learners(dict.fromkeys(name for name, _ in shipped))
        candidates = [CandidateSpec(learner=name, params=p) for name, p in shipped if name in names]
    for candidate in candidates:
        check_learner_task(candidate.learner, task)
    # Learners with the same layout run consecutively, and so share one launch.
    candidates = sorted(candidates, key=lambda c: get_learner_spec(c.learner).rank_per)
    return [(c, make_learner(c.learner, c.params)) for c in candidates]
