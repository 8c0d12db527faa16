"""Reduced-error pruning: a subtree is retained only if it lowers the validation loss."""

from typing import Literal

import numpy as np

from curvecast.core.arrays import Array, BoolArray, FloatArray, IntArray
from curvecast.learners.communicator import Communicator
from curvecast.learners.kernels.sampling import normalize_weights
from curvecast.learners.trees.entries import SIGNED_SHIFT, Packing, make_tree_rows
from curvecast.models.tree_ensemble import TreeEnsemble
from curvecast.tabular.dataset import Dataset

PruningLoss = Literal["error", "brier"]


def prune_on_validation(
    ensemble: TreeEnsemble,
    validation: Dataset,
    loss: PruningLoss,
    one_vs_rest: bool,
    comm: Communicator,
) -> TreeEnsemble:
    """Return the pruning of `ensemble` with the minimum `loss` on all ranks' `validation` rows."""
    if validation.values is not None:
        return prune_trees(ensemble, _sum_leaf_targets(ensemble, validation, comm), "squared_error")
    return prune_trees(ensemble, count_leaf_classes(ensemble, validation, one_vs_rest, comm), loss)


def _sum_leaf_targets(
    ensemble: TreeEnsemble, validation: Dataset, comm: Communicator
) -> FloatArray:
    """Return (n_nodes, 2): the weight of `validation` in each leaf, and its weighted z-scores."""
    rows, sums = make_tree_rows(validation, comm), np.zeros(len(ensemble.nodes), np.int64)
    entries = rows.make_root(comm).entries
    leaves = ensemble.find_leaves(np.ascontiguousarray(validation.features), 0)
    np.add.at(sums, leaves[entries["row"]], entries["value"])
    comm.sum(sums)
    return np.column_stack([sums % 2**SIGNED_SHIFT, rows.packing.scale * (sums >> SIGNED_SHIFT)])


def count_leaf_classes(
    ensemble: TreeEnsemble, validation: Dataset, one_vs_rest: bool, comm: Communicator
) -> IntArray:
    """Return the (n_nodes, n_slots) fixed-point class weights of `validation` in each leaf."""
    unit = Packing.for_classes(validation.total_rows).unit
    weights = np.rint(normalize_weights(validation, comm) * np.float64(unit)).astype(np.int64)
    features = np.ascontiguousarray(validation.features)
    counts = np.zeros(ensemble.values.shape, np.int64)
    for tree in range(len(ensemble.roots)):
        slots = (validation.labels == tree).astype(np.int32) if one_vs_rest else validation.labels
        np.add.at(counts, (ensemble.find_leaves(features, tree), slots), weights)
    comm.sum(counts)
    return counts


def prune_trees(ensemble: TreeEnsemble, leaf_counts: Array, loss: str) -> TreeEnsemble:
    """Return the pruning of `ensemble` with the minimum `loss` on the rows of `leaf_counts`."""
    children = ensemble.nodes["child"].astype(np.int64)
    levels = _list_internal_levels(ensemble)
    counts = leaf_counts.copy()
    for level in reversed(levels):
        counts[level] = counts[children[level]] + counts[children[level] + 1]
    losses = _compute_leaf_losses(ensemble.values.astype(np.float64), counts, loss)
    is_split = ~ensemble.get_leaf_mask()
    for level in reversed(levels):
        subtree_losses = losses[children[level]] + losses[children[level] + 1]
        is_split[level] = subtree_losses < losses[level]
        losses[level] = np.minimum(subtree_losses, losses[level])
    retained = np.zeros(len(children), bool)
    retained[ensemble.roots["node"]] = True
    for level in levels:
        left = children[level]
        retained[left] = retained[left + 1] = retained[level] & is_split[level]
    return _remove_nodes(ensemble, retained, is_split)


def _list_internal_levels(ensemble: TreeEnsemble) -> list[IntArray]:
    is_leaf, levels = ensemble.get_leaf_mask(), []
    nodes = ensemble.roots["node"].astype(np.int64)
    while len(internal := nodes[~is_leaf[nodes]]):
        levels.append(internal)
        left = ensemble.nodes["child"][internal].astype(np.int64)
        nodes = np.concatenate([left, left + 1])
    return levels


def _compute_leaf_losses(values: FloatArray, counts: Array, loss: str) -> FloatArray:
    """Return each node's loss as a leaf, minus a term that is the same for its subtree."""
    if loss == "squared_error":
        return values[:, 0] * (counts[:, 0] * values[:, 0] - 2 * counts[:, 1])
    if loss == "error":
        return -counts[np.arange(len(counts)), values.argmax(axis=1)].astype(np.float64)
    squares = (values * values).sum(axis=1)
    return counts.sum(axis=1) * squares - 2 * (counts * values).sum(axis=1)


def _remove_nodes(ensemble: TreeEnsemble, retained: BoolArray, is_split: BoolArray) -> TreeEnsemble:
    """Drop the nodes outside `is_retained`. The roots come first, so their indices are stable."""
    nodes = ensemble.nodes.copy()
    leaves = np.flatnonzero(~is_split)
    nodes[leaves] = (0, np.inf, 0, 0)
    nodes["child"][leaves] = leaves
    nodes["child"] = (retained.cumsum() - 1)[nodes["child"]]
    return TreeEnsemble(
        ensemble.roots, nodes[retained], ensemble.subsets, ensemble.values[retained]
    )
