"""The probes of a regression target. Each returns (n_holdout,) predicted z-scores."""

from collections.abc import Callable
from functools import partial
from math import ceil

import numpy as np

from curvecast.core.arrays import Array, FloatArray
from curvecast.selector.metafeatures.grower import TreeParams, grow_tree
from curvecast.selector.metafeatures.probe_dataset import ProbeDataset
from curvecast.selector.metafeatures.smooth_probes import compute_rbf_kernel, find_neighbor_weights

_RIDGE, _KERNEL_RIDGE, _N_FOREST_TREES, _MIN_LEAF_MASS = 2.0, 0.1, 20, 1.5


def compute_squared_error(data: ProbeDataset, predicted: FloatArray) -> tuple[float]:
    """Return the mean squared error in z-scores, with `predicted` clipped to the training range."""
    targets, _ = _get_targets(data)
    assert data.targets is not None
    errors = data.targets[data.holdout] - predicted.clip(targets.min(), targets.max())
    return (float(np.average(errors**2, weights=data.weights[data.holdout])),)


def _get_targets(data: ProbeDataset) -> tuple[FloatArray, float]:
    """Return the training targets and their mean."""
    assert data.targets is not None
    targets = data.targets[data.train]
    return targets, float(np.average(targets, weights=data.train_weights))


def _run_ridge(data: ProbeDataset) -> FloatArray:
    (targets, mean), inputs = _get_targets(data), data.inputs[:, data.train]
    weighted = inputs * data.train_weights
    system = weighted @ inputs.T + _RIDGE * np.eye(len(inputs))
    return (
        mean + np.linalg.solve(system, weighted @ (targets - mean)) @ data.inputs[:, data.holdout]
    )


def _run_knn(data: ProbeDataset) -> FloatArray:
    weights = find_neighbor_weights(data, k=10) * data.train_weights
    return weights @ _get_targets(data)[0] / weights.sum(axis=1)


def _run_kernel_ridge(data: ProbeDataset) -> Array:
    (targets, mean), kernel = _get_targets(data), compute_rbf_kernel(data)
    system = kernel[data.train] + np.diag(_KERNEL_RIDGE / data.train_weights)
    return mean + kernel[data.holdout] @ np.linalg.solve(system, targets - mean).astype(np.float32)


def _fit_tree(
    data: ProbeDataset,
    targets: FloatArray,
    weights: FloatArray,
    params: TreeParams,
    rng: np.random.Generator,
) -> FloatArray:
    """Return the mean of `targets` in the leaf of each training and holdout row."""
    sums = (targets * weights)[None]
    tree = grow_tree(data.bins, sums, weights, params, rng)
    means = tree.sum_by_leaf(sums) / (tree.sum_by_leaf(weights[None]) + params.l2 + 1e-9)
    return means[0, tree.leaves]


def _run_tree(data: ProbeDataset) -> FloatArray:
    params, rng = TreeParams(10, min(6.0, data.n_train / 10)), np.random.default_rng(0)
    return _fit_tree(data, _get_targets(data)[0], data.train_weights, params, rng)[data.holdout]


def _run_forest(data: ProbeDataset, *, random_cuts: bool) -> FloatArray:
    (targets, _), rng = _get_targets(data), np.random.default_rng(0)
    n_inputs = ceil(len(data.bins) ** (2 / 3))
    params = TreeParams(min_mass=_MIN_LEAF_MASS, max_inputs=n_inputs, random_cuts=random_cuts)
    total = np.zeros(len(data.labels))
    for _ in range(_N_FOREST_TREES):
        weights = data.train_weights * (1 if random_cuts else rng.poisson(size=data.n_train))
        total += _fit_tree(data, targets, weights, params, rng)
    return total[data.holdout] / _N_FOREST_TREES


def _run_boosting(
    data: ProbeDataset, *, max_depth: int, n_rounds: int, learning_rate: float
) -> FloatArray:
    (targets, mean), rng = _get_targets(data), np.random.default_rng(0)
    params = TreeParams(max_depth, _MIN_LEAF_MASS, max_inputs=max(8, len(data.bins) // 3), l2=3.0)
    scores = np.full(len(data.labels), mean)
    for _ in range(n_rounds):
        residuals = targets - scores[data.train]
        scores += learning_rate * _fit_tree(data, residuals, data.train_weights, params, rng)
    return scores[data.holdout]


PROBES: dict[str, Callable[[ProbeDataset], FloatArray]] = {
    "linear": _run_ridge,
    "knn": _run_knn,
    "rbf": _run_kernel_ridge,
    "tree": _run_tree,
    "forest": partial(_run_forest, random_cuts=False),
    "extra_trees": partial(_run_forest, random_cuts=True),
    "stumps": partial(_run_boosting, max_depth=1, n_rounds=60, learning_rate=0.4),
    "boosting": partial(_run_boosting, max_depth=4, n_rounds=40, learning_rate=0.18),
}
