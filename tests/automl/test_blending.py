import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import confusion_matrix, f1_score, roc_auc_score

from curvecast.automl.blending import (
    N_BLOCKS,
    OutOfFoldPredictions,
    assign_blocks,
    cross_fit,
    fit_mixture,
)
from curvecast.metrics.assessment import assess_predictions
from curvecast.metrics.calibration import (
    Calibration,
    apply_decision_weights,
)
from curvecast.metrics.metric import Metric
from curvecast.metrics.objectives import ClassificationObjective
from curvecast.metrics.objectives.base import MAX_MEMBERS


def make_targets(labels, n_classes=2, metric=Metric.ROC_AUC):
    return ClassificationObjective(labels.astype(np.int32), None, metric, n_classes)


def sample_labels(n_rows, n_classes=2, seed=0, imbalance=0.0, metric=Metric.ROC_AUC):
    """Return true probabilities, and targets drawn from them."""
    rng = np.random.default_rng(seed)
    odds = np.exp(1.5 * rng.normal(size=(n_rows, n_classes)) - imbalance * np.arange(n_classes))
    probabilities = odds / odds.sum(axis=1, keepdims=True)
    labels = (rng.random((n_rows, 1)) > probabilities.cumsum(axis=1)).sum(axis=1)
    return probabilities, make_targets(labels, n_classes, metric)


@given(st.floats(0.3, 1.6), st.integers(2, 6))
def test_temperature_scaling_undoes_over_and_under_confidence(distortion, n_classes):
    probabilities, targets = sample_labels(20_000, n_classes)
    distorted = Calibration(distortion).apply(probabilities)
    assert targets.fit_calibration(distorted).power * distortion == pytest.approx(1, abs=0.06)


def test_perfectly_classified_rows_do_not_make_a_model_certain():
    targets = make_targets(np.arange(20) % 2)
    probabilities = 0.1 + 0.8 * np.eye(2)[targets.targets]
    assert 0.95 < targets.fit_calibration(probabilities).apply(probabilities).max() < 0.99


@given(st.integers(1, 40), st.integers(1, 200), st.integers(0, 9))
def test_blend_weights_are_sparse_and_sum_to_one(n_models, n_rows, seed):
    likelihoods = np.random.default_rng(seed).uniform(1e-9, 1, (n_models, n_rows))
    weights = make_targets(np.zeros(n_rows)).fit_blend_weights(likelihoods)
    assert weights.sum() == pytest.approx(1)
    assert weights.min() >= 0
    assert 1 <= np.count_nonzero(weights) <= MAX_MEMBERS


def test_blend_weights_recover_the_mixture_that_generated_the_labels():
    probabilities, (first, second, _) = zip(
        *(sample_labels(20_000, 5, seed) for seed in range(3)), strict=True
    )
    targets = make_targets(np.where(np.arange(20_000) % 4 > 0, first.targets, second.targets), 5)
    likelihoods = np.array(list(map(targets.select_terms, probabilities)))
    weights = targets.fit_blend_weights(likelihoods)
    assert weights == pytest.approx([0.75, 0.25, 0], abs=0.03)


@pytest.mark.parametrize(
    ("metric", "n_classes"), [(Metric.F1, 2), (Metric.MCC, 2), (Metric.BALANCED_ACCURACY, 4)]
)
def test_decision_weights_beat_the_argmax_on_new_rows(metric, n_classes):
    probabilities, targets = sample_labels(5_000, n_classes, 0, 8 / n_classes, metric)
    weights = targets.fit_decision_weights(probabilities)
    probabilities, targets = sample_labels(50_000, n_classes, 1, 8 / n_classes, Metric.ACCURACY)
    weighted = apply_decision_weights(probabilities, weights)
    assert (
        targets.compute_score(metric, weighted)
        > targets.compute_score(metric, probabilities) + 0.02
    )
    assert targets.fit_decision_weights(probabilities) == []


def test_cross_fitting_removes_the_selection_bias():
    def compute_scores(seed):
        targets, calibrate = sample_labels(120, seed=seed)[1], OutOfFoldPredictions.calibrate
        seeds = range(1_000 + 100 * seed, 1_060 + 100 * seed)
        guesses = [sample_labels(120, seed=other)[0].astype(np.float32) for other in seeds]
        mixture = fit_mixture([calibrate(p, targets) for p in guesses], targets)
        masks = [assign_blocks(120) != block for block in range(N_BLOCKS)]
        without_block = [[calibrate(p, targets, mask) for mask in masks] for p in guesses]
        cross_fitted, _ = cross_fit(without_block, targets)
        return [targets.compute_score(Metric.ROC_AUC, p) for p in (mixture.outputs, cross_fitted)]

    in_sample, cross_fitted = np.mean([compute_scores(seed) for seed in range(8)], axis=0)
    assert in_sample > 0.62
    assert cross_fitted == pytest.approx(0.5, abs=0.05)


def test_an_assessment_agrees_with_scikit_learn():
    probabilities, targets = sample_labels(3_000, metric=Metric.F1)
    predicted = (probabilities[:, 1] > 0.3).astype(int)
    assessment = assess_predictions(targets, probabilities, predicted)
    assert assessment.score == pytest.approx(f1_score(targets.targets, predicted))
    assert assessment.confusion == confusion_matrix(targets.targets, predicted).tolist()
    false_rates, true_rates = np.array(assessment.roc).T
    auc = roc_auc_score(targets.targets, probabilities[:, 1])
    assert np.trapezoid(true_rates, false_rates) == pytest.approx(auc, abs=0.003)
    assert np.ptp(assessment.calibration, axis=1).max() < 0.08


def test_the_confidence_interval_has_its_nominal_coverage():
    probabilities, targets = sample_labels(60_000)
    samples = [slice(start, start + 300) for start in range(0, 60_000, 300)]
    results = [assess_predictions(targets[s], probabilities[s]) for s in samples]
    true_score = targets.compute_score(Metric.ROC_AUC, probabilities)
    assert 0.9 <= np.mean([result.low <= true_score <= result.high for result in results]) <= 0.99
