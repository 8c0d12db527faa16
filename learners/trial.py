"""The one loop that steps a learner, scores it, stops it and checkpoints it."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from curvecast.core.arrays import FloatArray
from curvecast.core.deadline import Clock
from curvecast.core.files import write_atomically
from curvecast.learners.curve import Checkpoint, Curve, TrialPoint, TrialStatus
from curvecast.learners.monitor import ResourceMonitor
from curvecast.learners.protocol import Context, Learner, iter_in_lockstep
from curvecast.models.model_file import ModelFile
from curvecast.models.protocol import Model
from curvecast.tabular.dataset import Dataset

# Evaluations that the clock triggers take at most about one part in this many of the time.
_EVALUATION_COST_RATIO = 20


@dataclass
class Timings:
    """The seconds that a trial's latest step, scoring and saving took."""

    step: float = math.inf
    scoring: float = 0
    saving: float = 0
    growth: float = 1
    """The current iteration over the last evaluated one. Scoring and saving grow as much."""


@dataclass(frozen=True)
class Schedule:
    """When a trial is evaluated, and when it must end. The last model is always evaluated."""

    time_limit: float = math.inf
    last_iteration: float = math.inf
    evaluation_ratio: float | None = None
    """Evaluate once the iteration is this many times the last evaluated one."""
    first_evaluation: int = 0
    """`evaluation_ratio` skips the iterations before this one."""
    evaluation_seconds: float | None = None
    """Also evaluate this long after the last evaluation."""
    estimate_closing_seconds: Callable[[Timings], float] = lambda timings: 0
    """The time to reserve for the last evaluation and checkpoint."""
    should_stop: Callable[[], bool] = lambda: False


@dataclass(frozen=True)
class CheckpointPolicy:
    """Where a trial saves which of its evaluated models. It always saves when it ends."""

    directory: Path
    learner_name: str
    encoder_json: str = ""
    prefix: str = ""
    keep_best: bool = False
    """Save the models with the lowest loss, and not the latest."""
    is_due: Callable[[float, Timings], bool] = lambda seconds_since_save, timings: True

    def get_path(self, iteration: int, fold: int = 0) -> Path:
        return self.directory / f"{self.prefix}{iteration}.{fold}.curvecast"

    def find_latest(self) -> Path | None:
        """Return the first fold's file of the highest iteration in `directory`."""
        paths = self.directory.glob("*.0.curvecast")
        return max(paths, key=lambda path: int(path.name.partition(".")[0]), default=None)


