"""The 2^k·r factorial design: each hyper-parameter's effect on the score and on the time.

See Franklin (2018), sections 3.1 and 3.5.2.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from curvecast.automl.search.context import SearchContext
from curvecast.automl.search.types import Configuration, LearnerSpace
from curvecast.core.arrays import FloatArray, IntArray
from curvecast.learners.space import get_tunable_params
from curvecast.schemas.reports import Factor, FactorEffect

_N_REPEATS = 3
_LOW_POSITION, _HIGH_POSITION = 0.15, 0.85
_CONFIDENCE = 0.95


async def run_factorial_design(context: SearchContext) -> None:
    """Screen the first learner. `context.factors` is updated after each complete repeat."""
    space = context.spaces[0]
    names = get_tunable_params(space.space)
    main_columns = [1 << factor for factor in range(len(names))]
    runs = _make_runs(space, names, _make_sign_table(2 ** len(names))[:, main_columns])
    # Evaluated first, so that there is a result even if the design times out.
    await context.evaluator.evaluate(space.default_configuration)
    levels = [
        (
            name,
            space.space[name].get_value(_LOW_POSITION),
            space.space[name].get_value(_HIGH_POSITION),
        )
        for name in names
    ]
    responses = []
    for repeat in range(_N_REPEATS):
        responses.append(await _measure_responses(context, runs, repeat))
        losses, seconds = np.stack(responses, axis=2)
        # Repeats are folds, which differ in difficulty. Centering keeps that out of the error.
        score, time = analyze_effects(-(losses - losses.mean(axis=0))), analyze_effects(seconds)
        context.factors = [
            Factor(name, low, high, score.get_influence(index), time.get_influence(index))
            for index, (name, low, high) in enumerate(levels)
        ]
    await context.evaluator.evaluate_all(runs)


async def rank_factors(context: SearchContext, space: LearnerSpace) -> list[str]:
    """Order the hyper-parameters of `space` by their main effects on the loss, on one fold.

    The design is fractional: each factor takes a column of the smallest sufficient sign table.
    """
    names = get_tunable_params(space.space)
    n_runs = 2 ** (len(names) if context.as_published else len(names).bit_length())
    columns = [1 << i if context.as_published else i + 1 for i in range(len(names))]
    signs = _make_sign_table(n_runs)[:, columns]
    losses, _ = await _measure_responses(context, _make_runs(space, names, signs), repeat=0)
    return [names[i] for i in np.argsort(-np.abs(signs.T @ losses), kind="stable")]


@dataclass(frozen=True)
class EffectAnalysis:
    """The effects of a 2^k·r experiment, and its allocation of variation."""

    effects: FloatArray
    """(2^k,). Bit j of the index is set if the effect involves factor j. Index 0 is the mean."""
    variation_fractions: FloatArray
    """(2^k,). The fraction of the total variation that each effect explains."""
    error_fraction: float
    margin: float | None
    """The half-width of each effect's confidence interval, or None with a single repeat."""

    def get_influence(self, factor: int) -> FactorEffect:
        """Summarize the factor with index `factor`. Interactions are split evenly."""
        indices = np.arange(len(self.effects))
        involved = indices[indices >> factor & 1 == 1]
        effect = float(self.effects[1 << factor])
        fraction = float((self.variation_fractions[involved] / np.bitwise_count(involved)).sum())
        is_significant = None if self.margin is None else abs(effect) > self.margin
        return FactorEffect(effect, fraction, is_significant)


def analyze_effects(responses: FloatArray) -> EffectAnalysis:
    """Analyze `responses` of shape (2^k, r), whose rows are in the order of the sign table."""
    from scipy.special import stdtrit  # Slow to import, and only this function needs it.

    n_runs, n_repeats = responses.shape
    means = responses.mean(axis=1)
    effects = _make_sign_table(n_runs).T @ means / n_runs
    squares = responses.size * effects**2
    squares[0] = 0
    error = float(((responses - means[:, None]) ** 2).sum())
    total = squares.sum() + error or 1
    margin = None
    if degrees_of_freedom := n_runs * (n_repeats - 1):
        standard_error = np.sqrt(error / degrees_of_freedom / responses.size)
        margin = float(stdtrit(degrees_of_freedom, (1 + _CONFIDENCE) / 2) * standard_error)
    return EffectAnalysis(effects, squares / total, error / total, margin)


def _make_sign_table(n_runs: int) -> IntArray:
    """Return (n_runs, n_runs). In run i, factor j is at its high level if bit j of i is set."""
    runs = np.arange(n_runs)
    return np.where(np.bitwise_count(~runs[:, None] & runs) % 2, -1, 1)


def _make_runs(space: LearnerSpace, names: Sequence[str], signs: IntArray) -> list[Configuration]:
    positions = np.where(signs > 0, _HIGH_POSITION, _LOW_POSITION).tolist()
    points = (space.default_point | dict(zip(names, row, strict=True)) for row in positions)
    return list(map(space.make_configuration, points))


async def _measure_responses(
    context: SearchContext, runs: Sequence[Configuration], repeat: int
) -> FloatArray:
    """Return (2, n_runs): losses and seconds. A failed run gets the highest finite loss."""
    results = await asyncio.gather(*(context.evaluator.fit_fold(run, repeat) for run in runs))
    losses = np.array([result.min_loss for result in results])
    max_loss = np.max(losses, where=np.isfinite(losses), initial=0)
    return np.array([np.minimum(losses, max_loss), [result.curve.seconds for result in results]])
