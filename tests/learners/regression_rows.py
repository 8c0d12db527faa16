"""Regression rows, and a program that writes each rank's digests of our learners' models."""

import hashlib
import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from curvecast.learners.communicator import MpiCommunicator
from curvecast.learners.registry import make_learner
from curvecast.tabular.target import bin_values
from curvecast.tabular.target_scale import TargetScale
from tests.learners.contract_support import fit_model, make_mixed_rows

RANK_CASES = [
    ("tree", {"pruning": "error"}),
    ("bagged_trees", {"n_estimators": 4}),
    ("bagged_trees", {"n_estimators": 3, "bags": "disjoint"}),
    ("boosted_stumps", {"n_estimators": 20}),
    ("boosted_stumps", {"n_estimators": 6, "max_depth": 5, "target_transform": "log"}),
    ("gradient_boosting", {"n_estimators": 12, "max_depth": 3, "monotone_constraints": {0: 1}}),
    (
        "gradient_boosting",
        {"n_estimators": 4, "max_depth": 3, "constructed_columns": ["arithmetic", "projections"]},
    ),
    ("sfo_logistic", {}),
    ("sfo_logistic", {"svd_components": 3}),
]


def make_regression_rows(n_rows=400, seed=0, transform=lambda values: values):
    """Return rows whose target is `transform` of a number, a level and a little noise."""
    rows, rng = make_mixed_rows(n_rows, seed=seed), np.random.default_rng(seed)
    features = np.nan_to_num(rows.features).astype(np.float64)
    signal = features[:, 0] + 2 * (features[:, 3] == 1)
    return set_values(rows, transform(10 + signal + 0.3 * rng.normal(size=n_rows)))


def set_values(rows, values):
    bins = bin_values("target", values)
    scale = TargetScale.fit(values, np.arange(len(values)))
    return replace(rows, values=values, scale=scale, labels=bins, n_classes=int(bins.max()) + 1)


def compute_digests(comm):
    rows = make_regression_rows(6_000, transform=np.exp)
    digests = []
    for weights in (None, np.random.default_rng(0).integers(4, size=rows.n_rows) / 3):
        parts = replace(rows, weights=weights).split_validation(uses_validation=True)
        shards = [part.shard(comm.rank, comm.size) for part in parts]
        for name, params in RANK_CASES:
            artifacts = fit_model(make_learner(name, params), *shards, comm=comm).to_artifacts()
            digests.append(hashlib.sha256(b"".join(artifacts.values())).hexdigest())
    return digests


if __name__ == "__main__":
    communicator = MpiCommunicator()
    Path(sys.argv[1], f"{communicator.rank}.json").write_text(
        json.dumps(compute_digests(communicator))
    )
