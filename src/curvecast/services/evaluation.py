"""Evaluate the selector, with 95% intervals from a bootstrap over table families."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from curvecast.core.arrays import Array, BoolArray, FloatArray
from curvecast.core.errors import InvalidInput
from curvecast.core.limits import format_cores
from curvecast.learners.candidates import load_candidate_selection_data
from curvecast.metastore.store import Store
from curvecast.metrics.loss_scale import from_log_scale_loss
from curvecast.metrics.metric import Metric
from curvecast.schemas.evaluation import (
    BootstrapEstimate,
    EvaluationReport,
    ForecastAccuracy,
    RegretSummary,
)
from curvecast.selector.evaluation.accuracy import (
    BLEND,
    FIRST_PICK,
    FROM_SAMPLE,
    WITHOUT_PILOTS,
    ScoreOutcome,
)
from curvecast.selector.evaluation.aslib import compute_scenario_regrets
from curvecast.selector.evaluation.folds import CrossValidationResult, cross_validate, is_set_aside
from curvecast.selector.evaluation.policies import BEST_SINGLE, POLICIES, SELECTOR_POLICY
from curvecast.selector.evaluation.projection import project_tables
from curvecast.selector.meta_dataset import SplitRecord
from curvecast.selector.paper_models import BUDGETS
from curvecast.services.meta_dataset import load_meta_dataset
from curvecast.tabular.task import Task

_N_RESAMPLES = 1_000
_ROW_RANGES = {
    "under 500 rows": (0, 500),
    "500 to 5,000": (500, 5_000),
    "over 5,000": (5_000, np.inf),
}
_TABLE_GROUPS: dict[str, Callable[[SplitRecord], bool]] = {
    "all": lambda split: True,
    "under 5,000 rows": lambda split: (split.meta_features["rows"] or 0) < 5_000,
    "5,000 or more": lambda split: (split.meta_features["rows"] or 0) >= 5_000,
    "30,000 or more": lambda split: (split.meta_features["rows"] or 0) >= 30_000,
    "two classes, one under 10%": lambda split: (
        split.metric is Metric.ROC_AUC and (split.meta_features["minority_fraction"] or 0) < 0.1
    ),
    "families set aside": lambda split: is_set_aside(split.family),
}
_ACCURACY_GROUPS = (
    *((FIRST_PICK, group) for group in _TABLE_GROUPS if group != "30,000 or more"),
    *((WITHOUT_PILOTS, group) for group in ("under 5,000 rows", "5,000 or more")),
    (FROM_SAMPLE, "30,000 or more"),
    *((BLEND, group) for group in ("under 5,000 rows", "5,000 or more")),
)
# Below this, memory affects no decision.
_MIN_RELEVANT_MB = 20


def evaluate_on_store(
    store: Store,
    n_folds: int,
    report_status: Callable[[str], None],
    task: Task = Task.CLASSIFICATION,
) -> EvaluationReport:
    """Cross-validate the selector of `task` and its baselines, in `n_folds` folds of families."""
    splits, _ = load_meta_dataset(store, task)
    excluded_families = load_candidate_selection_data()["families"]
    with threadpool_limits(1):  # The matrices are small.
        result = cross_validate(splits, n_folds, excluded_families, report_status)
    if not result.tables:
        raise InvalidInput(
            "No table in the store has a run of every candidate. Measure some first."
        )
    families = np.array([table.family for table in result.tables])
    n_rows = np.array([table.meta_features["rows"] for table in result.tables])
    regrets = {
        policy: np.array(
            [[b.regrets.get(policy, np.nan) for b in row] for row in result.budget_results]
        )
        for policy in POLICIES
    }

    def summarize_subset(name: str, mask: BoolArray, budgets: slice) -> RegretSummary:
        means = {policy: values[mask, budgets].mean(axis=1) for policy, values in regrets.items()}
        return _summarize_regrets(name, means, families[mask])

    summaries = [summarize_subset("all", n_rows > 0, slice(None))]
    for index, (cores, seconds) in enumerate(BUDGETS):
        name = f"{seconds} s, {format_cores(cores)}"
        summaries.append(summarize_subset(name, n_rows > 0, slice(index, index + 1)))
    for name, (low, high) in _ROW_RANGES.items():
        if (mask := (low <= n_rows) & (n_rows < high)).any():
            summaries.append(summarize_subset(name, mask, slice(None)))
    pairs = {
        name: [(round(p.forecast, 4), round(p.measured, 4)) for _, p in result.observations[name]]
        for name in ("time", "memory")
    }
    first_picks = [outcome for outcome in result.outcomes if outcome.kind == FIRST_PICK]
    pairs = {
        "score": _list_score_pairs(first_picks, lambda o: (o.forecast, o.measured)),
        "lightgbm": _list_score_pairs(first_picks, lambda o: (o.quick_forecast, o.quick_measured)),
        **pairs,
    }
    rates, projection = _estimate_rates(result), project_tables(splits)
    return EvaluationReport(
        standings=summaries,
        accuracy=list(_iter_accuracies(result.outcomes)),
        shares=rates,
        pairs=pairs,
        map=projection,
    )


def evaluate_on_aslib(directory: Path) -> EvaluationReport:
    """Evaluate the selection method on the ASlib scenario in `directory`."""
    regrets = compute_scenario_regrets(directory)
    summary = _summarize_regrets(directory.name, regrets, np.arange(len(regrets[SELECTOR_POLICY])))
    return EvaluationReport(standings=[summary])


def _list_score_pairs(
    outcomes: Sequence[ScoreOutcome], get_losses: Callable[[ScoreOutcome], tuple[float, float]]
) -> list[tuple[float, float]]:
    pairs = (
        from_log_scale_loss(o.split.metric, np.array(get_losses(o))).round(4) for o in outcomes
    )
    return [
        (forecast, measured) for forecast, measured in pairs if np.isfinite(forecast + measured)
    ]


def _is_covered(outcome: ScoreOutcome) -> bool:
    return outcome.bounds[0] - 1e-6 <= outcome.measured <= outcome.bounds[1] + 1e-6


def _iter_accuracies(outcomes: Sequence[ScoreOutcome]) -> Iterator[ForecastAccuracy]:
    for kind, group in _ACCURACY_GROUPS:
        selected = [o for o in outcomes if o.kind == kind and _TABLE_GROUPS[group](o.split)]
        if error := _average_tables(selected, lambda o: abs(o.forecast - o.measured)):
            average = partial(_average_tables, selected)
            yield ForecastAccuracy(
                name=f"{kind}, {group}",
                error=error,
                error_over_lightgbm=average(
                    lambda o: (
                        abs(o.forecast - o.measured) - abs(o.quick_forecast - o.quick_measured)
                    )
                ),
                coverage=average(_is_covered),
                width=average(lambda o: o.bounds[1] - o.bounds[0]),
                loss_over_prior=average(lambda o: o.measured - o.prior_pick),
                loss_over_validation=average(lambda o: o.measured - o.validation_pick),
            )


def _average_tables(
    outcomes: Sequence[ScoreOutcome], measure: Callable[[ScoreOutcome], float]
) -> BootstrapEstimate | None:
    """Average `measure` over each table's `outcomes` where it is defined, and then over tables."""
    by_table = defaultdict(list)
    for outcome in outcomes:
        if np.isfinite(outcome.measured + (value := measure(outcome))):
            by_table[outcome.split.family, outcome.split.table].append(value)
    families, means = [family for family, _ in by_table], list(map(np.mean, by_table.values()))
    return _bootstrap_ratio(np.array(families), np.array(means)) if by_table else None


