"""Every declared hyper-parameter changes the model, and as its library's own parameter does.

The tests are generated from the learners' fields, so a parameter that is not in `CASES` fails.
"""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

from curvecast.core.learner_specs import REDUCTION_PARAMS, get_learner_specs
from curvecast.learners.registry import get_learner_class, make_learner
from tests.learners.contract_support import fit_model, make_mixed_rows
from tests.learners.libraries import references

TRAIN, VALIDATION = make_mixed_rows(400), make_mixed_rows(200, seed=2)
TEST_FEATURES = make_mixed_rows(100, seed=1).features

_TREE_CASES = {
    "max_depth": 2,
    "criterion": "msee",
    "min_samples_leaf": 40,
    "max_features": 1,
    "max_bins": 4,
    "nominal_splits": "single",
    "smoothing": 100,
}
_FOREST_CASES = {
    "n_estimators": 150,
    "criterion": "entropy",
    "max_depth": 3,
    "max_leaf_nodes": 6,
    "min_samples_split": 40,
    "min_samples_leaf": 10,
    "max_features": 0.8,
    "max_samples": (0.3, {"bootstrap": True}),
}
# For each parameter a value, or a value and the other parameters that give it an effect.
CASES = {
    "tree": _TREE_CASES
    | {
        "multi_class": "one_vs_rest",
        "pruning": "brier",
        "nominal_splits": ("single", {"multi_class": "one_vs_rest"}),
    },
    "bagged_trees": _TREE_CASES | {"n_estimators": 3, "bags": "disjoint"},
    "boosted_stumps": {
        "n_estimators": 3,
        "algorithm": "discrete",
        "learning_rate": 0.5,
        "max_depth": 2,
        "max_features": 1,
        "max_bins": 4,
        "nominal_splits": ("single", {"max_depth": 3}),
        "l2_regularization": 30,
        "min_child_weight": 30,
        "max_delta_step": 0.1,
        "criterion": ("entropy", {"algorithm": "discrete", "max_depth": 3}),
        "min_samples_leaf": (40, {"algorithm": "discrete", "max_depth": 3}),
    },
    "gradient_boosting": {
        "n_estimators": 3,
        "learning_rate": 0.5,
        "max_depth": 2,
        "max_leaf_nodes": 5,
        "grow_policy": "leafwise",
        "subsample": 1,
        "max_features": 1,
        "max_bins": 4,
        "l2_regularization": 30,
        "min_child_weight": 30,
        "split_noise": 10,
        "random_cuts": 1,
        "one_hot_max_size": 10,
        "sketch_size": 1,
    },
    "embedding_mlp": {
        "max_iter": 2,
        "n_members": 1,
        "hidden_units": 16,
        "n_frequencies": 0,
        "frequency_scale": 3,
        "dropout": 0.5,
        "learning_rate": 0.05,
        "weight_decay": 10,
        "batch_size": 16,
    },
    "kernel_ridge": {
        "max_iter": 1,
        "alpha": 10,
        "bandwidth": 0.2,
        "metric_power": 0.1,
        "diagonal": True,
        "max_centers": 100,
    },
    "sfo_logistic": {
        "max_steps": (1, {"inputs_per_step": 1}),
        "inputs_per_step": 5,
        "patience": (1, {"max_steps": 30}),
        "refit": "never",
        "l2": 100,
        "segments": 1,
        "shortlist": None,
        "rank_by": "auc",
        "histogram_bins": (2, {"shortlist": None}),
        "max_iter": 1,
        "tol": 0.5,
    },
    "lightgbm": {
        "n_estimators": 3,
        "learning_rate": 0.5,
        "num_leaves": 3,
        "max_depth": 2,
        "min_samples_leaf": 3,
        "min_child_weight": 20,
        "min_split_gain": 5,
        "subsample": 0.5,
        "colsample_bytree": 0.5,
        "reg_alpha": 3,
        "reg_lambda": 30,
        "max_bins": 5,
        "extra_trees": True,
        "cat_smooth": (100, {"colsample_bytree": 0.3}),
    },
    "xgboost": {
        "n_estimators": 3,
        "learning_rate": 0.05,
        "max_depth": 2,
        "max_leaf_nodes": 5,
        "grow_policy": ("lossguide", {"max_leaf_nodes": 6}),
        "min_child_weight": 20,
        "gamma": 5,
        "subsample": 0.5,
        "colsample_bytree": 0.5,
        "colsample_bylevel": 0.5,
        "colsample_bynode": 0.5,
        "reg_alpha": 3,
        "reg_lambda": 30,
        "max_bins": 5,
    },
    "catboost": {
        "n_estimators": 3,
        "learning_rate": 0.5,
        "depth": 2,
        "l2_leaf_reg": (30, {"learning_rate": 0.1}),
        "random_strength": 30,
        "colsample_bylevel": 0.5,
        "max_bins": 5,
        # On a quantized pool, one-hot splits get other random noise.
        "one_hot_max_size": (10, {"random_strength": 0}),
        "max_ctr_complexity": 1,
        "boosting_type": "Ordered",
    },
    "random_forest": _FOREST_CASES | {"bootstrap": False},
    "extra_trees": _FOREST_CASES | {"bootstrap": True},
    "logistic": {
        "max_iter": 3,
        "C": 0.01,
        "l1_ratio": (0.5, {"C": 0.05, "tol": 1e-7, "max_iter": 2000}),
        "tol": 0.05,
    },
    "mlp": {
        "max_iter": 3,
        "hidden_layer_sizes": [8, 5],
        "activation": "tanh",
        "alpha": 30,
        "learning_rate_init": 0.02,
        "batch_size": (50, {"max_iter": 1}),  # The two shuffle later epochs differently.
        "tol": (0.5, {"n_iter_no_change": 2}),
        "n_iter_no_change": (2, {"tol": 0.5}),
    },
    "svm": {
        "C": 0.1,
        "kernel": "linear",
        "gamma": 0.5,
        "degree": (2, {"kernel": "poly"}),
        "coef0": (1, {"kernel": "poly"}),
    },
    "knn": {"n_neighbors": 15, "weights": "distance", "p": 1},
    "naive_bayes": {"var_smoothing": 0.5},
    "lda": {"shrinkage": 0.5},
    "qda": {"reg_param": 0.5},
    "gaussian_process": {"max_samples": 50, "gamma": 0.5, "amplitude": 1},
}
REDUCTION_CASES = {
    "row_share": 0.5,
    "constructed_columns": ["statistics", "projections"],
    "svd_components": 2,
    "one_vs_rest": True,
}
BOOSTERS = ("boosted_stumps", "gradient_boosting", "lightgbm", "xgboost", "catboost")
BASE_PARAMS = {
    **{name: {"n_estimators": 12} for name in ("bagged_trees", *BOOSTERS)},
    "mlp": {"max_iter": 20, "batch_size": TRAIN.n_rows},
    "embedding_mlp": {"max_iter": 4},
    "svm": {"gamma": 0.1},
    "gaussian_process": {"gamma": 0.1},
}


