"""The tasks that a race's child processes run: a trial on all folds, and a refit of one member."""

import math
import multiprocessing
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Self
from uuid import uuid4

import numpy as np

from curvecast.automl.blending import (
    N_BLOCKS,
    OutOfFoldPredictions,
    assign_blocks,
)
from curvecast.automl.race.records import TaskEnd, TrialRecord
from curvecast.automl.race.stopping import BudgetState, check_early_stopping
from curvecast.core.arrays import Array, BoolArray, IntArray
from curvecast.learners.curve import Checkpoint, Curve, TrialPoint, TrialStatus
from curvecast.learners.monitor import ResourceMonitor
from curvecast.learners.protocol import Context, Learner
from curvecast.learners.registry import make_learner
from curvecast.learners.trial import CheckpointPolicy, Schedule, Timings, Trial
from curvecast.metrics.calibration import Calibration
from curvecast.metrics.metric import Metric
from curvecast.metrics.objectives import Objective, make_objective
from curvecast.models.blend import BlendMember
from curvecast.models.protocol import Model
from curvecast.tabular.dataset import Dataset

_EVALUATION_RATIO = 1.3
# Between two checkpoints of a running trial: at least this long, and this many times a save.
_SAVE_SECONDS, _SAVE_COST_RATIO = 1.0, 15
# Scoring more would take time from training, and hardly change a choice.
_MAX_SCORED_ROWS, _MAX_SCORED_CELLS, _MIN_SCORED_ROWS = 30_000, 200_000, 2_000
_MAX_OUTPUT = 1e30


