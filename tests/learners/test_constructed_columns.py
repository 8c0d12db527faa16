"""Constructed columns find what they are meant to, and no row's target leaks into its own."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import TargetEncoder

from curvecast.learners.constructed_columns import construct_columns
from curvecast.learners.protocol import Context
from curvecast.learners.registry import make_learner
from tests.learners.contract_support import (
    fit_model,
    iter_models,
    make_dataset,
    make_mixed_rows,
    reload_model,
)

ALL_KINDS = ["statistics", "arithmetic", "projections"]


def make_rows(kind, seed):
    """Return rows whose label only a column of `kind` predicts with one cut."""
    rng = np.random.default_rng(seed)
    numbers, codes = rng.normal(size=(1_500, 8)), rng.integers(6, size=(1_500, 3))
    labels = {
        "statistics": (codes[:, 0] + codes[:, 2]) % 2,
        "arithmetic": numbers[:, 1] * numbers[:, 4] > 0,
        "projections": numbers.sum(axis=1) > 0,
    }[kind]
    return make_dataset(np.hstack([numbers, codes]), labels, 2, [0] * 8 + [6] * 3)


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_one_cut_suffices_with_the_right_kind_of_column(kind):
    train, test, scores = make_rows(kind, 0), make_rows(kind, 1), []
    for kinds in ([], [kind]):
        learner = make_learner("tree", {"max_depth": 1, "constructed_columns": kinds})
        scores.append(
            roc_auc_score(test.labels, fit_model(learner, train).predict(test.features)[:, 1])
        )
    assert scores[0] < 0.7
    assert scores[1] > 0.95


def test_statistics_of_new_rows_equal_those_of_scikit_learn():
    rows = make_rows("statistics", 0)
    rows = make_dataset(
        rows.features[:, -1:], rows.features[:, 0] + rows.features[:, -1] > 2, 2, [6]
    )
    columns, _ = construct_columns(rows, ["statistics"], Context())
    expected = TargetEncoder(smooth=4).fit(rows.features, rows.labels).transform(rows.features)
    assert_allclose(columns.transform(rows.features)[:, 1:], expected, atol=1e-6)


@given(
    seed=st.integers(0, 1000), n_levels=st.sampled_from([5, 300, 1_000]), is_sorted=st.booleans()
)
def test_training_statistics_do_not_predict_random_labels(seed, n_levels, is_sorted):
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=1_000)
    features = rng.integers(n_levels, size=(1_000, 2))
    rows = make_dataset(features, np.sort(labels) if is_sorted else labels, 2, [n_levels] * 2)
    _, extended = construct_columns(rows, ["statistics"], Context(seed=seed))
    for values in extended.features[:, 2:4].T:
        assert roc_auc_score(rows.labels, values) == pytest.approx(0.5, abs=0.1)


def test_an_undefined_result_is_a_missing_value():
    rows = make_rows("arithmetic", 0)
    columns, _ = construct_columns(rows, ["arithmetic"], Context())
    columns = replace(columns, formulas=np.array([[1, 0, 1], [2, 0, 2], [2, 2, 2]]))
    features = np.float32([[3e38, 3e38, *[0] * 9]])
    assert np.isnan(columns.transform(features)[0, -3:]).all()


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("lightgbm", {}),
        ("gradient_boosting", {"one_vs_rest": True}),
        ("gradient_boosting", {"svd_components": 4}),
        ("gradient_boosting", {}),
    ],
)
def test_the_model_file_holds_the_columns_and_training_resumes_from_it(name, params):
    params = params | {"constructed_columns": ALL_KINDS, "n_estimators": 4}
    train, test, learner = make_mixed_rows(), make_mixed_rows(seed=1), make_learner(name, params)
    first, *_, last = iter_models(learner, train)
    *_, resumed = iter_models(learner, train, checkpoint=reload_model(name, first, **params))
    for model in (resumed, reload_model(name, last, **params)):
        assert_array_equal(model.predict(test.features), last.predict(test.features))
