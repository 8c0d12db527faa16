"""Parallel scatter search: wrapper feature selection, seeded by filter rankings.

A filter reads the labels. Among thousands of columns it finds some that fit any labels, so its
selection scores far too well on the same rows. Each fold therefore gets a separate selection, made
without that fold's holdout rows.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from curvecast.automl.search.context import SearchContext
from curvecast.automl.search.filters import FILTERS
from curvecast.automl.search.types import Configuration, Evaluation
from curvecast.core.arrays import BoolArray, FloatArray, IntArray
from curvecast.tabular.dataset import Dataset

_POPULATION_SIZE = 16
_N_BEST, _N_DIVERSE = 4, 2
_N_MOVES = 6
_N_SUBSET_SIZES = 12
_MAX_FILTER_ROWS = 20_000


@dataclass(frozen=True)
class _Solution:
    mask: BoolArray
    """(n_columns,): the selected columns."""
    evaluation: Evaluation


@dataclass(frozen=True)
class _SubsetOptimizer:
    """Evaluates column masks with the learner `wrapper`, and improves them by local search."""

    context: SearchContext
    wrapper: Configuration
    relevance: FloatArray | None = None
    """(n_columns,), from 0 to 1: the reciprocal of each column's best rank by any filter."""

    async def evaluate_masks(self, masks: Sequence[BoolArray]) -> list[_Solution]:
        masks = [mask for mask in masks if mask.any()]
        batch = [replace(self.wrapper, columns=_get_indices(mask)) for mask in masks]
        evaluations = await self.context.evaluator.evaluate_all(batch)
        return list(map(_Solution, masks, evaluations, strict=True))

    async def improve_solutions(self, solutions: Sequence[_Solution]) -> list[_Solution]:
        async def find_best_neighbor(solution: _Solution) -> _Solution:
            neighbors = await self.evaluate_masks(self._sample_neighbors(solution.mask))
            return min([solution, *neighbors], key=lambda option: option.evaluation.sort_key)

        return await asyncio.gather(*map(find_best_neighbor, solutions))

    def _sample_neighbors(self, mask: BoolArray) -> list[BoolArray]:
        rng, indices = self.context.rng, np.arange(len(mask))
        if self.relevance is None:
            # As published: flip one run after another, each of up to a fifth of the columns.
            ends = np.cumsum(rng.integers(1, max(len(mask) // 5, 1) + 1, len(mask)))
            runs = np.searchsorted(ends, indices, "right")
            return [mask ^ (runs == run) for run in np.unique(runs)]
        # A run of arbitrary columns is mostly noise. Remove weak columns or add relevant ones.
        neighbors = []
        for is_addition in np.resize([False, True], _N_MOVES):
            weights = self.relevance if is_addition else 1.05 - self.relevance
            odds = np.where(mask != is_addition, weights, 0)
            if n_flips := min(rng.integers(1, mask.sum() // 5 + 2), np.count_nonzero(odds)):
                flipped = rng.choice(indices, n_flips, replace=False, p=odds / odds.sum())
                neighbors.append(mask ^ np.isin(indices, flipped))
        return neighbors


async def run_scatter_search(context: SearchContext) -> None:
    """Select a subset of the columns, with one of `context.spaces` as the wrapper learner."""
    if context.as_published:
        half = context.rng.random((_POPULATION_SIZE // 2, context.data.n_columns)) < 0.5
        optimizer = _SubsetOptimizer(context, context.spaces[0].default_configuration)
        masks = [*half, *~half]
    else:
        optimizer, masks = await _initialize_from_filters(context)
    reference = _select_reference_set(await optimizer.evaluate_masks(masks))
    reference = _select_reference_set(await optimizer.improve_solutions(reference))
    best_loss = None
    while best_loss is None or reference[0].evaluation.loss < best_loss:
        best_loss = reference[0].evaluation.loss
        masks = _recombine_solutions(reference, context.rng)
        children = await optimizer.evaluate_masks(masks)
        selected = children if context.as_published else _select_reference_set(reference + children)
        reference = _select_reference_set(reference + await optimizer.improve_solutions(selected))


def _select_reference_set(solutions: Sequence[_Solution]) -> list[_Solution]:
    """Return the best `solutions` in order, then the most distant ones of the better half."""
    unique = {solution.mask.tobytes(): solution for solution in solutions}
    ranked = sorted(unique.values(), key=lambda solution: solution.evaluation.sort_key)
    selected, rest = ranked[:_N_BEST], ranked[_N_BEST : _N_BEST + max(len(ranked) // 2, _N_DIVERSE)]
    for _ in range(min(_N_DIVERSE, len(rest))):
        distances = [min(np.count_nonzero(a.mask ^ b.mask) for b in selected) for a in rest]
        selected.append(rest.pop(int(np.argmax(distances))))
    return selected


def _recombine_solutions(parents: Sequence[_Solution], rng: np.random.Generator) -> list[BoolArray]:
    """Return both children of a one-point crossover of each pair of `parents`."""
    children = []
    for first, second in combinations([parent.mask for parent in parents], 2):
        is_prefix = np.arange(len(first)) < rng.integers(len(first) + 1)
        children += [np.where(is_prefix, first, second), np.where(is_prefix, second, first)]
    return children


async def _initialize_from_filters(
    context: SearchContext,
) -> tuple[_SubsetOptimizer, list[BoolArray]]:
    """Evaluate each filter's top columns with each wrapper. Return the best wrapper's subsets."""
    wrappers = [space.default_configuration for space in context.spaces]
    n_columns = context.data.n_columns
    sizes = np.geomspace(min(2, n_columns), n_columns, _N_SUBSET_SIZES).round().astype(int)
    sizes = np.union1d(sizes, np.arange(1, min(6, n_columns)))
    rankings, masks, batches = [], [], []
    for score_features in FILTERS:  # The workers fit one filter's subsets while the next one runs.
        ranks, *fold_ranks = await asyncio.to_thread(_rank_columns, context, score_features)
        rankings.append(ranks)
        for size in sizes:
            masks.append(ranks < size)
            columns = _get_indices(masks[-1])
            fold_columns = tuple(_get_indices(fold < size) for fold in fold_ranks)
            batch = [replace(w, columns=columns, fold_columns=fold_columns) for w in wrappers]
            batches.append(context.evaluator.evaluate_all(batch))
    by_wrapper = list(zip(*await asyncio.gather(*batches), strict=True))
    best = min(range(len(wrappers)), key=lambda i: min(e.sort_key for e in by_wrapper[i]))
    bias = await _estimate_selection_bias(context, wrappers[best], by_wrapper[best])
    wrapper = replace(wrappers[best], bias_correction=bias)
    return _SubsetOptimizer(context, wrapper, 1 / (1 + np.min(rankings, axis=0))), masks


def _rank_columns(
    context: SearchContext, score_features: Callable[[Dataset], FloatArray]
) -> list[IntArray]:
    """Return the columns' ranks by a filter: on all rows, then without each fold's holdout."""
    data, rankings = context.data, []
    no_holdout = np.zeros(data.train.n_rows, bool)
    for is_holdout in (no_holdout, *data.holdout_masks[: context.evaluator.n_folds]):
        scores = np.full(data.n_columns, -np.inf)
        rows = data.train.take(np.flatnonzero(~is_holdout)[:_MAX_FILTER_ROWS])
        np.maximum.at(scores, data.column_of_feature, score_features(rows))
        rankings.append(np.argsort(np.argsort(-scores, kind="stable")))
    return rankings


async def _estimate_selection_bias(
    context: SearchContext, wrapper: Configuration, unbiased: Sequence[Evaluation]
) -> float:
    """Return the mean decrease from the `unbiased` losses when the filter sees the scored rows."""
    unbiased_losses = [loss for evaluation in unbiased for loss in evaluation.fold_losses]
    fits = [
        context.evaluator.fit_fold(replace(wrapper, columns=evaluation.configuration.columns), fold)
        for evaluation in unbiased
        for fold in range(len(evaluation.fold_losses))
    ]
    biased_losses = [result.min_loss for result in await asyncio.gather(*fits)]
    decreases = np.ma.masked_invalid(unbiased_losses) - np.ma.masked_invalid(biased_losses)
    return max(float(np.ma.filled(decreases.mean(), 0)), 0) if fits else 0


def _get_indices(mask: BoolArray) -> tuple[int, ...]:
    return tuple(np.flatnonzero(mask).tolist())
