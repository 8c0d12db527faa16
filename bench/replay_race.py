"""Replay race policies on the stored predictions: `python -m bench.replay_race CORPUS`.

A replayed trial takes its measured time, and returns its stored probabilities. The blend is fitted
on the validation rows and scored on the test rows. Each figure is the mean logarithm of the ratio
of a policy's loss to the default policy's, so above 0 is worse.
"""

import heapq
import json
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from bench.campaign import PREDICTIONS_DIRECTORY
from bench.markdown import print_header, print_row
from bench.unseen import iter_fold_selectors, load_shipped_splits
from curvecast.automl.blending import OutOfFoldPredictions
from curvecast.automl.race.acquisition import AcquisitionPolicy, AcquisitionSettings
from curvecast.core.arrays import Array, FloatArray
from curvecast.core.learner_specs import get_learner_specs
from curvecast.core.settings import SHIPPED_SNAPSHOT
from curvecast.metastore.predictions import read_predictions, unpack_predictions
from curvecast.metrics.loss_scale import to_log_scale_loss
from curvecast.metrics.metric import Metric
from curvecast.metrics.objectives import ClassificationObjective, Objective
from curvecast.selector.forecast_table import ForecastTable
from curvecast.selector.meta_dataset import Candidate, SplitRecord
from curvecast.selector.selector import Selector
from curvecast.services.training.race_plan import RacePlan, plan_race
from curvecast.tabular.dataset import TEST_FRACTION, VALIDATION_FRACTION
from curvecast.tabular.options import ReadOptions
from curvecast.tabular.read import read_table
from curvecast.tabular.split import split_table

CORES, TIME_LIMIT, MIN_RUNS = 2, 8, 22
# Early stopping runs a trial to this multiple of its best iteration.
PATIENCE_FACTOR = 1.9
POLICIES = {
    "No posterior update": AcquisitionSettings(updates_posterior=False),
    "No discount for a repeated learner family": AcquisitionSettings(repeat_discount=1),
    "A repeat discount of 0.5": AcquisitionSettings(repeat_discount=0.5),
    "A higher weight on time": AcquisitionSettings(free_fraction=0.05),
    "A lower weight on time": AcquisitionSettings(free_fraction=0.6),
}


@dataclass(frozen=True)
class StoredTrial:
    iteration: int
    seconds: float
    validation: OutOfFoldPredictions
    log_scale_loss: float
    test_probabilities: FloatArray


@dataclass(frozen=True)
class ReplayCase:
    """What a replayed race on one split needs."""

    metric: Metric
    plan: RacePlan
    trials: dict[int, StoredTrial]
    """By index into `plan.candidates`."""
    validation: Objective
    test: Objective


def compute_loss(metric: Metric, targets: Objective, probabilities: Array) -> float:
    """Return the log-scale loss of `probabilities`."""
    score = targets.compute_score(metric, probabilities)
    return float(to_log_scale_loss(metric, np.nan if score is None else score))


def iter_cases(corpus: Path) -> Iterator[ReplayCase]:
    splits = load_shipped_splits()
    candidates = pl.read_parquet(SHIPPED_SNAPSHOT / "candidates.parquet")
    runs = pl.read_parquet(SHIPPED_SNAPSHOT / "runs.parquet").filter(pl.col("baseline").is_null())
    runs = runs.join(candidates, left_on="candidate_id", right_on="id")
    for selector, holdout_families in iter_fold_selectors(splits):
        for split in splits:
            path = corpus / f"{split.name}.parquet"
            if split.family in holdout_families and path.exists():
                split_runs = runs.filter(table_id=split.table, seed=split.seed)
                if case := build_case(split, selector, split_runs, path):
                    yield case


