"""The race's early-stopping rule."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from curvecast.learners.curve import TrialStatus

_PATIENCE_FACTOR, _PATIENCE_ITERATIONS = 1.9, 12
# Doubling the iterations must lower the log of the loss by a minimum, plus a cost for its time.
_MIN_GAIN, _GAIN_PER_BUDGET = 0.001, 0.03
# A model whose log of the loss is this much above the best can still improve a blend.
_USEFUL_GAP = 0.15
# Until a trial has used this fraction of the budget, only patience stops it.
_FREE_FRACTION = 0.04


@dataclass(frozen=True)
class BudgetState:
    """The fractions are of the race's time. The defaults are for a race that has no clock."""

    best_loss: float
    """Among all trials."""
    last_iteration: float
    spent_fraction: float = _FREE_FRACTION
    """By this trial."""
    remaining_fraction: float = 1


def check_early_stopping(
    iterations: Sequence[int], losses: Sequence[float], budget: BudgetState
) -> TrialStatus | None:
    """Return CONVERGED if `losses` no longer improve, PRUNED if their extrapolation stays too far
    above `budget.best_loss`, or None to continue training."""
    best_iteration, iteration = iterations[int(np.argmin(losses))], iterations[-1]
    if iteration >= _PATIENCE_FACTOR * best_iteration + _PATIENCE_ITERATIONS:
        return TrialStatus.CONVERGED
    spent, remaining = budget.spent_fraction, budget.remaining_fraction
    if iteration < max(_PATIENCE_ITERATIONS, 2 * iterations[0]) or spent < _FREE_FRACTION:
        return None
    minima = np.log(np.minimum.accumulate(losses))
    gain = np.interp(math.log(iteration / 2), np.log1p(iterations), minima) - minima[-1]
    if gain < _MIN_GAIN + _GAIN_PER_BUDGET * min(spent, remaining):
        return TrialStatus.CONVERGED
    doublings = math.log2(min(budget.last_iteration / iteration, 1 + remaining / spent))
    extrapolated = minima[-1] - gain * min(doublings, 3)
    is_dominated = extrapolated > math.log(budget.best_loss) + _USEFUL_GAP * (1 - spent)
    return TrialStatus.PRUNED if is_dominated else None
