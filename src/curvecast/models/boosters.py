"""Fitted LightGBM, XGBoost and CatBoost models. Each library is imported on first use."""

import sys
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np

from curvecast.core.arrays import Array, Float32Array, FloatArray
from curvecast.core.learner_specs import translate_import_errors
from curvecast.models.design_matrix import clip_extremes
from curvecast.models.estimators import Estimator
from curvecast.models.protocol import Artifacts

_CATBOOST_PREDICTION_TYPES = dict.fromkeys(("Logloss", "MultiClass"), "Probability")
_CATBOOST_PREDICTION_TYPES |= dict.fromkeys(("Poisson", "Tweedie"), "Exponent")
_hidden_packages: set[str] = set()


def disable_optional_integrations() -> None:
    """Make the boosting libraries load as if their optional dependencies were not installed.

    This saves about a second. It disables their scikit-learn wrappers and pandas support for the
    rest of the process, so call it only in a process that predicts and then exits.
    """
    _hidden_packages.update(("sklearn", "pandas", "dask", "ipywidgets", "IPython"))


def _import_library(name: str) -> Any:
    required = {"pandas"} if name == "catboost" else set()  # Its `Pool` fails without pandas.
    hidden = [package for package in _hidden_packages - required if package not in sys.modules]
    # None in `sys.modules` makes an import raise ModuleNotFoundError.
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        with translate_import_errors(name):
            return import_module(name)
    finally:
        for package in hidden:
            del sys.modules[package]


@dataclass(frozen=True)
class LightGBMEstimator(Estimator):
    """The first `n_rounds` of a `booster` that may since have been trained further."""

    booster: Any
    n_rounds: int

    def predict(self, features: Float32Array, threads: int) -> Array:
        predicted = self.booster.predict(features, num_iteration=self.n_rounds, num_threads=threads)
        return np.asarray(predicted)

    def to_artifacts(self) -> dict[str, bytes]:
        return {"lightgbm.txt": self.booster.model_to_string(self.n_rounds).encode()}

    @classmethod
    def from_artifacts(cls, artifacts: Artifacts) -> Self:
        booster = _import_library("lightgbm").Booster(model_str=artifacts["lightgbm.txt"].decode())
        return cls(booster, booster.current_iteration())


@dataclass(frozen=True)
class XGBoostEstimator(Estimator):
    """The first `n_rounds` of a `full_booster` that may since have been trained further."""

    full_booster: Any
    n_rounds: int

    @cached_property
    def booster(self) -> Any:
        return self.full_booster[: self.n_rounds]  # Slicing copies, so it is deferred until use.

    def predict(self, features: Float32Array, threads: int) -> Array:
        self.booster.set_param({"nthread": threads})
        return self.booster.inplace_predict(clip_extremes(features))

    def to_artifacts(self) -> dict[str, bytes]:
        return {"xgboost.ubj": bytes(self.booster.save_raw("ubj"))}

    @classmethod
    def from_artifacts(cls, artifacts: Artifacts) -> Self:
        content = bytearray(artifacts["xgboost.ubj"])
        booster = _import_library("xgboost").Booster({"nthread": 1}, model_file=content)
        return cls(booster, booster.num_boosted_rounds())


@dataclass(frozen=True)
class CatBoostEstimator(Estimator):
    """A fitted `catboost.CatBoost`."""

    booster: Any

    def predict(self, features: Float32Array, threads: int) -> FloatArray:
        pool = make_catboost_pool(features, self.booster.get_cat_feature_indices(), threads)
        return self.booster.predict(pool, self._prediction_type, thread_count=threads)

    @cached_property
    def _prediction_type(self) -> str:
        loss = self.booster.get_all_params()["loss_function"].partition(":")[0]
        return _CATBOOST_PREDICTION_TYPES.get(loss, "RawFormulaVal")

    def to_artifacts(self) -> dict[str, bytes]:
        with TemporaryDirectory() as directory:  # CatBoost saves only to a path.
            path = Path(directory) / "catboost.cbm"
            self.booster.save_model(path)
            return {path.name: path.read_bytes()}

    @classmethod
    def from_artifacts(cls, artifacts: Artifacts) -> Self:
        booster = _import_library("catboost").CatBoost()
        return cls(booster.load_model(blob=artifacts["catboost.cbm"]))


def make_catboost_pool(features: Array, nominal: list[int], threads: int, **options: Any) -> Any:
    """Return a `catboost.Pool` of `features`, whose `nominal` columns are categorical.

    `options` are passed to the pool, for example `label` and `weight`.
    """
    table: Any = clip_extremes(features).view()  # CatBoost makes its input read-only.
    if nominal:  # CatBoost accepts neither a float nor a missing value as a level.
        import pandas as pd

        table = pd.DataFrame(table)
        for column in nominal:
            codes = np.nan_to_num(features[:, column], nan=-1).astype(np.int32)
            table[column] = pd.Categorical(codes)
    catboost = _import_library("catboost")
    return catboost.Pool(table, cat_features=nominal, thread_count=threads, **options)
