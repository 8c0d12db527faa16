"""The network's hand-written gradients and optimizer, against plain NumPy."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import r2_score

from curvecast.learners.network import layers
from curvecast.learners.network.training import NetworkTrainer, Parameters, TrainingRows
from curvecast.learners.registry import make_learner
from curvecast.models.robust_inputs import RobustEncoder
from tests.learners.contract_support import fit_model, make_dataset, make_mixed_rows
from tests.learners.regression_rows import set_values


def compute_loss(p, rows, indices):
    """Return the sum of the members' mean losses, in float64."""
    inputs = rows.inputs[indices].astype(np.float64)
    turns = inputs[..., rows.sources] * p.frequencies[:, None] + p.phases[:, None]
    values = np.concatenate([inputs, np.sin(2 * np.pi * turns)], axis=2) * p.scales[:, None]
    for weights, biases in (p[3:5], p[5:7]):
        values = values @ weights + biases[:, None]
        values = values / (1 + np.exp(-values))
    outputs, targets = values @ p.output_weights + p.output_biases[:, None], rows.targets[indices]
    if rows.is_regression:
        losses = (outputs - targets)[..., 0] ** 2 / 2
    else:
        padded = outputs if outputs.shape[2] > 1 else np.pad(outputs, [(0, 0), (0, 0), (1, 0)])
        losses = np.logaddexp.reduce(padded, axis=2) - (outputs * targets).sum(axis=2)
    return (losses * rows.weights[indices]).mean(axis=1).sum()


@pytest.mark.parametrize(("n_outputs", "is_regression"), [(1, True), (1, False), (3, False)])
def test_gradients_equal_finite_differences(n_outputs, is_regression):
    rng = np.random.default_rng(0)
    targets = np.eye(3, dtype=np.float32)[rng.integers(3, size=30), :n_outputs]
    inputs, weights = rng.standard_normal((30, 3), np.float32), rng.random(30, np.float32)
    rows = TrainingRows(inputs, np.array([0, 2, 0]), targets, weights, is_regression)
    shapes = [6], [3], [3], [6, 9], [9], [9, 9], [9], [9, n_outputs], [n_outputs]
    exact = Parameters(*(0.6 * rng.normal(size=(2, *shape)) for shape in shapes))
    indices = rng.integers(30, size=(2, 11))
    gradients = NetworkTrainer(rows, exact, 11, 0, rng).add_gradients(indices)
    for name, array in exact._asdict().items():
        expected = np.empty(array.shape)
        for index in np.ndindex(array.shape):
            shifted = array.copy()
            shifted[index] += 1e-6
            after = compute_loss(exact._replace(**{name: shifted}), rows, indices)
            expected[index] = (after - compute_loss(exact, rows, indices)) / 1e-6
        assert_allclose(getattr(gradients, name), expected, atol=5e-3, rtol=5e-3, err_msg=name)


def test_adamw_updates_only_its_range():
    state = np.random.default_rng(0).random((5, 20), np.float32)
    values, gradients, means, squares, averages = before = state.copy()
    layers.apply_adamw(state, 4, 20, 0.1, 0.9, 0.25)
    means, squares = 0.9 * means + 0.1 * gradients, 0.98 * squares + 0.02 * gradients**2
    values = 0.9 * values - 0.1 * means / np.sqrt(squares)
    expected = np.array([values, 0 * gradients, means, squares, 0.75 * averages + 0.25 * values])
    assert_allclose(state, np.hstack([before[:, :4], expected[:, 4:]]), atol=1e-6)


def test_embeddings_fit_a_periodic_signal_that_the_plain_network_cannot():
    features = np.random.default_rng(0).uniform(0, 40, size=(1_500, 1))
    rows = set_values(make_dataset(features, np.zeros(1_500), 2), np.sin(features[:, 0]))
    train, test, scores = rows.take(slice(1_000)), rows.take(slice(1_000, None)), []
    for n_frequencies in (0, 16):
        params = {"n_frequencies": n_frequencies, "frequency_scale": 3, "n_members": 1}
        model = fit_model(make_learner("embedding_mlp", params | {"max_iter": 16}), train)
        scores.append(r2_score(test.targets, model.predict(test.features)))
    assert scores[0] < 0.3
    assert scores[1] > 0.9


def test_an_outlier_hardly_changes_the_inputs_of_other_rows():
    rows = make_mixed_rows()
    features = rows.features.copy()
    features[0, 1] = 1e30
    clean, dirty = (
        RobustEncoder.fit(replace(rows, features=values)).transform(values)
        for values in (rows.features, features)
    )
    assert_allclose(dirty[1:], clean[1:], atol=0.05)
    assert abs(dirty).max() <= 3