def get_max_scored_rows(n_outputs: int) -> int:
    return max(min(_MAX_SCORED_ROWS, _MAX_SCORED_CELLS // n_outputs), _MIN_SCORED_ROWS)


@dataclass(frozen=True)
class RaceData:
    """The rows of a race, and its folds."""

    rows: Dataset
    holdout_masks: Sequence[BoolArray]
    """For each fold, which of `rows` it holds out. A single fold holds out the last ones."""
    metric: Metric | None = None

    def get_training_rows(self, fold: int) -> Dataset:
        indices = np.flatnonzero(~self.holdout_masks[fold])
        return self.rows.take(slice(len(indices)) if len(self.holdout_masks) == 1 else indices)

    @cached_property
    def scored_indices(self) -> list[IntArray]:
        """For each fold, the indices of the holdout rows that are scored."""
        n_rows = get_max_scored_rows(self.rows.n_outputs) // len(self.holdout_masks)
        return [np.flatnonzero(mask)[:n_rows] for mask in self.holdout_masks]

    @cached_property
    def scored_rows(self) -> list[Dataset]:
        return list(map(self.rows.take, self.scored_indices))

    @cached_property
    def objective(self) -> Objective:
        """That of `scored_rows`, concatenated."""
        return make_objective(self.rows, self.metric)[np.concatenate(self.scored_indices)]


@dataclass(frozen=True)
class BlendCandidate:
    """A trial's best checkpoint so far, with the predictions that blending needs."""

    checkpoint: Checkpoint
    predictions: OutOfFoldPredictions
    without_block: list[OutOfFoldPredictions]
    """For each block, the predictions at the iteration that the other blocks chose."""
    calibration_seconds: float

    @classmethod
    def calibrate(
        cls, checkpoint: Checkpoint, best: Array, by_block: Sequence[Array], objective: Objective
    ) -> Self:
        """`best` and `by_block` are the outputs for `predictions` and `without_block`."""
        blocks, calibrate = assign_blocks(len(objective)), OutOfFoldPredictions.calibrate
        start = time.monotonic()
        without_block = [
            calibrate(p, objective, blocks != block) for block, p in enumerate(by_block)
        ]
        return cls(checkpoint, calibrate(best, objective), without_block, time.monotonic() - start)


class SharedRaceState:
    """What a race shares with its running trials, in shared memory."""

    def __init__(self) -> None:
        self.best_loss = multiprocessing.RawValue("d", math.inf)
        self.finishing_seconds = multiprocessing.RawValue("d", 0)
        """What the race reserves before its deadline, for the blend of its results so far."""
        self.is_stopping = multiprocessing.RawValue("b", False)


@dataclass
class RaceTrial:
    """A pool task that yields points, `BlendCandidate`s and a `TaskEnd`."""

    record: TrialRecord
    data: RaceData
    state: SharedRaceState
    metrics: Sequence[Metric]
    directory: Path
    first_evaluation: int
    steps_per_doubling: int
    deadline: float
    """A reading of `time.time`."""
    budget_seconds: float | None
    """The length of the race. With None, early stopping ignores the clock and running trials."""

    def __post_init__(self) -> None:
        self._initial_best_loss, self._calibration = self.state.best_loss.value, Calibration()
        self._outputs: dict[int, Array] = {}
        self._block_losses: dict[int, Array] = {}

    @cached_property
    def _learner(self) -> Learner:
        return make_learner(self.record.learner, self.record.params)

    def __call__(self) -> Iterator[TrialPoint | BlendCandidate | TaskEnd]:
        record, learner, started_at = self.record, self._learner, time.time()
        context = Context(
            threads=record.threads, seed=record.seed, steps_per_doubling=self.steps_per_doubling
        )
        monitor = ResourceMonitor(context.comm, data_bytes=0)
        with monitor.pause():  # The copies of the rows count as memory, but not as training time.
            rows = map(self.data.get_training_rows, range(len(self.data.holdout_masks)))
            folds = [fold.split_validation(learner.uses_validation) for fold in rows]
        schedule = Schedule(
            time_limit=self.deadline - time.time(),
            last_iteration=record.max_iteration or math.inf,
            evaluation_ratio=_EVALUATION_RATIO,
            first_evaluation=self.first_evaluation,
            estimate_closing_seconds=self._estimate_closing_seconds,
            should_stop=lambda: bool(self.state.is_stopping.value),
        )
        checkpoints = CheckpointPolicy(
            self.directory,
            record.learner,
            prefix=f"{uuid4().hex}-",
            keep_best=True,
            is_due=self._is_save_due,
        )
        stopping_rule = partial(self._check_early_stopping, started_at)
        trial = Trial(
            learner,
            folds,
            context,
            schedule,
            self._score,
            stopping_rule,
            checkpoints,
            monitor=monitor,
        )
        for event in trial.run():
            yield event if isinstance(event, TrialPoint) else self._make_blend_candidate(event)
        yield TaskEnd(trial.curve.status)

    def _score(self, models: Sequence[Model], point: TrialPoint) -> TrialPoint:
        """The loss is the objective's, after calibration."""
        objective, threads = self.data.objective, self.record.threads
        pairs = zip(models, self.data.scored_rows, strict=True)
        exact = np.vstack([model.predict(rows.features, threads) for model, rows in pairs])
        if not np.isfinite(exact).all():
            raise FloatingPointError("its predictions are not finite")
        self._outputs[point.iteration] = outputs = exact.clip(-_MAX_OUTPUT, _MAX_OUTPUT).astype(
            np.float32
        )
        self._calibration = objective.fit_calibration(outputs, self._calibration)
        terms = objective.select_terms(self._calibration.apply(outputs))
        row_losses = objective.compute_losses(terms) * objective.normalized_weights
        losses = np.bincount(assign_blocks(len(objective)), row_losses, N_BLOCKS)
        self._block_losses[point.iteration] = losses
        if len(self.metrics) == len(objective.metrics):
            scores = objective.compute_scores(exact)
        else:
            scores = {metric: objective.compute_score(metric, exact) for metric in self.metrics}
        loss = float(losses.sum()) + 1e-9
        return point.model_copy(update={"scores": {"validation": scores}, "loss": loss})

    def _check_early_stopping(self, started_at: float, curve: Curve) -> TrialStatus | None:
        last_iteration = self._learner.planned_iterations or math.inf
        budget = BudgetState(self._initial_best_loss, last_iteration)
        if self.budget_seconds is not None:
            spent = (time.time() - started_at) / self.budget_seconds
            remaining = max(self.deadline - time.time(), 0) / self.budget_seconds
            budget = BudgetState(self.state.best_loss.value, last_iteration, spent, remaining)
        return check_early_stopping(curve.iterations, curve.losses, budget)

    def _estimate_closing_seconds(self, timings: Timings) -> float:
        """Scoring and saving take longer as the model grows, and a step may take twice the last."""
        scoring = 1.15 * min(timings.growth, 2) * timings.scoring
        saving = max(2 * timings.saving, timings.scoring / 2)
        return scoring + saving + timings.step / 2 + self.state.finishing_seconds.value

    def _is_save_due(self, seconds_since_save: float, timings: Timings) -> bool:
        """The process may be killed in its next step, so save the race's first model at once."""
        interval = max(_SAVE_SECONDS, _SAVE_COST_RATIO * timings.saving)
        return math.isinf(self.state.best_loss.value) or seconds_since_save > interval

    def _make_blend_candidate(self, checkpoint: Checkpoint) -> BlendCandidate:
        losses = np.array(list(self._block_losses.values()))
        best_without_block = (losses.sum(axis=1, keepdims=True) - losses).argmin(axis=0)
        outputs = list(self._outputs.values())
        by_block = [outputs[index] for index in best_without_block]
        best = self._outputs[checkpoint.point.iteration]
        return BlendCandidate.calibrate(checkpoint, best, by_block, self.data.objective)


def fit_member(member: BlendMember, data: RaceData, directory: Path) -> Iterator[object]:
    """A pool task that trains `member` exactly as specified, and yields each fold's checkpoint."""
    iteration_param = make_learner(member.learner, member.params).iteration_param
    for fold, iteration in enumerate(member.iterations):
        limit = {iteration_param: max(iteration, 1)} if iteration_param else {}
        learner = make_learner(member.learner, member.params | limit)
        rows = data.rows if member.on_all_rows else data.get_training_rows(fold)
        trial = Trial(
            learner,
            [rows.split_validation(learner.uses_validation)],
            Context(threads=member.threads, seed=member.seed + fold),
            Schedule(last_iteration=iteration),
            checkpoints=CheckpointPolicy(directory, member.learner, prefix=f"{uuid4().hex}-"),
        )
        yield from (event for event in trial.run() if isinstance(event, Checkpoint))
    yield TaskEnd(TrialStatus.COMPLETE)
