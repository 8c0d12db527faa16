"""The timed workloads, and their parameters in curvecast, LightGBM, XGBoost and scikit-learn."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import lightgbm
import numpy as np
import xgboost
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

from curvecast.core.arrays import Float32Array, FloatArray
from curvecast.tabular.dataset import Dataset
from curvecast.tabular.task import Task

Predict = Callable[[Float32Array], FloatArray]
LEARNING_RATE = 0.3
BOOTSTRAP_FRACTION = 1 - 1 / math.e


@dataclass(frozen=True)
class Workload:
    learner: str
    depth: int
    rounds: int = 1
    min_leaf: int = 20
    leaves: int | None = None
    """Grown best-first. By default the trees fill their depth."""
    learning_rate: float = LEARNING_RATE

    @property
    def is_forest(self) -> bool:
        return self.learner == "bagged_trees"

    def get_params(self, task: Task) -> dict[str, Any]:
        """For curvecast. A single tree is one per class, which the peers grow in one round."""
        if self.learner == "boosted_stumps":
            params: dict[str, Any] = {"n_estimators": self.rounds, "learning_rate": LEARNING_RATE}
        elif self.learner == "gradient_boosting":
            params = {"n_estimators": self.rounds, "learning_rate": self.learning_rate}
            params |= {"grow_policy": "leafwise" if self.leaves else "depthwise"}
            params |= {"max_leaf_nodes": self.leaves or 2**self.depth, "subsample": 0.4}
            params |= {"min_child_weight": 1}
        elif self.is_forest:
            params = {"n_estimators": self.rounds, "min_samples_leaf": self.min_leaf}
            params |= {"max_features": "sqrt", "smoothing": 20}
        else:
            params = {"min_samples_leaf": self.min_leaf}
            params |= {"multi_class": "one_vs_rest"} if task is Task.CLASSIFICATION else {}
        return {"max_depth": self.depth, **params}

    @property
    def peers(self) -> list[str]:
        return ["LightGBM", "XGBoost", *["scikit-learn"] * self.is_forest]


WORKLOADS = {
    "tree_6": Workload("tree", depth=6),
    "tree_12": Workload("tree", depth=12),
    "stumps": Workload("boosted_stumps", depth=1, rounds=200),
    "boosting_6": Workload("gradient_boosting", depth=6, rounds=300, learning_rate=0.1),
    "boosting_127": Workload(
        "gradient_boosting", depth=24, rounds=300, leaves=127, learning_rate=0.1
    ),
    "forest": Workload("bagged_trees", depth=12, rounds=32, min_leaf=5),
}


def _get_column_fraction(train: Dataset) -> float:
    return math.isqrt(train.n_columns) / train.n_columns


def _get_single_tree_params(workload: Workload) -> dict[str, float]:
    """Shrinking one tree changes its squared error, though not its AUC."""
    return {"learning_rate": 1} if workload.rounds == 1 else {}


def fit_lightgbm(workload: Workload, train: Dataset, cores: int) -> Predict:
    params: dict[str, Any] = {
        "objective": "binary",
        "max_depth": workload.depth,
        "num_leaves": workload.leaves or 2**workload.depth,
        "min_data_in_leaf": workload.min_leaf,
        "learning_rate": workload.learning_rate,
        "num_threads": cores,
        "verbose": -1,
    }
    if train.task is Task.REGRESSION:
        params |= {"objective": "regression"} | _get_single_tree_params(workload)
    elif train.n_classes > 2:
        params |= {"objective": "multiclass", "num_class": train.n_classes}
    if workload.is_forest:
        params |= {"boosting": "rf", "bagging_freq": 1, "bagging_fraction": BOOTSTRAP_FRACTION}
        params |= {"feature_fraction_bynode": _get_column_fraction(train)}
    nominal = np.flatnonzero(train.levels).tolist()
    rows = lightgbm.Dataset(train.features, train.targets, categorical_feature=nominal)
    booster = lightgbm.train(params, rows, workload.rounds)
    return lambda features: np.asarray(booster.predict(features, num_threads=cores))


def fit_xgboost(workload: Workload, train: Dataset, cores: int) -> Predict:
    prior = 1 / train.n_classes
    first_hessian = prior * (1 - prior) * (2 if train.n_classes > 2 else 1)
    params: dict[str, Any] = {
        "objective": "binary:logistic",
        "max_depth": workload.depth,
        "min_child_weight": workload.min_leaf * first_hessian,
        "learning_rate": workload.learning_rate,
        "nthread": cores,
    }
    if workload.leaves:
        params |= {"grow_policy": "lossguide", "max_leaves": workload.leaves}
    if train.task is Task.REGRESSION:
        params |= {"objective": "reg:squarederror", "min_child_weight": workload.min_leaf}
        params |= _get_single_tree_params(workload)
    elif train.n_classes > 2:
        params |= {"objective": "multi:softprob", "num_class": train.n_classes}
    if workload.is_forest:
        params |= {"num_parallel_tree": workload.rounds, "subsample": BOOTSTRAP_FRACTION}
        params |= {"colsample_bynode": _get_column_fraction(train), "learning_rate": 1}
    rows = xgboost.QuantileDMatrix(
        train.features,
        train.targets,
        feature_types=["c" if levels else "q" for levels in train.levels],
        enable_categorical=True,
        nthread=cores,
    )
    return xgboost.train(params, rows, 1 if workload.is_forest else workload.rounds).inplace_predict


def fit_scikit_learn(workload: Workload, train: Dataset, cores: int) -> Predict:
    is_regression = train.task is Task.REGRESSION
    forest = (RandomForestRegressor if is_regression else RandomForestClassifier)(
        workload.rounds,
        max_features="sqrt",
        max_depth=workload.depth,
        min_samples_leaf=workload.min_leaf,
        n_jobs=cores,
        random_state=0,
    )
    forest.fit(train.features, train.targets)
    return forest.predict if is_regression else forest.predict_proba


PEERS = {"LightGBM": fit_lightgbm, "XGBoost": fit_xgboost, "scikit-learn": fit_scikit_learn}
