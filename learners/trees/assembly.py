"""Conversion of grown splits to a `TreeEnsemble`."""

from dataclasses import replace
from typing import Any

import numpy as np
from numba import int64

from curvecast.core.arrays import BoolArray, Float32Array, IntArray
from curvecast.core.jit import Float32Matrix, IntMatrix, kernel
from curvecast.learners.kernels.binning import BinnedTable
from curvecast.learners.trees.entries import SIGNED_SHIFT, Packing
from curvecast.learners.trees.grower import GrownTrees
from curvecast.learners.trees.splits import COLUMN, CUT, RIGHT, SUBSET
from curvecast.models.tree_ensemble import NODE, ROOT, Nodes, Subsets, TreeEnsemble
from curvecast.models.trees import TreeHeader
from curvecast.tabular.dataset import Dataset

_N_NUMERIC_SUBSETS = 2
"""The first subset is empty, and the second holds only the missing bin."""


def build_ensemble(
    growth: GrownTrees, table: BinnedTable, values: Float32Array, first_class: int | None = None
) -> TreeEnsemble:
    """Return the trees of `growth`, with bins as thresholds and (n_nodes, width) `values`.

    Tree t scores the class `first_class` + t, or all classes if `first_class` is None.
    """
    splits = np.concatenate([level[:, :RIGHT] for level in growth.level_splits])
    roots = np.zeros(growth.n_trees, ROOT)
    roots["node"] = np.arange(growth.n_trees)
    if first_class is not None:
        roots["first_class"] = roots["node"] + first_class
    nodes = np.empty(len(values), NODE)
    subsets = np.zeros((_N_NUMERIC_SUBSETS + len(splits), 4), np.uint64)
    n_subsets = _link_nodes(splits, growth.n_trees, table.is_nominal, nodes, subsets)
    return TreeEnsemble(roots, nodes, subsets[:n_subsets].copy(), values)


def unbin_ensemble(ensemble: TreeEnsemble, table: BinnedTable) -> TreeEnsemble:
    """Return `ensemble` with its bin thresholds replaced by the edges of `table`."""
    nodes = ensemble.nodes.copy()
    _set_thresholds(table.edges, nodes)
    return replace(ensemble, nodes=nodes)


def make_averaging_header(train: Dataset) -> TreeHeader:
    """Return the header of trees whose leaves, from `estimate_node_values`, are averaged."""
    link: Any = "share" if train.values is None else "mean"
    return TreeHeader(n_columns=train.n_columns, baseline=(0,) * train.n_outputs, link=link)


def estimate_node_values(growth: GrownTrees, packing: Packing, smoothing: float) -> Float32Array:
    """Return each node's probabilities or mean, shrunk to the parent's by `smoothing` rows."""
    totals = growth.concatenate_totals()
    parents = np.concatenate([splits[:, COLUMN] for splits in growth.level_splits]).nonzero()[0]
    values = np.empty(totals.shape, np.float32)
    if totals.shape[1] == 1:
        _smooth_means(totals, parents, packing.scale, smoothing * packing.unit, values)
    else:
        _smooth_probabilities(totals, parents, packing.shift, packing.unit, smoothing, values)
    return values


@kernel(writes=["nodes", "subsets"])
def _link_nodes(
    splits: IntMatrix, n_roots: int, is_nominal: BoolArray, nodes: Nodes, subsets: Subsets
) -> int:
    """Fill `nodes` and `subsets` from `splits`, and return the number of subsets used."""
    subsets[1, 0] = 1
    n_subsets, child = _N_NUMERIC_SUBSETS, n_roots
    for i in range(len(nodes)):
        node = nodes[i]
        if i >= len(splits) or splits[i, COLUMN] == 0:
            node["column"], node["threshold"], node["subset"], node["child"] = 0, np.inf, 0, i
            continue
        node["column"], node["threshold"] = splits[i, COLUMN] - 1, splits[i, CUT]
        node["subset"], node["child"] = splits[i, SUBSET], child
        child += 2
        if is_nominal[node["column"]]:
            for word in range(4):
                subsets[n_subsets, word] = splits[i, SUBSET + word]
            node["subset"] = n_subsets
            n_subsets += 1
    return n_subsets


@kernel(writes=["nodes"])
def _set_thresholds(edges: Float32Matrix, nodes: Nodes) -> None:
    for i in range(len(nodes)):
        if nodes[i]["child"] != i:
            nodes[i]["threshold"] = edges[nodes[i]["column"], int64(nodes[i]["threshold"]) - 1]


@kernel(writes=["out"])
def _smooth_probabilities(
    totals: IntMatrix,
    parents: IntArray,
    shift: int,
    unit: float,
    smoothing: float,
    out: Float32Matrix,
) -> None:
    n_nodes, n_classes = totals.shape
    n_roots = n_nodes - 2 * len(parents)
    for node in range(n_nodes):
        weight = 0
        for k in range(n_classes):
            weight += totals[node, k] >> shift
        if node < n_roots:  # One pseudo-row keeps the probability of an absent class positive.
            for k in range(n_classes):
                out[node, k] = ((totals[node, k] >> shift) + unit / n_classes) / (weight + unit)
        else:
            prior, prior_weight = out[parents[(node - n_roots) // 2]], smoothing * unit
            for k in range(n_classes):
                count = (totals[node, k] >> shift) + prior_weight * prior[k]
                out[node, k] = count / (weight + prior_weight)


@kernel(writes=["out"])
def _smooth_means(
    totals: IntMatrix, parents: IntArray, scale: float, prior_size: float, out: Float32Matrix
) -> None:
    n_roots = len(totals) - 2 * len(parents)
    for node in range(len(totals)):
        amount = scale * (totals[node, 0] >> SIGNED_SHIFT)
        size = totals[node, 0] & ((1 << SIGNED_SHIFT) - 1)
        if node < n_roots:
            out[node, 0] = amount / max(size, 1)
        else:
            prior = out[parents[(node - n_roots) // 2], 0]
            out[node, 0] = (amount + prior_size * prior) / (size + prior_size)
