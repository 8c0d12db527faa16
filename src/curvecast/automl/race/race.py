"""The race: start the most promising trial whenever a core is free, until none is promising."""

import logging
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from curvecast.automl.race.acquisition import (
    AcquisitionPolicy,
    Proposal,
    extend_rounds,
    mutate_params,
)
from curvecast.automl.race.journal import Journal
from curvecast.automl.race.pool import TrialProcessPool
from curvecast.automl.race.records import CandidateForecast, TaskEnd, TrialRecord
from curvecast.automl.race.trials import BlendCandidate, RaceData, RaceTrial, SharedRaceState
from curvecast.core.arrays import FloatArray
from curvecast.core.deadline import Clock
from curvecast.core.errors import InvalidInput
from curvecast.learners.curve import TrialPoint, TrialStatus
from curvecast.learners.registry import estimate_import_seconds, make_learner
from curvecast.metrics.loss_scale import LOSS_FLOOR, to_log_scale_loss
from curvecast.metrics.metric import Metric

_POLL_SECONDS = 0.02
# Below this expected improvement, tuning takes precedence over a forecast candidate.
_MIN_EXPECTED_IMPROVEMENT = 0.002
# The race has converged after this many tuned trials that improve the blend's loss by less.
_PATIENCE_TRIALS, _MIN_BLEND_IMPROVEMENT = 24, 0.002
# The fastest candidate runs first if the first step of the proposed one takes over this fraction
# of the time, and replaces a running trial if there is no model with this fraction left.
_RISKY_FRACTION, _FALLBACK_FRACTION = 0.2, 0.35
# Fitting and assessing a blend takes about this many times a member's calibration, and writing it
# this many times the members' checkpoints, which it reads and writes again.
_BLENDING_RATIO, _WRITING_RATIO, _MAX_FINISHING_FRACTION = 3, 1.5, 0.25
# On a busy machine, an import may take this many times as long as expected.
_IMPORT_SAFETY_FACTOR = 3
# Evaluations before this fraction of the expected iterations would only cost time.
_FIRST_EVALUATION_FRACTION = 1 / 12
# Finer steps cost a little, but end closer to the deadline.
_STEPS_PER_DOUBLING, _FINE_STEPS_PER_DOUBLING = 2, 8

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RaceConfig:
    candidates: Sequence[CandidateForecast]
    covariance: FloatArray
    """Of the errors in the forecast losses, over all operating points of all `candidates`."""
    metrics: Sequence[Metric]
    """Those that each curve records, in addition to the guiding one."""
    seed: int
    directory: Path
    deadline: float
    """A reading of the race's clock."""
    max_trials: int | None = None
    """If set, no decision depends on the clock or the cores, and `deadline` only interrupts."""
    is_resumable: bool = False


