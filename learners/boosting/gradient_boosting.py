"""The `gradient_boosting` learner."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, ClassVar, Literal, get_args

import numpy as np
from pydantic import Field

from curvecast.core.errors import InvalidInput
from curvecast.core.limits import MAX_COUNT
from curvecast.learners.boosting.booster import Booster, BoostingRules, make_packing
from curvecast.learners.boosting.cuts import CutRules
from curvecast.learners.boosting.growth import MAX_LEAVES, GrowthRules
from curvecast.learners.communicator import SingleProcessCommunicator
from curvecast.learners.constructed_columns import construct_columns
from curvecast.learners.kernels.binning import bin_table
from curvecast.learners.kernels.sampling import derive_key, make_key
from curvecast.learners.protocol import Context, Learner, iter_step_ranges
from curvecast.learners.shards import gather_sample
from curvecast.learners.space import Choice, Range, Space
from curvecast.learners.trees import parameters
from curvecast.learners.trees.entries import TreeRows, make_tree_rows
from curvecast.learners.trees.gradients import HESSIAN_SCALE, compute_baseline, start_boosting
from curvecast.models.protocol import Model
from curvecast.models.tree_ensemble import LAST_BIN
from curvecast.models.trees import TreeModel, check_tree_checkpoint
from curvecast.tabular.dataset import Dataset

GrowPolicy = Literal["depthwise", "symmetric", "leafwise"]
MAX_REPLICATED_CELLS = 2**24
"""Up to this size, every rank may gather the whole table and grow the same trees."""
_ROWS_PER_REDUCED_CELL = 2
_MAX_CLASS_STEP = 4.0
# A step has at most about 2 ** this many cells times rounds, which bounds its time.
_STEP_WORK_BITS = 26


class GradientBoosting(Learner):
    """Gradient-boosted trees on target statistics, with one tree a round for all classes."""

    version: ClassVar[int] = 1
    space: ClassVar[Space] = {
        "learning_rate": Range(0.01, 0.3),
        "max_depth": Range(2, 10, is_integer=True),
        "grow_policy": Choice(get_args(GrowPolicy)),
        "subsample": Range(0.25, 1),
        "max_features": Range(0.3, 1),
        "l2_regularization": Range(0.1, 50),
        "min_child_weight": Range(0.01, 20),
        "split_noise": Range(0.1, 4),
        "random_cuts": Choice((None, 1, 4)),
        "n_estimators": Choice((1024,)),
    }

    n_estimators: int = Field(1024, ge=1, le=1_000_000, description="Number of boosting rounds.")
    learning_rate: float | None = Field(
        None, gt=0, le=2, description="Shrinkage; null for a rate that grows with the row count."
    )
    max_depth: parameters.MaxDepth = 6
    max_leaf_nodes: int = Field(
        MAX_LEAVES, ge=2, le=MAX_LEAVES, description="Maximum number of leaves in a tree."
    )
    grow_policy: GrowPolicy = Field(
        "symmetric",
        description="Split every leaf of a level by its own best cut (depthwise) or by one cut "
        "(symmetric), or split the leaves with the highest gains first (leafwise).",
    )
    subsample: float = Field(
        0.6, ge=0.25, le=1, description="Fraction of rows that choose a tree's cuts."
    )
    max_features: parameters.MaxFeatures | None = Field(
        None,
        description="Columns sampled per tree, as for `tree`; null for 2.2 times auto's count.",
    )
    max_bins: parameters.MaxBins | None = Field(
        None, description="Maximum bins per column; null for twice the square root of the rows."
    )
    l2_regularization: float = Field(
        1.0, ge=0, le=1e9, description="Added to the hessian of each leaf."
    )
    min_child_weight: float = Field(0.1, ge=0, le=1e9, description="Minimum hessian of a leaf.")
    split_noise: float = Field(
        1.0, ge=0, le=100, description="A column's gain loses a random fraction, up to this."
    )
    random_cuts: int | None = Field(
        None, ge=1, le=LAST_BIN, description="Try this many random cuts per column; null for all."
    )
    one_hot_max_size: int = Field(
        4, ge=2, le=LAST_BIN, description="A nominal column with more levels gets statistics."
    )
    sketch_size: int = Field(
        2, ge=1, le=1000, description="Random sums of the classes' gradients that choose the cuts."
    )
    monotone_constraints: dict[Annotated[int, Field(ge=0, le=MAX_COUNT)], Literal[1, -1]] = Field(
        {}, description="By index of an encoded numeric column: 1 to never fall, -1 to never rise."
    )

    @property
    def iteration_param(self) -> str:
        return "n_estimators"

    def improve(
        self, train: Dataset, validation: Dataset, context: Context, checkpoint: Model | None = None
    ) -> Iterator[Model]:
        self._check_constraints(train)
        if context.comm.size > 1 and self._should_replicate_rows(train):
            train = gather_sample(train, math.inf, context.comm)
            context = replace(context, comm=SingleProcessCommunicator())
        max_rounds = 2 ** max(_STEP_WORK_BITS - _estimate_cells_per_round(train).bit_length(), 0)
        columns, train = construct_columns(train, ["statistics"], context, self.one_hot_max_size)
        # A level's code is its rank by frequency, which is informative as a number too.
        train, comm = replace(train, levels=np.zeros_like(train.levels)), context.comm
        resumed = columns.unwrap(checkpoint)
        start = check_tree_checkpoint(resumed) if resumed else None
        rows = make_tree_rows(train, comm)
        header, scores = start_boosting(train, compute_baseline(rows, comm), start)
        table, rules = (
            bin_table(train, self._get_max_bins(train), comm),
            self._make_rules(train, rows),
        )
        booster = Booster(table, rows, train.total_rows, scores, rules, comm)
        del train
        stages, n_completed = ([start.ensemble], start.iteration) if start else ([], 0)
        run_key = make_key(context.seed)
        for first, stop in iter_step_ranges(self.n_estimators, context, max_rounds):
            if keys := [derive_key(run_key, i) for i in range(max(first, n_completed), stop)]:
                stages.append(booster.run_rounds(keys))
                yield columns.wrap(TreeModel(header, stages, len(stages), stop))

    def _get_max_bins(self, train: Dataset) -> int:
        return self.max_bins or int(np.clip(2 * math.isqrt(train.total_rows), 16, LAST_BIN))

    def _should_replicate_rows(self, train: Dataset) -> bool:
        """Return whether summing histograms over ranks costs more than sharing the rows saves."""
        n_cells = min(self.max_leaf_nodes, 2**self.max_depth) * self._get_max_bins(train)
        is_small = train.total_rows * train.n_columns <= MAX_REPLICATED_CELLS
        return is_small and train.total_rows < _ROWS_PER_REDUCED_CELL * n_cells

    def _check_constraints(self, train: Dataset) -> None:
        if self.monotone_constraints and train.n_outputs > 2:
            raise InvalidInput("`monotone_constraints` needs a regression or two classes.")
        for index in self.monotone_constraints:
            if index >= train.n_columns or train.levels[index]:
                raise InvalidInput(
                    f"`monotone_constraints` has {index}, which is not a numeric column's index."
                )

    def _make_rules(self, train: Dataset, rows: TreeRows) -> BoostingRules:
        size_unit = HESSIAN_SCALE * make_packing(rows, train.total_rows).unit
        signs = np.zeros(train.n_columns, np.float32)
        signs[list(self.monotone_constraints)] = list(self.monotone_constraints.values())
        max_features = self.max_features or round(2.2 * train.n_columns ** (2 / 3))
        return BoostingRules(
            cuts=CutRules(
                l2=min(self.l2_regularization * size_unit, 2.0**38),
                min_leaf_size=max(self.min_child_weight * size_unit, 1.0),
                noise=float(self.split_noise),
                n_random_cuts=self.random_cuts or 0,
            ),
            growth=GrowthRules(
                policy=get_args(GrowPolicy).index(self.grow_policy),
                max_depth=self.max_depth,
                max_leaves=min(self.max_leaf_nodes, 2**self.max_depth),
                max_step=_MAX_CLASS_STEP if train.values is None else math.inf,
            ),
            learning_rate=self.learning_rate or _choose_learning_rate(train),
            subsample=self.subsample,
            n_features=parameters.resolve_max_features(max_features, train.n_columns),
            max_slots=self.sketch_size,
            signs=signs,
        )


def _estimate_cells_per_round(train: Dataset) -> int:
    return train.total_rows * (train.n_columns + 4 * train.n_outputs)


def _choose_learning_rate(train: Dataset) -> float:
    """Rounded, since the C library's `pow` may differ in its last bit between hosts."""
    factor = 0.008 if train.n_outputs == 2 else 0.018
    return round(min(factor * (train.total_rows / 1000) ** 0.4, 0.3), 4)
