"""Hill climbing with restarts, one hyper-parameter at a time (Franklin 2018, chapter 4)."""

import asyncio
from collections.abc import Sequence

from curvecast.automl.search.context import SearchContext, iter_portfolio_points
from curvecast.automl.search.factorial import rank_factors
from curvecast.automl.search.types import Evaluation
from curvecast.learners.space import Choice, Point

_N_RANDOM_STARTS = 5
_PUBLISHED_STEP_SIZES = (0.16, 0.08, 0.04, 0.02, 0.01)
# Smaller steps than these only fit the noise in the folds.
_STEP_SIZES = (0.32, 0.16, 0.08)
# After this many restarts in a row without a new point, the space is exhausted.
_MAX_DUPLICATE_RESTARTS = 20

_Solution = tuple[Evaluation, Point]


async def run_hill_climbing(context: SearchContext) -> None:
    """Tune the first learner of `context.spaces`."""
    space, evaluator = context.spaces[0], context.evaluator
    # Evaluated first, so that there is a result even if the screening times out.
    await evaluator.evaluate(space.default_configuration)
    names = await rank_factors(context, space)
    initial_points = [space.default_point, *(point for _, point in iter_portfolio_points([space]))]
    starts = [] if context.as_published else await _evaluate_points(context, initial_points)

    async def climb_with_restarts() -> None:
        n_duplicates = 0
        while n_duplicates < _MAX_DUPLICATE_RESTARTS:
            points = [space.sample_point(context.rng) for _ in range(_N_RANDOM_STARTS)]
            is_duplicate = all(map(evaluator.is_cached, map(space.make_configuration, points)))
            n_duplicates = n_duplicates + 1 if is_duplicate else 0
            starts.extend(await _evaluate_points(context, points))
            starts.sort(key=lambda solution: solution[0].sort_key)
            await _climb_to_optimum(context, names, starts.pop(0))

    # Each climber evaluates two neighbors at a time.
    await asyncio.gather(*(climb_with_restarts() for _ in range((context.concurrency + 1) // 2)))


async def _climb_to_optimum(context: SearchContext, names: list[str], current: _Solution) -> None:
    """Move along each axis in `names` in turn, until a whole pass brings no improvement."""
    previous = None
    while current is not previous:
        previous = current
        for name in names:
            for step_size in _PUBLISHED_STEP_SIZES if context.as_published else _STEP_SIZES:
                while neighbor := await _find_better_neighbor(context, current, name, step_size):
                    current = neighbor


async def _find_better_neighbor(
    context: SearchContext, current: _Solution, name: str, step_size: float
) -> _Solution | None:
    evaluation, point = current
    if isinstance(axis := context.spaces[0].space[name], Choice):
        positions = [axis.get_position(option) for option in axis.options]
    else:
        positions = [max(point[name] - step_size, 0), min(point[name] + step_size, 1)]
    neighbors = await _evaluate_points(context, [{**point, name: p} for p in positions])
    best = min(neighbors, key=lambda solution: solution[0].sort_key)
    return best if best[0].sort_key < evaluation.sort_key else None


async def _evaluate_points(context: SearchContext, points: Sequence[Point]) -> list[_Solution]:
    configurations = map(context.spaces[0].make_configuration, points)
    return list(zip(await context.evaluator.evaluate_all(configurations), points, strict=True))
