"""Gradient-boosted symmetric trees from CatBoost."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import catboost
import numpy as np
from pydantic import AliasChoices, Field

from curvecast.core.limits import MAX_COUNT, MAX_MAGNITUDE, MIN_POSITIVE
from curvecast.learners.libraries.training import (
    BoosterLearner,
    Steps,
)
from curvecast.learners.protocol import Context, iter_step_ranges
from curvecast.learners.space import Range, Space
from curvecast.models.boosters import (
    CatBoostEstimator,
    make_catboost_pool,
)
from curvecast.models.estimators import Estimator
from curvecast.tabular.dataset import Dataset

PLANNED_ROUNDS = 1000
"""CatBoost derives its learning rate and other defaults from the requested number of rounds.
So each step requests the default number, and a callback stops it."""
MAX_COLUMNS = 300
"""A split costs the same per column however few the rows are: trying all of 10,000 columns would
make a table of 400 rows take most of an hour."""
_LOSSES = {
    "squared_error": "RMSE",
    "absolute_error": "MAE",
    "poisson": "Poisson",
    "tweedie": "Tweedie:variance_power=1.5",
}


class CatBoost(BoosterLearner):
    """Gradient-boosted symmetric trees, with target statistics for nominal columns."""

    version = 1
    space: ClassVar[Space] = {
        "learning_rate": Range(0.03, 0.3),
        "depth": Range(3, 8, is_integer=True),
        "l2_leaf_reg": Range(0.5, 20),
        "max_ctr_complexity": Range(1, 4, is_integer=True),
        "one_hot_max_size": Range(2, 64, is_integer=True),
    }

    n_estimators: int = Field(PLANNED_ROUNDS, ge=1, le=MAX_COUNT, description="Boosting rounds.")
    learning_rate: float | None = Field(
        None,
        ge=1e-6,  # CatBoost reads a rate below float32's epsilon as 0.
        le=1,
        description="Shrinks each tree; null for CatBoost's choice for 1000 rounds.",
    )
    depth: int = Field(
        6,
        ge=1,
        le=16,
        validation_alias=AliasChoices("depth", "max_depth"),
        description="Tree depth. Also accepted as `max_depth`.",
    )
    l2_leaf_reg: float | None = Field(
        None,
        ge=MIN_POSITIVE,
        le=MAX_MAGNITUDE,
        description="L2 penalty on leaf values; null for 3. Sets a null rate to 0.03.",
    )
    random_strength: float = Field(
        1, ge=0, le=MAX_MAGNITUDE, description="Noise added to the scores of splits."
    )
    colsample_bylevel: float | None = Field(
        None,
        ge=MIN_POSITIVE,
        le=1,
        description="Fraction of columns per split; null for all, up to 300.",
    )
    max_bins: int = Field(255, ge=2, le=65_535, description="Maximum bins per numeric column.")
    one_hot_max_size: int = Field(
        2, ge=0, le=255, description="Maximum levels of a nominal column that is one-hot encoded."
    )
    max_ctr_complexity: int = Field(
        4, ge=1, le=8, description="Maximum nominal columns combined into one target statistic."
    )
    boosting_type: Literal["Plain", "Ordered"] = Field(
        "Plain", description="`Ordered` is slower, and overfits small tables less."
    )

    def iter_steps(self, rows: Dataset, context: Context, initial: Estimator | None) -> Steps:
        nominal = np.flatnonzero(rows.levels).tolist()
        targets = {"label": rows.targets, "weight": rows.weights}
        pool = make_catboost_pool(rows.features, nominal, context.threads, **targets)
        params = self._get_library_params(rows, context)
        # Quantize once, not in every step. The public `quantize` has no thread limit.
        options = {name: params[name] for name in ("random_seed", "thread_count")}
        pool._quantize(options | {"border_count": self.max_bins - 1})
        booster, n_trained = None, 0
        for _, stop in iter_step_ranges(self.n_estimators, context):
            while n_trained < stop:
                rounds = min(stop - n_trained, PLANNED_ROUNDS)
                # The previous booster carries its training state, so this continues exactly.
                booster = catboost.CatBoost(params).fit(
                    pool, init_model=booster, callbacks=[_StopCallback(rounds)]
                )
                n_trained += rounds
            yield stop, CatBoostEstimator(booster)

    def _get_library_params(self, rows: Dataset, context: Context) -> dict[str, Any]:
        objective: dict[str, Any] = {
            "loss_function": "Logloss" if rows.n_classes == 2 else "MultiClass"
        }
        if rows.values is not None:  # CatBoost cannot continue a model that began at the average.
            objective = {"loss_function": _LOSSES[self.loss], "boost_from_average": False}
        return self.model_dump(exclude={"n_estimators", "max_bins", "loss"}, exclude_none=True) | {
            **objective,
            "iterations": PLANNED_ROUNDS,
            "colsample_bylevel": self.colsample_bylevel or min(1, MAX_COLUMNS / rows.n_columns),
            "random_seed": context.seed,
            "thread_count": context.threads,
            "logging_level": "Silent",
            "allow_writing_files": False,
        }


@dataclass(frozen=True)
class _StopCallback:
    """A callback that stops training after `rounds`."""

    rounds: int

    def after_iteration(self, info: Any) -> bool:
        return info.iteration < self.rounds
