"""A small regression tree grower, used by every tree-based probe and landmarker.

The learners' kernels are designed for millions of rows, and take too long to compile for a first
recommendation.
"""

from dataclasses import dataclass

import numpy as np

from curvecast.core.arrays import FloatArray, IntArray, UInt8Array
from curvecast.core.jit import FloatMatrix, IntMatrix, UInt8Matrix, helper, kernel

N_BINS = 32
MAX_OUTPUTS = 6
MIN_GAIN = 1e-9
# Columns of the node array. A node's right child follows its left; a leaf has LEFT = 0.
START, STOP, DEPTH, INPUT, THRESHOLD, LEFT = range(6)


@dataclass(frozen=True)
class TreeParams:
    """The hyper-parameters of `grow_tree`."""

    max_depth: int = 64
    min_mass: float = 1e-9
    max_inputs: int = 1 << 30
    l2: float = 0.0
    random_cuts: bool = False


@dataclass(frozen=True)
class ProbeTree:
    """A fitted tree structure, without leaf values."""

    nodes: IntArray
    leaves: IntArray
    """The leaf index of each row, in both the training part and the holdout."""

    def sum_by_leaf(self, values: FloatArray) -> FloatArray:
        """Sum the (n_outputs, n_train) `values` by leaf into (n_outputs, n_nodes)."""
        n_outputs, n_train = values.shape
        cells = self.leaves[:n_train] + len(self.nodes) * np.arange(n_outputs)[:, None]
        sums = np.bincount(cells.ravel(), values.ravel(), n_outputs * len(self.nodes))
        return np.asarray(sums, dtype=np.float64).reshape(n_outputs, -1)


def grow_tree(
    bins: UInt8Array,
    targets: FloatArray,
    mass: FloatArray,
    params: TreeParams,
    rng: np.random.Generator,
) -> ProbeTree:
    """Greedily maximise the sum over leaves and classes of (sum of `targets`)² / (`mass` + l2).

    `targets` is (n_classes, n_train), for the first rows of `bins`. Weighted one-hot labels give
    the Gini criterion; gradients, with hessians as `mass`, give the Newton criterion.
    """
    if len(targets) == 2:
        targets = targets[1:]
    elif len(targets) > MAX_OUTPUTS:  # A random projection approximately preserves the gains.
        targets = rng.standard_normal((MAX_OUTPUTS, len(targets))) @ targets
    sums = np.empty((len(mass), 1 + len(targets)))
    sums[:, 0], sums[:, 1:] = mass, targets.T
    rows = np.flatnonzero(mass)
    nodes = np.zeros((min(2 * len(mass), 2 << params.max_depth), 6), dtype=np.int64)
    nodes[0, STOP] = len(rows)
    n_nodes = _grow_nodes(
        bins, sums, rows, nodes, np.arange(len(bins)), np.empty((N_BINS + 2, sums.shape[1])),
        params.max_depth, params.min_mass, params.max_inputs, params.l2,
        params.random_cuts, int(rng.integers(1 << 62)),
    )  # fmt: skip
    leaves = np.empty(bins.shape[1], dtype=np.int64)
    _find_leaves(bins, nodes, leaves)
    return ProbeTree(nodes[:n_nodes], leaves)


@helper
def _find_best_split(
    bins: UInt8Array,
    sums: FloatArray,
    rows: IntArray,
    scratch: FloatArray,
    min_mass: float,
    l2: float,
    position: float,
) -> tuple[float, int]:
    """Return the best split score of one input's `bins` over `rows`, and its threshold.

    If `position` is in [0, 1), only the threshold at that fraction of the range is tried. The first
    `N_BINS` rows of `scratch` receive the histogram, and the next the left child's sums. The last
    row must contain the node's totals.
    """
    width = sums.shape[1]
    for b in range(N_BINS + 1):
        for k in range(width):
            scratch[b, k] = 0.0
    low, high = N_BINS, 0
    for row in rows:
        bin_index = int(bins[row])
        low = bin_index if bin_index < low else low
        high = bin_index if bin_index > high else high
        for k in range(width):
            scratch[bin_index, k] += sums[row, k]
    first = low
    if position >= 0 and low < high:
        first = low + int(position * (high - low))
        high = first + 1
    best_score, best_cut = 0.0, 0
    for cut in range(low, high):
        left_squares, right_squares = 0.0, 0.0
        scratch[N_BINS, 0] += scratch[cut, 0]
        for k in range(1, width):
            left = scratch[N_BINS, k] + scratch[cut, k]
            scratch[N_BINS, k] = left
            left_squares += left * left
            right_squares += (scratch[-1, k] - left) * (scratch[-1, k] - left)
        left_mass, right_mass = scratch[N_BINS, 0], scratch[-1, 0] - scratch[N_BINS, 0]
        score = left_squares / (left_mass + l2) + right_squares / (right_mass + l2)
        if cut >= first and left_mass >= min_mass and right_mass >= min_mass and score > best_score:
            best_score, best_cut = score, cut
    return best_score, best_cut


