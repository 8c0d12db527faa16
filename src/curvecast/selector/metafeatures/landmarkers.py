"""The shape of an unpruned tree, and the accuracy of the simplest classifiers."""

import numpy as np
from scipy.special import xlogy

from curvecast.core.arrays import FloatArray, IntArray
from curvecast.selector.metafeatures import smooth_probes
from curvecast.selector.metafeatures.grower import DEPTH, INPUT, LEFT, TreeParams, grow_tree
from curvecast.selector.metafeatures.probe_dataset import ProbeDataset
from curvecast.selector.metafeatures.summaries import Measures, safe_divide, summarise
from curvecast.selector.metafeatures.tree_probes import estimate_proba


def compute_tree_measures(data: ProbeDataset) -> Measures:
    """Return the size and shape statistics of an unpruned tree fitted on `data`."""
    rng, weights = np.random.default_rng(0), data.train_weights
    nodes = grow_tree(data.bins, data.one_hot * weights, weights, TreeParams(), rng).nodes
    is_leaf = nodes[:, LEFT] == 0
    input_uses = np.bincount(nodes[~is_leaf, INPUT], minlength=len(data.bins))
    return (
        {"tree_nodes": len(nodes), "tree_leaves": is_leaf.sum()}
        | {"tree_leaves_per_row": is_leaf.sum() / data.n_train}
        | summarise("tree_level_width", np.bincount(nodes[:, DEPTH]))
        | summarise("tree_branch_length", nodes[is_leaf, DEPTH])
        | summarise("tree_input_uses", input_uses)
    )


def compute_landmarkers(data: ProbeDataset) -> Measures:
    """Return the holdout accuracies of three simple classifiers and of decision stumps."""
    gains, stump_accuracies = _score_stumps(data)
    accuracies = {
        "naive_bayes": _score_labels(data, smooth_probes.run_naive_bayes(data).argmax(axis=0)),
        "lda": _score_labels(data, smooth_probes.run_lda(data).argmax(axis=0)),
        "1nn": _score_labels(data, smooth_probes.run_knn(data, k=1).argmax(axis=0)),
        "best_node": stump_accuracies[gains.argmax()],
        "worst_node": stump_accuracies[gains.argmin()],
        "random_node": np.random.default_rng(0).choice(stump_accuracies),
        "average_node": stump_accuracies.mean(),
    }
    return {f"landmark_{name}": accuracy for name, accuracy in accuracies.items()}


def _score_stumps(data: ProbeDataset) -> tuple[FloatArray, FloatArray]:
    """Fit a stump on each input. Return the training log likelihoods and holdout accuracies."""
    rng, weights = np.random.default_rng(0), data.train_weights
    targets = data.one_hot * weights
    likelihoods, accuracies = np.empty((2, len(data.bins)))
    for i, bins in enumerate(data.bins):
        stump = grow_tree(bins[None], targets, weights, TreeParams(max_depth=1), rng)
        probabilities = estimate_proba(data, stump, targets, prior_rows=1e-6)
        likelihoods[i] = xlogy(stump.sum_by_leaf(targets), probabilities).sum()
        predicted = probabilities.argmax(axis=0)[stump.leaves[data.holdout]]
        accuracies[i] = _score_labels(data, predicted)
    return likelihoods, accuracies


def _score_labels(data: ProbeDataset, predicted: IntArray) -> float:
    weights = data.weights[data.holdout]
    return safe_divide(weights @ (predicted == data.labels[data.holdout]), weights.sum())
