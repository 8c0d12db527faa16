"""The configurations from which `bench.build_candidates` chooses, for both tasks."""

from typing import Any

from curvecast.tabular.task import Task

_CONSTRUCTED = {"constructed_columns": ["arithmetic", "projections"]}
_STATISTICS = {"constructed_columns": ["statistics"]}
_DEPTHWISE, _LEAFWISE = {"grow_policy": "depthwise"}, {"grow_policy": "leafwise", "max_depth": 16}
_ONE_NETWORK = {"n_members": 1, "max_iter": 128}

NEW_CANDIDATES: list[tuple[str, dict[str, Any]]] = [
    *(
        ("gradient_boosting", {"learning_rate": 0.08, "n_estimators": 512} | params)
        for params in (
            _DEPTHWISE | {"max_depth": 2},
            _DEPTHWISE | {"max_depth": 4, "l2_regularization": 0.2, "min_child_weight": 0.02},
            _DEPTHWISE | {"max_depth": 5, "random_cuts": 1, "l2_regularization": 0.3},
            _DEPTHWISE | {"max_depth": 4} | _CONSTRUCTED,
            _LEAFWISE | {"max_leaf_nodes": 24, "min_child_weight": 2, "max_features": 0.5},
            _LEAFWISE | {"max_leaf_nodes": 48, "random_cuts": 3} | _CONSTRUCTED,
            {"max_depth": 6} | _CONSTRUCTED,
        )
    ),
    ("embedding_mlp", _ONE_NETWORK),
    ("embedding_mlp", _ONE_NETWORK | {"n_frequencies": 16, "frequency_scale": 1} | _STATISTICS),
    ("embedding_mlp", _ONE_NETWORK | {"hidden_units": 64, "n_frequencies": 2, "dropout": 0.05}),
    ("kernel_ridge", {"diagonal": True, "max_centers": 1000, "max_iter": 3} | _STATISTICS),
    (
        "lightgbm",
        {"num_leaves": 15, "constructed_columns": ["statistics", "arithmetic", "projections"]},
    ),
]
"""They compete with the candidates that are shipped now."""

_TALL_BOOSTER = _LEAFWISE | {"learning_rate": 0.1, "max_leaf_nodes": 128, "subsample": 0.5}
_TALL_LIGHTGBM = {"learning_rate": 0.05, "num_leaves": 127, "min_samples_leaf": 8, "reg_lambda": 1}

FIXED_CANDIDATES: dict[Task, list[tuple[str, dict[str, Any]]]] = {
    Task.CLASSIFICATION: [
        ("gradient_boosting", _TALL_BOOSTER),
        ("lightgbm", _TALL_LIGHTGBM | {"colsample_bytree": 0.6, "n_estimators": 2048}),
        ("logistic", {"C": 0.05}),
        ("svm", {"C": 10}),
        ("extra_trees", {"max_features": 0.4, "n_estimators": 256}),
    ],
    Task.REGRESSION: [("gradient_boosting", _TALL_BOOSTER), ("svm", {"C": 10})],
}
"""For tall, wide and tiny tables. No selection table is one, so these are always kept."""
