"""Generated tables and training helpers for the tests of the tree learners."""

import hashlib
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np

from curvecast.learners.communicator import SingleProcessCommunicator
from curvecast.learners.protocol import Context
from curvecast.learners.registry import make_learner
from curvecast.tabular.dataset import Dataset

CODE_PATHS = {
    "default": {},
    "histograms": {"grower.LARGE_NODE_ROWS": 1, "bagged_trees.MAX_REPLICATED_CELLS": 0},
    "mixed": {"grower.LARGE_NODE_ROWS": 60, "redistribution.TRANSFER_BYTES": 2000},
    "batches": {
        "grower.LARGE_NODE_ROWS": 1,
        "split_finder.MAX_CACHED_CELLS": 0,
        "split_finder.BATCH_CELLS": 1500,
        "bagged_trees.MAX_REPLICATED_CELLS": 0,
    },
}
"""Constants that force small tables onto the code paths of large ones. None may change a model."""


@contextmanager
def force_code_path(name):
    with ExitStack() as stack:
        if name != "default":
            constant = "curvecast.learners.boosting.gradient_boosting.MAX_REPLICATED_CELLS"
            stack.enter_context(patch(constant, 0))
        for constant, value in CODE_PATHS[name].items():
            stack.enter_context(patch(f"curvecast.learners.trees.{constant}", value))
        yield


def make_mixed_table(n_rows=600, n_classes=3, weighted=False, seed=0):
    """Return continuous, tied, sparse, constant and nominal columns, with missing values."""
    rng = np.random.default_rng(seed)
    levels = np.int32([0, 0, 0, 0, 0, 3, 12, 400, 0])
    x = rng.normal(size=(n_rows, len(levels)))
    x[:, 2] = x[:, 2].round()
    x[:, 3] *= rng.random(n_rows) < 0.15
    x[:, 4] = 7
    for column in np.flatnonzero(levels):
        x[:, column] = (rng.random(n_rows) ** 2 * levels[column]).astype(int)
    signal = x[:, 0] + x[:, 1] * x[:, 2] + 2 * x[:, 3] + x[:, 6] % 3 + rng.normal(size=n_rows) / 2
    labels = (signal.argsort().argsort() * n_classes // n_rows).astype(np.int32)
    x[:, [0, 6]] = np.where(rng.random((n_rows, 2)) < 0.1, np.nan, x[:, [0, 6]])
    weights = np.exp(3 * rng.normal(size=n_rows)) * (rng.random(n_rows) < 0.9) if weighted else None
    return Dataset(x.astype(np.float32), levels, labels, n_classes, weights)


def make_table(features, labels, levels=None, weights=None):
    features = np.array(features, np.float32).reshape(len(labels), -1)
    levels = np.int32(levels or [0] * features.shape[1])
    return Dataset(features, levels, np.int32(labels), max(int(max(labels)) + 1, 2), weights)


def train_models(name, params, train, validation=None, comm=None, checkpoint=None, seed=0):
    comm = comm or SingleProcessCommunicator()
    validation = validation or train.take(slice(0))
    shards = (rows.shard(comm.rank, comm.size) for rows in (train, validation))
    return list(make_learner(name, params).improve(*shards, Context(comm, seed=seed), checkpoint))


def fit_model(name, params, train, validation=None, seed=0):
    return train_models(name, params, train, validation, seed=seed)[-1]


def hash_model(model):
    return hashlib.sha256(b"".join(model.to_artifacts().values())).hexdigest()
