"""`kernel_ridge` against scikit-learn's solvers, and what its learned metric gains."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score

from curvecast.learners.registry import make_learner
from tests.learners.contract_support import fit_model, iter_models, make_dataset
from tests.learners.regression_rows import set_values


def make_rows(seed, n_rows=500, noise=0.1):
    """Return 12 columns, of which the target depends on one product."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(n_rows, 12))
    values = features[:, 0] * features[:, 1] + noise * rng.normal(size=n_rows)
    return set_values(make_dataset(features, np.zeros(n_rows), 2), values)


@pytest.mark.parametrize("max_centers", [500, 200])
def test_a_fit_equals_that_of_scikit_learn_in_the_same_metric(max_centers):
    train, test = make_rows(0), make_rows(1, 50)
    weights = np.random.default_rng(0).uniform(0.5, 1.5, train.n_rows)
    train = replace(train, weights=weights / weights.mean())
    params = {"alpha": 0.1, "max_iter": 2, "max_centers": max_centers}
    model = fit_model(make_learner("kernel_ridge", params), train)
    fitted, mean = model.estimator, np.average(train.targets, weights=weights)
    points, new = (
        fitted.encoder.transform(rows.features) @ fitted.metric for rows in (train, test)
    )
    if max_centers == train.n_rows:
        reference = KernelRidge(0.1, kernel="precomputed")
        inputs = [np.exp(-cdist(rows, points)) for rows in (points, new)]
    else:
        centers = fitted.centers
        assert len(centers) < max_centers
        reference = Ridge(0.1, fit_intercept=False)
        whitening = np.linalg.inv(np.linalg.cholesky(np.exp(-cdist(centers, centers)))).T
        inputs = [np.exp(-cdist(rows, centers)) @ whitening for rows in (points, new)]
    expected = reference.fit(inputs[0], train.targets - mean, train.weights).predict(inputs[1])
    assert_allclose(model.predict(test.features)[:, 0], expected + mean, atol=0.02)


@pytest.mark.parametrize("diagonal", [False, True])
def test_the_learned_metric_ignores_irrelevant_columns(diagonal):
    train, test = make_rows(0), make_rows(1)
    first, *_, last = (
        r2_score(test.values, train.scale.decode(model.predict(test.features)[:, 0]))
        for model in iter_models(make_learner("kernel_ridge", {"diagonal": diagonal}), train)
    )
    assert first < 0.75
    assert last > 0.9


def test_the_chosen_penalty_keeps_it_from_fitting_noise():
    rows = make_rows(0, noise=100)
    model = fit_model(make_learner("kernel_ridge", {"max_iter": 1}), rows)
    assert r2_score(rows.targets, model.predict(rows.features)) < 0.3


def test_duplicate_rows_with_the_smallest_penalty_can_be_solved():
    rows = make_rows(0, 3).take(np.arange(600) % 3)
    for max_centers in (600, 300):
        params = {"alpha": 1e-3, "max_centers": max_centers, "bandwidth": 0.05}
        model = fit_model(make_learner("kernel_ridge", params), rows)
        assert_allclose(model.predict(rows.features)[:, 0], rows.targets, atol=0.05)
