"""Kernels that grow one Newton tree: level by level, symmetrically, or best leaves first.

Growth alternates `build_histograms` and `split_leaves`, between which the ranks add up their sums.
A split leaf keeps its index as the left child, and split s creates leaf s + 1 as the right one.
"""

from typing import Annotated, NamedTuple

import numpy as np

from curvecast.core.arrays import BoolArray, Float32Array, Int32Array, IntArray, RecordArray
from curvecast.core.jit import IntMatrix, IntTensor, UInt8Matrix, fill_array, helper, kernel
from curvecast.learners.boosting.cuts import (
    CutRules,
    Segments,
    accumulate_segments,
    add_gains,
    choose_cut,
    compute_gain,
    draw_segments,
)
from curvecast.learners.kernels.sampling import hash_position
from curvecast.learners.trees.entries import SIGNED_SHIFT, Entries
from curvecast.learners.trees.gradients import compute_newton_step
from curvecast.learners.trees.grower import partition_node
from curvecast.learners.trees.split_finder import add_block, get_block_rows
from curvecast.learners.trees.splits import COLUMN, CUT, SUBSET

MAX_LEAVES = 256
"""A row's leaf index is one byte."""
PARENT = SUBSET + 4
"""After the fields of a split in `learners.trees.splits`: the index of the leaf that it splits."""
DEPTHWISE, SYMMETRIC, LEAFWISE = range(3)

LEAF = np.dtype(
    [(name, np.int64) for name in ("start", "stop", "depth", "histogram", "segment", "cell")]
    + [(name, np.float64) for name in ("score", "low", "high")]
)
"""Its entries, the index of its histogram, its best cut and its bounds."""
Leaves = Annotated[RecordArray, 1, LEAF]
PROGRESS = np.dtype(
    [(name, np.int64) for name in ("key", "n_segments", "n_splits", "n_pending", "n_histograms")]
)
_Progress = Annotated[RecordArray, 1, PROGRESS]
# Best-first growth splits this fraction of the candidates at once. One at a time, each split
# would need its own all-reduce.
_LEAFWISE_FRACTION = 0.34


class GrowthRules(NamedTuple):
    policy: int
    max_depth: int
    max_leaves: int
    max_step: float


class Columns(NamedTuple):
    """This rank's bins in both layouts, and the properties of each column."""

    by_row: UInt8Matrix
    by_column: UInt8Matrix
    n_bins: IntArray
    has_missing: BoolArray
    signs: Float32Array
    """1 or -1 for a monotone column, else 0."""
    is_constrained: bool


class GrowingTree(NamedTuple):
    """The state of one tree, in buffers that all trees of a run reuse."""

    progress: _Progress
    entries: Entries
    entry_buffer: Entries
    columns: IntArray
    segments: Segments
    histograms: IntTensor
    """(max_histograms, n_slots, max_cells)."""
    gains: Float32Array
    gain_bits: Int32Array
    cell_signs: Float32Array
    leaves: Leaves
    splits: IntMatrix
    pending: IntMatrix
    """The pairs of sibling leaves that await histograms."""
    pending_counts: IntMatrix
    """Their numbers of entries."""


@kernel()
def start_tree(
    tree: GrowingTree, table: Columns, n_entries: int, max_step: float, key: int
) -> None:
    """Reset `tree` to a root with the first `n_entries` entries, and sample its columns."""
    progress, root, segments = tree.progress[0], tree.leaves[0], tree.segments
    progress.key, progress.n_splits, progress.n_pending = hash_position(key, -2), 0, 1
    progress.n_histograms = 0
    progress.n_segments = draw_segments(
        table.n_bins, table.has_missing, key, tree.columns, segments
    )
    root.start, root.stop, root.depth, root.low, root.high = 0, n_entries, 0, -max_step, max_step
    tree.pending[0, 0] = tree.pending[0, 1] = 0
    if table.is_constrained:
        for segment in segments[: progress.n_segments]:
            fill_array(tree.cell_signs[segment.start : segment.stop], table.signs[segment.column])


