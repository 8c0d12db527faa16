"""The pick of the selector and of each baseline on a held-out table, and its regret."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from curvecast.core.arrays import BoolArray, FloatArray
from curvecast.selector.forecast_table import ForecastTable
from curvecast.selector.meta_dataset import SplitRecord, group_splits
from curvecast.selector.methods import SelectionMethod
from curvecast.selector.paper_models import BUDGETS, fit_paper_model
from curvecast.selector.ranking import ResourceLimits, rank_points
from curvecast.selector.replay import Replay
from curvecast.selector.selector import Selector

SELECTOR_POLICY, BEST_SINGLE, JUST_TRY, ZERO_SHOT = (
    "curvecast",
    "best_single",
    "just_try",
    "flaml_zero_shot",
)
PAPER_LEARNERS = ("tree", "bagged_trees", "boosted_stumps", "sfo_logistic")
DEFAULT_LEARNERS = ("catboost", "lightgbm")
PAPER_METHODS = tuple(method for method in SelectionMethod if method is not SelectionMethod.CURVES)
POLICIES = (
    SELECTOR_POLICY,
    BEST_SINGLE,
    *DEFAULT_LEARNERS,
    ZERO_SHOT,
    JUST_TRY,
    *map(str, PAPER_METHODS),
)
_PILOT_SECONDS = 1.0
# A pick with no model within the time limit gets this multiple of the best loss: a regret of 0.99.
_TIMEOUT_LOSS_FACTOR = 100


@dataclass(frozen=True)
class BudgetResult:
    """The result of every policy on one table, in one budget."""

    regrets: dict[str, float]
    truncated_fraction: float
    """The fraction of splits whose stored run ended before the selector's operating point."""
    is_best_native: dict[str, bool]
    """By policy, whether its pick among the paper's four learners is the best."""


