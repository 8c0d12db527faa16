"""The `boosted_stumps` learner."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field

from curvecast.core.arrays import FloatArray
from curvecast.core.errors import InvalidInput
from curvecast.learners.communicator import Communicator
from curvecast.learners.kernels.binning import bin_table
from curvecast.learners.kernels.sampling import derive_key, make_key
from curvecast.learners.protocol import Context, Learner
from curvecast.learners.space import Choice, Range, Space
from curvecast.learners.trees import parameters
from curvecast.learners.trees.assembly import build_ensemble, unbin_ensemble
from curvecast.learners.trees.entries import Packing, TreeRows, make_tree_rows
from curvecast.learners.trees.gradients import (
    HESSIAN_SCALE,
    Gradients,
    compute_adaboost_vote,
    compute_adaboost_weights,
    compute_baseline,
    compute_leaf_values,
    get_first_scored_class,
    make_newton_packing,
    start_boosting,
)
from curvecast.learners.trees.grower import grow_trees
from curvecast.learners.trees.split_finder import SplitFinder
from curvecast.learners.trees.splits import NEWTON, SplitRules
from curvecast.learners.trees.stumps import StumpGrower
from curvecast.models.protocol import Model
from curvecast.models.tree_ensemble import TreeEnsemble
from curvecast.models.trees import (
    TreeModel,
    check_tree_checkpoint,
)
from curvecast.tabular.dataset import Dataset

_NEWTON_LEARNING_RATE = 0.3
_Keys = Iterator[int]
_Rounds = Iterator[tuple[TreeEnsemble, bool]]
"""The trees of each round, and whether boosting has finished with it."""


class BoostedStumps(Learner):
    """Boosting of shallow trees, by Newton steps or by discrete AdaBoost."""

    version: ClassVar[int] = 1
    classification_params = ("algorithm",)
    space: ClassVar[Space] = {
        "max_depth": Range(1, 8, is_integer=True),
        "learning_rate": Range(0.02, 0.6),
        "max_features": Range(0.05, 1),
        "l2_regularization": Range(0.05, 50),
        "min_child_weight": Range(0.01, 10),
        "algorithm": Choice(("newton", "discrete")),
        "n_estimators": Choice((1000,)),
    }

    n_estimators: int = Field(300, ge=1, le=1_000_000, description="Number of boosting rounds.")
    algorithm: Literal["newton", "discrete"] = Field(
        "newton",
        description="Leaf values from a Newton step on the log loss or the squared error, with a "
        "tree for each of more than two classes; or discrete AdaBoost, with one tree a round.",
    )
    learning_rate: float | None = Field(
        None,
        gt=0,
        le=2,
        description=f"Shrinkage. Default: {_NEWTON_LEARNING_RATE}, or 1 if discrete.",
    )
    max_depth: parameters.MaxDepth = 1
    max_features: parameters.MaxFeatures = 1.0
    max_bins: parameters.MaxBins = 255
    nominal_splits: parameters.NominalSplits = "subset"
    l2_regularization: float = Field(
        1.0, ge=0, le=1e9, description="Newton only: added to the hessian of each leaf."
    )
    min_child_weight: float = Field(
        0.1, ge=0, le=1e9, description="Newton only: minimum hessian of a leaf."
    )
    max_delta_step: float = Field(
        2.0, gt=0, le=100, description="Newton, on classes: maximum leaf value before shrinkage."
    )
    criterion: parameters.Criterion = Field("gini", description="Discrete only: as for `tree`.")
    min_samples_leaf: parameters.MinSamplesLeaf = Field(
        1, description="Discrete only: minimum number of rows in a leaf."
    )

    @property
    def iteration_param(self) -> str:
        return "n_estimators"

    def improve(
        self, train: Dataset, validation: Dataset, context: Context, checkpoint: Model | None = None
    ) -> Iterator[Model]:
        start = check_tree_checkpoint(checkpoint) if checkpoint else None
        if start and (start.finished or start.iteration >= self.n_estimators):
            return
        comm, n_completed = context.comm, start.iteration if start else 0
        rows = make_tree_rows(train, comm)
        is_newton = self.algorithm == "newton"
        if not is_newton and train.values is not None:
            raise InvalidInput("`algorithm` discrete does not apply to regression. Omit it.")
        baseline = compute_baseline(rows, comm) if is_newton else (0.0,) * train.n_classes
        header, scores = start_boosting(train, baseline, start)
        stages = [start.ensemble] if start else []
        run_key = make_key(context.seed)
        keys = (derive_key(run_key, index) for index in range(n_completed, self.n_estimators))
        iter_rounds = self._iter_newton_rounds if is_newton else self._iter_discrete_rounds
        rounds = iter_rounds(train, rows, scores, keys, comm)
        for iteration, (ensemble, finished) in enumerate(rounds, n_completed + 1):
            stages.append(ensemble)
            yield TreeModel(header, stages, len(stages), iteration, finished)
            if finished:
                return

    def _iter_newton_rounds(
        self, train: Dataset, rows: TreeRows, scores: FloatArray, keys: _Keys, comm: Communicator
    ) -> _Rounds:
        packing = make_newton_packing(rows, train.total_rows)
        rules = self._make_newton_rules(packing, train)
        table = bin_table(train, self.max_bins, comm)
        finder, gradients = SplitFinder(table, rules, n_slots=1), Gradients(rows, packing)
        n_trees, depth, stumps = len(gradients.values), self.max_depth, None
        if depth == 1 and finder.can_cache(n_trees):
            stumps, table = StumpGrower(table, finder, n_trees), table.drop_bins()
        rate = packing.scale * (self.learning_rate or _NEWTON_LEARNING_RATE)
        max_step = self.max_delta_step if train.values is None else math.inf
        for key in keys:
            gradients.update(scores, key)
            if stumps:
                growth = stumps.grow(gradients.values, gradients.totals, comm)
            else:
                growth = grow_trees(
                    table.bins, gradients.make_roots(comm), finder, depth, key, comm
                )
            values = compute_leaf_values(growth.concatenate_totals(), rules.l2, max_step, rate)
            ensemble = build_ensemble(growth, table, values, get_first_scored_class(rows.n_slots))
            yield unbin_ensemble(ensemble, table), False
            if stumps:
                stumps.add_scores(growth, values, scores)
            else:
                ensemble.add_scores(table.bins, scores)

    def _make_newton_rules(self, packing: Packing, train: Dataset) -> SplitRules:
        size_unit = HESSIAN_SCALE * packing.unit
        min_leaf_size = max(round(min(self.min_child_weight * size_unit, 2**32)), 1)
        level_hessian = (
            parameters.MIN_LEVEL_HESSIAN if train.values is None else parameters.MIN_LEVEL_WEIGHT
        )
        min_level_size = parameters.get_min_level_size(
            self.nominal_splits, level_hessian * size_unit
        )
        n_features = parameters.resolve_max_features(self.max_features, train.n_columns)
        l2 = self.l2_regularization * size_unit
        return SplitRules(NEWTON, packing.shift, min_leaf_size, min_level_size, n_features, l2)

    def _iter_discrete_rounds(
        self, train: Dataset, rows: TreeRows, scores: FloatArray, keys: _Keys, comm: Communicator
    ) -> _Rounds:
        table = bin_table(train, self.max_bins, comm)
        finder = parameters.make_finder(self, table, rows.packing, rows.n_slots)
        for key in keys:
            weights = compute_adaboost_weights(scores, rows.targets, rows.weights, comm)
            roots = make_tree_rows(replace(train, weights=weights), comm).make_root(comm)
            growth = grow_trees(table.bins, roots, finder, self.max_depth, key, comm)
            amounts = growth.concatenate_totals() >> rows.packing.shift
            ensemble = build_ensemble(growth, table, np.zeros(amounts.shape, np.float32))
            error = 1 - amounts[ensemble.get_leaf_mask()].max(axis=1).sum() / amounts[0].sum()
            vote = compute_adaboost_vote(error, int(np.count_nonzero(amounts[0])))
            majority_classes = np.arange(len(amounts)), amounts.argmax(axis=1)
            ensemble.values[majority_classes] = vote * (self.learning_rate or 1.0)
            yield unbin_ensemble(ensemble, table), bool(error == 0 or vote == 0)
            ensemble.add_scores(table.bins, scores)
