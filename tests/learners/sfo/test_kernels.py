"""Each kernel is compared with a reference implementation in NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, log_softmax

from curvecast.learners.sfo.sums import (
    UNIT,
    add_bin_scores,
    add_to_bins,
    add_to_cells,
    apply_softmax_loss,
)
from curvecast.models.sfo import compute_linear_scores, evaluate_inputs, make_inputs

shapes = given(n_rows=st.integers(0, 50), n_classes=st.sampled_from([2, 3, 7]))


def make_targets(n_rows, n_classes):
    """Return a generator, labels, weights and the one-hot labels of the outputs."""
    rng = np.random.default_rng(n_rows)
    labels = rng.integers(n_classes, size=n_rows, dtype=np.int32)
    one_hot = np.eye(n_classes)[labels][:, int(n_classes == 2) :]
    return rng, labels, rng.random(n_rows, dtype=np.float32) * 2, one_hot


@shapes
def test_inputs_and_their_scores(n_rows, n_classes):
    rng, *_, one_hot = make_targets(n_rows, n_classes)
    features = rng.choice(np.float32([-3e38, -1, 0, 0.5, 2, 3, 3e38, np.nan]), (n_rows, 3))
    inputs = make_inputs(np.array([2, 0, 1]), [-1, 2, np.inf], [3, 2, np.inf], [0.25, 0, 1])
    rows = rng.permutation(n_rows)[: n_rows // 2]
    level, missing, number = features[rows].T.astype(float)
    ramp = np.where(np.isnan(number), 0.25, np.interp(number, [-1, 3], [0, 1]))
    values = np.column_stack([ramp, level == 2, np.isnan(missing)])
    np.testing.assert_array_equal(evaluate_inputs(inputs, features, rows), values)
    coefficients = rng.normal(size=(4, one_hot.shape[1]))
    scores = compute_linear_scores(inputs, coefficients, features, rows)
    np.testing.assert_allclose(scores, coefficients[0] + values @ coefficients[1:])


@shapes
def test_softmax_loss_matches_scipy(n_rows, n_classes):
    rng, labels, weights, one_hot = make_targets(n_rows, n_classes)
    scores = rng.normal(size=one_hot.shape) * 10
    logs = log_softmax(np.pad(scores, ((0, 0), (int(n_classes == 2), 0))), axis=1)
    expected = expit(scores) if n_classes == 2 else np.exp(logs)
    residuals = np.empty(scores.shape, np.int64)
    loss = apply_softmax_loss(scores, labels, weights, residuals) / UNIT
    assert loss == pytest.approx(-weights @ logs[np.arange(n_rows), labels], abs=1e-5)
    np.testing.assert_allclose(scores, expected)
    np.testing.assert_allclose(residuals / UNIT, weights[:, None] * (one_hot - expected), atol=1e-7)


@given(n_rows=st.integers(0, 50), width=st.integers(1, 4))
def test_sums_over_bins(n_rows, width):
    rng = np.random.default_rng(n_rows)
    bins, columns = rng.integers(256, size=(n_rows, 5), dtype=np.uint8), np.uint64([4, 1, 2])
    one_hot = np.eye(256, dtype=np.int64)[bins[:, columns]]
    tables, scores = rng.normal(size=(3, 256, width)), np.ones((n_rows, width))
    add_bin_scores(bins, columns, tables, scores)
    np.testing.assert_allclose(scores, 1 + np.einsum("rcb,cbk->rk", one_hot, tables))
    amounts = rng.integers(-(2**40), 2**40, (n_rows, width))
    histograms = np.ones(tables.shape, np.int64)
    add_to_bins(bins, columns, amounts, histograms)
    np.testing.assert_array_equal(histograms, 1 + np.einsum("rcb,rk->cbk", one_hot, amounts))


@shapes
def test_cells(n_rows, n_classes):
    rng, labels, weights, one_hot = make_targets(n_rows, n_classes)
    values = rng.uniform(-0.2, 1.2, (n_rows, 2)).clip(0, 1)
    probabilities = rng.uniform(-0.2, 1.2, one_hot.shape).clip(0, 1)
    cells = np.zeros((2, one_hot.shape[1], 5, 4, 4), np.int64)
    add_to_cells(values, probabilities, labels, weights, cells)
    edges = [np.linspace(-1 / 8, 9 / 8, 6), np.linspace(0, 1, 5)]
    for j, k in np.ndindex(cells.shape[:2]):
        nonzero_weights = weights * (values[:, j] > 0)
        for statistic, amount in enumerate([1, values[:, j], probabilities[:, k], one_hot[:, k]]):
            expected, *_ = np.histogram2d(
                values[:, j], probabilities[:, k], edges, weights=nonzero_weights * amount
            )
            np.testing.assert_allclose(cells[j, k, :, :, statistic] / UNIT, expected, atol=1e-5)
