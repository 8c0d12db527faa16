"""The `bagged_trees` learner."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import batched
from typing import ClassVar, Literal

from pydantic import Field

from curvecast.learners.communicator import Communicator, SingleProcessCommunicator
from curvecast.learners.kernels.binning import BinnedTable, bin_table
from curvecast.learners.kernels.sampling import derive_key, make_key
from curvecast.learners.protocol import Context, Learner
from curvecast.learners.space import Choice, Range, Space
from curvecast.learners.trees import parameters
from curvecast.learners.trees.assembly import (
    build_ensemble,
    estimate_node_values,
    make_averaging_header,
    unbin_ensemble,
)
from curvecast.learners.trees.entries import TreeRows, make_tree_rows
from curvecast.learners.trees.grower import GrownTrees, grow_levels, grow_trees
from curvecast.learners.trees.redistribution import gather_rows
from curvecast.learners.trees.split_finder import SplitFinder
from curvecast.models.protocol import Model
from curvecast.models.tree_ensemble import TreeEnsemble
from curvecast.models.trees import TreeModel, check_tree_checkpoint
from curvecast.tabular.dataset import Dataset

MAX_REPLICATED_CELLS = 2**23
"""A table of at most this many cells is replicated on every rank, which then grows whole trees.

A larger table trains faster in shards, which fit the CPU cache better.
"""


class BaggedTrees(Learner):
    """The mean of trees grown on bootstrap samples or on disjoint subsets of the rows."""

    version: ClassVar[int] = 1
    classification_params = ("criterion",)
    space: ClassVar[Space] = {
        "min_samples_leaf": Range(1, 32, is_integer=True),
        "max_features": Range(0.03, 1),
        "smoothing": Range(0.02, 30),
        "criterion": Choice(("entropy", "gini")),
    }

    n_estimators: int = Field(200, ge=1, le=100_000, description="Number of trees.")
    bags: Literal["bootstrap", "disjoint"] = Field(
        "bootstrap",
        description="Whether each tree draws its rows with replacement, or row j goes to tree "
        "j mod n_estimators. Disjoint trees all grow together, a level per step.",
    )
    max_depth: parameters.MaxDepth = 32
    criterion: parameters.Criterion = "entropy"
    min_samples_leaf: parameters.MinSamplesLeaf = 1
    max_features: parameters.MaxFeatures = "auto"
    max_bins: parameters.MaxBins = 255
    nominal_splits: parameters.NominalSplits = "subset"
    smoothing: parameters.Smoothing = 0.5

    @property
    def iteration_param(self) -> str:
        return "n_estimators" if self.bags == "bootstrap" else "max_depth"

    def improve(
        self, train: Dataset, validation: Dataset, context: Context, checkpoint: Model | None = None
    ) -> Iterator[Model]:
        n_completed = checkpoint.iteration if checkpoint else 0
        if n_completed >= getattr(self, self.iteration_param):
            return
        comm, key = context.comm, make_key(context.seed)
        rows = make_tree_rows(train, comm)
        table = bin_table(train, self.max_bins, comm)
        finder = parameters.make_finder(self, table, rows.packing, rows.n_slots)
        header = make_averaging_header(train)
        if self.bags == "disjoint":
            roots = rows.make_disjoint_roots(min(self.n_estimators, train.total_rows), comm)
            levels = grow_levels(table.bins, roots, finder, self.max_depth, key, comm)
            del roots  # Only `levels` refers to the entries now, so it can free them.
            for growth in levels:
                if growth.depth > n_completed:
                    ensemble = self._build_ensemble(growth, table, rows)
                    yield TreeModel(header, [ensemble], 1, growth.depth)
            return
        stages = [check_tree_checkpoint(checkpoint).ensemble] if checkpoint else []
        keys = (derive_key(key, index) for index in range(n_completed, self.n_estimators))
        if train.total_rows * train.n_columns <= MAX_REPLICATED_CELLS and comm.size > 1:
            trees = self._grow_replicated(table, rows, finder, keys, comm)
        else:
            trees = (self._grow_tree(table, rows, finder, tree_key, comm) for tree_key in keys)
        for iteration, tree in enumerate(trees, n_completed + 1):
            stages.append(tree)
            yield TreeModel(header, stages, len(stages), iteration)

    def _grow_replicated(
        self,
        table: BinnedTable,
        rows: TreeRows,
        finder: SplitFinder,
        keys: Iterator[int],
        comm: Communicator,
    ) -> Iterator[TreeEnsemble]:
        """Yield a tree for each of `keys`. Each rank grows whole trees on a replica of all rows."""
        table = replace(table, bins=gather_rows(table.bins, comm))
        targets, weights = gather_rows(rows.targets, comm), gather_rows(rows.weights, comm)
        rows = replace(rows, targets=targets, weights=weights, rows_before=0)
        local_comm = SingleProcessCommunicator()
        for batch in batched(keys, comm.size, strict=False):
            local_keys = batch[comm.rank : comm.rank + 1]
            grown = [self._grow_tree(table, rows, finder, key, local_comm) for key in local_keys]
            for trees in comm.gather(grown):
                yield from trees

    def _grow_tree(
        self, table: BinnedTable, rows: TreeRows, finder: SplitFinder, key: int, comm: Communicator
    ) -> TreeEnsemble:
        bag_key, column_key, depth = derive_key(key, 0), derive_key(key, 1), self.max_depth
        growth = grow_trees(
            table.bins, rows.make_bootstrap_root(bag_key, comm), finder, depth, column_key, comm
        )
        return self._build_ensemble(growth, table, rows)

    def _build_ensemble(
        self, growth: GrownTrees, table: BinnedTable, rows: TreeRows
    ) -> TreeEnsemble:
        values = estimate_node_values(growth, rows.packing, self.smoothing)
        return unbin_ensemble(build_ensemble(growth, table, values), table)
