"""The cases that must be byte-identical on any number of ranks, and their MPI program."""

import json
import sys
from dataclasses import replace
from pathlib import Path

from curvecast.learners.communicator import MpiCommunicator
from curvecast.models.reductions import load_model
from tests.learners.trees.support import (
    CODE_PATHS,
    force_code_path,
    hash_model,
    make_mixed_table,
    train_models,
)

LEARNER_CASES = [
    ("tree", {"max_depth": 7}),
    ("tree", {"max_depth": 5, "criterion": "gini", "pruning": "error", "max_bins": 4}),
    ("tree", {"max_depth": 4, "criterion": "msee", "nominal_splits": "single", "max_features": 1}),
    ("tree", {"max_depth": 4, "multi_class": "one_vs_rest", "pruning": "brier"}),
    ("bagged_trees", {"n_estimators": 5, "max_depth": 5, "max_features": 2}),
    ("bagged_trees", {"n_estimators": 2, "max_depth": 5, "max_features": 1.0, "max_bins": 4}),
    ("bagged_trees", {"n_estimators": 7, "max_depth": 3, "bags": "disjoint"}),
    ("boosted_stumps", {"n_estimators": 8}),
    ("boosted_stumps", {"n_estimators": 3, "max_depth": 5, "min_child_weight": 0}),
    ("boosted_stumps", {"n_estimators": 3, "max_features": 0.5, "l2_regularization": 0}),
    ("boosted_stumps", {"n_estimators": 4, "max_depth": 2, "algorithm": "discrete"}),
    ("gradient_boosting", {"n_estimators": 3, "grow_policy": "symmetric", "sketch_size": 2}),
    ("gradient_boosting", {"n_estimators": 3, "grow_policy": "depthwise", "random_cuts": 2}),
    ("gradient_boosting", {"n_estimators": 3, "grow_policy": "leafwise", "max_leaf_nodes": 20}),
]


def make_tables():
    sorted_rows = make_mixed_table(n_classes=2, weighted=True)
    sorted_rows = sorted_rows.take(sorted_rows.labels.argsort())
    return {
        "absent class": replace(make_mixed_table(), n_classes=4),
        "weighted and sorted": sorted_rows,
        "three rows": make_mixed_table(3, n_classes=2),
    }


def compute_digests(comm):
    """Return, by case, the digests of all models and of a run resumed from the first."""
    digests = {}
    for table_name, train in make_tables().items():
        validation = replace(make_mixed_table(150, 2, True, seed=1), n_classes=train.n_classes)
        for name, params in LEARNER_CASES:
            run = train_models(name, params, train, validation, comm)
            first = load_model(name, params, run[0].to_artifacts())
            resumed = [first, *train_models(name, params, train, validation, comm, first)]
            digests[f"{table_name} {name} {params}"] = [
                list(map(hash_model, r)) for r in (run, resumed)
            ]
    large = make_mixed_table(40_000, n_classes=2)  # Its bin edges come from a sample.
    digests["sampled"] = [hash_model(train_models("tree", {"max_depth": 9}, large, comm=comm)[-1])]
    return digests


if __name__ == "__main__":
    comm, digests_by_path = MpiCommunicator(), {}
    for path_name in CODE_PATHS:
        with force_code_path(path_name):
            digests_by_path[path_name] = compute_digests(comm)
    Path(sys.argv[1], f"{comm.rank}.json").write_text(json.dumps(digests_by_path))
