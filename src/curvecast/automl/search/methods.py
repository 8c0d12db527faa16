"""The search methods by name, and the random baseline."""

import asyncio
from collections.abc import Awaitable, Callable

from curvecast.automl.search.context import MAX_CONSECUTIVE_DUPLICATES, SearchContext
from curvecast.automl.search.factorial import run_factorial_design
from curvecast.automl.search.genetic import run_genetic_search
from curvecast.automl.search.hill_climbing import run_hill_climbing
from curvecast.automl.search.scatter import run_scatter_search


async def run_random_search(context: SearchContext) -> None:
    """Sample learners and points uniformly. This is the baseline for the other methods."""

    async def sample_until_exhausted() -> None:
        n_duplicates = 0
        while n_duplicates < MAX_CONSECUTIVE_DUPLICATES:
            space = context.spaces[int(context.rng.integers(len(context.spaces)))]
            configuration = space.make_configuration(space.sample_point(context.rng))
            n_duplicates = n_duplicates + 1 if context.evaluator.is_cached(configuration) else 0
            await context.evaluator.evaluate(configuration)

    await asyncio.gather(*(sample_until_exhausted() for _ in range(context.concurrency)))


METHODS: dict[str, Callable[[SearchContext], Awaitable[None]]] = {
    "factorial": run_factorial_design,
    "hill": run_hill_climbing,
    "genetic": run_genetic_search,
    "scatter": run_scatter_search,
    "random": run_random_search,
}
"""A method returns when it has converged, or is cancelled at the time limit."""