class Race:
    def __init__(
        self, config: RaceConfig, data: RaceData, pool: TrialProcessPool, clock: Clock = time.time
    ) -> None:
        self.trials: list[TrialRecord] = []
        self.results: dict[int, BlendCandidate] = {}
        """By trial number, for the trials that have a checkpoint."""
        self.has_converged = False
        self._config, self._data, self._pool, self._clock = config, data, pool, clock
        self._is_timed = config.max_trials is None
        self._metric = data.objective.guiding_metric
        self._unit = data.objective.get_unit(self._metric)
        self._policy = AcquisitionPolicy(config.candidates, config.covariance)
        self._journal = Journal(config.directory, config.candidates)
        self._state, self._rng = SharedRaceState(), np.random.default_rng(config.seed)
        self._started_at, self._deadline = clock(), config.deadline
        self._blend_weights: dict[int, float] = {}
        self._blend_loss, self._needs_fallback = math.inf, False
        self._n_observed = self._trials_without_improvement = 0

    def run(self) -> Iterator[TrialRecord | None]:
        """Yield each trial that has changed, and None after each poll."""
        yield from self._resume()
        while self._remaining_seconds > 0:
            while not self._state.is_stopping.value and self._start_next_trial():
                yield self.trials[-1]
            if not len(self._pool):
                break
            if self._fall_back_if_late():
                continue
            for number, message in self._pool.poll(min(self._remaining_seconds, _POLL_SECONDS)):
                yield self._handle_message(self.trials[number], message)
            yield None
        self._pool.kill_all()
        for trial in self._list_running_trials():
            trial.curve.status = TrialStatus.OUT_OF_TIME

    def request_stop(self, grace_seconds: float) -> None:
        """Start no more trials, and give the running ones `grace_seconds` to save a checkpoint."""
        self._state.is_stopping.value = True
        seconds = grace_seconds + self._state.finishing_seconds.value
        self._deadline = min(self._deadline, self._clock() + seconds)

    @property
    def _remaining_seconds(self) -> float:
        return self._deadline - self._state.finishing_seconds.value - self._clock()

    def _get_planning_seconds(self) -> float:
        """Return the time to plan for. Without a clock it is a forecast, and stays constant."""
        if self._config.max_trials is None:
            return self._remaining_seconds
        median = statistics.median(c.seconds[-1] for c in self._config.candidates)
        return self._config.max_trials * max(median, 1)

    def _list_running_trials(self) -> list[TrialRecord]:
        return [trial for trial in self.trials if trial.curve.status is TrialStatus.RUNNING]

    def _resume(self) -> Iterator[TrialRecord]:
        for trial, result in self._journal.replay(self._data.objective):
            self.trials.append(trial)
            if trial.candidate_index is not None:
                self._policy.record_start(trial.candidate_index)
            self._observe(self._handle_message(trial, result))
            yield trial

    def _start_next_trial(self) -> bool:
        candidates, pool = self._config.candidates, self._pool
        seconds = self._get_planning_seconds()
        if pool.free_cores < max(c.threads for c in candidates) or not self._observe_in_order():
            return False
        delays = [self._is_timed * estimate_import_seconds(c.learner) for c in candidates]
        is_allowed = self._mask_allowed_candidates(delays)
        proposal = self._policy.propose(0.8 * seconds, is_allowed, delays)
        is_weak = proposal is None or proposal.expected_improvement < _MIN_EXPECTED_IMPROVEMENT
        if self._is_timed and self._needs_fastest_first(proposal):
            proposal = self._policy.propose_fastest(is_allowed) or proposal
        elif is_weak and self._start_tuned_trial():
            return True
        if proposal is None or proposal.candidate_index is None or self.has_converged:
            return False
        self._policy.record_start(proposal.candidate_index)
        candidate = candidates[proposal.candidate_index]
        try:
            params = extend_rounds(candidate.learner, candidate.params)
        except InvalidInput as error:  # No library, or a stored parameter that is out of range.
            logger.warning("%s It is excluded.", error)
            return self._start_next_trial()
        affordable = int(candidate.iterations[-1] * seconds / max(candidate.seconds[-1], 1e-3))
        max_iteration = None if self._is_timed else max(affordable, proposal.iteration)
        self._start_trial(candidate.model_copy(update={"params": params}), proposal, max_iteration)
        return True

    def _mask_allowed_candidates(self, delays: list[float]) -> list[bool]:
        """Mask the candidates that fit in memory, and whose import of `delays` seconds is safe.

        An import blocks the race and cannot be killed, so a model should exist before one starts.
        """
        pool = self._pool
        memory_mb = pool.measure_free_memory_mb() if self._is_timed else pool.memory_mb
        fits = np.array([candidate.memory_mb <= memory_mb for candidate in self._config.candidates])
        max_delay = self._remaining_seconds / _IMPORT_SAFETY_FACTOR if self.results else 0
        is_safe = fits & (np.array(delays) <= max_delay)
        return (is_safe if is_safe.any() else fits).tolist()

    def _observe_in_order(self) -> bool:
        """Return whether the next trial may be chosen now.

        Without a clock, trial k is chosen from exactly the results of the trials up to k - lag,
        so the order in which trials end has no effect. At most `lag` trials run at once.
        """
        if (max_trials := self._config.max_trials) is None:
            return True
        while self._n_observed <= len(self.trials) - max(max_trials // 4, 2):
            if self.trials[self._n_observed].curve.status is TrialStatus.RUNNING:
                return False
            self._observe(self.trials[self._n_observed])
        return len(self.trials) < max_trials

    def _fall_back_if_late(self) -> bool:
        """With no model this late the forecasts were wrong: free a core for the fastest one."""
        is_late = self._remaining_seconds < _FALLBACK_FRACTION * (self._deadline - self._started_at)
        is_handled = self.results or self._needs_fallback or self._state.is_stopping.value
        if not (self._is_timed and is_late) or is_handled:
            return False
        newest = self._list_running_trials()[-1]
        self._pool.kill(newest.number)
        newest.curve.status, self._needs_fallback = TrialStatus.OUT_OF_TIME, True
        return True

    def _needs_fastest_first(self, proposal: Proposal | None) -> bool:
        if self.results or len(self._pool) or self._needs_fallback:
            return self._needs_fallback and not self.results
        if proposal is None or proposal.candidate_index is None:
            return True
        first_step_seconds = self._config.candidates[proposal.candidate_index].seconds[0]
        return first_step_seconds > _RISKY_FRACTION * self._remaining_seconds

    def _start_tuned_trial(self) -> bool:
        """Start a variation of a blend member, drawn by its weight."""
        self.has_converged = self._trials_without_improvement >= _PATIENCE_TRIALS
        max_seconds = self._remaining_seconds / 2 if self._is_timed else math.inf
        points = {number: self.results[number].checkpoint.point for number in self._blend_weights}
        numbers = [number for number, point in points.items() if point.seconds < max_seconds]
        if self.has_converged or not numbers:
            return False
        weights = np.array([self._blend_weights[number] for number in numbers])
        parent = self.trials[self._rng.choice(numbers, p=weights / weights.sum())]
        params = mutate_params(parent.learner, parent.params, self._rng, self._data.rows.task)
        if any(trial.learner == parent.learner and trial.params == params for trial in self.trials):
            self._trials_without_improvement += 1
            return self._start_tuned_trial()
        proposal = Proposal(
            None, points[parent.number].iteration, 2 * points[parent.number].seconds
        )
        self._start_trial(
            parent.model_copy(update={"params": params}), proposal, parent.max_iteration
        )
        return True

    def _start_trial(
        self, source: CandidateForecast | TrialRecord, proposal: Proposal, max_iteration: int | None
    ) -> None:
        config, number = self._config, len(self.trials)
        record = TrialRecord(
            **source.model_dump(include={"learner", "params", "threads"}),
            number=number,
            seed=config.seed + (100 * number if proposal.candidate_index is None else 0),
            candidate_index=proposal.candidate_index,
            started_at=round(self._clock() - self._started_at, 3),
            max_iteration=max_iteration,
        )
        has_model = math.isfinite(self._state.best_loss.value)
        skips_early_points = has_model and len(config.metrics) < len(self._data.objective.metrics)
        may_time_out = self._is_timed and 4 * proposal.seconds > self._remaining_seconds
        task = RaceTrial(
            record,
            self._data,
            self._state,
            metrics=list(dict.fromkeys([self._metric, *config.metrics])),
            directory=config.directory,
            first_evaluation=int(
                skips_early_points * _FIRST_EVALUATION_FRACTION * proposal.iteration
            ),
            steps_per_doubling=_FINE_STEPS_PER_DOUBLING if may_time_out else _STEPS_PER_DOUBLING,
            deadline=self._deadline,
            budget_seconds=self._deadline - self._started_at if self._is_timed else None,
        )
        self.trials.append(record)
        self._pool.start(number, task, record.threads)

    def _handle_message(self, trial: TrialRecord, message: object) -> TrialRecord:
        if isinstance(message, TrialPoint):
            trial.curve.add_point(message)
        elif isinstance(message, BlendCandidate):
            previous, checkpoint = self.results.get(trial.number), message.checkpoint
            for path in set(previous.checkpoint.paths if previous else ()) - set(checkpoint.paths):
                path.unlink()
            self.results[trial.number] = message
            param = make_learner(trial.learner, trial.params).iteration_param
            trial.best_params = {param: checkpoint.point.iteration} if param else {}
            if self._is_timed:
                self._share_loss(checkpoint.point.loss)
                self._reserve_finishing_time(trial.number)
        elif isinstance(message, TaskEnd):
            trial.curve.status, trial.curve.error = message.status, message.error
            if self._is_timed:
                self._observe(trial)
            if self._is_timed and self._config.is_resumable:
                self._journal.append(trial, self.results.get(trial.number))
        return trial

    def _reserve_finishing_time(self, latest: int) -> None:
        """Scale what the likely members took to calibrate and to save, on this machine and now."""
        members = [self.results[number] for number in {*self._blend_weights, latest}]
        seconds = _BLENDING_RATIO * statistics.median(m.calibration_seconds for m in members)
        seconds += _WRITING_RATIO * sum(member.checkpoint.seconds for member in members)
        max_seconds = _MAX_FINISHING_FRACTION * (self._config.deadline - self._started_at)
        self._state.finishing_seconds.value = min(seconds, max_seconds)

    def _share_loss(self, loss: float) -> None:
        self._state.best_loss.value = min(self._state.best_loss.value, loss)

    def _observe(self, trial: TrialRecord) -> None:
        """Let a trial that has ended influence the choice of later ones."""
        self._n_observed += 1
        self._trials_without_improvement += trial.candidate_index is None
        if trial.number not in self.results:
            return
        self._share_loss(self.results[trial.number].checkpoint.point.loss)
        scores = [point.scores["validation"][self._metric] for point in trial.curve.points]
        losses = to_log_scale_loss(self._metric, np.array(scores, float), self._unit)
        if trial.candidate_index is not None and not np.isnan(losses).all():
            best = trial.curve.points[int(np.nanargmin(losses))]
            seconds = best.seconds if self._is_timed else None
            self._policy.record_result(
                trial.candidate_index, best.iteration, np.nanmin(losses), seconds
            )
        # A model that once got no weight seldom gets any later, and would only cost time here.
        numbers = list(dict.fromkeys([*self._blend_weights, trial.number]))
        terms = np.array([self.results[n].predictions.terms for n in numbers])
        weights = self._data.objective.fit_blend_weights(terms)
        self._blend_weights = {n: w for n, w in zip(numbers, weights.tolist(), strict=True) if w}
        loss = math.log(self._data.objective.compute_loss(weights @ terms) + LOSS_FLOOR)
        if loss < self._blend_loss - _MIN_BLEND_IMPROVEMENT:
            self._blend_loss, self._trials_without_improvement = loss, 0
