"""`gradient_boosting` against independent implementations, and the shapes of its trees."""

from dataclasses import replace

import numpy as np
import pytest
import xgboost
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from curvecast.core.errors import InvalidInput
from curvecast.learners.boosting import rounds
from curvecast.learners.registry import make_learner
from tests.learners.contract_support import fit_model, make_dataset, make_mixed_rows
from tests.learners.regression_rows import set_values

EXACT = {"subsample": 1, "max_features": 1.0, "split_noise": 0, "max_bins": 255}
POLICIES = ["depthwise", "symmetric", "leafwise"]


def fit_booster(rows, **params):
    return fit_model(make_learner("gradient_boosting", params), rows)


def make_grid_rows(seed=0, n_rows=2_000, missing_fraction=0):
    """Return few distinct values in each column, so that binning loses nothing."""
    rng = np.random.default_rng(seed)
    features = rng.integers(12, size=(n_rows, 4)).astype(np.float32)
    signal = np.sin(features[:, 0]) + (features[:, 1] - 5) * (features[:, 2] - 6) / 9
    features[rng.random(features.shape) < missing_fraction] = np.nan
    values = signal + rng.normal(size=n_rows)
    return make_dataset(features, values > 0, 2), values


def list_levels(ensemble):
    """Return the split nodes of the first tree, by depth."""
    levels, indices = [], np.array([0])
    while len(indices := indices[~ensemble.get_leaf_mask()[indices]]):
        levels.append(nodes := ensemble.nodes[indices])
        indices = np.append(nodes["child"], nodes["child"] + 1)
    return levels


@pytest.mark.parametrize("missing_fraction", [0, 0.2])
@pytest.mark.parametrize("is_regression", [False, True])
def test_depthwise_trees_equal_those_of_xgboost(is_regression, missing_fraction):
    rows, values = make_grid_rows(missing_fraction=missing_fraction)
    rows = set_values(rows, values) if is_regression else rows
    params = {"max_depth": 3, "learning_rate": 0.3, "min_child_weight": 5.1}
    model = fit_booster(
        rows, n_estimators=8, grow_policy="depthwise", l2_regularization=0, **params, **EXACT
    )
    params |= {"lambda": 0, "base_score": rows.targets.mean(), "nthread": 1}
    params["objective"] = "reg:squarederror" if is_regression else "binary:logistic"
    reference = xgboost.train(params, xgboost.DMatrix(rows.features, rows.targets), 8)
    expected = reference.inplace_predict(rows.features)
    assert_allclose(model.predict(rows.features)[:, -1], expected, atol=2e-3)


def test_a_symmetric_tree_has_one_cut_for_each_level():
    bits = np.random.default_rng(0).integers(2, size=(2_000, 6))
    values = bits @ np.arange(1.0, 7) + 6 * bits[:, 0] * bits[:, 5]
    rows = set_values(make_dataset(bits, np.zeros(2_000), 2), values)
    model = fit_booster(rows, n_estimators=1, max_depth=4, grow_policy="symmetric", **EXACT)
    levels = list_levels(model.ensemble)
    assert [len(np.unique(level[["column", "threshold"]])) for level in levels] == [1] * 4
    assert len(levels[-1]) == 8


def test_a_leafwise_tree_spends_its_leaves_where_the_gain_is():
    rows, _ = make_grid_rows()
    rows = set_values(rows, (rows.features[:, 1] > 8) * 1.5 ** rows.features[:, 0].astype(float))
    rows = set_values(rows, rows.values + rows.features[:, 2] / 100)
    errors = {}
    for policy in ("depthwise", "leafwise"):
        params = {"max_depth": 20, "max_leaf_nodes": 12, "learning_rate": 1, "l2_regularization": 0}
        model = fit_booster(rows, n_estimators=1, grow_policy=policy, **params, **EXACT)
        assert model.ensemble.get_leaf_mask().sum() == 12
        errors[policy] = np.var(model.predict(rows.features)[:, 0] - rows.targets)
    assert errors["leafwise"] < 0.7 * errors["depthwise"]


def test_one_tree_a_round_separates_more_classes_than_the_sketch_has():
    train, test = make_mixed_rows(2_000, 12), make_mixed_rows(500, 12, seed=1)
    model = fit_booster(train, n_estimators=64, learning_rate=0.2, sketch_size=2)
    assert len(model.model.ensemble.roots) == 64
    assert np.mean(model.predict(test.features).argmax(axis=1) == test.labels) > 0.75


@given(
    seed=st.integers(0, 1000),
    policy=st.sampled_from(POLICIES),
    sign=st.sampled_from([1, -1]),
    is_regression=st.booleans(),
)
def test_a_constrained_column_never_moves_the_wrong_way(seed, policy, sign, is_regression):
    rows, values = make_grid_rows(seed, 400, missing_fraction=0.1)
    rows = set_values(rows, values) if is_regression else rows
    sweep = np.repeat(rows.features[:50, None], 14, axis=1)
    sweep[:, :, 0] = np.arange(-1, 13)
    changes = []
    for constraints in ({0: sign}, {}):
        params = {"grow_policy": policy, "monotone_constraints": constraints, "learning_rate": 0.3}
        outputs = fit_booster(rows, n_estimators=24, **params).predict(sweep.reshape(-1, 4))
        changes.append(sign * np.diff(outputs[:, -1].reshape(50, 14)))
    assert changes[0].min() >= -1e-12
    assert changes[0].max() > 0
    assert changes[1].min() < -0.01


@pytest.mark.parametrize(
    ("n_classes", "index", "params"),
    [
        (3, 0, {}),
        (2, 3, {}),
        (2, 5, {}),
        (2, 0, {"svd_components": 2}),
        (2, 0, {"constructed_columns": ["arithmetic"]}),
    ],
)
def test_a_constraint_that_cannot_hold_is_rejected(n_classes, index, params):
    with pytest.raises(InvalidInput, match="`monotone_constraints`"):
        fit_booster(make_mixed_rows(n_classes=n_classes), monotone_constraints={index: 1}, **params)


@pytest.mark.parametrize("fraction", [0.25, 0.5, 0.8])
def test_row_sampling_is_unbiased_and_prefers_large_gradients(fraction):
    magnitudes = np.tile([0, 2_000], 100_000)
    draws = magnitudes.copy()
    rounds.draw_multiplicities(draws, magnitudes.mean(), fraction, 7, 0)
    small, large = draws.reshape(-1, 2).T
    assert [small.mean(), large.mean()] == pytest.approx([1, 1], abs=0.03)
    assert np.mean(small > 0) < np.mean(large > 0)
    assert np.mean(draws > 0) == pytest.approx(fraction, abs=0.1)


def test_a_row_that_has_nearly_all_the_weight_does_not_overflow_the_sums():
    rows, values = make_grid_rows(n_rows=50)
    rows = replace(set_values(rows, values), weights=np.append(1e9, np.ones(49)))
    model = fit_booster(rows, n_estimators=200, subsample=0.25)
    assert model.predict(rows.features)[0, 0] == pytest.approx(rows.targets[0], abs=1e-3)
