"""Gradient-boosted trees from LightGBM."""

from typing import Any, ClassVar

import lightgbm
import numpy as np
from pydantic import Field

from curvecast.core.limits import MAX_COUNT, MAX_MAGNITUDE, MIN_POSITIVE
from curvecast.learners.libraries.training import (
    BoosterLearner,
    Steps,
)
from curvecast.learners.protocol import Context, iter_step_ranges
from curvecast.learners.space import Choice, Range, Space
from curvecast.models.boosters import (
    LightGBMEstimator,
)
from curvecast.models.estimators import Estimator
from curvecast.tabular.dataset import Dataset

_LOSSES = {"squared_error": "l2", "absolute_error": "l1"}


class LightGBM(BoosterLearner):
    """Gradient-boosted trees, grown leaf by leaf."""

    version = 2
    space: ClassVar[Space] = {
        "learning_rate": Range(0.02, 0.3),
        "num_leaves": Range(3, 256, is_integer=True),
        "min_samples_leaf": Range(2, 100, is_integer=True),
        "colsample_bytree": Range(0.2, 1, log=False),
        "reg_lambda": Range(0.001, 30),
        "extra_trees": Choice((False, True)),
        "n_estimators": Choice((1024,)),
    }

    n_estimators: int = Field(100, ge=1, le=MAX_COUNT, description="Boosting rounds.")
    learning_rate: float = Field(0.1, ge=MIN_POSITIVE, le=1, description="Shrinks each tree.")
    num_leaves: int = Field(31, ge=2, le=131_072, description="Maximum leaves per tree.")
    max_depth: int | None = Field(
        None, ge=1, le=MAX_COUNT, description="Maximum depth; null for no limit."
    )
    min_samples_leaf: int = Field(20, ge=1, le=MAX_COUNT, description="Minimum rows per leaf.")
    min_child_weight: float = Field(
        1e-3, ge=0, le=MAX_MAGNITUDE, description="Minimum hessian sum per leaf."
    )
    min_split_gain: float = Field(0, ge=0, le=MAX_MAGNITUDE, description="Minimum gain of a split.")
    subsample: float = Field(1, ge=MIN_POSITIVE, le=1, description="Fraction of rows per round.")
    colsample_bytree: float = Field(
        1, ge=MIN_POSITIVE, le=1, description="Fraction of columns per tree."
    )
    reg_alpha: float = Field(0, ge=0, le=MAX_MAGNITUDE, description="L1 penalty on leaf values.")
    reg_lambda: float = Field(0, ge=0, le=MAX_MAGNITUDE, description="L2 penalty on leaf values.")
    max_bins: int = Field(255, ge=3, le=65_535, description="Maximum bins per numeric column.")
    extra_trees: bool = Field(False, description="Try one random threshold for each column.")
    cat_smooth: float = Field(
        10, ge=0, le=MAX_MAGNITUDE, description="Smooths the statistics of rare nominal levels."
    )

    def iter_steps(self, rows: Dataset, context: Context, initial: Estimator | None) -> Steps:
        params = self._get_library_params(rows, context)
        nominal = np.flatnonzero(rows.levels).tolist()
        # The dataset bins and filters the columns, with its own copy of the parameters.
        dataset = lightgbm.Dataset(
            rows.features,
            rows.targets,
            weight=rows.weights,
            categorical_feature=nominal,
            params=params,
        )
        booster = lightgbm.Booster(params, dataset)
        try:
            for start, stop in iter_step_ranges(self.n_estimators, context):
                for _ in range(start, stop):
                    booster.update()
                # A round that finds no split adds no tree, so read the count from the booster.
                yield stop, LightGBMEstimator(booster, booster.current_iteration())
                # The thread count is global, and the caller's predictions may have changed it.
                LightGBMEstimator(booster, 1).predict(rows.features[:1], context.threads)
        finally:
            booster.free_dataset()

    def _get_library_params(self, rows: Dataset, context: Context) -> dict[str, Any]:
        objectives = {1: _LOSSES.get(self.loss, self.loss), 2: "binary"}
        return self.model_dump(exclude={"n_estimators", "max_bins", "loss"}, exclude_none=True) | {
            "objective": objectives.get(rows.n_outputs, "multiclass"),
            "num_class": 1 if rows.n_outputs in objectives else rows.n_classes,
            "metric": "none",
            "max_bin": self.max_bins,
            "subsample": max(self.subsample, min(1, 2 / rows.n_rows)),
            "subsample_freq": int(self.subsample < 1),
            "seed": context.seed,
            "num_threads": context.threads,
            "verbosity": -1,
            # By default LightGBM times both layouts and uses the faster, which is not reproducible.
            "deterministic": True,
            "force_row_wise" if rows.n_columns <= 100 else "force_col_wise": True,
        }
