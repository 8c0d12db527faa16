"""The `tree` learner."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import Field

from curvecast.learners.kernels.binning import bin_table
from curvecast.learners.kernels.sampling import make_key
from curvecast.learners.protocol import Context, Learner
from curvecast.learners.space import Choice, Range, Space
from curvecast.learners.trees import parameters
from curvecast.learners.trees.assembly import (
    build_ensemble,
    estimate_node_values,
    make_averaging_header,
    unbin_ensemble,
)
from curvecast.learners.trees.entries import make_tree_rows
from curvecast.learners.trees.grower import grow_levels
from curvecast.learners.trees.pruning import prune_on_validation
from curvecast.models.protocol import Model
from curvecast.models.trees import TreeModel
from curvecast.tabular.dataset import Dataset


class Tree(Learner):
    """A probability estimation tree or a regression tree, grown one level per step."""

    version: ClassVar[int] = 1
    classification_params = ("criterion",)
    space: ClassVar[Space] = {
        "min_samples_leaf": Range(1, 100, is_integer=True),
        "smoothing": Range(0.5, 200),
        "criterion": Choice(("entropy", "gini", "msee")),
        "nominal_splits": Choice(("subset", "single")),
    }

    max_depth: parameters.MaxDepth = 20
    criterion: parameters.Criterion = "entropy"
    min_samples_leaf: parameters.MinSamplesLeaf = 3
    max_features: parameters.MaxFeatures = 1.0
    max_bins: parameters.MaxBins = 255
    nominal_splits: parameters.NominalSplits = "subset"
    smoothing: parameters.Smoothing = 20.0
    multi_class: Literal["joint", "one_vs_rest"] = Field(
        "joint", description="For more than two classes: one joint tree, or one per class."
    )
    pruning: Literal["none", "error", "brier"] = Field(
        "none",
        description="Prune each subtree that does not lower this validation loss. In regression "
        "both are the squared error.",
    )

    @property
    def iteration_param(self) -> str:
        return "max_depth"

    @property
    def uses_validation(self) -> bool:
        return self.pruning != "none"

    def improve(
        self, train: Dataset, validation: Dataset, context: Context, checkpoint: Model | None = None
    ) -> Iterator[Model]:
        """Regrow the levels of `checkpoint`, which lacks the pruned nodes and the row partition."""
        n_completed = checkpoint.iteration if checkpoint else 0
        if n_completed >= self.max_depth:
            return
        comm, key = context.comm, make_key(context.seed)
        one_vs_rest = self.multi_class == "one_vs_rest" and train.n_outputs > 2
        rows = make_tree_rows(train, comm)
        table, packing = bin_table(train, self.max_bins, comm), rows.packing
        roots = rows.make_one_vs_rest_roots(comm) if one_vs_rest else rows.make_root(comm)
        finder = parameters.make_finder(self, table, packing, roots.totals.shape[1])
        levels = grow_levels(table.bins, roots, finder, self.max_depth, key, comm)
        table = table.drop_bins()
        del rows, roots  # Only `levels` refers to the rows now, so it can free them.
        header = make_averaging_header(train)
        for growth in levels:
            if growth.depth <= n_completed:
                continue
            values = estimate_node_values(growth, packing, self.smoothing)
            binned = build_ensemble(growth, table, values, 0 if one_vs_rest else None)
            ensemble = unbin_ensemble(binned, table)
            if self.pruning != "none" and validation.total_rows:
                ensemble = prune_on_validation(
                    ensemble, validation, self.pruning, one_vs_rest, comm
                )
            if one_vs_rest:
                ensemble = replace(ensemble, values=ensemble.values[:, 1:].copy())
            yield TreeModel(header, [ensemble], 1, growth.depth)
