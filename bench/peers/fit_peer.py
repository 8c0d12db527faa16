"""Fit one peer: `python fit_peer.py SYSTEM DIRECTORY SECONDS CORES`.

It runs in the peers' environment, and so does not import curvecast. The timing excludes imports and
reading: each `fit_*` function returns its start time, and a function that predicts.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd


def predict_frame(model, metric: str, rows: pd.DataFrame) -> pd.DataFrame:
    """Return the predictions of a scikit-learn style `model`, in curvecast's columns."""
    if metric == "rmse":
        return pd.DataFrame(model.predict(rows), columns=["prediction"])
    return pd.DataFrame(model.predict_proba(rows), columns=model.classes_).add_prefix(
        "probability_"
    )


def fit_flaml(train: pd.DataFrame, metric: str, seconds: float, cores: int, directory: Path):
    from flaml import AutoML

    automl, start = AutoML(), time.monotonic()
    options = {"time_budget": seconds, "metric": metric, "n_jobs": cores, "seed": 0, "verbose": 0}
    task = "regression" if metric == "rmse" else "classification"
    automl.fit(dataframe=train, label="target", task=task, **options)
    return start, partial(predict_frame, automl, metric)


def fit_autogluon(
    train: pd.DataFrame, metric: str, seconds: float, cores: int, directory: Path, **options
):
    import fastai  # noqa: F401 (Its neural networks are required, and their import is not timed.)
    import torch  # noqa: F401
    from autogluon.tabular import TabularPredictor

    kind = {"roc_auc": "binary", "log_loss": "multiclass", "rmse": "regression"}[metric]
    start = time.monotonic()
    predictor = TabularPredictor("target", kind, metric, str(directory / "models"), verbosity=0)
    predictor.fit(train, time_limit=seconds, num_cpus=cores, **options)
    names = {
        "trained": predictor.model_names(),
        "failed": list(predictor.model_failures()["model"]),
    }
    (directory / "models.json").write_text(json.dumps(names))
    if metric == "rmse":
        return start, lambda rows: predictor.predict(rows).to_frame("prediction")
    return start, lambda rows: predictor.predict_proba(rows).add_prefix("probability_")


def fit_catboost(train: pd.DataFrame, metric: str, seconds: float, cores: int, directory: Path):
    """Fit with the default parameters and no time limit."""
    from catboost import CatBoostClassifier, CatBoostRegressor

    start, features = time.monotonic(), train.drop(columns="target")
    nominal = list(features.select_dtypes("category"))

    def encode_nominal(rows: pd.DataFrame) -> pd.DataFrame:
        return rows.assign(
            **{name: rows[name].astype(object).fillna("").astype(str) for name in nominal}
        )

    model_class = CatBoostRegressor if metric == "rmse" else CatBoostClassifier
    model = model_class(thread_count=cores, verbose=0, allow_writing_files=False)
    model.fit(encode_nominal(features), train["target"], cat_features=nominal)
    return start, lambda rows: predict_frame(model, metric, encode_nominal(rows))


SYSTEMS: dict[str, Callable] = {
    "flaml": fit_flaml,
    "autogluon": fit_autogluon,
    "autogluon_best": partial(
        fit_autogluon, presets="best_quality", num_stack_levels=0, dynamic_stacking=False
    ),
    "catboost": fit_catboost,
}


def main(system: str, directory: Path, seconds: float, cores: int) -> None:
    train, test = (pd.read_parquet(directory / f"{part}.parquet") for part in ("train", "test"))
    for name in train.drop(columns="target").select_dtypes(exclude=["number", "bool"]):
        train[name] = train[name].astype("category")
        is_seen = test[name].isin(train[name].cat.categories)
        test[name] = test[name].astype(object).where(is_seen).astype(train[name].dtype)
    metric = "roc_auc" if train["target"].nunique() == 2 else "log_loss"
    metric = "rmse" if pd.api.types.is_float_dtype(train["target"]) else metric
    start, predict = SYSTEMS[system](train, metric, seconds, cores, directory)
    elapsed = time.monotonic() - start
    predict(test.drop(columns="target")).to_csv(directory / "out.csv", index=False)
    (directory / "timing.json").write_text(json.dumps({"seconds": elapsed}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4]))
