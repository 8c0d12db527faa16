"""The contract of every learner that has a regression form."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.metrics import r2_score
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor

from curvecast.core.errors import InvalidInput
from curvecast.core.learner_specs import get_learner_specs
from curvecast.learners.communicator import SingleProcessCommunicator
from curvecast.learners.registry import get_learner_class, make_learner
from tests.learners.contract_support import (
    fit_model,
    iter_models,
    make_dataset,
    make_mixed_rows,
    make_short_learner,
    reload_model,
)
from tests.learners.regression_rows import compute_digests, make_regression_rows, set_values

pytestmark = pytest.mark.filterwarnings("error")

SPECS = get_learner_specs()
TRAIN, TEST = make_regression_rows(), make_regression_rows(seed=1)
NOISE = np.random.default_rng(0).random(TRAIN.n_rows)
FASTER = {
    "gradient_boosting": {"learning_rate": 0.3},
    "catboost": {"learning_rate": 0.3},
    "mlp": {"learning_rate_init": 0.02},
}


@pytest.fixture(
    params=[name for name in SPECS if "regression" in SPECS[name].tasks], scope="module"
)
def name(request):
    get_learner_class(request.param)
    return request.param


def fit_and_predict(name, train, test=TEST, iterations=32, **params):
    model = fit_model(make_short_learner(name, iterations, **FASTER.get(name, {}) | params), train)
    outputs = model.predict(test.features)
    assert outputs.shape == (test.n_rows, 1)
    assert_array_equal(reload_model(name, model, **params).predict(test.features), outputs)
    return train.scale.decode(outputs[:, 0])


@pytest.mark.parametrize(("factor", "offset"), [(1, 0), (1e-9, 0), (1e12, -5e12), (1, 1e10)])
def test_learns_a_signal_at_any_scale(name, factor, offset):
    train = set_values(TRAIN, factor * TRAIN.values + offset)
    assert r2_score(TEST.values, (fit_and_predict(name, train) - offset) / factor) > 0.75


def test_resuming_and_stopping_early_give_the_same_models(name):
    learner = make_short_learner(name, 4)
    first, *later = iter_models(learner, TRAIN)
    resumed = iter_models(learner, TRAIN, checkpoint=reload_model(name, first))
    for model, expected in zip(resumed, later, strict=True):
        shorter = fit_model(make_short_learner(name, model.iteration), TRAIN)
        for other in (model, shorter):
            assert_array_equal(other.predict(TEST.features), expected.predict(TEST.features))


def test_weights_resolve_conflicting_targets(name):
    both = TRAIN.take(np.tile(np.arange(TRAIN.n_rows), 2))
    both = set_values(both, np.append(TRAIN.values, -TRAIN.values))
    weighted = replace(both, weights=np.repeat([1, 1e-3], TRAIN.n_rows))
    assert np.median(fit_and_predict(name, weighted)) == pytest.approx(
        np.median(TEST.values), rel=0.1
    )


EDGE_CASES = {
    "a constant target": replace(TRAIN, values=np.full(TRAIN.n_rows, 3.0)),
    "constant features": replace(TRAIN, features=np.zeros_like(TRAIN.features)),
    "one outlier": set_values(TRAIN, np.append(TRAIN.values[1:], 1e12)),
    "nearly all zeros": set_values(TRAIN, 1.0 * (NOISE < 0.01)),
    "uneven weights": replace(TRAIN, weights=10 ** (12 * NOISE - 6)),
    "two rows": TRAIN.take(slice(2)),
}


@pytest.mark.parametrize("params", [{}, {"target_transform": "log"}])
def test_edge_cases_give_finite_predictions(name, params):
    for case, rows in EDGE_CASES.items():
        assert np.isfinite(fit_and_predict(name, rows, iterations=2, **params)).all(), case


def make_numeric_rows(seed):
    """Return few distinct values in each column, so that binning loses nothing."""
    features = np.random.default_rng(seed).integers(20, size=(500, 3))
    noise = np.random.default_rng(seed + 9).normal(size=500)
    return set_values(make_dataset(features, np.zeros(500), 2), features @ [1, -2, 0.5] + noise)


@pytest.mark.parametrize(
    ("learner", "params", "reference", "tolerance"),
    [
        (
            "tree",
            {"max_depth": 4, "smoothing": 0},
            DecisionTreeRegressor(max_depth=4, min_samples_leaf=3),
            1e-4,
        ),
        (
            "boosted_stumps",
            {"n_estimators": 30, "l2_regularization": 0},
            GradientBoostingRegressor(n_estimators=30, learning_rate=0.3, max_depth=1),
            1e-4,
        ),
        ("sfo_logistic", {"segments": 1, "l2": 0, "tol": 0}, LinearRegression(), 1e-3),
        ("logistic", {"C": 0.1, "tol": 1e-8}, Ridge(10), 1e-5),
        ("svm", {"epsilon": 0.3, "gamma": 0.2}, SVR(epsilon=0.3, gamma=0.2), 1e-2),
    ],
)
def test_predictions_agree_with_scikit_learn(learner, params, reference, tolerance):
    rows = make_numeric_rows(0)
    z_scores = (rows.features - rows.features.mean(axis=0)) / rows.features.std(axis=0)
    actual = fit_model(make_learner(learner, params), rows).predict(rows.features)[:, 0]
    assert_allclose(actual, reference.fit(z_scores, rows.targets).predict(z_scores), atol=tolerance)


def test_a_tree_does_not_split_a_node_with_one_value():
    rows = make_numeric_rows(0)
    rows = set_values(rows, 5.0 * (rows.features[:, 0] > 12))
    assert len(fit_model(make_learner("tree"), rows).ensemble.nodes) == 3


@pytest.mark.parametrize("learner", [name for name in SPECS if SPECS[name].losses])
def test_each_loss_fits_its_own_statistic(learner):
    rows = make_mixed_rows(2_000, 2)
    rates = 1 + 2 * rows.labels
    is_large = np.random.default_rng(0).random(2_000) < 0.25
    rows = set_values(
        replace(rows, features=rows.labels[:, None].astype(np.float32), levels=rows.levels[:1]),
        rates * (1 + 8.0 * is_large),
    )
    for loss, ratio in {"poisson": 3, "tweedie": 3, "absolute_error": 1}.items():
        predicted = fit_and_predict(learner, rows, rows, 96, loss=loss)
        assert predicted == pytest.approx(ratio * rates, rel=0.15), loss


def test_the_log_transform_restores_the_mean_unless_the_median_is_asked_for():
    rows = make_numeric_rows(0)
    noise = np.exp(np.random.default_rng(3).normal(size=rows.n_rows))
    rows = set_values(rows, np.exp(rows.features[:, 0] / 10) * noise)
    mean, median = (
        fit_and_predict("logistic", rows, rows, target_transform=kind).mean()
        for kind in ("log", "log_median")
    )
    assert mean == pytest.approx(rows.values.mean())
    assert median / mean == pytest.approx(np.exp(-0.5), abs=0.1)


@pytest.mark.parametrize(
    ("learner", "params", "rows"),
    [
        ("tree", {"one_vs_rest": True}, TRAIN),
        ("boosted_stumps", {"algorithm": "discrete"}, TRAIN),
        ("lightgbm", {"loss": "poisson"}, set_values(TRAIN, -TRAIN.values)),
        ("tree", {"target_transform": "log1p"}, set_values(TRAIN, -TRAIN.values)),
        ("lightgbm", {"loss": "poisson"}, make_mixed_rows()),
        ("tree", {"target_transform": "log"}, make_mixed_rows()),
    ],
)
def test_a_parameter_that_does_not_apply_is_named(learner, params, rows):
    with pytest.raises(InvalidInput, match=f"`{next(iter(params))}`"):
        fit_model(make_learner(learner, params), rows)


def test_models_have_the_same_bytes_on_three_ranks(tmp_path):
    program = [sys.executable, "-m", "mpi4py", "-m", "tests.learners.regression_rows", tmp_path]
    expected = compute_digests(SingleProcessCommunicator())
    mpiexec = Path(sys.executable).with_name("mpiexec")
    subprocess.run(
        [mpiexec, "-n", "3", *program], check=True, cwd=Path(__file__).parents[2], timeout=300
    )
    assert len(set(expected)) == len(expected)
    assert [json.loads(path.read_text()) for path in tmp_path.iterdir()] == [expected] * 3