@dataclass
class Trial:
    """Trains `learner` on all `folds` in lockstep, so that they have one curve.

    Each fold is a pair of training and validation rows, and fold k uses `context.seed + k`.
    Every rank of `context.comm` runs the same trial on its own shards.
    """

    learner: Learner
    folds: Sequence[tuple[Dataset, Dataset]]
    context: Context
    schedule: Schedule = field(default_factory=Schedule)
    score: Callable[[Sequence[Model], TrialPoint], TrialPoint] = lambda models, point: point
    """Takes each fold's model and a point with only costs, and returns the point with scores."""
    check_early_stopping: Callable[[Curve], TrialStatus | None] = lambda curve: None
    checkpoints: CheckpointPolicy | None = None
    resume_from: Model | None = None
    """For a single fold."""
    monitor: ResourceMonitor | None = None
    clock: Clock = time.monotonic

    def __post_init__(self) -> None:
        self.curve, self.timings = Curve(), Timings()
        self.models: Sequence[Model] = [self.resume_from] if self.resume_from else []
        """The latest model of each fold."""
        self._monitor = self.monitor or ResourceMonitor(self.context.comm)
        self._selected: tuple[Sequence[Model], TrialPoint] | None = None
        self._saved: Checkpoint | None = None
        self._evaluated_at = self._saved_at = self.clock()
        self._deadline = self.clock() + self.schedule.time_limit

    def run(self) -> Iterator[TrialPoint | Checkpoint]:
        """Yield each point and checkpoint. Afterwards `curve.status` says why it ended."""
        counters, step_start, status = self._monitor.read_counters(), self.clock(), None
        with closing(iter_in_lockstep(list(self._start_folds()))) as steps:
            for models in steps:
                self.models, counters = models, self._monitor.read_counters()
                next_step_seconds = self._record_step(self.clock() - step_start)
                iteration = self._iteration
                is_last = iteration == self.learner.planned_iterations
                if is_last or iteration >= self.schedule.last_iteration:
                    break
                if self._is_evaluation_due():
                    with self._monitor.pause():
                        yield self._evaluate(counters)
                        status = self.check_early_stopping(self.curve)
                        yield from self._save() if not status and self._is_save_due() else ()
                    self._evaluated_at = self.clock()
                if status := status or self._check_time(next_step_seconds):
                    break
                step_start = self.clock()
            # Inside the block, since a library's ranks may stay connected only until it closes.
            with self._monitor.pause():
                if self.models and self._iteration not in self.curve.iterations[-1:]:
                    yield self._evaluate(counters)
                yield from self._save()
        self.curve.status = status or TrialStatus.COMPLETE

    def _start_folds(self) -> Iterator[Iterator[Model]]:
        for fold, (train, validation) in enumerate(self.folds):
            context = replace(self.context, seed=self.context.seed + fold)
            yield self.learner.improve(train, validation, context, self.resume_from)

    @property
    def _iteration(self) -> int:
        return max(model.iteration for model in self.models)

    @property
    def _evaluated_iteration(self) -> int:
        return self.curve.points[-1].iteration if self.curve.points else 0

    def _record_step(self, seconds: float) -> float:
        """Return the expected length of the next step: steps may double, but never more."""
        growth, self.timings.step = seconds / max(self.timings.step, 1e-9), seconds
        return seconds * min(max(growth, 1), 2)

    def _is_evaluation_due(self) -> bool:
        ratio, interval = self.schedule.evaluation_ratio, self.schedule.evaluation_seconds
        first = self.schedule.first_evaluation
        if ratio is not None and self._iteration >= max(ratio * self._evaluated_iteration, first):
            return True
        cost = _EVALUATION_COST_RATIO * (self.timings.scoring + self.timings.saving)
        return interval is not None and self.context.comm.broadcast(
            self.clock() - self._evaluated_at > max(interval, cost)
        )

    def _check_time(self, next_step_seconds: float) -> TrialStatus | None:
        self.timings.growth = self._iteration / (self._evaluated_iteration or 1)
        needed = next_step_seconds + self.schedule.estimate_closing_seconds(self.timings)
        must_stop = self.schedule.should_stop() or self.clock() + needed >= self._deadline
        # Rank 0 decides for all: ranks that read their own clocks would deadlock.
        return TrialStatus.OUT_OF_TIME if self.context.comm.broadcast(must_stop) else None

    def _evaluate(self, counters: FloatArray) -> TrialPoint:
        start = self.clock()
        point = self.score(self.models, self._monitor.make_point(self._iteration, counters))
        self.curve.add_point(point)
        keep_best = self.checkpoints and self.checkpoints.keep_best
        if not (keep_best and self._selected) or point.loss < self._selected[1].loss:
            self._selected, self._saved = (self.models, point), None
        self.timings.scoring = self.clock() - start
        return point

    def _is_save_due(self) -> bool:
        policy, elapsed = self.checkpoints, self.clock() - self._saved_at
        return policy is not None and not self._saved and policy.is_due(elapsed, self.timings)

    def _save(self) -> Iterator[Checkpoint]:
        if self.checkpoints is None or self._selected is None or self.context.comm.rank > 0:
            return
        start, policy, (models, point) = self.clock(), self.checkpoints, self._selected
        if self._saved is None:
            paths = [policy.get_path(point.iteration, fold) for fold in range(len(models))]
            header = policy.learner_name, self.learner.model_dump(mode="json"), policy.encoder_json
            for model, path in zip(models, paths, strict=True):
                with write_atomically(path) as temporary_path:  # It may be killed at any time.
                    ModelFile(*header, model.to_artifacts()).write(temporary_path)
            iterations, seconds = [model.iteration for model in models], self.clock() - start
            self._saved = Checkpoint(
                point=point, paths=paths, iterations=iterations, seconds=seconds
            )
        yield self._saved  # What the caller does with it counts as saving.
        self._saved_at = self.clock()
        self.timings.saving = self._saved_at - start
