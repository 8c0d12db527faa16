"""Fitted trees as flat arrays, and the kernels that route rows to their leaves."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numba import float32, int64, uint64

from curvecast.core.arrays import BoolArray, Float32Array, FloatArray, RecordArray
from curvecast.core.jit import (
    Float32Matrix,
    FloatMatrix,
    UInt8Matrix,
    UInt32Array,
    UInt64Array,
    helper,
    kernel,
)

MISSING_BIN = 0
LAST_BIN = 255

NODE = np.dtype([("column", "<u4"), ("threshold", "<f4"), ("subset", "<u4"), ("child", "<u4")])
"""A row goes to `child + 1` if its value exceeds `threshold` or its bin is in `subset`, else to
`child`. A leaf's `child` is the leaf itself and no row goes right, so routing needs no branch.
"""
ROOT = np.dtype([("node", "<u4"), ("first_class", "<u4")])
Nodes = Annotated[RecordArray, 1, NODE]
Roots = Annotated[RecordArray, 1, ROOT]
Subsets = Annotated[UInt64Array, 2]
Features = Float32Matrix | UInt8Matrix
_LANES = 64
_BLOCK_ROWS = 2048


@dataclass(frozen=True)
class TreeEnsemble:
    """Trees that share one array of nodes."""

    roots: Roots
    nodes: Nodes
    subsets: Subsets
    """(n_subsets, 4) bitsets with one bit per bin."""
    values: Float32Array
    """(n_nodes, width) leaf values, added to the scores from the root's `first_class` onward."""

    def add_scores(self, features: Features, scores: FloatArray) -> None:
        """Add the leaf value of each row of `features` to the (n_classes, n_rows) `scores`.

        `features` holds bins if the thresholds are bins, and float32 values otherwise.
        """
        level_offset = np.float32(features.dtype == np.float32)
        lanes = np.empty(_LANES, np.uint32)
        _add_scores(
            features, level_offset, self.roots, self.nodes, self.subsets, self.values, lanes, scores
        )

    def find_leaves(self, features: Float32Array, tree: int) -> UInt32Array:
        """Return the (n_rows,) node indices of the leaves that `features` reach in `tree`."""
        leaves = np.empty(len(features), np.uint32)
        _find_leaves(features, self.roots["node"][tree], self.nodes, self.subsets, leaves)
        return leaves

    def get_leaf_mask(self) -> BoolArray:
        """Return an (n_nodes,) mask of the leaves."""
        return self.nodes["child"] == np.arange(len(self.nodes))


def concatenate_ensembles(ensembles: Sequence[TreeEnsemble]) -> TreeEnsemble:
    """Return one ensemble with the trees of all `ensembles`, in order."""
    if len(ensembles) == 1:
        return ensembles[0]
    roots = np.concatenate([ensemble.roots for ensemble in ensembles])
    nodes = np.concatenate([ensemble.nodes for ensemble in ensembles])
    n_roots = n_nodes = n_subsets = 0
    for ensemble in ensembles:
        roots["node"][n_roots : n_roots + len(ensemble.roots)] += n_nodes
        nodes["child"][n_nodes : n_nodes + len(ensemble.nodes)] += n_nodes
        nodes["subset"][n_nodes : n_nodes + len(ensemble.nodes)] += n_subsets
        n_roots += len(ensemble.roots)
        n_nodes += len(ensemble.nodes)
        n_subsets += len(ensemble.subsets)
    subsets = np.concatenate([ensemble.subsets for ensemble in ensembles])
    values = np.concatenate([ensemble.values for ensemble in ensembles])
    return TreeEnsemble(roots, nodes, subsets, values)


@helper
def _find_child(feature: float, level_offset: np.float32, node: np.void, subsets: Subsets) -> int:
    """Return the child of `node` for the value `feature`. `level_offset` maps a level to its bin.

    A numeric value gets an arbitrary non-missing bin: numeric subsets test only for missing values.
    """
    value = float32(feature)
    code = value + level_offset
    code = code if code > level_offset else level_offset
    code = code if code < float32(LAST_BIN) else float32(LAST_BIN)
    bin_ = uint64(np.uint32(np.int32(code))) if value == value else uint64(MISSING_BIN)
    in_subset = subsets[node["subset"], bin_ >> uint64(6)] >> (bin_ & uint64(63))
    return node["child"] + ((in_subset & uint64(1)) | uint64(value > node["threshold"]))


@helper
def _route_from_root(
    rows: Features, level_offset: np.float32, root: np.void, subsets: Subsets, lanes: UInt32Array
) -> None:
    """Set `lanes` to the child of `root` for each row, which is all that a stump needs.

    All rows test the same node, so a numeric split can skip the subset lookup.
    """
    column, threshold, left = root["column"], root["threshold"], root["child"]
    words = subsets[root["subset"]]
    if words[0] > 1 or words[1] or words[2] or words[3]:
        for i in range(len(rows)):
            lanes[i] = _find_child(rows[i, column], level_offset, root, subsets)
        return
    missing = float32(np.nan if level_offset else MISSING_BIN)
    missing_right = words[0] == 1
    for i in range(len(rows)):
        value = float32(rows[i, column])
        is_missing = (value != value) | (value == missing)
        lanes[i] = left + ((value > threshold) | (is_missing & missing_right))


@helper
def _route_to_leaves(
    features: Features,
    level_offset: np.float32,
    root: int,
    nodes: Nodes,
    subsets: Subsets,
    lanes: UInt32Array,
) -> None:
    """Set `lanes` to each row's leaf. The rows descend in lockstep, so their loads overlap."""
    left = nodes[root]["child"]
    _route_from_root(features, level_offset, nodes[root], subsets, lanes)
    active = left != root and (nodes[left]["child"] != left or nodes[left + 1]["child"] != left + 1)
    while active:
        unfinished = uint64(0)
        for i in range(len(features)):
            node = nodes[lanes[i]]
            child = _find_child(features[i, node["column"]], level_offset, node, subsets)
            unfinished |= nodes[child]["child"] ^ child
            lanes[i] = child
        active = unfinished != 0


@kernel(writes=["lanes", "scores"])
def _add_scores(
    features: Features,
    level_offset: np.float32,
    roots: Roots,
    nodes: Nodes,
    subsets: Subsets,
    values: Float32Matrix,
    lanes: UInt32Array,
    scores: FloatMatrix,
) -> None:
    for block in range(0, len(features), _BLOCK_ROWS):
        for tree in range(len(roots)):
            root, first_class = int64(roots[tree]["node"]), int64(roots[tree]["first_class"])
            for start in range(block, min(block + _BLOCK_ROWS, len(features)), _LANES):
                rows = features[start : start + _LANES]
                _route_to_leaves(rows, level_offset, root, nodes, subsets, lanes)
                for k in range(values.shape[1]):
                    class_scores = scores[first_class + k, start:]
                    for i in range(len(rows)):
                        class_scores[i] += values[lanes[i], k]


@kernel(writes=["leaves"])
def _find_leaves(
    features: Float32Matrix, root: int, nodes: Nodes, subsets: Subsets, leaves: UInt32Array
) -> None:
    for start in range(0, len(features), _LANES):
        rows = features[start : start + _LANES]
        _route_to_leaves(rows, float32(1), root, nodes, subsets, leaves[start:])
