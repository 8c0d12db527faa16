"""The stored curves of a boosting library describe that library's own models."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from curvecast.learners.candidates import load_shipped_candidates
from curvecast.learners.registry import make_learner
from tests.learners.contract_support import fit_model, make_dataset, make_mixed_rows
from tests.learners.libraries import references

REFERENCES = {
    "lightgbm": references.predict_with_lightgbm,
    "xgboost": references.predict_with_xgboost,
    "catboost": references.predict_with_catboost,
}
CANDIDATES = [(name, params) for name, params in load_shipped_candidates() if name in REFERENCES]


def make_rows_with_rare_indicators(n_classes):
    """Return weighted rows, with informative indicators that are set in 10 and in 40 rows."""
    rows = make_mixed_rows(300, n_classes)
    rank_in_class = np.cumsum(rows.labels == 1) * (rows.labels == 1)
    indicators = [(rank_in_class > low) & (rank_in_class <= 4 * low + 10) for low in (0, 10)]
    features = np.column_stack([rows.features, *indicators])
    weights = np.resize([0.5, 1.5], rows.n_rows)
    return make_dataset(features, rows.labels, n_classes, [*rows.levels, 0, 0], weights)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(("name", "params"), CANDIDATES)
def test_a_shipped_candidate_matches_its_library(name, params, n_classes):
    train, params = make_rows_with_rare_indicators(n_classes), params | {"n_estimators": 12}
    if "one_hot_max_size" in params:  # On a quantized pool, one-hot splits get other random noise.
        params |= {"random_strength": 0}
    actual = fit_model(make_learner(name, params), train, seed=7).predict_proba(train.features)
    assert_allclose(actual, REFERENCES[name](params, train, train.features, seed=7), atol=1e-6)


def test_lightgbm_samples_the_rows_for_its_bins_by_the_seed():
    train, params = make_mixed_rows(210_000, 2), {"n_estimators": 1}
    features = train.features[:2000]
    actual = fit_model(make_learner("lightgbm", params), train, threads=2, seed=7)
    expected = references.predict_with_lightgbm(params, train, features, seed=7)
    assert_allclose(actual.predict_proba(features), expected, atol=1e-9)


@pytest.mark.parametrize("subsample", [1, 0.5, 0.01])
def test_lightgbm_predicts_the_priors_if_no_column_can_fill_two_leaves(subsample):
    train = replace(make_mixed_rows(100, 2), labels=(np.arange(100) < 25).astype(np.int32))
    learner = make_learner("lightgbm", {"min_samples_leaf": 56, "subsample": subsample})
    assert_allclose(fit_model(learner, train).predict_proba(train.features)[:, 1], 0.25)
