"""Regression scores, calibration, blending, losses and prediction intervals."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from curvecast.automl.blending import OutOfFoldPredictions, fit_mixture
from curvecast.automl.intervals import fit_intervals
from curvecast.automl.target_losses import adapt_params, list_variants
from curvecast.core.errors import InvalidInput
from curvecast.metrics.loss_scale import from_log_scale_loss, to_log_scale_loss
from curvecast.metrics.metric import TASK_METRICS, Metric
from curvecast.metrics.objectives import make_objective
from curvecast.metrics.objectives.base import MAX_MEMBERS
from curvecast.models.intervals import IntervalModel
from tests.learners.contract_support import make_dataset
from tests.learners.regression_rows import set_values

METRICS = TASK_METRICS["regression"]
REFERENCES = {
    Metric.RMSE: metrics.root_mean_squared_error,
    Metric.MAE: metrics.mean_absolute_error,
    Metric.R2: metrics.r2_score,
    Metric.RMSLE: metrics.root_mean_squared_log_error,
    Metric.MAPE: metrics.mean_absolute_percentage_error,
}


def make_rows(values, features=None, weights=None):
    features = np.zeros((len(values), 1)) if features is None else features
    return set_values(make_dataset(features, np.zeros(len(values)), 2, weights=weights), values)


def to_outputs(rows, predicted):
    return rows.scale.encode(predicted)[:, None]


@given(st.integers(0, 99), st.sampled_from([1e-9, 1, 1e12]))
def test_scores_agree_with_scikit_learn(seed, unit):
    values, predicted, weights = np.random.default_rng(seed).lognormal(size=(3, 50))
    rows = make_rows(unit * values, weights=weights)
    objective = make_objective(rows)
    for metric, score in objective.compute_scores(to_outputs(rows, unit * predicted)).items():
        assert score == pytest.approx(
            REFERENCES[metric](rows.values, unit * predicted, sample_weight=weights),
            rel=1e-6,
            abs=0,
        )
        loss = to_log_scale_loss(metric, score, objective.get_unit(metric))
        assert from_log_scale_loss(metric, loss, objective.get_unit(metric)) == pytest.approx(
            score, rel=1e-9, abs=0
        )


def test_an_undefined_score_is_none():
    rows = make_rows(np.array([-1.0, 0, 2]))
    scores = make_objective(rows).compute_scores(np.zeros((3, 1)))
    assert [metric for metric, score in scores.items() if score is None] == ["rmsle", "mape"]


@pytest.mark.parametrize("metric", METRICS)
def test_no_constant_beats_the_baseline(metric):
    rows = make_rows(np.random.default_rng(0).lognormal(size=300))
    objective, sign = make_objective(rows), 1 if metric.higher_is_better else -1
    scores = [
        sign * objective.compute_score(metric, np.full((300, 1), z))
        for z in np.linspace(-1, 1, 400)
    ]
    assert max(scores) == pytest.approx(
        sign * objective.compute_baseline_scores()[metric], abs=1e-3
    )


@pytest.mark.parametrize(("metric", "expected"), [(Metric.RMSE, np.exp(0.125)), (Metric.MAE, 1)])
def test_calibration_moves_predictions_to_the_statistic_of_the_metric(metric, expected):
    rng = np.random.default_rng(0)
    medians = rng.uniform(1, 9, 20_000)
    rows = make_rows(medians * rng.lognormal(sigma=0.5, size=20_000))
    outputs = to_outputs(rows, 0.8 * medians)
    calibrated = make_objective(rows, metric).fit_calibration(outputs).apply(outputs)
    assert np.mean(rows.scale.decode(calibrated[:, 0]) / medians) == pytest.approx(
        expected, abs=0.04
    )


@given(st.integers(1, 30), st.integers(3, 300), st.sampled_from(METRICS), st.integers(0, 9))
def test_a_blend_is_sparse_and_hardly_worse_than_its_best_member(n_models, n_rows, metric, seed):
    rng = np.random.default_rng(seed)
    objective = make_objective(rows := make_rows(rng.lognormal(size=n_rows)), metric)
    terms = rows.targets + rng.normal(size=(n_models, n_rows)) * rng.lognormal(
        sigma=2, size=(n_models, 1)
    )
    weights = objective.fit_blend_weights(terms)
    assert (weights.sum(), weights.min() >= 0) == (pytest.approx(1), True)
    assert np.count_nonzero(weights) <= MAX_MEMBERS
    assert objective.compute_loss(weights @ terms) <= 1.0501 * min(
        map(objective.compute_loss, terms)
    )


def test_a_blend_weights_by_precision_and_bounds_a_wild_member():
    rng = np.random.default_rng(0)
    objective = make_objective(rows := make_rows(rng.normal(size=20_000)))
    outputs = rows.targets + rng.normal(size=(3, 20_000)) * [[0.05], [0.1], [9]]
    members = [OutOfFoldPredictions.calibrate(row[:, None], objective) for row in outputs]
    assert fit_mixture(members, objective).weights == pytest.approx([0.8, 0.2, 0], abs=0.02)
    assert members[0].calibration.apply(np.array([[1e6]])) < 2 * rows.targets.max()


def test_losses_follow_the_metric_and_the_shape_of_the_target():
    rng = np.random.default_rng(0)
    counts, amounts = rng.poisson(5, 500) + 0.0, rng.lognormal(size=500) * (rng.random(500) < 0.5)
    assert list_variants("lightgbm", {}, counts) == [{"loss": "poisson"}]
    assert list_variants("lightgbm", {}, amounts) == [
        {"target_transform": "log"},
        {"loss": "tweedie"},
    ]
    assert list_variants("lightgbm", {}, rng.normal(size=500)) == []
    assert adapt_params("xgboost", {}, Metric.MAE, counts) == {"loss": "absolute_error"}
    assert adapt_params("mlp", {}, Metric.RMSLE, counts) == {"target_transform": "log1p"}
    assert adapt_params("xgboost", {"loss": "poisson"}, Metric.MAE, counts) == {"loss": "poisson"}


def sample_errors(n_rows, seed):
    """Return rows that a perfect model predicts as 0, with noise that depends on one column."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(n_rows, 5))
    rows = make_rows(np.where(features[:, 2] > 0, 4, 1) * rng.standard_t(5, n_rows), features)
    return rows, to_outputs(rows, np.zeros(n_rows))


