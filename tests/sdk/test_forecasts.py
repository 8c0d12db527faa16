"""The shipped selector's forecasts, against generated tables whose best score is known."""

import numpy as np
import polars as pl
import pytest
from scipy.stats import norm

import curvecast
from tests.tables import make_frame

BUDGET = {"cores": 2, "time": "30s"}


def make_shifted_normal(n_rows, positive_fraction, shift, seed=0):
    """The best AUC is `norm.cdf(shift / sqrt(2))`, at any class balance."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(n_rows) < n_rows * positive_fraction)
    features = rng.normal(size=(n_rows, 8))
    features[:, 0] += shift * labels
    return pl.from_numpy(features).with_columns(label=labels)


@pytest.mark.parametrize("pilot_time", [None, 0])
def test_noise_is_forecast_as_chance_at_any_class_balance(pilot_time):
    shapes = (10_000, 0.02), (2_500, 0.02), (500, 0.1), (120, 0.5)
    tables = [make_shifted_normal(*shape, shift=0, seed=seed) for seed, shape in enumerate(shapes)]
    replies = [curvecast.recommend(t, "label", pilot_time=pilot_time, **BUDGET) for t in tables]
    for reply in replies:
        assert reply.baseline_score == 0.5
        for score in (reply.ranking[0].score, reply.blend.score):
            assert score.value < 0.6
            assert score.low <= 0.5 <= score.high
        assert any("beat a constant prediction" in warning for warning in reply.warnings)


@pytest.mark.parametrize("pilot_time", [None, 0])
@pytest.mark.parametrize("positive_fraction", [0.5, 0.03])
def test_auc_forecast_does_not_follow_the_class_balance(positive_fraction, pilot_time):
    table = make_shifted_normal(20_000, positive_fraction, shift=1)
    reply = curvecast.recommend(table, "label", pilot_time=pilot_time, **BUDGET)
    assert reply.ranking[0].score.value == pytest.approx(norm.cdf(0.5**0.5), abs=0.05)
    assert not any("constant prediction" in warning for warning in reply.warnings)


@pytest.fixture(scope="module")
def reply():
    features = np.random.default_rng(0).normal(size=(3_000, 6))
    labels = np.sin(3 * features[:, 0]) * features[:, 1] + 0.5 * features[:, 2] * features[:, 3] > 0
    return curvecast.recommend(pl.from_numpy(features).with_columns(label=labels), **BUDGET)


def test_pilots_rank_a_nonlinear_learner_first(reply):
    linear = next(entry for entry in reply.ranking if entry.learner == "logistic")
    assert reply.ranking[0].score.value > 0.85
    assert linear.score.value < 0.7
    assert linear.difference.high < 0


def test_differences_are_relative_to_the_first_and_narrower_than_the_level(reply):
    first, *others = reply.ranking
    assert (first.difference.low, first.difference.high) == (0, 0)
    for entry in others:
        expected = entry.score.value - first.score.value
        assert entry.difference.value == pytest.approx(expected, abs=2e-4)
    widths = [entry.difference.high - entry.difference.low for entry in others[:4]]
    assert min(widths) < first.score.high - first.score.low


def test_more_rows_help_where_the_learning_curve_still_falls(reply):
    double, tenfold = reply.more_rows
    assert (double.rows, tenfold.rows, tenfold.extrapolated) == (6_000, 30_000, True)
    assert reply.ranking[0].score.value < double.score.value < tenfold.score.value


def test_blend_curve_rises_with_time_and_passes_through_the_forecast(reply):
    scores = {point.seconds: point.score for point in reply.blend.curve}
    assert list(scores) == sorted(scores)
    assert list(scores.values()) == sorted(scores.values())
    assert scores[30] == reply.blend.score.value > reply.blend.curve[0].score
    assert "--time 30s" in reply.blend.code
    assert "--learner" not in reply.blend.code


@pytest.mark.parametrize(
    ("metric", "expected"), [("accuracy", 0.9), ("log_loss", 0.3251), ("auprc", 0.1), ("mcc", None)]
)
def test_baseline_is_the_score_of_the_class_frequencies(metric, expected):
    table = make_shifted_normal(500, 0.1, shift=2)
    assert curvecast.plan(table, metric=metric, pilot_time=0).baseline_score == expected


def test_an_entry_is_refitted_only_if_both_fits_are_within_the_limit():
    def get_entries(seconds):
        options = {"total_rows": 3_000_000, "pilot_time": 0, "cores": 2, "time": seconds}
        return [e for e in curvecast.recommend(make_frame(), **options).ranking if e.fits]

    assert all(entry.refit for entry in get_entries(30 * 86_400))
    entries = get_entries(20)
    assert {entry.refit for entry in entries} == {True, False}
    for entry in entries:
        assert entry.required_seconds <= 20.01
        assert ("--no-refit" in entry.code) != entry.refit