def build_case(
    split: SplitRecord, selector: Selector, runs: pl.DataFrame, path: Path
) -> ReplayCase | None:
    """Return the case of the table at `path`, or None if too few `runs` have predictions."""
    stored = {row.run_id: row for row in read_predictions(PREDICTIONS_DIRECTORY, split.table)}
    by_key = {
        Candidate(learner, json.loads(params), None, None, False).key: stored[run_id]
        for run_id, learner, params in runs["id", "learner", "params"].iter_rows()
        if run_id in stored
    }
    if len(by_key) < MIN_RUNS:
        return None
    table, first = read_table(path, ReadOptions(task=split.task)), next(iter(by_key.values()))
    rows = split_table(table, split.seed, validation=VALIDATION_FRACTION, test=TEST_FRACTION)
    objective = ClassificationObjective(table.labels, None, split.metric, table.n_classes)
    validation = objective[rows.validation[: first.validation_rows]]
    test = objective[rows.test[: first.test_rows]]
    points, machine = selector.operating_points, selector.hosts.reference_machine
    split = selector.hosts.scale_to_reference(split, points)
    forecasts = ForecastTable(selector, split.meta_features, split.metric, machine)
    plan, trials = plan_race(table, forecasts, list(get_learner_specs()), CORES, TIME_LIMIT), {}
    # The stored runs fit on 60% of the rows, once.
    scale = plan.validation.folds * (1 - plan.validation.held_share) / 0.6
    for index, run in points.iter_runs(split):
        costs = [cost for cost in run.costs if cost.iterations]
        if (packed := by_key.get(run.candidate.key)) and costs:
            cost = min(costs, key=lambda cost: (cost.cores, -cost.iterations[-1]))
            seconds = np.interp(PATIENCE_FACTOR * packed.iteration, cost.iterations, cost.seconds)
            probabilities, test_probabilities = unpack_predictions(packed)
            calibrated = OutOfFoldPredictions.calibrate(
                probabilities.astype(np.float32), validation
            )
            trials[plan.operating_points.index(points.spans[index])] = StoredTrial(
                packed.iteration,
                0.03 + scale * seconds,
                calibrated,
                compute_loss(split.metric, validation, probabilities),
                calibrated.calibration.apply(test_probabilities),
            )
    return ReplayCase(split.metric, plan, trials, validation, test)


def replay_race(case: ReplayCase, settings: AcquisitionSettings) -> list[int]:
    """Return the indices of the candidates that finish in time, or else of the first to start."""
    policy = AcquisitionPolicy(case.plan.candidates, case.plan.covariance, settings)
    is_allowed = [index in case.trials for index in range(len(case.plan.candidates))]
    # A heap with one (end time, candidate index) per core. The index is -1 at the start.
    running, finished, started = [(0.0, -1)] * CORES, [], []
    while running:
        now, index = heapq.heappop(running)
        if index >= 0:
            finished.append(index)
            trial = case.trials[index]
            seconds = trial.seconds / PATIENCE_FACTOR
            policy.record_result(index, trial.iteration, trial.log_scale_loss, seconds)
        if proposal := policy.propose(0.8 * (TIME_LIMIT - now), is_allowed):
            assert proposal.candidate_index is not None
            policy.record_start(index := proposal.candidate_index)
            started.append(index)
            if (end := now + case.trials[index].seconds) <= TIME_LIMIT:
                heapq.heappush(running, (end, index))
    return finished or started[:1] or [min(case.trials, key=lambda i: case.trials[i].seconds)]


def compute_blend_loss(
    case: ReplayCase, members: list[int], fit_weights: Callable | None = None
) -> float:
    """Blend the trials in `members`, and return the log-scale loss on the test rows."""
    models = [case.trials[index].validation for index in members]
    likelihoods = np.array([model.terms for model in models])
    weights = (
        fit_weights(likelihoods, case.validation.normalized_weights)
        if fit_weights
        else case.validation.fit_blend_weights(likelihoods)
    )
    calibrated = [m.calibration.apply(m.outputs) for m in models]
    calibration = case.validation.fit_calibration(np.tensordot(weights, calibrated, 1))
    test_mean = np.tensordot(weights, [case.trials[i].test_probabilities for i in members], 1)
    return compute_loss(case.metric, case.test, calibration.apply(test_mean))


def select_best_member(likelihoods: Array, row_weights: FloatArray) -> FloatArray:
    """Return one-hot blend weights, for the member with the highest log-likelihood."""
    return np.eye(len(likelihoods))[(np.log(likelihoods) @ row_weights).argmax()]


def main(corpus: Path) -> None:
    differences: dict[str, list[float]] = defaultdict(list)
    for case in iter_cases(corpus):
        members = replay_race(case, AcquisitionSettings())
        losses = {
            name: compute_blend_loss(case, replay_race(case, settings))
            for name, settings in POLICIES.items()
        }
        losses["The best trial, with no blend"] = compute_blend_loss(
            case, members, select_best_member
        )
        losses["Every candidate, with no time limit"] = compute_blend_loss(case, list(case.trials))
        default_loss = compute_blend_loss(case, members)
        for name, loss in losses.items():
            differences[name].append(loss - default_loss)
    print_header("Change", "Difference", "Standard error", "Splits")
    for name, values in differences.items():
        error = np.std(values) / np.sqrt(len(values))
        print_row(name, f"{np.mean(values):+.3f}", f"{error:.3f}", len(values))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
