"""FLAML's zero-shot configuration for a table, in the parameters of our library wrappers."""

from pathlib import Path
from typing import Any

import pandas as pd
from flaml.default import suggest_config

from curvecast.tabular.dataset import TEST_FRACTION, VALIDATION_FRACTION

_LEARNERS = {"lgbm": "lightgbm", "xgboost": "xgboost", "xgb_limitdepth": "xgboost"}
_LEARNERS |= {"rf": "random_forest", "extra_tree": "extra_trees"}
_PARAM_NAMES = {"min_child_samples": "min_samples_leaf", "max_leaves": "max_leaf_nodes"}


def suggest_flaml_candidate(path: Path) -> dict[str, Any]:
    frame = pd.read_parquet(path).sample(
        frac=1 - TEST_FRACTION - VALIDATION_FRACTION, random_state=0
    )
    labels = frame.pop("target")
    [config] = suggest_config("classification", frame, labels.to_numpy(), "all", k=1)
    params = {
        _PARAM_NAMES.get(name, name): value for name, value in config["hyperparameters"].items()
    }
    if "log_max_bin" in params:
        params["max_bins"] = 2 ** params.pop("log_max_bin") - 1
    if config["class"] == "xgboost":
        params |= {"grow_policy": "lossguide", "max_depth": 64}
    return {"learner": _LEARNERS[config["class"]], "params": params, "baseline": "flaml_zero_shot"}
