from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import expit, log_expit
from sklearn.feature_selection import SequentialFeatureSelector
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score

from curvecast.learners.protocol import Context
from curvecast.learners.sfo.newton import (
    CellStatistics,
    compute_auc_gains,
    compute_likelihood_gains,
    fit_coefficients,
)
from curvecast.learners.sfo.problem import prepare_problem
from curvecast.learners.sfo.selection import compute_first_step_gains
from curvecast.learners.sfo.sfo_logistic import SfoLogistic
from curvecast.models.sfo import LinearFit, evaluate_inputs, load_model
from tests.learners.contract_support import (
    fit_model,
    iter_models,
    make_dataset,
    make_mixed_rows,
    predict_probabilities,
)

PAPER_PARAMS = {
    "inputs_per_step": 1,
    "patience": 1,
    "segments": 1,
    "shortlist": None,
    "rank_by": "auc",
}


def compute_input_values(inputs, rows):
    return evaluate_inputs(inputs, rows.features, np.arange(rows.n_rows))


def round_features(rows):
    """Return `rows` with so few distinct values that binning is lossless."""
    return replace(rows, features=rows.features.round(1))


def make_linear_rows(n_rows, slopes, seed=0):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(n_rows, len(slopes)))
    return make_dataset(features, features @ slopes > rng.logistic(size=n_rows), 2)


def compute_log_loss(model, rows):
    return log_loss(rows.labels, predict_probabilities(model, rows))


@pytest.mark.parametrize("refit", ["every_step", "end"])
@pytest.mark.parametrize("n_classes", [2, 4])
def test_a_refit_equals_sklearns_fit_on_the_same_inputs(refit, n_classes):
    weights = np.random.default_rng(0).exponential(size=600)
    rows = replace(round_features(make_mixed_rows(600, n_classes)), weights=weights)
    model = fit_model(
        SfoLogistic(max_steps=3, refit=refit, l2=0.25, tol=1e-10, max_iter=500), rows, rows
    )
    values = compute_input_values(model.final.inputs, rows)
    reference = LogisticRegression(alpha=0.5, solver="newton-cg", tol=1e-9)
    reference.fit(values, rows.labels, weights / weights.mean())
    assert values.shape[1] > 4
    np.testing.assert_allclose(model.final.coefficients[1:], reference.coef_.T, atol=2e-3)
    np.testing.assert_allclose(
        predict_probabilities(model, rows), reference.predict_proba(values), atol=2e-4
    )


@pytest.mark.parametrize(
    "params", [PAPER_PARAMS, PAPER_PARAMS | {"shortlist": 2, "rank_by": "log_loss"}]
)
def test_selects_the_columns_that_sklearn_does(params):
    rows = make_linear_rows(3000, [0, 0.6, 0, 0, -2, 0, 1.2, 0])
    model = fit_model(
        SfoLogistic(max_steps=3, **params), rows.take(slice(2000)), rows.take(slice(2000, None))
    )
    reference = SequentialFeatureSelector(
        LogisticRegression(), n_features_to_select=3, cv=[(np.arange(2000), np.arange(2000, 3000))]
    ).fit(rows.features, rows.labels)
    assert model.final.inputs["column"].tolist() == [4, 6, 1]
    assert reference.get_support(indices=True).tolist() == [1, 4, 6]


@pytest.fixture(scope="module")
def search_state():
    """A problem, a fit, its scores, and the centred values of every candidate."""
    rows = round_features(make_mixed_rows(3000, 2))
    problem = prepare_problem(rows, rows, Context(), n_segments=2)
    model = LinearFit(problem.candidates.inputs[:1], np.array([[-1.0], [2.0]]))
    scores = 2 * compute_input_values(model.inputs, rows)[:, 0] - 1
    curvatures = expit(scores) * expit(-scores)
    values = compute_input_values(problem.candidates.inputs, rows)
    return problem, model, scores, values - curvatures @ values / curvatures.sum()


def test_screening_equals_a_newton_step_on_the_rows(search_state):
    problem, model, scores, values = search_state
    proba, residuals, _ = problem.train.predict(model)
    slopes = (problem.train.labels - expit(scores)) @ values
    expected = slopes**2 / (expit(scores) * expit(-scores) @ values**2 + 2 * 0.5) / 2
    assert compute_first_step_gains(problem, proba, residuals, 0.5) == pytest.approx(
        expected, abs=1e-3
    )


def test_histogram_fits_and_gains_match_those_on_the_rows(search_state):
    problem, model, scores, values = search_state
    labels = problem.train.labels
    proba = problem.train.predict(model)[0]
    cells = CellStatistics.from_rows(
        problem.candidates.inputs, problem.train, proba, 128, problem.comm
    )
    coefficients, centres = fit_coefficients(cells, l2=0.5)
    shifts = coefficients * (cells.value - centres)
    results = zip(
        coefficients.ravel(),
        compute_likelihood_gains(cells, shifts),
        compute_auc_gains(cells, shifts),
        values.T,
        strict=True,
    )
    for coefficient, gain, auc_gain, x in results:

        def compute_loss(beta, x=x):
            return -log_expit((2 * labels - 1) * (scores + beta * x)).sum()

        best = minimize_scalar(
            lambda beta, compute_loss=compute_loss: compute_loss(beta) + 0.5 * beta**2
        ).x
        assert coefficient == pytest.approx(best, rel=0.01, abs=0.01)
        assert gain == pytest.approx(compute_loss(0) - compute_loss(best), rel=0.01, abs=0.05)
        exact = roc_auc_score(labels, scores + best * x) - roc_auc_score(labels, scores)
        assert auc_gain == pytest.approx(exact, abs=0.002)


