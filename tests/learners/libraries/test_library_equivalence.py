"""Training in steps gives the model that the library gives in one call."""

from dataclasses import replace

import catboost
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process.kernels import RBF
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from curvecast.learners.libraries import kernel_methods
from curvecast.learners.registry import make_learner
from curvecast.models.design_matrix import OneHotEncoder
from curvecast.models.forest import CompactTree, ForestEstimator
from tests.learners.contract_support import (
    fit_model,
    iter_models,
    make_dataset,
    make_mixed_rows,
    make_short_learner,
    reload_model,
)
from tests.learners.libraries.references import fit_on_design_matrix


@pytest.fixture(params=[2, 3], ids=["two classes", "three classes"])
def train(request):
    return make_mixed_rows(300, request.param)


TEST_FEATURES = make_mixed_rows(100, seed=1).features


def assert_matches(name, params, estimator, train, atol=1e-8, **options):
    estimator, matrix = fit_on_design_matrix(estimator, train, TEST_FEATURES, **options)
    actual = fit_model(make_learner(name, params), train).predict_proba(TEST_FEATURES)
    assert_allclose(actual, estimator.predict_proba(matrix), atol=atol)


def test_catboost_is_the_start_of_its_default_run(train):
    def to_frame(features):
        return pd.DataFrame(features).fillna({3: -1, 4: -1}).astype({3: int, 4: int})

    reference = catboost.CatBoostClassifier(
        random_seed=0, thread_count=1, silent=True, allow_writing_files=False
    ).fit(to_frame(train.features), train.labels, cat_features=[3, 4])
    actual = fit_model(make_short_learner("catboost", 24), train).predict_proba(TEST_FEATURES)
    assert_allclose(
        actual, reference.predict_proba(to_frame(TEST_FEATURES), ntree_end=24), atol=1e-9
    )


def test_catboost_takes_its_depth_by_either_name():
    assert make_learner("catboost", {"max_depth": 3}) == make_learner("catboost", {"depth": 3})


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("lightgbm", {"subsample": 0.5, "colsample_bytree": 0.5, "extra_trees": True}),
        ("xgboost", {"subsample": 0.5, "colsample_bytree": 0.8, "colsample_bynode": 0.5}),
        ("catboost", {"colsample_bylevel": 0.5, "boosting_type": "Ordered"}),
        ("random_forest", {"max_samples": 0.5}),
        ("mlp", {"hidden_layer_sizes": [8, 8]}),
    ],
)
def test_sampling_depends_on_the_seed_but_not_on_other_runs_or_on_resuming(name, params):
    learner, train = make_short_learner(name, **params), make_mixed_rows()
    *_, last = zip(
        iter_models(learner, train, seed=1), iter_models(learner, train, seed=2), strict=True
    )
    first, second = (model.predict_proba(TEST_FEATURES) for model in last)
    assert_array_equal(first, fit_model(learner, train, seed=1).predict_proba(TEST_FEATURES))
    assert not np.allclose(first, second)
    checkpoint = reload_model(name, fit_model(make_short_learner(name, 3, **params), train, seed=1))
    assert_array_equal(
        first, fit_model(learner, train, checkpoint=checkpoint, seed=1).predict_proba(TEST_FEATURES)
    )


def test_a_compact_tree_matches_its_source_tree(train):
    tree = DecisionTreeClassifier(min_samples_leaf=3, random_state=0)
    tree.fit(train.features, train.labels)
    forest = ForestEstimator(
        OneHotEncoder.fit(train, 0), train.n_classes, (CompactTree.from_sklearn(tree.tree_),)
    )
    assert_allclose(forest.predict(TEST_FEATURES, 2), tree.predict_proba(TEST_FEATURES), atol=1e-7)


def test_a_damaged_forest_fails_cleanly():
    model = fit_model(make_short_learner("random_forest", 1), make_mixed_rows())
    model.estimator.trees[0].nodes["column"][0] = 10**6
    with pytest.raises(IndexError):
        model.predict_proba(TEST_FEATURES)


def test_logistic_matches_the_library(train):
    weights = np.resize([0.5, 1.5], train.n_rows)
    weighted = replace(train, weights=weights)
    reference = LogisticRegression(alpha=1 / 0.3)
    assert_matches("logistic", {"C": 0.3}, reference, weighted, 1e-6, sample_weight=weights)


def test_logistic_with_an_elastic_net():
    train = make_mixed_rows(300, 2)
    reference = SGDClassifier(
        "log_loss", penalty="elasticnet", alpha=0.1, l1_ratio=0.5, tol=None, random_state=0
    )
    params = {"C": 1 / (0.1 * 300), "l1_ratio": 0.5, "tol": 1e-7}
    assert_matches("logistic", params, reference, train, atol=0.01)
    (layer,) = fit_model(make_learner("logistic", params), train).estimator.layers
    assert np.count_nonzero(layer) < len(layer) / 2


