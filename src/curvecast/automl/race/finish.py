"""From a race's trials to the blend: its spec, its cross-fitted score, and its members' models."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from curvecast.automl.blending import cross_fit, fit_mixture
from curvecast.automl.intervals import FIT_SECONDS
from curvecast.automl.race.pool import TrialProcessPool
from curvecast.automl.race.race import Race
from curvecast.automl.race.records import TaskEnd
from curvecast.automl.race.trials import RaceData, fit_member
from curvecast.core.arrays import Array, IntArray
from curvecast.core.errors import TrainingFailed
from curvecast.learners.curve import Checkpoint, TrialStatus
from curvecast.learners.registry import get_learner_class
from curvecast.metrics.assessment import Assessment, assess_predictions
from curvecast.metrics.metric import Metric
from curvecast.metrics.objectives.classification import TUNED_METRICS
from curvecast.models.blend import (
    Blend,
    BlendMember,
    BlendSpec,
    ValidationSpec,
    join_member_artifacts,
)
from curvecast.models.importance import iter_permutation_importances
from curvecast.models.model_file import ModelFile

_BLENDING_SECONDS_PER_CELL, _BLENDING_SECONDS_PER_VALUE = 3e-7, 1e-6
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class BlendCheckpoint:
    spec: BlendSpec
    paths: list[list[Path]]
    """The model files, by member and then by fold."""

    def read_artifacts(self, max_folds: int | None = None) -> dict[str, bytes]:
        by_member = (paths[:max_folds] for paths in self.paths)
        return join_member_artifacts(
            [[ModelFile.read(p).artifacts for p in ps] for ps in by_member]
        )


def estimate_blending_seconds(data: RaceData) -> float:
    """Return a lower bound. The race adds to it by what its trials measure."""
    if data.rows.values is not None:
        n_steps = 1 if data.metric in (Metric.RMSE, Metric.R2) else 3
        return 0.03 + FIT_SECONDS + _BLENDING_SECONDS_PER_VALUE * len(data.objective) * n_steps
    n_cells = len(data.objective) * data.rows.n_classes
    return 0.03 + _BLENDING_SECONDS_PER_CELL * n_cells * (2 if data.metric in TUNED_METRICS else 1)


def fit_blend(
    race: Race, data: RaceData, validation: ValidationSpec
) -> tuple[BlendCheckpoint, Assessment, Array, list[float]]:
    """Set each trial's weight. Return the blend and its assessment.

    Also return its cross-fitted outputs on the scored rows, and its members' training times.
    """
    results = dict(sorted(race.results.items()))
    mixture = fit_mixture([r.predictions for r in results.values()], data.objective)
    for number, weight in zip(results, mixture.weights.tolist(), strict=True):
        race.trials[number].weight = round(weight, 4)
    trials = sorted((t for t in race.trials if t.weight), key=lambda trial: -trial.weight)
    members = [
        BlendMember(
            **trial.model_dump(include={"learner", "params", "seed", "threads", "weight"}),
            iterations=results[trial.number].checkpoint.iterations,
            power=results[trial.number].predictions.calibration.power,
            offset=results[trial.number].predictions.calibration.offset,
        )
        for trial in trials
    ]
    fields = vars(mixture.calibration) | {"favour": mixture.decision_weights}
    spec = BlendSpec(folding=validation, members=members, **fields)
    outputs, labels = cross_fit([r.without_block for r in results.values()], data.objective)
    checkpoints = [results[trial.number].checkpoint for trial in trials]
    blend = BlendCheckpoint(spec, [checkpoint.paths for checkpoint in checkpoints])
    seconds = [checkpoint.point.seconds for checkpoint in checkpoints]
    return blend, assess_predictions(data.objective, outputs, labels), outputs, seconds


@dataclass(frozen=True)
class BlendFinisher:
    """Does the work on a chosen blend that needs child processes. Deadlines are of `time.time`."""

    data: RaceData
    pool: TrialProcessPool
    directory: Path
    should_stop: Callable[[], bool] = lambda: False
    """A stop ends refitting and the importances, as their deadline does."""

    def refit(
        self, blend: BlendCheckpoint, seconds: list[float], deadline: float
    ) -> BlendCheckpoint:
        """After a single holdout, refit on all rows each member whose `seconds` allow it."""
        if len(self.data.holdout_masks) > 1:
            return blend
        slowdown = 1.1 / (1 - blend.spec.folding.held_share)
        members, paths = list(blend.spec.members), list(blend.paths)
        refits = {
            index: member.model_copy(update={"on_all_rows": True})
            for index, member in enumerate(members)
            if slowdown * seconds[index] < deadline - time.time()
        }
        for index, end, new_paths in self._fit_members(refits, deadline):
            if end.status is TrialStatus.COMPLETE:
                members[index], paths[index] = refits[index], new_paths
        return BlendCheckpoint(blend.spec.model_copy(update={"members": members}), paths)

    def rebuild(self, spec: BlendSpec) -> BlendCheckpoint:
        paths: list[list[Path]] = [[] for _ in spec.members]
        for index, end, new_paths in self._fit_members(dict(enumerate(spec.members)), math.inf):
            if end.status is not TrialStatus.COMPLETE:
                raise TrainingFailed(f"{spec.members[index].learner} failed. {end.error}")
            paths[index] = new_paths
        return BlendCheckpoint(spec, paths)

    def predict_holdouts(self, blend: BlendCheckpoint) -> Array:
        """Return the outputs of `blend` on the scored rows, each by the fold that held it out."""
        if any(member.on_all_rows for member in blend.spec.members):
            members = [m.model_copy(update={"on_all_rows": False}) for m in blend.spec.members]
            blend = self.rebuild(blend.spec.model_copy(update={"members": members}))
        self.pool.start(0, partial(_iter_holdout_outputs, blend, self.data), cores=1)
        outputs = []
        while len(self.pool):
            for _, message in self.pool.poll(_POLL_SECONDS):
                if not isinstance(message, TaskEnd):
                    outputs.append(message)
                elif message.error:
                    raise TrainingFailed(f"The blend could not predict. {message.error}")
        return np.vstack(outputs)  # type: ignore[arg-type]

    def compute_importances(
        self, blend: BlendCheckpoint, column_of_feature: IntArray, deadline: float
    ) -> dict[int, float]:
        """Use the first fold's models and holdout rows, for as many columns as there is time."""
        importances: dict[int, float] = {}
        self.pool.start(0, partial(_iter_importances, blend, self.data, column_of_feature), cores=1)
        while len(self.pool) and self._may_continue(deadline):
            for _, message in self.pool.poll(min(deadline - time.time(), _POLL_SECONDS)):
                importances |= message if isinstance(message, dict) else {}
        self.pool.kill_all()
        return importances

    def _may_continue(self, deadline: float) -> bool:
        return time.time() < deadline and not self.should_stop()

    def _fit_members(
        self, members: dict[int, BlendMember], deadline: float
    ) -> Iterator[tuple[int, TaskEnd, list[Path]]]:
        queue, paths = list(members), defaultdict[int, list[Path]](list)
        while (queue or len(self.pool)) and self._may_continue(deadline):
            while queue and members[queue[0]].threads <= self.pool.free_cores:
                member = members[index := queue.pop(0)]
                get_learner_class(member.learner)  # Imported once here, and not in every child.
                task = partial(fit_member, member, self.data, self.directory)
                self.pool.start(index, task, member.threads)
            for index, message in self.pool.poll(min(deadline - time.time(), _POLL_SECONDS)):
                if isinstance(message, Checkpoint):
                    paths[index] += message.paths
                elif isinstance(message, TaskEnd):
                    yield index, message, paths[index]
        self.pool.kill_all()


def _iter_holdout_outputs(blend: BlendCheckpoint, data: RaceData) -> Iterator[object]:
    model = Blend.load(blend.spec, blend.read_artifacts())
    for rows, *models in zip(data.scored_rows, *model.models, strict=False):
        yield replace(model, models=[[fold_model] for fold_model in models]).predict(rows.features)
    yield TaskEnd(TrialStatus.COMPLETE)


def _iter_importances(
    blend: BlendCheckpoint, data: RaceData, column_of_feature: IntArray
) -> Iterator[object]:
    model = Blend.load(blend.spec, blend.read_artifacts(max_folds=1), max_folds=1)
    yield from iter_permutation_importances(model, data.scored_rows[0], column_of_feature)
    yield TaskEnd(TrialStatus.COMPLETE)
