"""Store a race's curves as runs, so that the next selector learns from them."""

import math

from curvecast.automl.race.records import TrialRecord
from curvecast.core.settings import Settings
from curvecast.learners.curve import Curve, TrialStatus
from curvecast.learners.registry import make_learner
from curvecast.metastore import measurements
from curvecast.metastore.models import MIN_RACE_SEED, MeasuredTable, MetaFeatures, TimingBasis
from curvecast.metastore.store import Store
from curvecast.runtime.clients import TrialResult
from curvecast.selector.metafeatures import META_FEATURES_VERSION
from curvecast.services.run_records import RunSpec, make_host_record
from curvecast.services.training.blend import RaceInputs


def save_race_runs(
    inputs: RaceInputs,
    trials: list[TrialRecord],
    name: str,
    family: str,
    store: Store,
    settings: Settings,
) -> None:
    """Store the table as `name` in `family`, with a run for each forecast candidate in `trials`."""
    dataset, validation = inputs.context.dataset, inputs.plan.validation
    table_id, seed = inputs.fingerprint, MIN_RACE_SEED + inputs.context.spec.seed
    shape = dataset.model_dump(include={"rows", "columns", "task"}) | {
        "classes": dataset.classes or 0
    }
    table = MeasuredTable(id=table_id, name=name, family=family, **shape)
    meta_features = MetaFeatures(
        table_id=table_id, seed=seed, version=META_FEATURES_VERSION, values=inputs.meta_features
    )
    n_train_rows = round(dataset.rows * (1 - validation.held_share))
    with store.write() as session:
        measurements.save_host(session, make_host_record(settings))
        measurements.save_table(session, table, meta_features)
        for trial in trials:
            # A tuned trial was chosen for this table, and so says nothing about others.
            if trial.candidate_index is None or not trial.curve.points:
                continue
            learner = make_learner(
                trial.learner, inputs.plan.candidates[trial.candidate_index].params
            )
            run = RunSpec(table_id, trial.learner, learner, seed)
            curve = _convert_to_one_fold(trial, learner.planned_iterations, validation.folds)
            measurements.save_run(session, run.candidate, run.make_run_record(curve, n_train_rows))
            if trial.threads == 1:
                result = TrialResult(curve.seconds, curve)
                timing = run.make_timing_record(
                    result, 1, TimingBasis.CPU_TIME, inputs.setup_seconds
                )
                measurements.save_timing(session, timing)


def _convert_to_one_fold(trial: TrialRecord, planned_iterations: int | None, n_folds: int) -> Curve:
    """Return one fold's curve up to `planned_iterations`, which the race may have exceeded."""
    curve, last_iteration = Curve(), trial.curve.iterations[-1]
    for point in trial.curve.points:
        if point.iteration <= (planned_iterations or last_iteration):
            seconds = point.cpu_seconds / n_folds
            # The race has no test rows. Its seeds are excluded from the selector's evaluation.
            scores = point.scores | {"test": point.scores["validation"]}
            costs = {
                "seconds": seconds,
                "cpu_seconds": seconds,
                "memory_mb": point.memory_mb / n_folds,
            }
            curve.add_point(point.model_copy(update=costs | {"scores": scores}))
    is_capped = last_iteration >= (trial.max_iteration or math.inf)
    is_truncated = (is_capped and last_iteration != planned_iterations) or len(curve.points) < len(
        trial.curve.points
    )
    curve.status = TrialStatus.OUT_OF_TIME if is_truncated else trial.curve.status
    return curve
