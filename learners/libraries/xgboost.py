"""Gradient-boosted trees from XGBoost, on one host or across several."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any, ClassVar, Literal

import xgboost
from pydantic import Field
from xgboost.collective import CommunicatorContext
from xgboost.tracker import RabitTracker

from curvecast.core.limits import MAX_COUNT, MAX_MAGNITUDE, MIN_POSITIVE
from curvecast.learners.communicator import Communicator
from curvecast.learners.libraries.training import (
    BoosterLearner,
    Steps,
)
from curvecast.learners.protocol import Context, iter_step_ranges
from curvecast.learners.space import Choice, Range, Space
from curvecast.models.boosters import (
    XGBoostEstimator,
)
from curvecast.models.design_matrix import clip_extremes
from curvecast.models.estimators import Estimator
from curvecast.tabular.dataset import Dataset

TRACKER_TIMEOUT_SECONDS = 30
_LOSSES = {
    "squared_error": "reg:squarederror",
    # `reg:absoluteerror` is smoothed so much that it fits a value between the median and the mean.
    "absolute_error": "reg:quantileerror",
    "poisson": "count:poisson",
    "tweedie": "reg:tweedie",
}


class XGBoost(BoosterLearner):
    """Gradient-boosted trees, grown level by level."""

    version = 1
    space: ClassVar[Space] = {
        "learning_rate": Range(0.02, 0.4),
        "max_depth": Range(2, 12, is_integer=True),
        "min_child_weight": Range(0.02, 20),
        "subsample": Range(0.5, 1, log=False),
        "colsample_bynode": Range(0.1, 1),
        "reg_lambda": Range(0.05, 30),
        "n_estimators": Choice((1024,)),
    }

    n_estimators: int = Field(100, ge=1, le=MAX_COUNT, description="Boosting rounds.")
    learning_rate: float = Field(0.3, ge=MIN_POSITIVE, le=1, description="Shrinks each tree.")
    max_depth: int = Field(6, ge=1, le=64, description="Maximum tree depth.")
    max_leaf_nodes: int | None = Field(
        None, ge=2, le=MAX_COUNT, description="Maximum leaves; null for no limit."
    )
    grow_policy: Literal["depthwise", "lossguide"] = Field(
        "depthwise",
        description="Split the shallowest leaf first, or the one with the largest gain.",
    )
    min_child_weight: float = Field(
        1, ge=0, le=MAX_MAGNITUDE, description="Minimum hessian sum per leaf."
    )
    gamma: float = Field(0, ge=0, le=MAX_MAGNITUDE, description="Minimum gain of a split.")
    subsample: float = Field(1, ge=MIN_POSITIVE, le=1, description="Fraction of rows per tree.")
    colsample_bytree: float = Field(
        1, ge=MIN_POSITIVE, le=1, description="Fraction of columns per tree."
    )
    colsample_bylevel: float = Field(
        1, ge=MIN_POSITIVE, le=1, description="Fraction of those per level."
    )
    colsample_bynode: float = Field(
        1, ge=MIN_POSITIVE, le=1, description="Fraction of those per split."
    )
    reg_alpha: float = Field(0, ge=0, le=MAX_MAGNITUDE, description="L1 penalty on leaf values.")
    reg_lambda: float = Field(1, ge=0, le=MAX_MAGNITUDE, description="L2 penalty on leaf values.")
    max_bins: int = Field(256, ge=2, le=65_535, description="Maximum bins per numeric column.")

    def iter_steps(self, rows: Dataset, context: Context, initial: Estimator | None) -> Steps:
        column_fractions = self.colsample_bytree, self.colsample_bylevel, self.colsample_bynode
        # A saved model lacks the samplers' state, so a run that samples must start again.
        can_resume = min(self.subsample, *column_fractions) == 1
        saved = bytearray(initial.to_artifacts()["xgboost.ubj"]) if can_resume and initial else None
        with _connect_ranks(context.comm):
            with xgboost.config_context(verbosity=0):
                matrix = xgboost.QuantileDMatrix(
                    clip_extremes(rows.features),
                    rows.targets,
                    weight=rows.weights,
                    feature_types=["c" if levels else "q" for levels in rows.levels],
                    enable_categorical=True,
                    max_bin=self.max_bins,
                    nthread=context.threads,
                )
                booster = xgboost.Booster(self._get_library_params(rows, context), [matrix], saved)
            for _, stop in iter_step_ranges(self.n_estimators, context):
                with xgboost.config_context(verbosity=0):
                    for iteration in range(booster.num_boosted_rounds(), stop):
                        booster.update(matrix, iteration)
                yield stop, XGBoostEstimator(booster, stop)

    def _get_library_params(self, rows: Dataset, context: Context) -> dict[str, Any]:
        objectives = {1: _LOSSES[self.loss], 2: "binary:logistic"}
        params = self.model_dump(exclude={"n_estimators", "max_bins", "max_leaf_nodes", "loss"})
        for name in ("min_child_weight", "gamma", "reg_alpha", "reg_lambda"):
            if params[name] < 1e-37:  # XGBoost rejects a value that underflows a float32.
                params[name] = 0
        if self.loss == "absolute_error":
            params["quantile_alpha"] = 0.5
        return params | {
            "objective": objectives.get(rows.n_outputs, "multi:softprob"),
            "num_class": 0 if rows.n_outputs in objectives else rows.n_classes,
            "max_bin": self.max_bins,
            "max_leaves": self.max_leaf_nodes or 0,
            "nthread": context.threads,
            "seed": context.seed,
            # Boosters share one random stream, so another one may draw from it between our steps.
            "seed_per_iteration": True,
        }


@contextmanager
def _connect_ranks(comm: Communicator) -> Iterator[None]:
    """Connect the ranks of `comm` through XGBoost's sockets. A single rank opens none."""
    if comm.size == 1:
        yield
        return
    tracker = None
    if comm.rank == 0:
        host = os.environ.get("CURVECAST_TRACKER_HOST") or socket.gethostname()
        tracker = RabitTracker(comm.size, socket.gethostbyname(host), sortby="task")
        tracker.start()
    address = comm.broadcast(tracker.worker_args() if tracker else {})
    with ExitStack() as cleanup:
        if tracker:
            cleanup.callback(tracker.wait_for, TRACKER_TIMEOUT_SECONDS)
        with redirect_stdout(None):  # Joining prints a line, at any verbosity.
            # The tracker orders ranks by this id as text.
            cleanup.enter_context(CommunicatorContext(**address, dmlc_task_id=f"{comm.rank:09}"))
        yield