@kernel()
def build_histograms(tree: GrowingTree, table: Columns) -> int:
    """Sum the smaller leaf of each pending pair into a new histogram. Return the first index."""
    progress, bins = tree.progress[0], table.by_row
    segments, block_rows = tree.segments[: progress.n_segments], get_block_rows(bins)
    n_cells = segments[len(tree.columns) - 1].stop
    for index in range(progress.n_pending):
        pair, counts = tree.pending[index], tree.pending_counts[index]
        if counts[1] < counts[0]:
            pair[0], pair[1] = pair[1], pair[0]
        leaf = tree.leaves[pair[0]]
        leaf.histogram = progress.n_histograms + index
        histogram = tree.histograms[leaf.histogram]
        for slot in range(len(histogram)):
            fill_array(histogram[slot, :n_cells], 0)
        for start in range(leaf.start, leaf.stop, block_rows):
            block = tree.entries[start : min(start + block_rows, leaf.stop)]
            add_block(bins, block, tree.columns, table.n_bins, histogram)
        for slot in range(len(histogram)):
            accumulate_segments(histogram[slot], segments)
    progress.n_histograms += progress.n_pending
    return progress.n_histograms - progress.n_pending


@helper
def _search_pending(tree: GrowingTree, rules: CutRules, is_symmetric: bool) -> None:
    """Complete the pending histograms by subtraction, and find the best cut of their leaves."""
    progress, leaves, histograms = tree.progress[0], tree.leaves, tree.histograms
    segments = tree.segments[: progress.n_segments]
    gains, last = tree.gains[: segments[-1].stop], segments[0].stop - 1
    for pair in tree.pending[: progress.n_pending]:
        if progress.n_splits:  # The larger leaf holds its parent's histogram.
            for slot in range(histograms.shape[1]):
                smaller = histograms[leaves[pair[0]].histogram, slot]
                larger = histograms[leaves[pair[1]].histogram, slot]
                for cell in range(len(gains)):
                    larger[cell] -= smaller[cell]
        for index in pair[: 0 if is_symmetric else 1 + (progress.n_splits > 0)]:
            leaf = leaves[index]
            fill_array(gains, 0)
            for sums in histograms[leaf.histogram]:
                add_gains(sums, sums[last], tree.cell_signs, rules, gains)
            key = hash_position(progress.key, progress.n_splits * MAX_LEAVES + index)
            leaf.score, leaf.segment, leaf.cell = choose_cut(tree.gain_bits, segments, rules, key)


@helper
def _search_level(tree: GrowingTree, rules: CutRules) -> None:
    """Give all leaves the cut with the best summed gain, and each its own gain as its score."""
    progress, signs = tree.progress[0], tree.cell_signs
    segments, leaves = tree.segments[: progress.n_segments], tree.leaves[: progress.n_splits + 1]
    gains, last = tree.gains[: segments[-1].stop], segments[0].stop - 1
    fill_array(gains, 0)
    for leaf in leaves:
        for sums in tree.histograms[leaf.histogram]:
            add_gains(sums, sums[last], signs, rules, gains)
    key = hash_position(progress.key, progress.n_splits)
    _, segment, cell = choose_cut(tree.gain_bits, segments, rules, key)
    for leaf in leaves:
        leaf.score, leaf.segment, leaf.cell = 0, segment, cell
        for sums in tree.histograms[leaf.histogram]:
            leaf.score += compute_gain(sums[cell], sums[last], signs[cell], rules)


@helper
def _find_min_score(leaves: Leaves, rules: GrowthRules, scores: Float32Array) -> np.float32:
    """Return the lowest score with which a leaf is split in this step. `scores` is a buffer."""
    n_candidates = 0
    for leaf in leaves:
        scores[n_candidates] = leaf.score
        n_candidates += leaf.score > 0
    fraction = _LEAFWISE_FRACTION if rules.policy == LEAFWISE else 1.0
    n_selected = min(int(np.ceil(fraction * n_candidates)), rules.max_leaves - len(leaves))
    threshold = np.float32(0)
    for score in scores[: n_candidates if n_selected < n_candidates else 0]:
        n_at_least = 0
        for i in range(n_candidates):
            n_at_least += scores[i] >= score
        threshold = max(threshold, score) if n_at_least >= n_selected else threshold
    return threshold


