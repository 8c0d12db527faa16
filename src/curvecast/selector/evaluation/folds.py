"""Cross-validation over families, which collects the observations for the evaluation report."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

from curvecast.metrics.metric import DEFAULT_METRICS
from curvecast.selector.evaluation import forecasts
from curvecast.selector.evaluation.accuracy import ScoreOutcome, iter_score_outcomes
from curvecast.selector.evaluation.forecasts import ForecastObservation
from curvecast.selector.evaluation.policies import BudgetResult, SelectorEvaluator
from curvecast.selector.fit import fit_selector
from curvecast.selector.forecast_table import ForecastTable
from curvecast.selector.meta_dataset import MEASURED_TRAIN_FRACTION, SplitRecord, group_splits
from curvecast.selector.selector import Selector

SUBSAMPLE_SUFFIX = "@1in10"
"""Ends the name of a table that is a 10% sample of another table's rows."""
GENERATED_FAMILY = "generated"
"""The family of the synthetic tables, which are measured only for their cost."""


@dataclass
class CrossValidationResult:
    """The observations on held-out tables."""

    tables: list[SplitRecord] = field(default_factory=list)
    """The first split of each table on which picks were scored."""
    budget_results: list[list[BudgetResult]] = field(default_factory=list)
    """Indexed by table, then by budget."""
    observations: dict[str, list[tuple[str, ForecastObservation]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    """(family, observation) pairs, by the name of the forecast quantity."""
    overruns: list[tuple[str, bool]] = field(default_factory=list)
    """(family, whether the first pick exceeded the time limit) pairs."""
    outcomes: list[ScoreOutcome] = field(default_factory=list)

    def add_observations(
        self, quantity: str, family: str, observations: Iterable[ForecastObservation]
    ) -> None:
        """Record `observations` of `quantity` on a table of `family`."""
        self.observations[quantity] += [(family, observation) for observation in observations]


def is_set_aside(family: str) -> bool:
    """Return whether `family` is in the fifth that no design decision may be based on."""
    return hashlib.sha256(family.encode()).digest()[0] % 5 == 0


def cross_validate(
    splits: Sequence[SplitRecord],
    n_folds: int,
    unscored_families: Collection[str],
    report_status: Callable[[str], None],
) -> CrossValidationResult:
    """Fit and evaluate a selector on each of `n_folds` folds of the families of `splits`.

    `unscored_families` are used for training, but no pick is scored on them.
    """
    families, result = sorted({split.family for split in splits}), CrossValidationResult()
    splits_by_name = {split.name: split for split in splits}
    for fold in range(n_folds):
        report_status(f"Fold {fold + 1} of {n_folds}")
        holdout = set(families[fold::n_folds])
        train = [split for split in splits if split.family not in holdout]
        selector = fit_selector(train, metrics=DEFAULT_METRICS)
        # Budgets refer to the reference machine, wherever the runs were timed.
        hosts, points, machine = (
            selector.hosts,
            selector.operating_points,
            selector.hosts.reference_machine,
        )
        evaluator = SelectorEvaluator(selector, train)
        for measured in group_splits([s for s in splits if s.family in holdout and s.is_evaluable]):
            first, test = measured[0], [hosts.scale_to_reference(s, points) for s in measured]
            if not any(run.costs for run in first.runs):
                continue
            tables = [
                ForecastTable(
                    selector, s.piloted_features, s.metric, machine, None, MEASURED_TRAIN_FRACTION
                )
                for s in test
            ]
            _add_costs(result, selector, first, splits_by_name.get(first.name + SUBSAMPLE_SUFFIX))
            overruns = forecasts.iter_overruns(test[0], tables[0])
            result.overruns += [(first.family, is_overrun) for is_overrun in overruns]
            if _is_scorable(test, selector, unscored_families):
                result.tables.append(test[0])
                result.budget_results.append(evaluator.evaluate_budgets(test, tables))
                result.outcomes += [o for s in test for o in iter_score_outcomes(selector, s)]
    return result


def _is_scorable(splits: list[SplitRecord], selector: Selector, unscored: Collection[str]) -> bool:
    # If a candidate was never run on a table, the policies that pick it would be penalised.
    points, first = selector.operating_points, splits[0]
    is_complete = all(len(dict(points.iter_runs(s))) == len(points.candidates) for s in splits)
    is_excluded = first.family in (*unscored, GENERATED_FAMILY) or SUBSAMPLE_SUFFIX in first.name
    return is_complete and not is_excluded


def _add_costs(
    result: CrossValidationResult,
    selector: Selector,
    split: SplitRecord,
    sample: SplitRecord | None,
) -> None:
    """Record the cost forecasts for `split`, including those made from its 10% `sample`."""
    for quantity, exact in (("time", True), ("cpu_time", False)):
        times = forecasts.observe_times(selector, split, exact, split.meta_features)
        result.add_observations(quantity, split.family, times)
        if sample is not None:
            times = forecasts.observe_times(selector, split, exact, sample.meta_features)
            result.add_observations("time_from_a_tenth", split.family, times)
    result.add_observations("memory", split.family, forecasts.observe_memory(selector, split))
