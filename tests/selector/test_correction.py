"""The corrections and the blend model recover the formulas behind synthetic pilots and races."""

from dataclasses import replace

import numpy as np
import pytest

from curvecast.metrics.metric import Metric
from curvecast.selector.blend_forecasts import BlendForecasts
from curvecast.selector.fit import fit_selector
from curvecast.selector.forecast_table import ForecastTable
from curvecast.selector.meta_dataset import RaceRecord
from curvecast.selector.observations import PILOT_NAMES
from curvecast.selector.planning import Planner
from curvecast.selector.promotion import compare_selectors
from curvecast.selector.ranking import ResourceLimits, rank_candidates
from curvecast.selector.selector import ALL_METRICS, Selector
from tests.selector.synthetic import REFERENCE_MACHINE, map_runs

METRICS = ALL_METRICS[:2]
BLEND_RATIOS = {4: 1.0, 600: 0.8}
"""The blend's loss over the best candidate's, by time limit."""


def make_pilots(rows, linear_loss, boosted_loss):
    pilots = {"pilot_total_rows": 0.8 * rows}
    for name in (*PILOT_NAMES["classification"], "boosting_quarter"):
        loss = linear_loss if name in ("logistic", "lda") else boosted_loss
        values = {"roc_auc": 1 - loss, "log_loss": loss, "scored_rows": 5_000}
        values["rows"] = 0.6 * rows / (4 if name == "boosting_quarter" else 1)
        pilots |= {f"pilot_{name}_{key}": value for key, value in values.items()}
    return pilots


@pytest.fixture(scope="module")
def splits(synthetic_meta_dataset, make_meta_features):
    """Only the pilots tell the tables apart: every probe has the same loss."""

    def add_pilots_and_races(split):
        rows, losses = (
            split.meta_features["rows"],
            [r.scores[Metric.LOG_LOSS][-1] for r in split.runs],
        )
        scores = {
            t: {"log_loss": r * min(losses), "roc_auc": 1 - r * min(losses)}
            for t, r in BLEND_RATIOS.items()
        }
        return replace(
            split,
            meta_features=make_meta_features(rows, 0.1, 0.1),
            pilots=make_pilots(rows, *losses),
            races=[
                RaceRecord(REFERENCE_MACHINE, 2, limit, rows, scores[limit]) for limit in scores
            ],
        )

    return list(map(add_pilots_and_races, synthetic_meta_dataset))


@pytest.fixture(scope="module")
def piloted(splits):
    return Selector.from_bytes(fit_selector(splits, metrics=METRICS).to_bytes())


@pytest.fixture
def make_table(piloted, make_meta_features):
    def make_table(*losses):
        features = make_meta_features(20_000, 0.1, 0.1) | make_pilots(20_000, *losses)
        return ForecastTable(piloted, features, Metric.ROC_AUC, REFERENCE_MACHINE)

    return make_table


@pytest.mark.parametrize(
    ("losses", "winner"), [((0.03, 0.15), "linear"), ((0.15, 0.03), "booster")]
)
def test_pilots_decide_the_winner_and_the_level_where_the_prior_cannot(make_table, losses, winner):
    table = make_table(*losses)
    first = rank_candidates(table, ResourceLimits(1, 1e5))[0]
    assert first.learner == winner
    assert first.score.value == pytest.approx(0.97, abs=0.008)
    assert 1 - np.exp(table.prior.log_scale_losses.min()) < 0.95


@pytest.mark.parametrize("losses", [(1e-9, 30), (30, 1e-9)])
def test_extreme_pilots_give_a_possible_log_loss_for_every_point(
    piloted, make_meta_features, losses
):
    features = make_meta_features(20_000, 0.1, 0.1) | make_pilots(20_000, *losses)
    features = {name: value for name, value in features.items() if not name.endswith("_roc_auc")}
    table = ForecastTable(piloted, features, Metric.LOG_LOSS, REFERENCE_MACHINE)
    assert np.exp(table.quality.log_scale_losses).max() < 37
    assert abs(table.quality.errors).max() <= 3


def test_blend_gains_with_time_as_the_races_did_and_sizes_the_plan(make_table, piloted):
    table = make_table(0.15, 0.06)
    blend = BlendForecasts(table, piloted.blend)
    [long] = blend.estimate_scores(2, [600])
    assert 1 - long.value == pytest.approx(0.8 * 0.06, rel=0.12)
    limits = ResourceLimits(2, 600)
    enough = Planner(table, blend, limits).find_sufficient_budget()
    without_races = Planner(table, BlendForecasts(table, ()), limits).find_sufficient_budget()
    assert enough.cores * enough.seconds > 1.5 * without_races.cores * without_races.seconds


def get_failures(new_splits, active, splits):
    comparisons = compare_selectors(fit_selector(new_splits, metrics=METRICS), active, splits)
    assert len(comparisons) == 3
    return [name for name, comparison in comparisons.items() if not comparison.is_non_inferior]


def test_promotion_rejects_right_picks_with_wrong_scores(splits, piloted):
    rng = np.random.default_rng(0)

    def distort_level(split):
        factor, losses = (
            np.exp(rng.normal(0, 0.5)),
            [r.scores[Metric.LOG_LOSS][-1] for r in split.runs],
        )
        pilots = make_pilots(
            split.meta_features["rows"], *np.minimum(factor * np.array(losses), 0.4)
        )
        return replace(split, pilots=pilots)

    assert get_failures(list(map(distort_level, splits)), piloted, splits) == ["forecast error"]


def test_promotion_rejects_erratic_times(splits, piloted):
    rng = np.random.default_rng(0)

    def distort_times(run):
        return replace(run, costs=[c.scale_times(np.exp(rng.normal())) for c in run.costs])

    distorted = [map_runs(split, distort_times) for split in splits]
    assert get_failures(distorted, piloted, distorted) == ["time error"]


def test_promotion_skips_a_new_table_of_a_family_that_the_active_selector_saw(splits, piloted):
    added = [replace(splits[0], table="variant"), replace(splits[1], table="other", family="new")]
    new = fit_selector(splits + added, metrics=METRICS)
    counts = [
        compare_selectors(new, piloted, s)["forecast error"].n_tables
        for s in (splits, splits + added)
    ]
    assert counts[1] == counts[0] + 1