def test_earlier_coefficients_are_unchanged_without_a_refit():
    rows = make_mixed_rows(600)
    first, second = iter_models(SfoLogistic(max_steps=2, refit="never"), rows, rows)
    earlier = second.latest.coefficients[1 : len(first.latest.coefficients)]
    np.testing.assert_array_equal(earlier, first.latest.coefficients[1:])
    assert compute_log_loss(second, rows) < compute_log_loss(first, rows) < np.log(3)


@pytest.mark.parametrize("refit", ["never", "end", "every_step"])
def test_each_model_equals_a_shorter_run_and_resumes_exactly(refit):
    rows, validation = make_mixed_rows(400), make_mixed_rows(100, seed=1)
    learner = SfoLogistic(max_steps=6, refit=refit, inputs_per_step=2, patience=9)
    models = list(iter_models(learner, rows, validation))
    assert [m.iteration for m in models] == ([1, 2, 4, 6] if refit == "end" else [1, 2, 3, 4, 5, 6])
    artifacts = [model.to_artifacts() for model in models]
    for i, model in enumerate(models):
        shorter = learner.model_copy(update={"max_steps": model.iteration})
        assert fit_model(shorter, rows, validation).to_artifacts() == artifacts[i]
        resumed = iter_models(learner, rows, validation, load_model(artifacts[i]))
        assert [later.to_artifacts() for later in resumed] == artifacts[i + 1 :]


@pytest.mark.parametrize("n_validation", [0, 300])
def test_early_stopping_prevents_overfitting(n_validation):
    slopes = np.r_[2, -2, np.zeros(20)]
    rows, validation, test = (make_linear_rows(n, slopes, n) for n in (1000, n_validation, 2000))
    model = fit_model(SfoLogistic(), rows, validation)
    assert model.progress.finished
    assert (
        compute_log_loss(model, test) < log_loss(test.labels, expit(test.features @ slopes)) + 0.04
    )
    assert list(iter_models(SfoLogistic(max_steps=99), rows, validation, model)) == []


def test_segments_fit_a_nonlinear_boundary():
    features = np.random.default_rng(0).normal(size=(2000, 2))
    rows = make_dataset(features, np.abs(features[:, 0]) > 0.7, 2)
    train, test = rows.take(slice(1000)), rows.take(slice(1000, None))
    assert compute_log_loss(fit_model(SfoLogistic(), train), test) < 0.15
    assert compute_log_loss(fit_model(SfoLogistic(segments=1), train), test) > 0.6


def test_learns_from_missingness_and_frequent_levels():
    rng = np.random.default_rng(0)
    codes = np.minimum(rng.zipf(1.3, 4000), 30_000) - 1
    is_missing = rng.random(4000) < 0.3
    features = np.column_stack([codes, np.where(is_missing, np.nan, rng.normal(size=4000))])
    rows = make_dataset(features, np.isin(codes, [1, 4, 9]) | is_missing, 2, levels=[30_000, 0])
    model = fit_model(SfoLogistic(), rows.take(slice(3000)))
    assert compute_log_loss(model, rows.take(slice(3000, None))) < 0.01


def test_the_only_two_levels_that_occur_need_not_be_the_first():
    codes = np.arange(100) % 2
    rows = make_dataset(codes[:, None] + 3, codes, 2, levels=[9])
    assert compute_log_loss(fit_model(SfoLogistic(), rows), rows) < 0.1


def test_finds_the_signal_among_10000_columns():
    rows = make_linear_rows(400, np.r_[np.zeros(9_999), 3])
    model = fit_model(SfoLogistic(max_steps=1), rows.take(slice(300)), rows.take(slice(300, None)))
    assert model.final.inputs["column"][0] == 9_999


def test_a_hundred_classes_of_which_some_have_no_row():
    labels = np.arange(900) % 90
    rows = make_dataset(labels[:, None], labels, 100, levels=[90])
    predicted = predict_probabilities(fit_model(SfoLogistic(max_steps=9), rows, rows), rows)
    assert (predicted.argmax(axis=1) == labels).all()
    assert 0 < predicted[:, 90:].max() < 0.01


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("refit", ["never", "end", "every_step"])
@pytest.mark.parametrize(
    "column",
    [
        [0, 0, 1, 1, 1],
        [-3e38, -3e38, 3e38, 0, 1],
        [0, 0, 1e-45, 1e-45, np.nan],
        [7] * 5,
        [np.nan] * 5,
    ],
)
def test_five_rows_with_no_penalty(column, refit):
    rows = make_dataset(np.array(column)[:, None], [0, 0, 1, 1, 1], 2)
    model = fit_model(SfoLogistic(l2=0, refit=refit), rows, rows)
    assert compute_log_loss(model, rows) < (0.3 if column[0] < column[2] else 0.68)


@pytest.mark.parametrize("scale", [2.0**-200, 2.0**200])
def test_only_the_ratios_of_weights_matter(scale):
    rows, learner = make_mixed_rows(), SfoLogistic(max_steps=3)
    scaled = replace(rows, weights=np.full(rows.n_rows, scale))
    assert (
        fit_model(learner, scaled, scaled).to_artifacts()
        == fit_model(learner, rows, rows).to_artifacts()
    )
