"""Synthetic runs of two candidates, whose scores and costs follow known formulas."""

from dataclasses import replace

import numpy as np

from curvecast.metrics.metric import Metric
from curvecast.selector.meta_dataset import Candidate, CostCurve, Machine, RunRecord

ROUNDS = np.array([1, 4, 16, 64])
LINEAR = Candidate("linear", {}, None, 1, uses_validation=False)
BOOSTER = Candidate("booster", {"depth": 3}, "rounds", 64, uses_validation=False)
RUN_TIME_LIMIT = 20
REFERENCE_MACHINE = Machine("reference", 2)


def compute_booster_seconds(rows, cores):
    return 0.01 + 1e-6 * rows * ROUNDS / cores


def make_run(candidate, rows, losses, compute_seconds, machine=REFERENCE_MACHINE):
    """Return a run timed on 1 and 2 cores by `compute_seconds(cores)`, truncated at the limit."""

    def make_cost_curve(cores):
        count = int((compute_seconds(cores) <= RUN_TIME_LIMIT).sum())
        iterations = ROUNDS[:count].tolist()
        return CostCurve(
            machine,
            cores,
            iterations,
            seconds=compute_seconds(cores)[:count].tolist(),
            communication_seconds=[0] * count,
            memory_mb=[rows * iteration / 1e5 for iteration in iterations],
            predict_seconds_per_row=[0] * count,
            finished=count == len(losses),
            spent_seconds=RUN_TIME_LIMIT,
            startup_seconds=1,
        )

    costs = [make_cost_curve(1), make_cost_curve(2)]
    count = len(costs[1].iterations)
    scores = {m: (1 - losses if m.higher_is_better else losses)[:count].tolist() for m in Metric}
    return RunRecord(candidate, rows, costs[1].iterations, scores, costs[1].finished, costs)


def map_runs(split, transform):
    """Return `split` with `transform` applied to each run."""
    return replace(split, runs=[transform(run) for run in split.runs])