@helper
def _score_node(
    sums: FloatArray, rows: IntArray, totals: FloatArray, l2: float
) -> tuple[float, float]:
    """Fill `totals`. Return the node's score as one leaf, and with one leaf per row."""
    squared_totals, max_score = 0.0, 0.0
    for k in range(len(totals)):
        total = 0.0
        for row in rows:
            total += sums[row, k]
            max_score += sums[row, k] * sums[row, k] / sums[row, 0] if k else 0.0
        totals[k] = total
        squared_totals += total * total if k else 0.0
    return squared_totals / (totals[0] + l2), max_score


@kernel(writes=["rows", "nodes", "inputs", "scratch"])
def _grow_nodes(
    bins: UInt8Matrix,
    sums: FloatMatrix,
    rows: IntArray,
    nodes: IntMatrix,
    inputs: IntArray,
    scratch: FloatMatrix,
    max_depth: int,
    min_mass: float,
    max_inputs: int,
    l2: float,
    random_cuts: bool,
    state: int,
) -> int:
    """Fill `nodes` breadth first from its root, and return the node count.

    `sums` is (n_train, 1 + n_outputs): each row's mass, then its targets.
    """
    n_nodes = 1
    for node in range(len(nodes)):
        start, stop, depth = nodes[node, START], nodes[node, STOP], nodes[node, DEPTH]
        if node == n_nodes or depth == max_depth:
            break
        leaf_score, max_score = _score_node(sums, rows[start:stop], scratch[-1], l2)
        best_score = leaf_score + MIN_GAIN
        if max_score <= best_score or scratch[-1, 0] < 2 * min_mass:
            continue
        has_split = False
        for n_tried in range(len(inputs)):
            if has_split and n_tried >= max_inputs:
                break
            state = state * 6364136223846793005 + 1442695040888963407  # Knuth's LCG.
            drawn = n_tried + ((state >> 40) & 0xFFFFFF) % (len(inputs) - n_tried)
            inputs[n_tried], inputs[drawn] = inputs[drawn], inputs[n_tried]
            position = ((state >> 24) & 0xFFFF) / 0x10000 if random_cuts else -1.0
            score, cut = _find_best_split(
                bins[inputs[n_tried]], sums, rows[start:stop], scratch, min_mass, l2, position
            )
            if score > best_score:
                best_score, has_split = score, True
                nodes[node, INPUT], nodes[node, THRESHOLD] = inputs[n_tried], cut
        if not has_split:
            continue
        middle = start
        for i in range(start, stop):
            row = rows[i]
            rows[i], rows[middle] = rows[middle], row
            middle += bins[nodes[node, INPUT], row] <= nodes[node, THRESHOLD]
        nodes[node, LEFT] = n_nodes
        for first, last in ((start, middle), (middle, stop)):
            nodes[n_nodes, START], nodes[n_nodes, STOP] = first, last
            nodes[n_nodes, DEPTH] = depth + 1
            n_nodes += 1
    return n_nodes


@kernel(writes=["leaves"])
def _find_leaves(bins: UInt8Matrix, nodes: IntMatrix, leaves: IntArray) -> None:
    for row in range(len(leaves)):
        node = 0
        while nodes[node, LEFT]:
            node = nodes[node, LEFT] + (bins[nodes[node, INPUT], row] > nodes[node, THRESHOLD])
        leaves[row] = node
