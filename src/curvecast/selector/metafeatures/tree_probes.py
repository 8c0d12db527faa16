"""Tree-based probes. Each returns (n_classes, n_holdout) scores on the log-odds scale."""

from math import ceil, sqrt

import numpy as np

from curvecast.core.arrays import FloatArray
from curvecast.metrics.calibration import softmax
from curvecast.selector.metafeatures.grower import ProbeTree, TreeParams, grow_tree
from curvecast.selector.metafeatures.probe_dataset import ProbeDataset

N_FOREST_TREES = 20
MIN_LEAF_MASS = 0.25
MIN_PROBABILITY = 0.01


def estimate_proba(
    data: ProbeDataset, tree: ProbeTree, targets: FloatArray, prior_rows: float
) -> FloatArray:
    """Return (n_classes, n_nodes) class probabilities, smoothed by `prior_rows` of the prior."""
    mass = tree.sum_by_leaf(targets) + prior_rows * data.prior
    return mass / mass.sum(axis=0)


def run_tree(data: ProbeDataset) -> FloatArray:
    """Fit one Gini tree of depth 10 at most."""
    weights = data.train_weights
    targets = data.one_hot * weights
    params = TreeParams(max_depth=10, min_mass=min(6.0, data.n_train / 10))
    tree = grow_tree(data.bins, targets, weights, params, np.random.default_rng(0))
    return np.log(estimate_proba(data, tree, targets, 2.0))[:, tree.leaves[data.holdout]]


def run_forest(data: ProbeDataset, *, random_cuts: bool) -> FloatArray:
    """Fit a random forest on Poisson bootstraps or, if `random_cuts`, extra trees on all rows."""
    rng, one_hot = np.random.default_rng(0), data.one_hot
    n_inputs = ceil(sqrt(len(data.bins)))
    params = TreeParams(min_mass=MIN_LEAF_MASS, max_inputs=n_inputs, random_cuts=random_cuts)
    votes = np.zeros((data.n_classes, len(data.labels) - data.n_train))
    for _ in range(N_FOREST_TREES):
        weights = data.train_weights * (1 if random_cuts else rng.poisson(size=data.n_train))
        targets = one_hot * weights
        tree = grow_tree(data.bins, targets, weights, params, rng)
        votes += estimate_proba(data, tree, targets, 0.1).take(tree.leaves[data.holdout], axis=1)
    return np.log(votes / N_FOREST_TREES + MIN_PROBABILITY)


def run_boosting(
    data: ProbeDataset, *, max_depth: int, n_rounds: int, learning_rate: float
) -> FloatArray:
    """Fit Newton boosting of the log loss, with one multi-output tree per round."""
    rng, one_hot, weights = np.random.default_rng(0), data.one_hot, data.train_weights
    params = TreeParams(max_depth, MIN_LEAF_MASS, max_inputs=max(8, len(data.bins) // 3), l2=1.0)
    # The diagonal Hessian ignores the other classes' updates, and overshoots by this factor.
    learning_rate *= 1 - 1 / data.n_classes
    scores = np.log(data.prior).repeat(len(data.labels), axis=1)
    for _ in range(n_rounds):
        probabilities = softmax(scores[:, data.train])
        residuals = (one_hot - probabilities) * weights
        hessians = probabilities * (1 - probabilities) * weights
        tree = grow_tree(data.bins, residuals, hessians.sum(axis=0) / 2, params, rng)
        denominators = tree.sum_by_leaf(hessians) + params.l2
        steps = learning_rate * tree.sum_by_leaf(residuals) / denominators
        scores += steps.take(tree.leaves, axis=1)
    return scores[:, data.holdout]
