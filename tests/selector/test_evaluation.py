"""Cross-validation, promotion and the published methods, on a synthetic meta-dataset."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.ensemble import RandomForestRegressor

from curvecast.metrics.metric import Metric
from curvecast.selector.evaluation.folds import cross_validate
from curvecast.selector.evaluation.policies import PAPER_METHODS
from curvecast.selector.fit import fit_selector
from curvecast.selector.forecast_table import ForecastTable
from curvecast.selector.forest import ProximityForest
from curvecast.selector.meta_dataset import Machine
from curvecast.selector.paper_models import select_reliable_features
from curvecast.selector.promotion import compare_selectors
from curvecast.selector.ranking import ResourceLimits, rank_candidates
from curvecast.selector.selector import ALL_METRICS, Selector
from curvecast.services.evaluation import evaluate_on_aslib
from tests.selector.synthetic import REFERENCE_MACHINE, map_runs


def permute_probes(tables):
    """Give each table the probes of the next one, which makes them uninformative."""
    return [
        replace(table, meta_features=other.meta_features | {"rows": table.meta_features["rows"]})
        for table, other in zip(tables, tables[1:] + tables[:1], strict=True)
    ]


def compute_mean_regrets(tables, unscored_families=()):
    result = cross_validate(tables, 2, unscored_families, lambda _: None)
    regrets = [budgets[-1].regrets for budgets in result.budget_results]
    return {name: np.mean([row[name] for row in regrets]) for name in regrets[0]}, result


def test_selector_beats_best_single_only_with_informative_probes(synthetic_meta_dataset):
    regrets, result = compute_mean_regrets(synthetic_meta_dataset, unscored_families=["0", "1"])
    assert regrets["curvecast"] < 0.2 * regrets["best_single"]
    assert len(result.tables) == len(synthetic_meta_dataset) - 2
    assert np.mean([pair.is_within(1.2) for _, pair in result.observations["time"]]) > 0.9
    regrets, _ = compute_mean_regrets(permute_probes(synthetic_meta_dataset))
    assert regrets["curvecast"] > 0.5 * regrets["best_single"]


def test_regrets_do_not_depend_on_the_timing_machine(synthetic_meta_dataset):
    slow = Machine("slow", 100 * REFERENCE_MACHINE.calibration_ms)

    def move_to_slow_machine(run):
        return replace(run, costs=[replace(c.scale_times(100), machine=slow) for c in run.costs])

    mixed = [
        t if i % 3 else map_runs(t, move_to_slow_machine)
        for i, t in enumerate(synthetic_meta_dataset)
    ]
    (expected, expected_result), (actual, actual_result) = (
        compute_mean_regrets(synthetic_meta_dataset),
        compute_mean_regrets(mixed),
    )
    for policy in ("curvecast", "best_single"):
        assert actual[policy] == pytest.approx(expected[policy], abs=0.005)
    assert actual_result.overruns == expected_result.overruns


def test_only_a_non_inferior_selector_is_promoted(synthetic_meta_dataset, selector):
    worse = fit_selector(permute_probes(synthetic_meta_dataset), metrics=ALL_METRICS[:2])

    def is_promoted(new, active):
        comparisons = compare_selectors(new, active, synthetic_meta_dataset)
        return all(comparison.is_non_inferior for comparison in comparisons.values())

    assert not is_promoted(worse, selector)
    assert is_promoted(selector, worse)
    assert is_promoted(selector, selector)


@pytest.mark.parametrize("method", PAPER_METHODS)
def test_paper_model_round_trips_and_determines_the_ranking(synthetic_meta_dataset, method):
    # The published methods ignore probes, so other meta-features must identify the best learner.
    def add_hints(table):
        linear, boosted = (table.meta_features[f"probe_{n}_error"] for n in ("linear", "boosting"))
        hints = dict.fromkeys([f"hint_{i}" for i in range(200)], float(linear < boosted))
        return replace(table, meta_features=table.meta_features | hints)

    train = [add_hints(table) for table in synthetic_meta_dataset]
    selector = Selector.from_bytes(fit_selector(train, method, ALL_METRICS[:2]).to_bytes())
    table = next(t for t in train if t.meta_features["rows"] < 10_000).meta_features
    for hint, winner in ((1.0, "linear"), (0.0, "booster")):
        hinted = table | {name: hint for name in table if name.startswith("hint")}
        forecast_table = ForecastTable(selector, hinted, Metric.ROC_AUC, REFERENCE_MACHINE)
        assert rank_candidates(forecast_table, ResourceLimits(2, 60))[0].learner == winner


def test_genetic_search_selects_the_informative_feature():
    features = np.random.default_rng(0).normal(size=(80, 12))
    mask = select_reliable_features(features, (features[:, 5] > 0).astype(int), np.arange(80))
    assert mask[5]
    assert mask.sum() < 6


def test_proximity_forest_matches_sklearn():
    rng = np.random.default_rng(0)
    features, test_features = rng.normal(size=(90, 4)), rng.normal(size=(30, 4))
    targets = np.sin(features[:, :1]) + features[:, 1:2]
    targets -= targets.mean(axis=0)
    reference = RandomForestRegressor(20, max_features="sqrt", random_state=0)
    expected = reference.fit(features, (targets - targets.mean(axis=0))[:, 0]).predict(
        test_features
    )
    assert ProximityForest.fit(features, targets, 20).predict(test_features, targets)[
        :, 0
    ] == pytest.approx(expected)


def test_on_aslib_the_model_beats_the_best_single_algorithm(corpus):
    if not (scenario := corpus.with_name("aslib-openml-weka-2017")).is_dir():
        pytest.skip("needs the ASlib scenario beside the corpus")
    [summary] = evaluate_on_aslib(scenario).standings
    assert summary.gap_closed.cases == 105
    assert summary.gap_closed.value > 0
