"""Synthetic datasets, and helpers for short training runs of any learner."""

import numpy as np

from curvecast.learners.protocol import Context
from curvecast.learners.registry import make_learner
from curvecast.models.reductions import load_model
from curvecast.tabular.dataset import Dataset


def make_dataset(features, labels, n_classes, levels=None, weights=None):
    features = np.ascontiguousarray(features, np.float32)
    levels = np.zeros(features.shape[1]) if levels is None else levels
    levels, labels = np.asarray(levels, np.int32), np.asarray(labels, np.int32)
    return Dataset(features, levels, labels, n_classes, weights)


def make_mixed_rows(n_rows=300, n_classes=3, seed=0):
    """Return 3 numeric and 2 nominal columns with NaNs. The first of each kind is informative."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(n_rows) % n_classes
    numbers = rng.normal(size=(n_rows, 3))
    numbers[:, 0] += 2 * labels
    informative = np.where(rng.random(n_rows) < 0.6, labels % 4, rng.integers(0, 4, n_rows))
    features = np.column_stack([numbers, informative, rng.integers(0, 6, n_rows)])
    features[rng.random(features.shape) < 0.05] = np.nan
    return make_dataset(features, labels, n_classes, levels=[0, 0, 0, 4, 6])


def make_short_learner(name, iterations=6, **params):
    """Return the learner `name`, limited to `iterations` if it is iterative."""
    iteration_param = make_learner(name).iteration_param
    return make_learner(name, params | ({iteration_param: iterations} if iteration_param else {}))


def iter_models(learner, train, validation=None, checkpoint=None, **context):
    validation = train.take(slice(0)) if validation is None else validation
    return learner.improve(train, validation, Context(**context), checkpoint)


def fit_model(learner, train, validation=None, **context):
    *_, last = iter_models(learner, train, validation, **context)
    return last


def reload_model(name, model, **params):
    """Serialize `model`, and load it with the loader of the learner `name`."""
    return load_model(name, params, model.to_artifacts())


def predict_probabilities(model, rows):
    """Predict, and check that the result is a distribution over the classes for each row."""
    predicted = model.predict_proba(rows.features)
    assert predicted.shape == (rows.n_rows, rows.n_classes)
    assert predicted.dtype == np.float64
    assert (predicted >= 0).all()
    np.testing.assert_allclose(predicted.sum(axis=1), 1, atol=1e-6)
    return predicted
