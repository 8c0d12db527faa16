"""Cross-validation of configurations on a pool of workers, with caching and pruning."""

import asyncio
import math
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from curvecast.automl.search.types import Configuration, Evaluation, FoldRequest, FoldResult
from curvecast.learners.curve import TrialStatus
from curvecast.metrics.loss_scale import LOSS_FLOOR

# A configuration is pruned once it trails the incumbent, on the same k folds, by this fraction of
# the loss divided by sqrt(k).
_PRUNING_MARGIN = 0.2
# Reserved for the workers to finish their current steps.
_SHUTDOWN_SECONDS, _SHUTDOWN_FRACTION = 0.15, 0.02
# In this last fraction of the time limit, each new incumbent is tested immediately.
_EAGER_TEST_FRACTION = 0.3


class WorkerPool(Protocol):
    size: int

    async def run(self, make_request: Callable[[], FoldRequest]) -> FoldResult:
        """Call `make_request` only once a worker is idle, since its time limit shrinks."""


@dataclass
class Evaluator:
    """Evaluates configurations on `n_folds` folds, and tracks the best one: the incumbent."""

    pool: WorkerPool
    n_folds: int
    time_limit: float
    fit_time_limit: float
    """Seconds for one fit on one fold."""
    pruning: bool
    """Enables both pruning across folds and early stopping within a fit."""

    def __post_init__(self) -> None:
        self.best: Evaluation | None = None
        self.evaluations: list[Evaluation] = []
        self.errors: set[str] = set()
        self._deadline = time.monotonic() + self.time_limit
        self._fold_tasks: dict[Hashable, asyncio.Task[FoldResult]] = {}
        self._evaluation_tasks: dict[Hashable, asyncio.Task[Evaluation]] = {}
        self._test_tasks: list[tuple[Evaluation, asyncio.Task[FoldResult]]] = []

    @property
    def remaining_seconds(self) -> float:
        """The time left to search, after reserving the incumbent's final fit on all folds."""
        final_fit_seconds = 2 * self.best.seconds if self.best else 0
        shutdown_seconds = _SHUTDOWN_SECONDS + _SHUTDOWN_FRACTION * self.time_limit
        return self._deadline - time.monotonic() - final_fit_seconds - shutdown_seconds

    def is_cached(self, configuration: Configuration) -> bool:
        """Return whether the evaluation of `configuration` has started or finished."""
        return configuration.key in self._evaluation_tasks

    async def evaluate(self, configuration: Configuration) -> Evaluation:
        """Cross-validate `configuration`, or return the cached result."""
        if (key := configuration.key) not in self._evaluation_tasks:
            self._evaluation_tasks[key] = asyncio.create_task(self._cross_validate(configuration))
        return await self._evaluation_tasks[key]

    def evaluate_all(self, batch: Iterable[Configuration]) -> asyncio.Future[list[Evaluation]]:
        """Start to evaluate every configuration in `batch`, concurrently."""
        return asyncio.gather(*map(self.evaluate, batch))

    async def fit_fold(self, configuration: Configuration, repeat: int) -> FoldResult:
        """Fit `configuration` on the fold that `repeat` selects, or return the cached result."""

        def make_request() -> FoldRequest:
            time_limit = min(self.fit_time_limit, self.remaining_seconds)
            return FoldRequest(configuration, repeat, time_limit, self.pruning)

        if (key := (configuration.key, repeat)) not in self._fold_tasks:
            self._fold_tasks[key] = asyncio.create_task(self.pool.run(make_request))
        return await self._fold_tasks[key]

    async def finish_search(self) -> tuple[Evaluation | None, float | None]:
        """Cancel pending work. Return the last incumbent tested in time, and its test loss."""
        for task in (*self._evaluation_tasks.values(), *self._fold_tasks.values()):
            task.cancel()
        if self.best is not None:
            timeout = self._deadline - time.monotonic()
            await asyncio.wait([self._start_test(self.best)], timeout=timeout)
        for incumbent, test in reversed(self._test_tasks):
            if test.done():
                return incumbent, next(filter(math.isfinite, test.result().curve.losses), None)
        return self.best, None

    def test_incumbent_if_due(self) -> None:
        """Near the deadline, test the incumbent now: at the end every worker may be blocked."""
        is_due = self._deadline - time.monotonic() < _EAGER_TEST_FRACTION * self.time_limit
        if self.best is not None and is_due:
            self._start_test(self.best)

    def _start_test(self, incumbent: Evaluation) -> asyncio.Task[FoldResult]:
        """Fit on all folds and score the test rows. No decision depends on that score."""
        if not self._test_tasks or self._test_tasks[-1][0] is not incumbent:
            fit = self.pool.run(lambda: FoldRequest(incumbent.configuration, None, math.inf))
            self._test_tasks.append((incumbent, asyncio.create_task(fit)))
        return self._test_tasks[-1][1]

    async def _cross_validate(self, configuration: Configuration) -> Evaluation:
        results: list[FoldResult] = []
        for fold in range(self.n_folds):
            results.append(await self.fit_fold(configuration.select_fold(fold), fold))
            if error := results[-1].curve.error:
                self.errors.add(error)
            evaluation = self._apply_pruning(_aggregate_folds(configuration, results))
            if evaluation.is_pruned:
                break
        if math.isfinite(evaluation.loss):
            self.evaluations.append(evaluation)
            is_better = not self.best or evaluation.sort_key < self.best.sort_key
            if is_better and not evaluation.is_pruned:
                self.best = evaluation
        return evaluation

    def _apply_pruning(self, partial: Evaluation) -> Evaluation:
        """Return `partial`, marked as pruned if it trails the incumbent by over the margin."""
        n_scored = len(partial.fold_losses)
        if not self.pruning or self.best is None or n_scored in (0, self.n_folds):
            return partial
        paired = np.array([partial.fold_losses, self.best.fold_losses[:n_scored]])
        loss, best_loss = paired[:, np.isfinite(paired[1])].sum(axis=1) / n_scored
        scale = max(abs(best_loss), abs(self.best.loss)) + LOSS_FLOOR
        if loss - best_loss <= scale * _PRUNING_MARGIN / math.sqrt(n_scored):
            return partial
        return replace(partial, loss=float(self.best.loss + loss - best_loss), is_pruned=True)


