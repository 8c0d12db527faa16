"""Repeating a measurement never replaces a stored one with a less informative one."""

from itertools import permutations

from curvecast.core.settings import Settings
from curvecast.learners.curve import Curve, TrialPoint, TrialStatus
from curvecast.learners.registry import make_learner
from curvecast.metastore import measurements
from curvecast.metastore.models import MeasuredTable, MetaFeatures, TimingBasis
from curvecast.runtime.clients import TrialResult
from curvecast.services.meta_dataset import load_meta_dataset
from curvecast.services.run_records import RunSpec, make_host_record


def make_trial_result(status, iterations, step_seconds, limit):
    scores = {subset: {"roc_auc": 0.5} for subset in ("validation", "test")}
    fields = {"scores": scores, "cpu_seconds": 0, "predict_seconds_per_row": 0}
    curve = Curve(status=status)
    for iteration in range(1, iterations + 1):
        curve.add_point(TrialPoint(iteration=iteration, seconds=iteration * step_seconds, **fields))
    return TrialResult(time_limit=limit, curve=curve)


def test_longest_curve_and_best_uncontended_timing_are_stored_in_any_order(store):
    results = [
        (
            make_trial_result(TrialStatus.COMPLETE, 5, step_seconds=9, limit=99),
            TimingBasis.CONTENDED,
        ),
        (
            make_trial_result(TrialStatus.OUT_OF_TIME, 3, step_seconds=1, limit=3),
            TimingBasis.MEASURED,
        ),
        (
            make_trial_result(TrialStatus.OUT_OF_TIME, 1, step_seconds=2, limit=2),
            TimingBasis.MEASURED,
        ),
        (make_trial_result(TrialStatus.FAILED, 0, step_seconds=0, limit=99), TimingBasis.MEASURED),
    ]
    for index, order in enumerate(permutations(results)):
        run_spec = RunSpec(f"table {index}", "lda", make_learner("lda"), seed=0)
        table = MeasuredTable(
            id=run_spec.table_id, name="", family="", rows=9, columns=1, classes=2
        )
        with store.write() as session:
            measurements.save_host(session, make_host_record(Settings()))
            measurements.save_table(
                session, table, MetaFeatures(table_id=table.id, seed=0, version=1, values={})
            )
        for result, basis in order:
            with store.write() as session:
                run = run_spec.make_run_record(result.curve, 9)
                measurements.save_run(session, run_spec.candidate, run)
                timing = run_spec.make_timing_record(result, 1, basis, 0)
                measurements.save_timing(session, timing)
    tables, _ = load_meta_dataset(store)
    stored_curves = {
        (len(run.iterations), *run.costs[0].seconds) for table in tables for run in table.runs
    }
    assert len(tables) == 24
    assert stored_curves == {(5, 1, 2, 3)}