@helper
def _add_split(tree: GrowingTree, index: int, l2: float) -> None:
    """Record the best cut of the leaf `index`, and create its right child."""
    progress, leaves = tree.progress[0], tree.leaves
    split, left = tree.splits[progress.n_splits], leaves[index]
    segment, last = tree.segments[left.segment], tree.segments[0].stop - 1
    sums = tree.histograms[left.histogram, 0]
    left_sum, right_sum = sums[left.cell], sums[last] - sums[left.cell]
    split[COLUMN], split[CUT], split[PARENT] = segment.column + 1, left.cell - segment.start, index
    split[SUBSET] = segment.start != segment.source
    if not sums[segment.source] and len(tree.histograms[0]) == 1:
        size_mask = (1 << SIGNED_SHIFT) - 1  # Missing values unseen here follow the majority.
        split[SUBSET] = right_sum & size_mask > left_sum & size_mask
    progress.n_splits += 1
    left.score, left.depth = 0, left.depth + 1
    leaves[progress.n_splits] = leaves[index]
    right = leaves[progress.n_splits]
    sign = tree.cell_signs[left.cell]
    if sign:
        middle = (compute_newton_step(left_sum, l2) + compute_newton_step(right_sum, l2)) / 2
        lower, upper = (left, right) if sign > 0 else (right, left)
        lower.high = upper.low = min(max(middle, left.low), left.high)


@helper
def _partition_split(tree: GrowingTree, columns: UInt8Matrix, index: int) -> None:
    """Divide the entries between the leaves of the split `index`, which then await histograms."""
    progress, split = tree.progress[0], tree.splits[index]
    left, right = tree.leaves[split[PARENT]], tree.leaves[index + 1]
    entries = tree.entries[left.start : left.stop]
    n_left = partition_node(columns[split[COLUMN] - 1], entries, split, tree.entry_buffer)
    left.stop = right.start = left.start + n_left
    pair, counts = tree.pending[progress.n_pending], tree.pending_counts[progress.n_pending]
    pair[0], pair[1], counts[0], counts[1] = split[PARENT], index + 1, n_left, len(entries) - n_left
    progress.n_pending += 1


@kernel()
def split_leaves(tree: GrowingTree, table: Columns, cut_rules: CutRules, rules: GrowthRules) -> int:
    """Split the best leaves, and return the number of pairs that now await histograms."""
    progress, leaves, is_symmetric = tree.progress[0], tree.leaves, rules.policy == SYMMETRIC
    _search_pending(tree, cut_rules, is_symmetric)
    if is_symmetric:
        _search_level(tree, cut_rules)
    progress.n_pending, level, max_splits = 0, 0, rules.max_leaves - 1
    while not progress.n_pending:
        first_split = progress.n_splits
        min_score = _find_min_score(leaves[: first_split + 1], rules, tree.gains)
        for index in range(first_split + 1):
            is_selected = leaves[index].score > 0 and np.float32(leaves[index].score) >= min_score
            if is_selected and progress.n_splits < max_splits:
                _add_split(tree, index, cut_rules.l2)
                level = max(level, leaves[index].depth)
        if progress.n_splits == first_split or progress.n_splits == max_splits:
            break
        for index in range(first_split, progress.n_splits):
            if (level if is_symmetric else leaves[index + 1].depth) < rules.max_depth:
                _partition_split(tree, table.by_column, index)
    return progress.n_pending


@kernel()
def grow_local_tree(
    tree: GrowingTree, table: Columns, cut_rules: CutRules, rules: GrowthRules
) -> None:
    """Grow the whole tree on one rank. Calls from Python would take longer than a small tree."""
    build_histograms(tree, table)
    while split_leaves(tree, table, cut_rules, rules):
        build_histograms(tree, table)
