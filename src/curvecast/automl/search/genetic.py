"""SEE-Classify's genetic search: one genome encodes the learner and every hyper-parameter."""

import asyncio
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, pairwise, zip_longest

import numpy as np
from numpy.random import Generator

from curvecast.automl.search.context import (
    MAX_CONSECUTIVE_DUPLICATES,
    SearchContext,
    iter_portfolio_points,
)
from curvecast.automl.search.types import Configuration, Evaluation, LearnerSpace
from curvecast.core.arrays import FloatArray
from curvecast.learners.space import Point

_POPULATION_SIZE, _N_SURVIVORS = 100, 10
_RESAMPLING_RATE = 0.2
_MUTATION_RATE, _MUTATION_SCALE = 0.6, 0.2
_IMMIGRATION_RATE = 0.15
_N_DEFAULT_SEEDS = 8

_Genome = FloatArray
"""Positions from 0 to 1: the learner, then each learner's hyper-parameters in turn."""
_Subpopulation = list[tuple[Evaluation, _Genome]]
"""The best individuals of one learner, best first."""


class _GenomeCodec:
    """Converts between genomes and points in `spaces`."""

    def __init__(self, spaces: Sequence[LearnerSpace]) -> None:
        self.spaces = spaces
        boundaries = list(accumulate((len(space.space) for space in spaces), initial=1))
        self.sections = [slice(*pair) for pair in pairwise(boundaries)]
        self.length = boundaries[-1]

    def get_space_index(self, genome: _Genome) -> int:
        return min(int(genome[0] * len(self.spaces)), len(self.spaces) - 1)

    def decode(self, genome: _Genome) -> Configuration:
        index = self.get_space_index(genome)
        space, positions = self.spaces[index], genome[self.sections[index]].tolist()
        return space.make_configuration(dict(zip(space.space, positions, strict=True)))

    def encode(self, index: int, point: Point) -> _Genome:
        """Return the genome of `point` in `spaces[index]`. Other learners get their defaults."""
        defaults = [space.default_point[name] for space in self.spaces for name in space.space]
        genome = np.array([(index + 0.5) / len(self.spaces), *defaults])
        genome[self.sections[index]] = [point[name] for name in self.spaces[index].space]
        return genome


async def run_genetic_search(context: SearchContext) -> None:
    """Search over all learners in `context.spaces` and their hyper-parameters."""
    evolve = _evolve_generations if context.as_published else _evolve_steady_state
    await evolve(context, _GenomeCodec(context.spaces))


async def _evolve_generations(context: SearchContext, codec: _GenomeCodec) -> None:
    """As published: the best individuals survive and breed, and random ones fill the rest."""
    rng, evaluator = context.rng, context.evaluator
    # Without this limit, at the deadline every genome would have its first fold and none its last.
    semaphore = asyncio.Semaphore(context.concurrency)

    async def evaluate_genome(genome: _Genome) -> Evaluation:
        async with semaphore:
            return await evaluator.evaluate(codec.decode(genome))

    population = list(rng.random((_POPULATION_SIZE, codec.length)))
    while not all(evaluator.is_cached(codec.decode(genome)) for genome in population):
        evaluations = await asyncio.gather(*map(evaluate_genome, population))
        order = sorted(range(_POPULATION_SIZE), key=lambda index: evaluations[index].sort_key)
        population = [population[index] for index in order[:_N_SURVIVORS]]
        for first, second in rng.choice(population, ((_POPULATION_SIZE - _N_SURVIVORS) // 2, 2)):
            child = _apply_crossover(first, second, slice(0, codec.length), rng)
            is_resampled = rng.random(codec.length) < _RESAMPLING_RATE
            population.append(np.where(is_resampled, rng.random(codec.length), child))
        population.extend(rng.random((_POPULATION_SIZE - len(population), codec.length)))


async def _evolve_steady_state(context: SearchContext, codec: _GenomeCodec) -> None:
    """Start from the defaults and the portfolio, and breed one child whenever a worker is idle.

    Each learner has a subpopulation, so an early incumbent cannot displace one that needs tuning.
    """
    seeds = _make_seeds(codec)
    subpopulations: dict[int, _Subpopulation] = {}

    async def add_individual(genome: _Genome, configuration: Configuration) -> None:
        evaluation = await context.evaluator.evaluate(configuration)
        members = subpopulations.setdefault(codec.get_space_index(genome), [])
        members.append((evaluation, genome))
        members[:] = sorted(members, key=lambda member: member[0].sort_key)[:_N_SURVIVORS]

    async def breed_until_exhausted() -> None:
        while seeds:
            await add_individual(*seeds.pop(0))
        n_duplicates = 0
        while n_duplicates < MAX_CONSECUTIVE_DUPLICATES:
            child = _breed_child(codec, subpopulations.values(), context.rng)
            configuration = codec.decode(child)
            n_duplicates = n_duplicates + 1 if context.evaluator.is_cached(configuration) else 0
            if not n_duplicates:
                await add_individual(child, configuration)

    await asyncio.gather(*(breed_until_exhausted() for _ in range(context.concurrency)))


def _make_seeds(codec: _GenomeCodec) -> list[tuple[_Genome, Configuration]]:
    """Interleave the best-ranked learners' defaults with the portfolio's points."""
    defaults = (
        (codec.encode(index, space.default_point), space.default_configuration)
        for index, space in enumerate(codec.spaces[:_N_DEFAULT_SEEDS])
    )
    portfolio = (codec.encode(*entry) for entry in iter_portfolio_points(codec.spaces))
    pairs = zip_longest(defaults, ((genome, codec.decode(genome)) for genome in portfolio))
    return list(filter(None, chain.from_iterable(pairs)))


def _breed_child(codec: _GenomeCodec, groups: Iterable[_Subpopulation], rng: Generator) -> _Genome:
    """Return a mutated crossover of two parents from one of `groups`, or a random genome."""
    ranked = sorted(groups, key=lambda group: group[0][0].sort_key)
    if not ranked or rng.random() < _IMMIGRATION_RATE:
        return rng.random(codec.length)
    # Better learners breed more often, and slower ones less, since they use more of the time.
    odds = np.array([0.6**i / np.sqrt(g[0][0].seconds + 0.02) for i, g in enumerate(ranked)])
    group = ranked[rng.choice(len(ranked), p=odds / odds.sum())]
    first, second = (group[min(rng.geometric(0.5), len(group)) - 1][1] for _ in range(2))
    child = _apply_crossover(first, second, codec.sections[codec.get_space_index(first)], rng)
    is_mutated = rng.random(codec.length - 1) < _MUTATION_RATE
    mutation = is_mutated * rng.normal(0, _MUTATION_SCALE, codec.length - 1)
    child[1:] = np.clip(child[1:] + mutation, 0, 1)
    return child


def _apply_crossover(first: _Genome, second: _Genome, section: slice, rng: Generator) -> _Genome:
    """Return `first` with a random segment inside `section` taken from `second`."""
    start, stop = np.sort(rng.integers(section.start, section.stop + 1, 2))
    return np.concatenate([first[:start], second[start:stop], first[stop:]])
