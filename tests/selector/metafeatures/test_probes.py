from dataclasses import replace

import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import euclidean_distances, log_loss, roc_auc_score
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier

from curvecast.metrics.calibration import softmax
from curvecast.selector.metafeatures import smooth_probes
from curvecast.selector.metafeatures.describe import describe_rows
from curvecast.selector.metafeatures.grower import TreeParams, grow_tree
from curvecast.selector.metafeatures.probe_dataset import build_probe_dataset
from curvecast.selector.metafeatures.probes import PROBES, calibrate_scores
from tests.selector.metafeatures.tables import (
    describe_dataset,
    make_blobs,
    make_dataset,
    split_rows,
)


def fit_estimator(estimator, data):
    return estimator.fit(data.inputs[:, data.train].T, data.labels[data.train])


@pytest.mark.parametrize(
    ("probe", "reference"),
    [
        (smooth_probes.run_logistic, LogisticRegression(alpha=2)),
        (smooth_probes.run_lda, LinearDiscriminantAnalysis()),
        (smooth_probes.run_qda, QuadraticDiscriminantAnalysis()),
        (smooth_probes.run_naive_bayes, GaussianNB()),
    ],
)
def test_smooth_probes_agree_with_sklearn(probe, reference):
    data = build_probe_dataset(*split_rows(make_blobs()))
    expected = fit_estimator(reference, data).predict_proba(data.inputs[:, data.holdout].T)
    assert np.abs(softmax(probe(data)).T - expected).mean() < 0.005


def test_the_kernel_probe_agrees_with_sklearn():
    data = build_probe_dataset(*split_rows(make_blobs()))
    train, holdout = data.inputs[:, data.train].T, data.inputs[:, data.holdout].T
    gamma = 2 / euclidean_distances(train, squared=True).mean()
    ridge = KernelRidge(alpha=smooth_probes.KERNEL_RIDGE, kernel="rbf", gamma=gamma)
    expected = ridge.fit(train, (data.one_hot - data.prior).T).predict(holdout).T + data.prior
    assert smooth_probes.run_kernel_ridge(data) == pytest.approx(expected, abs=1e-3)


def test_landmarkers_agree_with_sklearn():
    rows = make_blobs()
    data, measures = build_probe_dataset(*split_rows(rows)), describe_dataset(rows)
    holdout, labels = data.inputs[:, data.holdout].T, data.labels[data.holdout]
    nearest = fit_estimator(KNeighborsClassifier(1), data)
    assert measures["landmark_1nn"] == pytest.approx(nearest.score(holdout, labels))
    stumps = [
        DecisionTreeClassifier(max_depth=1)
        .fit(bins[data.train, None], data.labels[data.train])
        .score(bins[data.holdout, None], labels)
        for bins in data.bins
    ]
    assert measures["landmark_average_node"] == pytest.approx(np.mean(stumps))
    assert measures["landmark_best_node"] > measures["landmark_worst_node"]


@pytest.mark.parametrize("n_classes", [2, 4])
def test_grower_partitions_rows_like_sklearn(n_classes):
    data = build_probe_dataset(*split_rows(make_blobs(n_classes=n_classes)))
    rng = np.random.default_rng(0)
    weights, bins = rng.random(data.n_train) + 0.5, data.bins[:, data.train].T
    tree = grow_tree(data.bins, data.one_hot * weights, weights, TreeParams(max_depth=3), rng)
    reference = DecisionTreeClassifier(max_depth=3).fit(bins, data.labels[data.train], weights)
    pairings = set(zip(tree.leaves[data.train], reference.apply(bins), strict=True))
    assert len(pairings) == reference.get_n_leaves() == len(set(tree.leaves))


def test_tree_measures_of_a_conjunction():
    features = np.random.default_rng(0).integers(2, size=(400, 3))
    measures = describe_dataset(make_dataset(features, features[:, 0] & features[:, 1]))
    assert measures["tree_nodes"] == 5
    assert measures["tree_leaves"] == 3
    assert measures["tree_branch_length_min"] == 1
    assert measures["tree_branch_length_max"] == 2
    assert measures["tree_input_uses_min"] == 0
    assert measures["tree_input_uses_max"] == 1