def list_declared_params(names):
    """Omit those that three classes do not allow, which other modules cover."""
    pairs = [(name, param) for name in names for param in get_learner_class(name).model_fields]
    return [
        (name, param)
        for name, param in pairs
        if param not in ("loss", "epsilon", "monotone_constraints")
    ]


def get_case(name, param):
    """Return the parameters without and with the changed `param`."""
    case = (CASES[name] | REDUCTION_CASES)[param]
    value, others = case if isinstance(case, tuple) else (case, {})
    base = BASE_PARAMS.get(name, {}) | others
    return base, base | {param: value}


def fit_learner(name, params):
    return fit_model(make_learner(name, params), TRAIN, VALIDATION)


@pytest.mark.parametrize(
    ("name", "param"),
    list_declared_params(get_learner_specs())
    + [
        (name, param)
        for name in ("tree", "lda")
        for param in REDUCTION_PARAMS
        if param != "target_transform"
    ],
)
def test_a_parameter_changes_the_model(name, param):
    base, changed = (fit_learner(name, params) for params in get_case(name, param))
    if param == "patience":  # It only ends the selection, whose best step is the same.
        assert changed.iteration < base.iteration
    else:
        difference = changed.predict_proba(TEST_FEATURES) - base.predict_proba(TEST_FEATURES)
        assert abs(difference).max() > 1e-3


def compare_probabilities(predict_with_library, atol, name, params):
    actual = fit_learner(name, params).predict_proba(TEST_FEATURES)
    assert_allclose(actual, predict_with_library(params, TRAIN, TEST_FEATURES), atol=atol)


def compare_forests(name, params):
    """The two draw different random numbers, so they agree only on average."""
    forest = fit_learner(name, params).estimator
    library_forest, expected = references.fit_forest(name, params, TRAIN, TEST_FEATURES)
    assert len(forest.trees) == len(library_forest.estimators_)
    node_counts = [tree.tree_.node_count for tree in library_forest.estimators_]
    mean_node_count = np.mean([len(tree.nodes) for tree in forest.trees])
    assert mean_node_count == pytest.approx(np.mean(node_counts), rel=0.08)
    assert abs(forest.predict(TEST_FEATURES, 1) - expected).mean() < 0.04


def compare_svms(name, params):
    margins = fit_learner(name, params).estimator.compute_margins(TEST_FEATURES)
    expected = references.compute_svm_margins(params, TRAIN, TEST_FEATURES)
    assert_allclose(margins[:, 0], expected, atol=0.01)


def compare_neighbours(name, params):
    """Rounding the coordinates may swap two neighbours that are almost equally near."""
    actual = fit_learner(name, params).predict_proba(TEST_FEATURES)
    expected = references.predict_with_knn(params, TRAIN, TEST_FEATURES)
    assert np.isclose(actual, expected, atol=0.01).mean() > 0.95


def compare_gaussian_processes(name, params):
    """scikit-learn has the same model for two classes, and no limit on the rows."""
    train = make_mixed_rows(params.get("max_samples", 200), 2)
    actual = fit_model(make_learner(name, params), train).predict_proba(train.features)
    assert_allclose(actual[:, 1], references.find_gaussian_process_mode(params, train), atol=1e-3)


COMPARISONS = {
    "lightgbm": partial(compare_probabilities, references.predict_with_lightgbm, 1e-9),
    "xgboost": partial(compare_probabilities, references.predict_with_xgboost, 1e-6),
    "catboost": partial(compare_probabilities, references.predict_with_catboost, 1e-9),
    "logistic": partial(compare_probabilities, references.predict_with_logistic, 1e-4),
    "mlp": partial(compare_probabilities, references.predict_with_mlp, 1e-4),
    "naive_bayes": partial(compare_probabilities, references.predict_with_naive_bayes, 1e-6),
    "random_forest": compare_forests,
    "extra_trees": compare_forests,
    "svm": compare_svms,
    "knn": compare_neighbours,
    "gaussian_process": compare_gaussian_processes,
}
WRAPPERS = [
    name for name, spec in get_learner_specs().items() if spec.distribution not in (None, "numpy")
]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("name", "param"), list_declared_params(WRAPPERS))
def test_a_parameter_means_what_it_means_in_the_library(name, param):
    COMPARISONS[name](name, get_case(name, param)[1])