def _aggregate_folds(configuration: Configuration, results: Sequence[FoldResult]) -> Evaluation:
    """Evaluate at the iteration with the lowest mean loss.

    A curve that stopped early keeps its last loss. One that timed out limits the iterations.
    """
    curves = [result.curve for result in results]
    seconds = float(np.mean([curve.seconds for curve in curves]))
    if not all(curve.points for curve in curves):
        return Evaluation(configuration, math.inf, seconds, is_pruned=True)
    timed_out = [curve for curve in curves if curve.status is TrialStatus.OUT_OF_TIME]
    max_iteration = min((curve.iterations[-1] for curve in timed_out), default=math.inf)
    grid = np.unique([i for curve in curves for i in curve.iterations if i <= max_iteration])
    indices = [np.maximum(np.searchsorted(c.iterations, grid, "right") - 1, 0) for c in curves]
    fold_losses = [np.array(c.losses)[i] for c, i in zip(curves, indices, strict=True)]
    losses = configuration.bias_correction + np.array(fold_losses)
    # A fold that lacks a class has no AUC for any configuration, so it is excluded.
    is_defined = np.isfinite(losses).any(axis=1)
    means = losses[is_defined].mean(axis=0) if is_defined.any() else np.full(len(grid), np.inf)
    best = int(np.argmin(means))
    if (param := results[0].iteration_param) and grid[best] > 0:
        params = configuration.params | {param: int(grid[best])}
        configuration = replace(configuration, params=params)
    return Evaluation(configuration, float(means[best]), seconds, tuple(losses[:, best].tolist()))