def test_probes_distinguish_an_interaction_from_a_sum():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(4000, 6))
    product = describe_dataset(make_dataset(features, features[:, 0] * features[:, 1] > 0))
    for additive in ("linear", "lda", "naive_bayes", "stumps"):
        assert product[f"probe_{additive}_auc_loss"] > 0.4
    for interacting in ("qda", "knn", "rbf", "forest", "extra_trees", "boosting"):
        assert product[f"probe_{interacting}_auc_loss"] < 0.15
    total = describe_dataset(make_dataset(features, features.sum(axis=1) > 0))
    assert total["probe_linear_log_loss"] < total["probe_forest_log_loss"] / 2
    curve = [total[f"probe_boosting{size}_error"] for size in ("_quarter", "", "_large")]
    assert curve[0] > curve[1] > curve[2]


def test_no_probe_finds_a_signal_in_wide_noise():
    rng = np.random.default_rng(0)
    measures = describe_dataset(
        make_dataset(rng.normal(size=(1200, 1000)), rng.integers(2, size=1200))
    )
    for name in PROBES:
        assert measures[f"probe_{name}_auc_loss"] == pytest.approx(0.5, abs=0.1)
        assert measures[f"probe_{name}_log_loss"] == pytest.approx(np.log(2), abs=0.03)


def test_reweighted_holdout_estimates_scores_on_the_full_validation_set():
    rng = np.random.default_rng(0)
    labels = rng.random(20_000) < 0.03
    train, validation = split_rows(
        make_dataset(rng.normal(size=(20_000, 2)) + labels[:, None], labels)
    )
    measures = describe_rows(train, validation, 20_000)
    model = LogisticRegression().fit(train.features[:2400], train.labels[:2400])
    predicted = model.predict_proba(validation.features)[:, 1]
    auc, loss = roc_auc_score(validation.labels, predicted), log_loss(validation.labels, predicted)
    assert measures["probe_linear_large_auc_loss"] == pytest.approx(1 - auc, abs=0.015)
    assert measures["probe_linear_large_log_loss"] == pytest.approx(loss, rel=0.08)


def test_holdout_rotation_reduces_variance_without_leakage():
    def iter_auc_losses(rows_are_exchangeable):
        for seed in range(12):
            rng = np.random.default_rng(seed)
            noise = make_dataset(rng.normal(size=(120, 3)), rng.integers(2, size=120))
            yield describe_rows(*split_rows(noise), 120, rows_are_exchangeable)[
                "probe_knn_auc_loss"
            ]

    once, rotated = (np.array(list(iter_auc_losses(rotate))) for rotate in (False, True))
    assert rotated.mean() == pytest.approx(0.5, abs=0.05)
    assert rotated.std() < 0.8 * once.std()


def test_probes_respect_row_weights():
    rng = np.random.default_rng(0)
    features, is_flipped = rng.normal(size=(800, 2)), rng.random(800) < 0.5
    rows = make_dataset(
        features, (features[:, 0] > 0) ^ is_flipped, weights=np.where(is_flipped, 1e-3, 1.0)
    )
    weighted, unweighted = describe_dataset(rows), describe_dataset(replace(rows, weights=None))
    for name in PROBES:
        assert weighted[f"probe_{name}_error"] < 0.1
        assert unweighted[f"probe_{name}_error"] > 0.35


def test_calibrated_probabilities_do_not_depend_on_the_rows_label():
    data = build_probe_dataset(*split_rows(make_blobs(n_classes=2)))
    scores = smooth_probes.run_lda(data)
    labels = data.labels.copy()
    labels[data.n_train] ^= 1
    before, after = (
        calibrate_scores(data, scores),
        calibrate_scores(replace(data, labels=labels), scores),
    )
    assert np.array_equal(before[:, 0], after[:, 0])
    assert not np.array_equal(before, after)
