"""The hyper-parameters common to the tree learners, and the split rules derived from them."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field

from curvecast.core.limits import MAX_COUNT
from curvecast.learners.kernels.binning import BinnedTable
from curvecast.learners.kernels.sampling import MAX_ROWS
from curvecast.learners.trees.entries import Packing
from curvecast.learners.trees.split_finder import SplitFinder
from curvecast.learners.trees.splits import ENTROPY, GINI, MSEE, VARIANCE, SplitRules
from curvecast.models.tree_ensemble import LAST_BIN

MaxDepth = Annotated[int, Field(ge=1, le=1000, description="Maximum depth of a tree.")]
Criterion = Annotated[
    Literal["entropy", "gini", "msee"],
    Field(
        description="For classes: entropy, the variance of the class indicators (gini), "
        "or the squared expected error. Regression uses the variance."
    ),
]
MinSamplesLeaf = Annotated[
    int,
    Field(
        ge=1,
        le=MAX_ROWS,
        description="Minimum distinct rows in a leaf; in regression, their weight.",
    ),
]
MaxFeatures = Annotated[
    Annotated[int, Field(strict=True, ge=1, le=MAX_COUNT)]
    | Annotated[float, Field(gt=0, le=1)]
    | Literal["auto", "sqrt", "log2"],
    Field(
        description="Columns sampled per node: a count, a fraction, or a function of the column "
        "count (auto: its power 2/3). More are sampled only if none gives a valid split."
    ),
]
MaxBins = Annotated[
    int, Field(ge=2, le=LAST_BIN, description="Maximum number of bins per numeric column.")
]
NominalSplits = Annotated[
    Literal["subset", "single"],
    Field(description="Whether a nominal split tests a subset of levels or a single level."),
]
Smoothing = Annotated[
    float,
    Field(ge=0, le=1e9, description="Pseudo-rows with the parent's prediction in each node."),
]

MIN_LEVEL_ROWS = 50
"""A level with fewer rows in a node is too noisy to be included in a subset."""
MIN_LEVEL_HESSIAN = 2.0
"""The same for Newton trees, whose histograms do not count rows."""
MIN_LEVEL_WEIGHT = 10
"""The same in regression, where a row says more about its level."""
_COLUMN_COUNTS: dict[str, Callable[[int], float]] = {
    "auto": lambda n_columns: round(n_columns ** (2 / 3)),
    "sqrt": math.isqrt,
    "log2": math.log2,
}
_CRITERIA = {"entropy": ENTROPY, "gini": GINI, "msee": MSEE}


def resolve_max_features(max_features: MaxFeatures, n_columns: int) -> int:
    """Return `max_features` as a count between 1 and `n_columns`."""
    if isinstance(max_features, str):
        count = _COLUMN_COUNTS[max_features](n_columns)
    else:
        count = max_features if isinstance(max_features, int) else max_features * n_columns
    return min(max(int(count), 1), n_columns)


def get_min_level_size(nominal_splits: NominalSplits, size: float) -> int:
    """Return `size` rounded, or an unreachable size if `nominal_splits` disables subsets."""
    return round(size) if nominal_splits == "subset" else 2**62


def make_finder(learner: Any, table: BinnedTable, packing: Packing, n_slots: int) -> SplitFinder:
    """Return the split finder for entries in `packing` with `n_slots` slots: one in regression.

    `learner` provides `criterion`, `min_samples_leaf`, `nominal_splits` and `max_features`.
    """
    criterion, row_size = (
        (VARIANCE, int(packing.unit)) if n_slots == 1 else (_CRITERIA[learner.criterion], 1)
    )
    min_leaf_size = learner.min_samples_leaf * row_size
    level_rows = MIN_LEVEL_WEIGHT if n_slots == 1 else MIN_LEVEL_ROWS
    min_level_size = get_min_level_size(learner.nominal_splits, level_rows * row_size)
    n_features = resolve_max_features(learner.max_features, len(table.n_bins))
    rules = SplitRules(criterion, packing.shift, min_leaf_size, min_level_size, n_features, 0.0)
    return SplitFinder(table, rules, n_slots)
