import json
import subprocess
import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from sklearn.ensemble import (
    AdaBoostClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.metrics import log_loss
from sklearn.tree import DecisionTreeClassifier
from threadpoolctl import threadpool_limits

from curvecast.core.errors import InvalidInput, TooLarge
from curvecast.learners.protocol import Context
from curvecast.learners.registry import make_learner
from curvecast.models.tree_ensemble import NODE, ROOT
from curvecast.models.trees import load_model
from curvecast.tabular.dataset import Dataset
from tests.learners.contract_support import reload_model
from tests.learners.trees.exactness import LEARNER_CASES
from tests.learners.trees.support import (
    fit_model,
    hash_model,
    make_mixed_table,
    make_table,
    train_models,
)


def make_grid_table(n_classes, weighted=False, n_rows=3000, seed=0):
    """Return a table with so few distinct values that binning is lossless."""
    rng = np.random.default_rng(seed)
    x = rng.integers(100, size=(n_rows, 5))
    signal = x[:, 0] + x[:, 1] * (x[:, 2] > 40) + 25 * rng.normal(size=n_rows)
    labels = signal.argsort().argsort() * n_classes // n_rows
    return make_table(x, labels, weights=rng.uniform(0.1, 3, n_rows) if weighted else None)


@pytest.mark.parametrize("criterion", ["entropy", "gini"])
@pytest.mark.parametrize("n_classes", [2, 4])
def test_a_tree_equals_scikit_learns(criterion, n_classes):
    rows = make_grid_table(n_classes, weighted=True)
    params = {"criterion": criterion, "max_depth": 5, "min_samples_leaf": 25}
    reference = DecisionTreeClassifier(**params).fit(rows.features, rows.labels, rows.weights)
    model = fit_model("tree", params | {"smoothing": 0}, rows)
    expected = reference.predict_proba(rows.features)
    np.testing.assert_allclose(model.predict_proba(rows.features), expected, atol=1e-6)


@pytest.mark.parametrize("depth", [1, 3])
def test_newton_boosting_equals_scikit_learns(depth):
    rows = make_grid_table(2)
    params = {"max_depth": depth, "learning_rate": 0.3, "l2_regularization": 1e-9}
    reference = HistGradientBoostingClassifier(max_iter=5, min_samples_leaf=1, **params)
    with threadpool_limits(1):
        expected = reference.fit(rows.features, rows.labels).predict_proba(rows.features)
    extra_params = {"n_estimators": 5, "max_delta_step": 100, "min_child_weight": 0}
    model = fit_model("boosted_stumps", params | extra_params, rows)
    np.testing.assert_allclose(model.predict_proba(rows.features), expected, atol=1e-4)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_discrete_boosting_equals_scikit_learns_adaboost(n_classes):
    rows = make_grid_table(n_classes, weighted=True)
    reference = AdaBoostClassifier(n_estimators=12).fit(rows.features, rows.labels, rows.weights)
    model = fit_model("boosted_stumps", {"algorithm": "discrete", "n_estimators": 12}, rows)
    votes = model.ensemble.values[model.ensemble.roots["node"]].max(axis=1)
    np.testing.assert_allclose(votes, reference.estimator_weights_, atol=1e-3)
    assert (model.predict_proba(rows.features).argmax(1) == reference.predict(rows.features)).all()


def test_a_forest_is_as_good_as_scikit_learns():
    train, test = make_grid_table(3), make_grid_table(3, seed=1)
    params = {"n_estimators": 40, "min_samples_leaf": 10, "max_features": "sqrt"}
    reference = RandomForestClassifier(**params, random_state=0).fit(train.features, train.labels)
    model = fit_model("bagged_trees", params, train)
    losses = [log_loss(test.labels, m.predict_proba(test.features)) for m in (model, reference)]
    assert losses[0] < 1.02 * losses[1]


def test_disjoint_bags_average_the_trees_of_every_kth_row():
    rows = make_grid_table(2)
    params = {"max_depth": 2, "max_features": 1.0, "smoothing": 3, "min_samples_leaf": 1}
    bags = fit_model("bagged_trees", params | {"bags": "disjoint", "n_estimators": 3}, rows)
    trees = [fit_model("tree", params, rows.take(np.arange(k, rows.n_rows, 3))) for k in range(3)]
    expected = np.mean([tree.predict_proba(rows.features) for tree in trees], axis=0)
    np.testing.assert_allclose(bags.predict_proba(rows.features), expected, atol=1e-6)


def test_smoothing_shrinks_a_leaf_towards_its_parent():
    rows = make_table([0, 0, 0, 1], [0, 0, 0, 1])
    model = fit_model("tree", {"smoothing": 2, "min_samples_leaf": 1}, rows)
    root = (1 + 0.5) / (4 + 1)
    expected = [2 * root / (3 + 2), (1 + 2 * root) / (1 + 2)]
    assert model.predict_proba(np.float32([[0], [1]]))[:, 1] == pytest.approx(expected)


def find_min_pruned_loss(ensemble, node, leaves, labels, loss):
    """Return the minimum loss of any pruning below `node`, and a mask of the rows that reach it."""
    child = ensemble.nodes["child"][node]
    subtree_loss, reached = np.inf, leaves == node
    if child != node:
        sides = [
            find_min_pruned_loss(ensemble, side, leaves, labels, loss)
            for side in (child, child + 1)
        ]
        subtree_loss, reached = sides[0][0] + sides[1][0], sides[0][1] | sides[1][1]
    proba = np.tile(ensemble.values[node], (reached.sum(), 1))
    return min(subtree_loss, loss(proba, labels[reached])), reached


@pytest.mark.parametrize(
    ("pruning", "loss"),
    [
        ("error", lambda proba, labels: (proba.argmax(1) != labels).sum()),
        ("brier", lambda proba, labels: ((proba - np.eye(3)[labels]) ** 2).sum()),
    ],
)
def test_pruning_minimises_the_validation_loss(pruning, loss):
    train, validation = make_mixed_table(), make_mixed_table(300, seed=1)
    full = fit_model("tree", {"smoothing": 1}, train).ensemble
    pruned = fit_model("tree", {"smoothing": 1, "pruning": pruning}, train, validation)
    best, _ = find_min_pruned_loss(
        full, 0, full.find_leaves(validation.features, 0), validation.labels, loss
    )
    assert loss(pruned.predict_proba(validation.features), validation.labels) == pytest.approx(best)
    assert len(pruned.ensemble.nodes) < len(full.nodes)
    assert make_learner("tree", {"pruning": pruning}).uses_validation
    assert not make_learner("tree").uses_validation


def test_adaboost_stops_at_zero_error_and_does_not_resume():
    rows, params = make_table([0, 1, 2, 3], [0, 0, 1, 1]), {"algorithm": "discrete"}
    (model,) = train_models("boosted_stumps", params, rows)
    assert model.ensemble.values.max() == pytest.approx(np.log((1 + 1e-5) / 1e-5))
    assert (
        train_models("boosted_stumps", params, rows, checkpoint=load_model(model.to_artifacts()))
        == []
    )


def test_adaboost_stops_at_chance_error():
    rows = make_table([0, 0, 1, 1], [0, 1, 0, 1])
    (model,) = train_models("boosted_stumps", {"algorithm": "discrete"}, rows)
    assert (model.predict_proba(rows.features) == 0.5).all()


def test_missing_values_are_a_signal_or_else_follow_the_majority():
    params, missing = {"smoothing": 0, "min_samples_leaf": 1}, np.float32([[np.nan]])
    for values, labels, expected in [
        ([1, 2, 3, np.nan], [0, 0, 0, 1], 1),
        ([1, 2, 3, np.nan], [1, 0, 0, 1], 1),
        ([1, 2, 3, 4], [0, 1, 1, 1], 1),
        ([1, 2, 3, 4], [0, 0, 0, 1], 0),
    ]:
        model = fit_model("tree", params | {"max_depth": 1}, make_table(values, labels))
        assert model.predict_proba(missing)[0, 1] == pytest.approx(expected, abs=1e-9)


def test_a_node_samples_more_columns_if_all_are_constant():
    features = np.zeros((100, 50))
    features[50:, 37] = 1
    rows = make_table(features, features[:, 37])
    ensemble = fit_model("bagged_trees", {"n_estimators": 5, "max_features": 2}, rows).ensemble
    assert (ensemble.nodes["column"][ensemble.roots["node"]] == 37).all()


@pytest.mark.parametrize(("name", "params"), LEARNER_CASES)
def test_models_ignore_zero_weight_rows_and_weight_scale(name, params):
    rows, validation = make_mixed_table(weighted=True), make_mixed_table(seed=1)
    labels = np.where(rows.weights == 0, 0, rows.labels).astype(np.int32)
    other = replace(rows, labels=labels, weights=rows.weights * 2.0**900)
    assert hash_model(fit_model(name, params, other, validation)) == hash_model(
        fit_model(name, params, rows, validation)
    )


def iter_edge_case_tables():
    rng = np.random.default_rng(0)
    rows = make_mixed_table(200)
    yield replace(rows, weights=10.0 ** rng.uniform(-300, 300, 200))
    yield replace(rows, labels=rows.labels * 0)
    yield replace(rows, features=np.full_like(rows.features, np.nan))
    yield make_mixed_table(1, 2)
    yield make_mixed_table(5, 2)
    yield make_mixed_table(150, 100)
    yield make_table(rng.integers(30_000, size=300), np.arange(300) % 2, levels=[30_000])
    yield make_table(rng.choice([-3.4e38, 3.4e38, 1e-45, 0], 50), np.arange(50) % 2)
    yield make_table(rng.normal(size=(12, 10_000)), np.arange(12) % 2)


@pytest.mark.parametrize(("name", "params"), LEARNER_CASES)
def test_edge_case_tables_give_valid_probabilities(name, params):
    for rows in iter_edge_case_tables():
        rows.features.flags.writeable = False
        proba = reload_model(name, fit_model(name, params, rows, rows)).predict_proba(rows.features)
        assert proba.shape == (rows.n_rows, rows.n_classes)
        assert (proba >= 0).all()
        np.testing.assert_allclose(proba.sum(axis=1), 1)


def test_histograms_of_a_wide_table_with_many_classes_stay_small():
    rng = np.random.default_rng(0)
    features = rng.random((2100, 400), np.float32)
    rows = Dataset(features, np.zeros(400, np.int32), np.arange(2100, dtype=np.int32) % 100, 100)
    tracemalloc.start()
    fit_model("tree", {"max_depth": 1, "criterion": "gini"}, rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    full_histogram_bytes = 400 * 256 * 100 * 8
    assert peak < full_histogram_bytes / 4


def test_threads_and_batches_do_not_change_predictions():
    model = fit_model("boosted_stumps", {"n_estimators": 5, "max_depth": 3}, make_mixed_table())
    rows = make_mixed_table(30_000, seed=1).features
    expected = model.predict_proba(rows)
    assert (model.predict_proba(rows, threads=3) == expected).all()
    assert (model.predict_proba(rows[7:8]) == expected[7:8]).all()
    assert model.predict_proba(rows[:0]).shape == (0, 3)


def test_invalid_rows_are_rejected():
    rows = make_mixed_table(20)
    with pytest.raises(InvalidInput, match="weight 0"):
        fit_model("tree", {}, replace(rows, weights=np.zeros(20)))
    with pytest.raises(InvalidInput, match="9 columns"):
        fit_model("tree", {}, rows).predict_proba(rows.features[:, :8])
    with pytest.raises(TooLarge, match="sample"):
        next(make_learner("tree").improve(replace(rows, rows_after=2**29), rows, Context()))


@pytest.fixture(scope="module")
def artifacts():
    return fit_model(
        "bagged_trees", {"n_estimators": 2, "max_depth": 3}, make_mixed_table()
    ).to_artifacts()


@pytest.mark.parametrize(
    ("name", "field", "index", "value"),
    [
        ("roots.bin", "node", 0, 10**6),
        ("roots.bin", "first_class", 0, 1),
        ("nodes.bin", "column", 0, 9),
        ("nodes.bin", "subset", 0, 10**6),
        ("nodes.bin", "child", 1, 0),
        ("nodes.bin", "child", 0, 2**32 - 1),
        ("nodes.bin", "threshold", -1, 0),
        ("nodes.bin", "subset", -1, 1),
    ],
)
def test_an_index_out_of_bounds_is_rejected(artifacts, name, field, index, value):
    records = np.frombuffer(artifacts[name], ROOT if name == "roots.bin" else NODE).copy()
    records[field][index] = value
    with pytest.raises(InvalidInput, match="damaged"):
        load_model(artifacts | {name: records.tobytes()})


def test_a_missing_truncated_or_mismatched_artifact_is_rejected(artifacts):
    wider = json.dumps(json.loads(artifacts["trees.json"]) | {"width": 1}).encode()
    damaged = [artifacts | {"trees.json": wider}]
    for name in artifacts:
        damaged.append({key: value for key, value in artifacts.items() if key != name})
        damaged.append(artifacts | {name: artifacts[name][:-4]})
    for corrupt in damaged:
        with pytest.raises(InvalidInput, match="damaged"):
            load_model(corrupt)


def test_stored_names_and_record_layouts_are_stable(artifacts):
    assert list(artifacts) == ["trees.json", "roots.bin", "nodes.bin", "subsets.bin", "values.bin"]
    manifest = json.loads(artifacts["trees.json"])
    assert list(manifest) == ["n_columns", "baseline", "link", "iteration", "finished", "width"]
    assert manifest["link"] == "share"
    boosted = fit_model("boosted_stumps", {"n_estimators": 1}, make_mixed_table())
    assert json.loads(boosted.to_artifacts()["trees.json"])["link"] == "softmax"
    assert NODE.descr == [
        ("column", "<u4"),
        ("threshold", "<f4"),
        ("subset", "<u4"),
        ("child", "<u4"),
    ]
    assert ROOT.descr == [("node", "<u4"), ("first_class", "<u4")]


def test_prediction_with_cached_kernels_imports_no_trainer_and_no_scipy_linalg(artifacts, tmp_path):
    for name, content in artifacts.items():
        (tmp_path / name).write_bytes(content)
    program = """
import sys, pathlib, numpy, curvecast.models.sfo, curvecast.models.trees
artifacts = {path.name: path.read_bytes() for path in pathlib.Path().iterdir()}
curvecast.models.trees.load_model(artifacts).predict_proba(numpy.zeros((3, 9), numpy.float32))
print(*sys.modules)
"""
    for _ in range(2):  # The first run may have to compile the kernels.
        output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert "scipy.linalg" not in output.split()
    assert "curvecast.learners" not in output.split()
