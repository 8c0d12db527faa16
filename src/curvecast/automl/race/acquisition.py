"""Which candidate the race runs next: a forecast one, or a variation of an earlier trial."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from curvecast.automl.race.records import CandidateForecast
from curvecast.core.arrays import BoolArray, FloatArray
from curvecast.core.learner_specs import get_learner_spec
from curvecast.learners.registry import make_learner
from curvecast.learners.space import Range, get_tunable_params
from curvecast.selector.posterior import OBSERVATION_VARIANCE, ForecastPosterior
from curvecast.tabular.task import Task

_TRIAL_OVERHEAD_SECONDS = 0.03
_MUTATION_SCALE, _MUTATION_PROBABILITY = 0.22, 0.5
# A boosted model's loss often still falls at its planned last round.
_ROUNDS_FACTOR, _MIN_PLANNED_ROUNDS = 4, 500
_MAX_EXTENDED_ROUNDS = 1_000_000  # Every boosted learner accepts this many.


@dataclass(frozen=True)
class AcquisitionSettings:
    """`bench.replay_race` compares other values on the store's predictions."""

    useful_gap: float = 0.05
    """A model whose log-scale loss is this much above the best still improves a blend."""
    repeat_discount: float = 0.7
    """Each trial of a family multiplies the expected improvement of the next one by this."""
    free_fraction: float = 0.15
    """A trial's time matters little while it is well under this fraction of the remaining time."""
    updates_posterior: bool = True


@dataclass(frozen=True)
class Proposal:
    """A candidate to run, and the operating point for which it was chosen."""

    candidate_index: int | None
    iteration: int
    seconds: float
    expected_improvement: float = 0


class AcquisitionPolicy:
    """Proposes the untried candidate with the highest expected improvement for its time.

    `covariance` is that of the forecast errors, over all operating points of all `candidates`.
    """

    def __init__(
        self,
        candidates: Sequence[CandidateForecast],
        covariance: FloatArray,
        settings: AcquisitionSettings | None = None,
    ) -> None:
        self._settings = settings or AcquisitionSettings()
        self._families = [get_learner_spec(c.learner).family or c.learner for c in candidates]
        self._indices = np.repeat(np.arange(len(candidates)), [len(c.seconds) for c in candidates])
        self._iterations = np.concatenate([c.iterations for c in candidates])
        self._seconds = np.concatenate([c.seconds for c in candidates])
        losses = np.concatenate([c.log_scale_losses for c in candidates])
        self._posterior = ForecastPosterior(losses, covariance)
        self._is_started = np.zeros(len(candidates), bool)
        self._best_loss, self._log_slowdowns = math.inf, [0.0]

    def record_start(self, candidate_index: int) -> None:
        self._is_started[candidate_index] = True

    def record_result(
        self, candidate_index: int, iteration: int, loss: float, seconds: float | None
    ) -> None:
        """Update the forecasts with a log-scale `loss` and, unless it is None, a measured time."""
        self._best_loss = min(self._best_loss, loss)
        if not self._settings.updates_posterior:
            return
        points = np.flatnonzero(self._indices == candidate_index)
        distances = abs(np.log1p(self._iterations[points]) - math.log1p(iteration))
        self._posterior.update(points[np.argmin(distances)], loss)
        if seconds is not None:
            forecast = np.interp(iteration, self._iterations[points], self._seconds[points])
            ratio = (seconds + _TRIAL_OVERHEAD_SECONDS) / (forecast + _TRIAL_OVERHEAD_SECONDS)
            self._log_slowdowns.append(math.log(ratio))

    def propose(
        self, max_seconds: float, is_allowed: Sequence[bool], delays: Sequence[float] = ()
    ) -> Proposal | None:
        """Choose among the candidates for which `is_allowed`, and that fit in `max_seconds`.

        `delays` has the seconds that each candidate would take before its trial starts.
        """
        slowdown = math.exp(np.median(self._log_slowdowns))
        seconds = self._seconds * slowdown + _TRIAL_OVERHEAD_SECONDS
        seconds += np.array(delays)[self._indices] if delays else 0
        is_feasible = self._mask_untried(is_allowed) & (seconds <= max_seconds)
        if not is_feasible.any():
            return None
        improvements = self._compute_improvements(is_feasible) * self._compute_discounts()
        rates = improvements / (seconds + self._settings.free_fraction * max_seconds)
        point = np.argmax(np.where(is_feasible, rates, -1))
        index, iteration = int(self._indices[point]), int(self._iterations[point])
        return Proposal(index, iteration, seconds[point], improvements[point])

    def propose_fastest(self, is_allowed: Sequence[bool]) -> Proposal | None:
        if not (is_untried := self._mask_untried(is_allowed)).any():
            return None
        point = np.argmin(np.where(is_untried, self._seconds, np.inf))
        return Proposal(
            int(self._indices[point]), int(self._iterations[point]), self._seconds[point]
        )

    def _mask_untried(self, is_allowed: Sequence[bool]) -> BoolArray:
        return (np.array(is_allowed, bool) & ~self._is_started)[self._indices]

    def _compute_improvements(self, is_feasible: BoolArray) -> FloatArray:
        """Return by how much each point is expected to come within `useful_gap` of the best."""
        losses, covariance = self._posterior.mean, self._posterior.covariance
        variance = np.diag(covariance)
        if math.isinf(best_loss := self._best_loss):  # Until a result, use the best forecast.
            best = np.argmin(np.where(is_feasible, losses, np.inf))
            best_loss = losses[best]
            # Shrunk, since a reliable first trial matters more than exploration.
            variance = (variance + variance[best] - 2 * covariance[best]) / 16
        deviation = np.sqrt(np.maximum(variance, 0) + OBSERVATION_VARIANCE)
        z_scores = (best_loss + self._settings.useful_gap - losses) / deviation
        return deviation * np.logaddexp(0, 1.8 * z_scores) / 1.8  # Exact for logistic errors.

    def _compute_discounts(self) -> FloatArray:
        counts = Counter(self._families[index] for index in np.flatnonzero(self._is_started))
        repeats = np.array([counts[family] for family in self._families], float)
        return self._settings.repeat_discount ** repeats[self._indices]


def mutate_params(
    name: str, params: dict[str, Any], rng: np.random.Generator, task: Task = Task.CLASSIFICATION
) -> dict[str, Any]:
    """Perturb about half of the hyper-parameters of the learner `name`, and at least one."""
    learner, mutated = make_learner(name, params), dict(params)
    space = learner.get_space(task)
    for index, param in enumerate(rng.permutation(get_tunable_params(space)).tolist()):
        axis = space[param]
        if isinstance(axis, Range) and (index == 0 or rng.random() < _MUTATION_PROBABILITY):
            position = axis.get_position(getattr(learner, param)) + _MUTATION_SCALE * rng.normal()
            mutated[param] = axis.get_value(
                1 - abs(1 - abs(position) % 2)
            )  # Reflected into [0, 1].
        elif index == 0:
            mutated[param] = axis.get_value(rng.random())
    return mutated


def extend_rounds(name: str, params: dict[str, Any]) -> dict[str, Any]:
    """Raise a boosted learner's rounds, so that early stopping ends it and not `params`."""
    learner = make_learner(name, params)
    if get_learner_spec(name).family != "boosted" or learner.iteration_param is None:
        return params
    planned = max(learner.planned_iterations or 0, _MIN_PLANNED_ROUNDS)
    return params | {learner.iteration_param: min(_ROUNDS_FACTOR * planned, _MAX_EXTENDED_ROUNDS)}
