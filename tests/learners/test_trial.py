"""The trial loop, with a learner whose steps take one second each on a simulated clock."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest

from curvecast.learners.curve import Checkpoint, TrialStatus
from curvecast.learners.protocol import Context, Learner
from curvecast.learners.trial import CheckpointPolicy, Schedule, Trial
from curvecast.models.model_file import ModelFile
from curvecast.tabular.dataset import Dataset

ROWS = Dataset(np.zeros((2, 1), np.float32), np.zeros(1, np.int32), np.arange(2, dtype=np.int32), 2)


@dataclass(frozen=True)
class CountingModel:
    iteration: int
    seed: int

    def to_artifacts(self):
        return {"state": f"{self.seed}:{self.iteration}".encode()}


class CountingLearner(Learner):
    """With seed 1 it converges after three steps."""

    n_steps_taken: ClassVar[int] = 0
    n_steps: int = 20

    @property
    def iteration_param(self):
        return "n_steps"

    def improve(self, train, validation, context, checkpoint=None):
        last = 3 if context.seed == 1 else self.n_steps
        for iteration in range(checkpoint.iteration + 1 if checkpoint else 1, last + 1):
            CountingLearner.n_steps_taken += 1
            yield CountingModel(iteration, context.seed)


def score_with_minimum_at_4(models, point):
    return point.model_copy(update={"loss": abs(point.iteration - 4)})


def run_trial(schedule, n_folds=1, **options):
    options |= {"score": score_with_minimum_at_4, "clock": lambda: CountingLearner.n_steps_taken}
    trial = Trial(CountingLearner(), [(ROWS, ROWS)] * n_folds, Context(), schedule, **options)
    checkpoints = [event for event in trial.run() if isinstance(event, Checkpoint)]
    return trial.curve, checkpoints


@pytest.mark.parametrize(
    ("schedule", "expected_iterations", "expected_status"),
    [
        (Schedule(), [20], "complete"),
        (Schedule(evaluation_ratio=2), [1, 2, 4, 8, 16, 20], "complete"),
        (Schedule(evaluation_ratio=2, first_evaluation=5), [5, 10, 20], "complete"),
        (Schedule(evaluation_seconds=6), [7, 14, 20], "complete"),
        (Schedule(last_iteration=7), [7], "complete"),
        (Schedule(time_limit=10.5), [10], "out_of_time"),
        (Schedule(10.5, estimate_closing_seconds=lambda timings: 3), [7], "out_of_time"),
        (Schedule(should_stop=lambda: True), [1], "out_of_time"),
    ],
)
def test_the_schedule_sets_the_evaluations_and_the_end(
    schedule, expected_iterations, expected_status
):
    curve, _ = run_trial(schedule)
    assert curve.iterations == expected_iterations
    assert curve.status == expected_status


def test_early_stopping_ends_the_trial_with_its_status():
    def prune_when_worse(curve):
        return TrialStatus.PRUNED if curve.losses[-1] > min(curve.losses) else None

    curve, _ = run_trial(Schedule(evaluation_ratio=2), check_early_stopping=prune_when_worse)
    assert curve.iterations == [1, 2, 4, 8]
    assert curve.status is TrialStatus.PRUNED


@pytest.mark.parametrize(("keep_best", "iteration"), [(True, 4), (False, 20)])
def test_a_checkpoint_has_a_model_file_for_each_fold(tmp_path, keep_best, iteration):
    policy = CheckpointPolicy(tmp_path, "counting", keep_best=keep_best, is_due=lambda *_: False)
    _, [checkpoint] = run_trial(Schedule(evaluation_ratio=2), n_folds=2, checkpoints=policy)
    assert checkpoint.iterations == [iteration, 3]
    states = [ModelFile.read(path).artifacts["state"] for path in checkpoint.paths]
    assert states == [f"0:{iteration}".encode(), b"1:3"]
    assert policy.find_latest() == checkpoint.paths[0]


@pytest.mark.parametrize(("start", "expected"), [(9, [10, 20]), (20, [20])])
def test_a_resumed_trial_continues_after_its_model(start, expected):
    curve, _ = run_trial(Schedule(evaluation_ratio=2), resume_from=CountingModel(start, 0))
    assert curve.iterations == expected