def compute_bounds(intervals, scale, features, level):
    zeros = np.zeros(len(features))
    spreads = intervals.predict_spreads(features, scale.encode(zeros)[:, None])
    return intervals.compute_bounds(zeros, spreads, level, scale)


def test_intervals_cover_new_rows_and_are_wider_where_the_noise_is():
    (rows, outputs), (test, _) = sample_errors(4_000, 0), sample_errors(40_000, 1)
    intervals, coverages = fit_intervals(rows, outputs)
    intervals = IntervalModel.from_bytes(intervals.to_bytes())
    for reported in coverages:
        _, high = compute_bounds(intervals, rows.scale, test.features, reported.level)
        assert np.mean(abs(test.values) <= high) == pytest.approx(reported.level, abs=0.02)
        assert reported.coverage == pytest.approx(reported.level, abs=0.02)
    _, high = compute_bounds(intervals, rows.scale, test.features, 0.9)
    is_noisy = test.features[:, 2] > 0
    assert high[is_noisy].mean() > 2 * high[~is_noisy].mean()
    assert high.mean() < 0.92 * np.quantile(abs(test.values), 0.9)


def test_few_rows_give_their_level_on_average_and_refuse_a_higher_one():
    test, coverages = sample_errors(5_000, 999)[0], []
    for seed in range(200):
        intervals, _ = fit_intervals(*(sample := sample_errors(19, seed)))
        coverages.append(
            np.mean(
                abs(test.values)
                <= compute_bounds(intervals, sample[0].scale, test.features, 0.9)[1]
            )
        )
    assert np.mean(coverages) == pytest.approx(0.9, abs=0.015)
    with pytest.raises(InvalidInput, match="needs 99 held-out rows, and the model had 19"):
        intervals.check_level(0.99)
