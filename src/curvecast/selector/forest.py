"""The random forest of Franklin's selectors, stored as plain arrays."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from curvecast.core.arrays import Array, Float32Array, FloatArray, Int32Array
from curvecast.selector.archive import stored_as

_N_COMPONENTS = 10


@dataclass(frozen=True)
class ProximityForest:
    """Predicts a weighted mean over the training rows that share a leaf with the input.

    The nodes of all trees share one index range. A leaf is its own child.
    """

    roots: Int32Array
    feature: Int32Array
    threshold: Float32Array
    children: Int32Array
    """(n_nodes, 2)."""
    train_leaves: Int32Array = field(metadata=stored_as("known_leaves"))
    """(n_train, n_trees)."""
    bootstrap_counts: NDArray[np.uint16] = field(metadata=stored_as("draws"))
    """(n_train, n_trees): the multiplicity of each row in each tree's bootstrap sample."""

    @classmethod
    def fit(cls, features: FloatArray, targets: FloatArray, n_trees: int) -> ProximityForest:
        """Fit `n_trees` trees on `features` (n_train, n_features) and `targets` (n_train, k)."""
        from sklearn.ensemble import RandomForestRegressor  # Slow to import.

        # The targets are correlated, so a few principal components give equally good splits.
        centred = targets - targets.mean(axis=0)
        components = centred @ np.linalg.eigh(centred.T @ centred)[1][:, -_N_COMPONENTS:]
        forest = RandomForestRegressor(n_trees, max_features="sqrt", random_state=0)
        forest.fit(features, np.squeeze(components))
        trees = [estimator.tree_ for estimator in forest.estimators_]
        roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
        local = np.vstack([np.column_stack([t.children_left, t.children_right]) for t in trees])
        offsets = np.repeat(roots, [tree.node_count for tree in trees])[:, None]
        children = np.where(local < 0, np.arange(len(local))[:, None], local + offsets)
        counts = [np.bincount(rows, minlength=len(features)) for rows in forest.estimators_samples_]
        return cls(
            roots=roots.astype(np.int32),
            feature=np.concatenate([tree.feature for tree in trees]).clip(0).astype(np.int32),
            threshold=np.concatenate([tree.threshold for tree in trees]).astype(np.float32),
            children=children.astype(np.int32),
            train_leaves=(forest.apply(features) + roots).astype(np.int32),
            bootstrap_counts=np.array(counts, np.uint16).T,
        )

    def predict(self, features: FloatArray, train_targets: Array) -> FloatArray:
        """For each row of `features`, average the (n_train, k) `train_targets` in its leaves."""
        leaf_sizes = np.bincount(self.train_leaves.ravel(), self.bootstrap_counts.ravel())
        means = []
        for leaves in self._find_leaves(features.astype(np.float32)):
            counts = (self.train_leaves == leaves) * self.bootstrap_counts
            means.append(counts @ (1 / leaf_sizes[leaves]) @ train_targets / len(leaves))
        return np.array(means)

    def _find_leaves(self, features: Float32Array) -> Int32Array:
        nodes = np.tile(self.roots, (len(features), 1))
        while True:
            values = np.take_along_axis(features, self.feature[nodes], axis=1)
            children = self.children[nodes, (values > self.threshold[nodes]).astype(int)]
            if (children == nodes).all():
                return nodes
            nodes = children
