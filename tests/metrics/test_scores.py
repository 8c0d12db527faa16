import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from curvecast.metrics.metric import TASK_METRICS, Metric, get_default_metric
from curvecast.metrics.scores import score, score_all

# Franklin (2018), Table 1.4: the probability of "walk" given to the rows of each class.
WALKS = [0.857, 0.155, 0.397, 0.681, 0.812, 0.592, 0.812, 0.579, 0.891, 0.665]
DRIVES = [0.136, 0.473, 0.335, 0.361, 0.845, 0.364, 0.839, 0.675, 0.373, 0.299]


def make_binary_probabilities(positive):
    return np.column_stack([1 - np.array(positive), positive])


def make_predictions(seed, n_classes):
    """Return labels, informative probabilities with ties, and integer weights that include 0."""
    rng = np.random.default_rng(seed)
    labels = np.arange(240) % n_classes
    votes = rng.integers(1, 6, (240, n_classes)) + 2 * np.eye(n_classes)[labels]
    return labels, votes / votes.sum(axis=1, keepdims=True), rng.integers(0, 4, 240)


def test_reproduces_franklins_worked_example():
    scores = score_all(np.repeat([1, 0], 10), make_binary_probabilities(WALKS + DRIVES))
    expected = {
        "roc_auc": 0.72,
        "accuracy": 0.75,
        "recall": 0.8,
        "precision": 8 / 11,
        "specificity": 0.7,
        "youden": 0.5,
        "discriminant_power": 0.5348,
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=5e-5)


@given(st.integers(0, 1000), st.integers(2, 5))
def test_agrees_with_scikit_learn(seed, n_classes):
    labels, probabilities, weights = make_predictions(seed, n_classes)
    predicted = probabilities.argmax(axis=1)
    positive_classes = [1] if n_classes == 2 else range(n_classes)

    def score_probabilities(metric):
        return [
            metric(labels == k, probabilities[:, k], sample_weight=weights)
            for k in positive_classes
        ]

    def score_labels(metric, **options):
        return [
            metric(labels == k, predicted == k, sample_weight=weights, **options)
            for k in positive_classes
        ]

    expected = {
        "roc_auc": score_probabilities(metrics.roc_auc_score),
        "auprc": score_probabilities(metrics.average_precision_score),
        "one_minus_rmse": 1 - np.sqrt(score_probabilities(metrics.brier_score_loss)),
        "log_loss": metrics.log_loss(labels, probabilities, sample_weight=weights),
        "accuracy": metrics.accuracy_score(labels, predicted, sample_weight=weights),
        "balanced_accuracy": metrics.balanced_accuracy_score(
            labels, predicted, sample_weight=weights
        ),
        "precision": score_labels(metrics.precision_score),
        "recall": score_labels(metrics.recall_score),
        "specificity": score_labels(metrics.recall_score, pos_label=False),
        "f1": score_labels(metrics.f1_score),
        "mcc": score_labels(metrics.matthews_corrcoef),
    }
    scores = score_all(labels, probabilities, weights)
    for name, values in expected.items():
        assert scores[name] == pytest.approx(np.mean(values)), name


@given(st.integers(0, 1000), st.integers(2, 5))
def test_integer_weights_equal_repeated_rows(seed, n_classes):
    labels, probabilities, weights = make_predictions(seed, n_classes)
    repeated = score_all(labels.repeat(weights), probabilities.repeat(weights, axis=0))
    assert score_all(labels, probabilities, weights) == pytest.approx(repeated)


@pytest.mark.parametrize("metric", TASK_METRICS["classification"])
def test_score_equals_its_entry_in_score_all(metric):
    rows = make_predictions(0, 3)
    assert score(metric, *rows) == score_all(*rows)[metric]


def test_rmsa_is_the_root_mean_square_of_one_minus_error():
    value = score(Metric.RMSA, np.array([1, 0]), make_binary_probabilities([0.8, 0.4]))
    assert value == pytest.approx(np.sqrt((0.8**2 + 0.6**2) / 2))


def test_undefined_precision_is_excluded_from_combo():
    scores = score_all(np.array([0, 0, 1]), make_binary_probabilities([0.1, 0.2, 0.3]))
    assert scores["precision"] is scores["mcc"] is scores["discriminant_power"] is None
    defined_metrics = ["roc_auc", "accuracy", "recall", "specificity", "one_minus_rmse", "rmsa"]
    assert scores["combo"] == pytest.approx(np.mean([scores[name] for name in defined_metrics]))


def test_absent_class_is_excluded_from_the_average():
    scores = score_all(np.array([0, 2]), np.array([[0.8, 0.1, 0.1], [0.1, 0.1, 0.8]]))
    assert scores["roc_auc"] == scores["recall"] == scores["f1"] == 1


@pytest.mark.parametrize("label", [0, 1])
def test_rows_of_one_class_have_no_auc(label):
    scores = score_all(
        np.full(3, label), make_binary_probabilities([0.1, 0.6, 0.7]), np.array([0.1, 0.7, 0.3])
    )
    assert scores["roc_auc"] is scores["youden"] is scores["mcc"] is None
    assert scores["log_loss"] > 0


def test_empty_input_has_no_scores():
    empty_rows = np.empty(0, np.int32), np.empty((0, 3))
    assert set(score_all(*empty_rows).values()) == {None}
    assert score(Metric.ACCURACY, *empty_rows) is None


def test_zero_probability_has_finite_log_loss():
    assert 30 < score(Metric.LOG_LOSS, np.array([1]), make_binary_probabilities([0.0])) < 40


def test_default_metrics_and_their_directions():
    assert get_default_metric(2) is Metric.ROC_AUC
    assert (get_default_metric(3), get_default_metric(1)) == (Metric.LOG_LOSS, Metric.RMSE)
    losses = {metric for metric in Metric if not metric.higher_is_better}
    assert losses == {"log_loss", "rmse", "mae", "rmsle", "mape"}