@pytest.mark.parametrize("activation", ["relu", "tanh", "logistic"])
def test_mlp_stops_where_scikit_learn_stops(train, activation):
    params = {"hidden_layer_sizes": (8, 5), "activation": activation, "tol": 0.01}
    params["batch_size"] = train.n_rows  # The two would shuffle smaller batches differently.
    reference = MLPClassifier(**params, random_state=0)
    assert_matches("mlp", params, reference, train, atol=1e-5, dtype=np.float32)


def test_naive_bayes_matches_the_library(train):
    assert_matches("naive_bayes", {}, GaussianNB(), train, atol=1e-6)


def test_lda_matches_the_library(train):
    reference = LinearDiscriminantAnalysis()
    assert_matches("lda", {"shrinkage": 1e-6}, reference, train, atol=5e-3)


def test_qda_matches_the_library(train):
    assert_matches("qda", {}, QuadraticDiscriminantAnalysis(reg_param=0.1), train, atol=5e-3)


@pytest.mark.parametrize("name", ["lda", "qda"])
def test_discriminants_agree_on_wide_rows_and_those_rows_repeated(name):
    rng = np.random.default_rng(0)
    wide = make_dataset(rng.normal(size=(12, 20)), np.arange(12) % 2, 2)
    learner = make_learner(name, {"shrinkage" if name == "lda" else "reg_param": 0.8})
    features = rng.normal(size=(9, 20)).astype(np.float32)
    tall = wide.take(np.tile(np.arange(12), 5))
    assert_allclose(
        fit_model(learner, wide).predict_proba(features),
        fit_model(learner, tall).predict_proba(features),
    )


@pytest.mark.parametrize("params", [{}, {"p": 1}, {"weights": "distance", "n_neighbors": 9}])
def test_knn_matches_the_library(train, params):
    reference, matrix = fit_on_design_matrix(KNeighborsClassifier(**params), train, TEST_FEATURES)
    actual = fit_model(make_learner("knn", params), train).predict_proba(TEST_FEATURES)
    # Rounding to the grid may swap two neighbours that are almost equally near.
    assert np.isclose(actual, reference.predict_proba(matrix), atol=0.01).mean() > 0.95


@pytest.mark.parametrize("n_columns", [3, 12])
def test_knn_breaks_ties_the_same_way_in_any_batch(n_columns):
    rng = np.random.default_rng(0)
    rows = make_dataset(rng.integers(0, 2, (3000, n_columns)), rng.integers(0, 2, 3000), 2)
    model = fit_model(make_learner("knn"), rows)
    single_row_predictions = [
        model.predict_proba(row[None], threads=2)[0] for row in rows.features[:10]
    ]
    assert_array_equal(single_row_predictions, model.predict_proba(rows.features)[:10])


@pytest.mark.parametrize("kernel", ["rbf", "linear", "poly", "sigmoid"])
@pytest.mark.parametrize("precomputed", [False, True])
def test_svm_margins(train, kernel, precomputed, monkeypatch):
    monkeypatch.setattr(kernel_methods, "MAX_ROWS_TO_PRECOMPUTE", 1000 * precomputed)
    params = {"kernel": kernel, "gamma": 0.05, "coef0": 0.5}
    reference, matrix = fit_on_design_matrix(
        SVC(**params, decision_function_shape="ovo"), train, TEST_FEATURES
    )
    decisions = reference.decision_function(matrix)
    first_class = -decisions if train.n_classes == 2 else decisions[:, :2].min(axis=1)
    margins = fit_model(make_learner("svm", params), train).estimator.compute_margins(TEST_FEATURES)
    assert_allclose(margins[:, 0], first_class, atol=0.01)


def test_svm_is_calibrated_on_noise():
    rng = np.random.default_rng(0)
    noise = make_dataset(rng.normal(size=(400, 5)), rng.random(400) < 0.2, 2)
    model = fit_model(make_learner("svm", {"C": 100, "gamma": 2}), noise)
    assert_allclose(model.predict_proba(noise.features + 0.01)[:, 1], 0.2, atol=0.12)


def test_gaussian_process_finds_the_mode_that_scikit_learn_finds():
    train = make_mixed_rows(200, 2)
    process = GaussianProcessClassifier(10 * RBF(np.sqrt(5)), optimizer=None)
    reference, _ = fit_on_design_matrix(process, train, TEST_FEATURES)
    actual = fit_model(make_learner("gaussian_process", {"gamma": 0.1}), train)
    assert_allclose(
        actual.predict_proba(train.features)[:, 1], reference.base_estimator_.pi_, atol=1e-3
    )


def test_gaussian_process_caps_its_rows_and_keeps_a_rare_class():
    rows = make_mixed_rows(5000, 2)
    rows.labels[7] = 2
    model = fit_model(
        make_learner("gaussian_process", {"max_samples": 50}), replace(rows, n_classes=3)
    )
    assert model.estimator.coefficients.shape == (51, 3)
