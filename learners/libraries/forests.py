"""Random forests and extremely randomised trees, from scikit-learn's trees."""

from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, ClassVar, Literal

import numpy as np
import sklearn
from pydantic import Field
from sklearn.tree import (
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    ExtraTreeClassifier,
    ExtraTreeRegressor,
)

from curvecast.core.limits import MAX_COUNT
from curvecast.learners.libraries.training import (
    IterativeLearner,
    Steps,
)
from curvecast.learners.protocol import Context, iter_step_ranges
from curvecast.learners.space import Choice, Range, Space
from curvecast.models.design_matrix import OneHotEncoder
from curvecast.models.estimators import Estimator
from curvecast.models.forest import CompactTree, ForestEstimator, append_indicators
from curvecast.tabular.dataset import Dataset
from curvecast.tabular.row_statistics import get_row_weights

MAX_INDICATORS = 16
"""Trees also get the level codes. More indicators would dominate the sampled columns."""

Bootstrap = Annotated[bool, Field(description="Sample each tree's rows with replacement.")]


class _BaseForest(IterativeLearner):
    version = 1
    classifier_class: ClassVar[type[DecisionTreeClassifier]]
    regressor_class: ClassVar[type[DecisionTreeRegressor]]
    classification_params = ("criterion",)
    space: ClassVar[Space] = {
        "min_samples_leaf": Range(1, 32, is_integer=True),
        "max_features": Range(0.03, 1),
        "criterion": Choice(("gini", "entropy")),
        "n_estimators": Choice((192,)),
    }

    n_estimators: int = Field(100, ge=1, le=MAX_COUNT, description="Number of trees.")
    criterion: Literal["gini", "entropy"] = Field(
        "gini", description="The impurity of classes. Regression uses the variance."
    )
    max_depth: int | None = Field(
        None, ge=1, le=MAX_COUNT, description="Maximum depth; null for no limit."
    )
    max_leaf_nodes: int | None = Field(
        None, ge=2, le=MAX_COUNT, description="Maximum leaves; null for no limit."
    )
    min_samples_split: int = Field(
        2, ge=2, le=MAX_COUNT, description="Minimum rows to split a node."
    )
    min_samples_leaf: int = Field(1, ge=1, le=MAX_COUNT, description="Minimum rows per leaf.")
    max_features: Literal["sqrt", "log2"] | Annotated[float, Field(gt=0, le=1)] = Field(
        "sqrt", description="Columns tried for each split: a rule, or a fraction."
    )
    bootstrap: Bootstrap
    max_samples: float = Field(1.0, gt=0, le=1, description="Fraction of rows per tree.")

    def iter_steps(self, rows: Dataset, context: Context, initial: Estimator | None) -> Steps:
        # A tree depends only on the seed and its index, so the trees of `initial` are reused.
        trees = initial.trees if isinstance(initial, ForestEstimator) else ()
        one_hot = OneHotEncoder.fit(rows, MAX_INDICATORS)
        # Column-major, because the split search reads one column at a time.
        columns = np.asfortranarray(append_indicators(rows.features, one_hot))
        has_missing = bool(np.isnan(columns).any())
        params = self.model_dump(exclude={"n_estimators", "bootstrap", "max_samples"})
        if self.max_leaf_nodes:  # scikit-learn allocates them all in advance.
            params["max_leaf_nodes"] = min(self.max_leaf_nodes, rows.n_rows)
        tree_class, targets = self.classifier_class, rows.targets
        row_weights, probabilities = get_row_weights(rows), None
        if rows.values is not None:
            tree_class, params["criterion"] = self.regressor_class, "squared_error"
            if self.bootstrap and rows.weights is not None:
                # Otherwise a light row that is alone in a leaf counts fully in the trees' mean.
                row_weights, probabilities = np.ones(rows.n_rows), row_weights / row_weights.sum()
        sample_size = max(1, round(self.max_samples * rows.n_rows))

        def grow_tree(index: int) -> CompactTree:
            rng = np.random.default_rng([context.seed, index])
            sample = rng.choice(
                rows.n_rows, sample_size, self.bootstrap, probabilities, shuffle=False
            )
            weights = row_weights * np.bincount(sample, minlength=rows.n_rows)
            tree = tree_class(**params, random_state=int(rng.integers(2**31)))
            with sklearn.config_context(skip_parameter_validation=True):
                # The input check is also how a tree finds the columns with missing values.
                tree.fit(columns, targets, weights, check_input=has_missing)
            return CompactTree.from_sklearn(tree.tree_)

        with ThreadPoolExecutor(context.threads) as pool:
            for _, stop in iter_step_ranges(self.n_estimators, context):
                trees += tuple(pool.map(grow_tree, range(len(trees), stop)))
                yield stop, ForestEstimator(one_hot, rows.n_outputs, trees[:stop])


class RandomForest(_BaseForest):
    """Deep trees on bootstrap samples, each split the best among a few random columns."""

    classifier_class, regressor_class = DecisionTreeClassifier, DecisionTreeRegressor
    bootstrap: Bootstrap = True


class ExtraTrees(_BaseForest):
    """Deep trees whose thresholds are drawn at random."""

    classifier_class, regressor_class = ExtraTreeClassifier, ExtraTreeRegressor
    bootstrap: Bootstrap = False
