"""Run timed races on a measured split, and store the test scores of their blends."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event

import numpy as np

from curvecast.core.deadline import Deadline
from curvecast.core.errors import InvalidInput, TrainingFailed
from curvecast.core.machine import compute_content_key, get_hardware_profile
from curvecast.core.settings import Settings
from curvecast.metastore import measurements
from curvecast.metastore.models import RaceRun, RunOutcome
from curvecast.metastore.store import Store
from curvecast.metrics.objectives import make_objective
from curvecast.models.blend import BLEND
from curvecast.models.predictor import Predictor
from curvecast.schemas.requests import TrainSpec
from curvecast.services.measuring.pilots import get_visible_rows
from curvecast.services.measuring.session import MAX_SCORED_ROWS, RunSummary
from curvecast.services.run_records import round_scores
from curvecast.services.training.train import TrainingJob, train_model
from curvecast.tabular.encoder import encode_dataset
from curvecast.tabular.options import ReadOptions
from curvecast.tabular.split import Split
from curvecast.tabular.table import Table

RACE_VERSION = 2
"""Increment when a race of the same budget gives a clearly different blend."""


def measure_race(
    table: Table,
    table_id: str,
    split: Split,
    spec: TrainSpec,
    store: Store,
    settings: Settings,
    stop: Event | None,
) -> RunSummary:
    """Race by `spec` without the test rows of `split`, unless `store` has that race."""
    host_id, seed, limit = get_hardware_profile().id, spec.seed, spec.time_limit
    race_id = compute_content_key(table_id, seed, RACE_VERSION, host_id, spec.cores, limit)
    with store.read() as session:
        if session.get(RaceRun, race_id):
            return RunSummary(race_id, BLEND, RunOutcome.FINISHED, reused=True)
    visible = table.take(np.sort(get_visible_rows(split)))
    with TemporaryDirectory(dir=settings.directories.scratch) as directory:
        job = TrainingJob(visible, ReadOptions(), spec, Path(directory, "model"))
        start, deadline = time.monotonic(), Deadline(limit, stop)
        try:
            report = train_model(job, settings, deadline, lambda _trial: None, store)
        except (InvalidInput, TrainingFailed) as error:  # Such as a limit too short for a model.
            return RunSummary(race_id, BLEND, RunOutcome.FAILED, reused=False, error=str(error))
        seconds, predictor = (
            time.monotonic() - start,
            Predictor.load(job.output_path, settings.limits),
        )
    deadline.raise_if_stopped()
    test = encode_dataset(table, predictor.encoder, split.test[:MAX_SCORED_ROWS])
    outputs = predictor.model.predict(test.features, report.cores)
    record = RaceRun(
        id=race_id,
        table_id=table_id,
        seed=seed,
        version=RACE_VERSION,
        host_id=host_id,
        cores=report.cores,
        limit_seconds=limit,
        seconds=round(seconds, 2),
        train_rows=visible.n_rows,
        test_scores=round_scores(make_objective(test).compute_scores(outputs)),
    )
    with store.write() as session:
        measurements.save_row(session, record)
    return RunSummary(race_id, BLEND, RunOutcome.FINISHED, reused=False)
