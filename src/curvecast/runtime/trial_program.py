"""How the ranks run one trial together, and score it on the staged rows."""

import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from curvecast.automl.intervals import FIT_SECONDS, fit_intervals
from curvecast.core.arrays import FloatArray
from curvecast.core.files import write_atomically
from curvecast.learners.curve import Scores, TrialPoint
from curvecast.learners.monitor import ResourceMonitor
from curvecast.learners.protocol import Context
from curvecast.learners.registry import make_learner
from curvecast.learners.trial import CheckpointPolicy, Schedule, Trial
from curvecast.metrics.assessment import IntervalCoverage, assess_predictions
from curvecast.metrics.metric import Metric, convert_score_to_loss, get_default_metric
from curvecast.metrics.objectives import make_objective
from curvecast.models.importance import iter_permutation_importances
from curvecast.models.intervals import SPREAD_LEARNER
from curvecast.models.model_file import ModelFile
from curvecast.models.protocol import Model
from curvecast.runtime.messages import (
    EventSink,
    TrialEnded,
    TrialPaused,
    TrialProgress,
    TrialRequest,
    TrialStarted,
)
from curvecast.runtime.staging_directory import StagingDirectory
from curvecast.tabular.dataset import Dataset

_FLOATS_PER_PAGE = 1024
_ASSESSMENT_SECONDS_PER_CELL, _IMPORTANCE_SECONDS = 2e-6, 1.0
_MAX_SAVED_ROWS, _MAX_SAVED_CELLS = 2_000, 6_000


@dataclass
class TrialProgram:
    request: TrialRequest
    stage: StagingDirectory
    context: Context
    emit: EventSink

    def __post_init__(self) -> None:
        self._best_loss = math.inf
        self._predictions: dict[str, FloatArray] = {}
        """Of the latest evaluation, by subset."""

    def run(self) -> None:
        request, stage, comm = self.request, self.stage, self.context.comm
        learner = make_learner(request.learner, request.params)
        train, validation = self._load_shard("train"), self._load_shard("validation")
        resumed = ModelFile.read(request.resume_from).load_model() if request.resume_from else None
        policy, fits_intervals = None, request.assess and train.values is not None
        if fits_intervals:
            make_learner(SPREAD_LEARNER)  # Imported now, so that the time limit accounts for it.
        if directory := request.checkpoint_directory:
            policy = CheckpointPolicy(directory, request.learner, stage.encoder_json)
        monitor = ResourceMonitor(comm, stage.encoding_seconds, train.features.nbytes)
        self.emit(TrialStarted(pid=os.getpid()))
        schedule = Schedule(
            time_limit=request.get_remaining_seconds() - 2 * FIT_SECONDS * fits_intervals,
            last_iteration=request.last_iteration or math.inf,
            evaluation_ratio=request.evaluation_ratio,
            evaluation_seconds=request.evaluation_seconds,
            estimate_closing_seconds=lambda last: last.growth * (last.scoring + last.saving),
        )
        trial = Trial(
            learner,
            [(train, validation)],
            self.context,
            schedule,
            self._score,
            checkpoints=policy,
            resume_from=resumed,
            monitor=monitor,
            clock=time.process_time if request.by_cpu_time else time.monotonic,
        )
        for value in trial.run():
            self.emit(TrialProgress(value=value))
        if request.assess and request.metric and trial.models and comm.rank == 0:
            self.emit(self._assess(trial, request.metric))
        else:
            self.emit(TrialEnded(status=trial.curve.status))

    def _load_shard(self, subset: str) -> Dataset:
        rows = self.stage.load_rows(subset).shard(self.context.comm.rank, self.context.comm.size)
        rows.features.ravel()[::_FLOATS_PER_PAGE].sum()  # Page it in before the clock starts.
        return rows

    def _load_scored_rows(self, subset: str) -> Dataset:
        return self.stage.load_rows(subset).take(slice(self.request.max_scored_rows))

    def _score(self, models: Sequence[Model], point: TrialPoint) -> TrialPoint:
        self.emit(TrialPaused(point=point))
        [model], comm, metric = models, self.context.comm, self.request.metric
        scores, seconds_per_row = {}, None
        for subset in self.request.scored_subsets:
            rows, start = self._load_scored_rows(subset), time.perf_counter()
            shard = rows.shard(comm.rank, comm.size)
            by_rank = comm.gather(model.predict(shard.features, self.context.threads))
            self._predictions[subset] = outputs = np.concatenate(by_rank)
            seconds_per_row = (time.perf_counter() - start) / rows.n_rows
            objective = make_objective(rows)
            scores[subset] = (
                {metric: objective.compute_score(metric, outputs)}
                if metric
                else objective.compute_scores(outputs)
            )
        if self.request.predictions_path and comm.rank == 0:
            self._save_if_best(self.request.predictions_path, point.iteration, scores["validation"])
        return point.model_copy(
            update={"scores": scores, "predict_seconds_per_row": seconds_per_row}
        )

    def _save_if_best(self, path: Path, iteration: int, scores: Scores) -> None:
        n_outputs = self._predictions["validation"].shape[1]
        score = scores[metric := get_default_metric(n_outputs)]
        loss = math.inf if score is None else convert_score_to_loss(metric, score)
        if loss <= self._best_loss:
            n_rows = min(_MAX_SAVED_ROWS, _MAX_SAVED_CELLS // max(n_outputs - 1, 1))
            validation, test = (self._predictions[name][:n_rows] for name in ("validation", "test"))
            # Atomically, since the rank may be killed at any time.
            with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
                np.savez(file, iteration=iteration, validation=validation, test=test)
            self._best_loss = loss

    def _save_intervals(self, rows: Dataset, outputs: FloatArray) -> list[IntervalCoverage]:
        has_time = self.request.get_remaining_seconds() > FIT_SECONDS
        intervals, coverages = fit_intervals(rows, outputs, is_adaptive=has_time)
        self.stage.save_intervals(intervals.to_bytes())
        return coverages

    def _assess(self, trial: Trial, metric: Metric) -> TrialEnded:
        start, outputs = time.monotonic(), self._predictions["test"]
        rows, columns = self._load_scored_rows("test"), self.stage.load_array("column_of_feature")
        coverages = [] if rows.values is None else self._save_intervals(rows, outputs)
        if self.request.get_remaining_seconds() < _ASSESSMENT_SECONDS_PER_CELL * outputs.size:
            return TrialEnded(status=trial.curve.status)
        assessment = assess_predictions(make_objective(rows, metric), outputs)
        assessment.intervals = coverages
        batches = iter_permutation_importances(trial.models[0], rows, columns)
        importances: dict[int, float] = {}
        # A batch may predict about as many rows as the last evaluation did.
        batch_seconds = 2 * (trial.timings.scoring + trial.timings.saving) + _IMPORTANCE_SECONDS / 4
        refit_seconds = self.request.reserved_time_ratio * trial.curve.seconds
        reserved_seconds = refit_seconds * (refit_seconds < self.request.get_remaining_seconds())
        while self.request.get_remaining_seconds() > batch_seconds + reserved_seconds:
            if time.monotonic() - start > _IMPORTANCE_SECONDS or not (batch := next(batches, None)):
                break
            importances |= batch
        return TrialEnded(status=trial.curve.status, assessment=assessment, importances=importances)
