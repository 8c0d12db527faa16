"""Kernels for the rows of one boosting round: their sample before growth, their leaves after it."""

import numpy as np
from numba import int64, uint64

from curvecast.core.arrays import IntArray, UInt8Array
from curvecast.core.jit import (
    Float32Matrix,
    FloatMatrix,
    IntMatrix,
    UInt8Matrix,
    fill_array,
    kernel,
)
from curvecast.learners.boosting.growth import PARENT, Leaves
from curvecast.learners.kernels.sampling import hash_position
from curvecast.learners.trees.entries import SIGNED_SHIFT, Entries
from curvecast.learners.trees.gradients import compute_newton_step
from curvecast.learners.trees.splits import COLUMN, CUT, SUBSET
from curvecast.models.tree_ensemble import MISSING_BIN, Nodes

MAX_MULTIPLICITY = 8
"""A sampled row stands for at most this many rows."""
_SIZE_MASK = (1 << SIGNED_SHIFT) - 1
_BLOCK_ROWS = 4096


@kernel(writes=["order", "sketch"])
def sketch_classes(values: IntMatrix, key: int, order: IntArray, sketch: IntMatrix) -> None:
    """Sum the (n_classes, n_rows) packed `values` into fewer slots, with random signs.

    A cut's gain in this count sketch estimates its gain over all classes (SketchBoost).
    """
    for k in range(len(order)):
        other = hash_position(key, k) % (k + 1)
        order[k] = order[other]
        order[other] = k
    for slot in range(len(sketch)):
        fill_array(sketch[slot], 0)
    for position in range(len(order)):
        source, target = values[order[position]], sketch[position % len(sketch)]
        is_negated = hash_position(key, len(order) + position) & 1
        for i in range(len(source)):
            target[i] += 2 * (source[i] & _SIZE_MASK) - source[i] if is_negated else source[i]


@kernel(writes=["magnitudes"])
def sum_magnitudes(values: IntMatrix, magnitudes: IntArray) -> int:
    """Fill `magnitudes` with each row's absolute gradient over all slots, and return their sum."""
    fill_array(magnitudes, 0)
    total = 0
    for slot in range(len(values)):
        for i in range(len(magnitudes)):
            magnitude = abs(values[slot, i] >> SIGNED_SHIFT)
            magnitudes[i] += magnitude
            total += magnitude
    return total


@kernel(writes=["magnitudes"])
def draw_multiplicities(
    magnitudes: IntArray, mean: float, fraction: float, key: int, rows_before: int
) -> None:
    """Replace each of `magnitudes` with a random integer whose expectation is 1.

    About `fraction` are positive. Rows with large gradients are kept more often, which lowers the
    variance of the sums (minimal variance sampling).
    """
    numerator, unit = np.float32(2 * mean / fraction), np.float32(2.0**-16)
    for i in range(len(magnitudes)):
        bits = np.uint32(hash_position(key, rows_before + i))
        rounding = np.float32(np.int32(bits >> 16)) * unit
        draw = np.float32(np.int32(bits & 0xFFFF)) * unit
        odds = numerator / (np.float32(np.int32(magnitudes[i])) + np.float32(mean))
        multiplicity = np.floor(
            min(max(odds + rounding, np.float32(1)), np.float32(MAX_MULTIPLICITY))
        )
        magnitudes[i] = np.int32(multiplicity) if draw * multiplicity < np.float32(1) else 0


@kernel(writes=["entries"])
def fill_entries(values: IntMatrix, multiplicities: IntArray, entries: Entries) -> int:
    """Write an entry for each slot of each sampled row, and return their number."""
    n_entries = uint64(0)
    for row in range(len(multiplicities)):
        for slot in range(len(values)):
            entry, value = entries[n_entries], values[slot, row] * multiplicities[row]
            entry["row"], entry["slot"], entry["value"] = row, slot, value
            n_entries += uint64(value != 0)
    return int64(n_entries)


@kernel(writes=["leaf_indices", "totals"])
def sum_leaves(
    columns: UInt8Matrix,
    splits: IntMatrix,
    values: IntMatrix,
    leaf_indices: UInt8Array,
    totals: IntMatrix,
) -> None:
    """Fill every row's leaf index, and the (n_outputs, n_leaves) `totals` of the packed `values`.

    Testing each split on all rows is faster than descending the tree, because it vectorises.
    """
    for output in range(len(totals)):
        fill_array(totals[output], 0)
    for start in range(0, len(leaf_indices), _BLOCK_ROWS):
        indices = leaf_indices[start : start + _BLOCK_ROWS]
        fill_array(indices, 0)
        for split in range(len(splits)):
            bins = columns[splits[split, COLUMN] - 1, start:]
            parent, child = np.uint8(splits[split, PARENT]), np.uint8(split + 1)
            cut, is_missing_right = np.uint8(splits[split, CUT]), splits[split, SUBSET] != 0
            for i in range(len(indices)):
                is_right = (bins[i] > cut) | ((bins[i] == MISSING_BIN) & is_missing_right)
                indices[i] = child if (indices[i] == parent) & is_right else indices[i]
        for output in range(len(values)):
            sums, block = totals[output], values[output, start:]
            for i in range(len(indices)):
                sums[indices[i]] += block[i]


@kernel(writes=["leaf_values", "scores"])
def add_leaf_values(
    totals: IntMatrix,
    leaves: Leaves,
    l2: float,
    rate: float,
    leaf_indices: UInt8Array,
    leaf_values: Float32Matrix,
    scores: FloatMatrix,
) -> None:
    """Fill `leaf_values` with bounded, shrunk Newton steps, and add them to the last `scores`."""
    for output in range(len(totals)):
        steps, output_scores = leaf_values[output], scores[len(scores) - len(totals) + output]
        for leaf in range(len(leaves)):
            step = compute_newton_step(totals[output, leaf], l2)
            steps[leaf] = rate * min(max(step, leaves[leaf].low), leaves[leaf].high)
        for i in range(len(leaf_indices)):
            output_scores[i] += steps[leaf_indices[i]]


@kernel(writes=["node_of_leaf", "nodes", "values"])
def write_nodes(
    splits: IntMatrix,
    edges: Float32Matrix,
    leaf_values: Float32Matrix,
    root: int,
    node_of_leaf: IntArray,
    nodes: Nodes,
    values: Float32Matrix,
) -> int:
    """Write a tree into zeroed `nodes` and `values` from `root`, and return the next index."""
    node_of_leaf[0] = root
    for index in range(len(splits)):
        split, left = splits[index], root + 2 * index + 1
        node, column = nodes[node_of_leaf[split[PARENT]]], split[COLUMN] - 1
        node["column"], node["subset"], node["child"] = column, split[SUBSET], left
        node["threshold"] = edges[column, split[CUT] - 1] if split[CUT] else -np.inf
        node_of_leaf[split[PARENT]], node_of_leaf[index + 1] = left, left + 1
    for leaf in range(len(splits) + 1):
        index = node_of_leaf[leaf]
        nodes[index]["threshold"], nodes[index]["child"] = np.inf, index
        for output in range(len(leaf_values)):
            values[index, output] = leaf_values[output, leaf]
    return root + 2 * len(splits) + 1