def _summarize_regrets(name: str, regrets: dict[str, FloatArray], families: Array) -> RegretSummary:
    means = {
        policy: _bootstrap_ratio(families[is_defined], values[is_defined])
        for policy, values in regrets.items()
        if (is_defined := ~np.isnan(values)).any()
    }
    baseline = regrets[BEST_SINGLE]
    gap_closed = _bootstrap_ratio(families, baseline - regrets[SELECTOR_POLICY], baseline)
    return RegretSummary(name=name, regrets=means, gap_closed=gap_closed)


def _estimate_rates(result: CrossValidationResult) -> dict[str, BootstrapEstimate]:
    """Return how often each criterion holds. An outcome is a pair of a family and a boolean."""

    def check_within(name: str, factor: float, min_value: float = 0) -> list[tuple[str, float]]:
        pairs = [
            (f, p) for f, p in result.observations[name] if max(p.forecast, p.measured) >= min_value
        ]
        return [(family, pair.is_within(factor)) for family, pair in pairs]

    def check_coverage(name: str) -> list[tuple[str, float]]:
        pairs = [(f, p) for f, p in result.observations[name] if max(p.forecast, p.measured) >= 0]
        return [(family, pair.is_covered) for family, pair in pairs]

    rows = zip(result.tables, result.budget_results, strict=True)
    budgets = [(table.family, budget) for table, row in rows for budget in row]
    outcomes: dict[str, Sequence[tuple[str, float]]] = {
        f"Best of the paper's four: {policy}": [(f, b.is_best_native[policy]) for f, b in budgets]
        for policy in budgets[0][1].is_best_native
    }
    outcomes |= {
        "Time within 2x, timed alone": check_within("time", 2),
        "Time within 2x, by CPU time": check_within("cpu_time", 2),
        "Time within 2x, from a tenth of the rows": check_within("time_from_a_tenth", 2),
        "Memory within 1.5x": check_within("memory", 1.5),
        f"Memory within 1.5x, from {_MIN_RELEVANT_MB} MB": check_within(
            "memory", 1.5, _MIN_RELEVANT_MB
        ),
        "Score inside its 80% interval": [
            (o.split.family, _is_covered(o)) for o in result.outcomes if o.kind == FIRST_PICK
        ],
        "Time inside its 80% interval": check_coverage("time"),
        "First pick overruns the limit": result.overruns,
        "First pick lies beyond the stored curve": [
            (family, budget.truncated_fraction) for family, budget in budgets
        ],
    }
    return {
        name: _bootstrap_ratio(*(np.array(column) for column in zip(*cases, strict=True)))
        for name, cases in outcomes.items()
        if cases
    }


def _bootstrap_ratio(
    families: Array, numerators: FloatArray, denominators: FloatArray | None = None
) -> BootstrapEstimate:
    """Estimate sum(`numerators`) / sum(`denominators`), or the mean, resampling `families`."""
    codes = np.unique(families, return_inverse=True)[1]
    sums = np.array([np.bincount(codes, numerators), np.bincount(codes, denominators)])
    draws = np.random.default_rng(0).integers(sums.shape[1], size=(_N_RESAMPLES, sums.shape[1]))
    totals = np.column_stack([sums.sum(axis=1), sums[:, draws].sum(axis=2)])
    value, *resampled = totals[0] / np.maximum(totals[1], 1e-12)
    low, high = np.quantile(resampled, [0.025, 0.975])
    return BootstrapEstimate(
        value=round(value, 4),
        low=round(low, 4),
        high=round(high, 4),
        standard_error=round(np.std(resampled), 4),
        cases=len(numerators),
    )