class SelectorEvaluator:
    """Compares `selector` with baselines that are fitted only on the `train` splits."""

    def __init__(self, selector: Selector, train: Sequence[SplitRecord]) -> None:
        self._points = points = selector.operating_points
        train = [selector.hosts.scale_to_reference(split, points) for split in train]
        self._replay = Replay(points, selector.cost)
        self._paper_models = {m: fit_paper_model(m, train, self._replay) for m in PAPER_METHODS}
        defaults = {c.learner: index for index, c in enumerate(points.candidates) if not c.params}
        last_points = {name: points.spans[index].stop - 1 for name, index in defaults.items()}
        self._default_picks = {n: last_points[n] for n in DEFAULT_LEARNERS if n in last_points}
        self._native = [index for name, index in defaults.items() if name in PAPER_LEARNERS]
        self._mean_regrets, self._modal_winners = {}, {}
        for budget in BUDGETS:
            tables = [self._compute_losses(s, *budget).mean(axis=0) for s in group_splits(train)]
            self._mean_regrets[budget] = np.mean([1 - t.min() / t for t in tables], axis=0)
            wins = np.sum([self._find_native_winners(losses) for losses in tables], axis=0)
            self._modal_winners[budget] = int(np.argmax(wins)) if self._native else 0

    def evaluate_budgets(
        self, splits: Sequence[SplitRecord], tables: Sequence[ForecastTable]
    ) -> list[BudgetResult]:
        """Evaluate one table's `splits` in each of `BUDGETS`.

        The times in `splits` must be the reference machine's. `tables` has a forecast per split.
        """
        return [self._evaluate_budget(splits, tables, *budget) for budget in BUDGETS]

    def _evaluate_budget(
        self, splits: Sequence[SplitRecord], tables: Sequence[ForecastTable], cores: int, limit: int
    ) -> BudgetResult:
        losses, limits = self._compute_losses(splits, cores, limit), ResourceLimits(cores, limit)
        mean_regrets, candidate_indices = (
            self._mean_regrets[cores, limit],
            self._points.candidate_index,
        )
        rankings = [rank_points(table, limits)[0] for table in tables]
        picks = {SELECTOR_POLICY: [ranking[0] for ranking in rankings]}
        for name, point in {BEST_SINGLE: mean_regrets.argmin(), **self._default_picks}.items():
            picks[name] = [point] * len(splits)
        picks[JUST_TRY] = [self._pick_by_pilot_runs(split, mean_regrets, cores) for split in splits]
        for method, model in self._paper_models.items():
            picks[method] = []
            for split, table in zip(splits, tables, strict=True):
                penalty = -model.predict_preferences(split.meta_features, cores, limit)
                picks[method].append(rank_points(table, limits, penalty[candidate_indices])[0][0])
        rows, metric = np.arange(len(splits)), splits[0].metric
        achieved = {name: losses[rows, points].mean() for name, points in picks.items()}
        if all(ZERO_SHOT in split.baselines for split in splits):
            compute_score = self._replay.compute_baseline_score
            scores = [compute_score(split, ZERO_SHOT, metric, cores, limit) for split in splits]
            zero_shot_losses = np.exp(splits[0].to_losses(scores))
            achieved[ZERO_SHOT] = np.nan_to_num(zero_shot_losses, nan=losses.max()).mean()
        best_loss = min(losses.mean(axis=0).min(), *achieved.values())
        is_winner, native = self._find_native_winners(losses.mean(axis=0)), self._native
        first = next((native.index(c) for c in candidate_indices[rankings[0]] if c in native), 0)
        native_picks = {
            SELECTOR_POLICY: first,
            "commonest_winner": self._modal_winners[cores, limit],
        }
        return BudgetResult(
            {name: float(1 - best_loss / loss) for name, loss in achieved.items()},
            float(
                np.mean(list(map(self._is_truncated, splits, picks[SELECTOR_POLICY], strict=True)))
            ),
            {name: bool(is_winner[pick]) for name, pick in native_picks.items() if native},
        )

    def _compute_losses(self, splits: Sequence[SplitRecord], cores: int, limit: int) -> FloatArray:
        """Return (n_splits, n_points) losses within the budget, including the loss floor."""
        scores = self._replay.compute_scores(splits, splits[0].metric, cores, limit)
        losses = np.exp(splits[0].to_losses(scores))
        best_loss = np.fmin.reduce(losses, axis=None, initial=1e3)
        return np.nan_to_num(losses, nan=_TIMEOUT_LOSS_FACTOR * best_loss)

    def _pick_by_pilot_runs(self, split: SplitRecord, mean_regrets: FloatArray, cores: int) -> int:
        """Run each candidate for a quarter of `_PILOT_SECONDS` at most, lowest mean regret first.

        The best on the validation rows is picked, and trained further if it was still improving.
        """
        points, remaining_seconds, results = self._points, _PILOT_SECONDS, []
        runs = dict(points.iter_runs(split))
        for index in sorted(runs, key=lambda index: mean_regrets[points.spans[index]].min()):
            if not (run := runs[index]).iterations or not len(run.validation_scores):
                continue
            seconds = self._replay.get_seconds(split, run, index, cores)
            time_limit = min(remaining_seconds, _PILOT_SECONDS / 4)
            remaining_seconds -= min(time_limit, seconds[-1])
            if count := int(np.searchsorted(seconds, time_limit, "right")):
                scores = run.validation_scores[:count]
                losses = np.nan_to_num(split.to_losses(scores), nan=9)
                span, best = points.spans[index], int(losses.argmin())
                point = span.start + np.abs(points.iteration[span] - run.iterations[best]).argmin()
                if best == count - 1:
                    point = max(point, span.start + mean_regrets[span].argmin())
                results.append((losses[best], point))
        return int(min(results)[1] if results else mean_regrets.argmin())

    def _find_native_winners(self, losses: FloatArray) -> BoolArray:
        best_losses = np.array([losses[self._points.spans[index]].min() for index in self._native])
        return best_losses <= best_losses.min(initial=np.inf)

    def _is_truncated(self, split: SplitRecord, point: int) -> bool:
        run = dict(self._points.iter_runs(split)).get(int(self._points.candidate_index[point]))
        last_iteration = max(run.iterations, default=0) if run else 0
        return not (run and run.finished) and last_iteration < self._points.iteration[point]
