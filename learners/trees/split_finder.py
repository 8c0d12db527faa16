"""Histogram construction and the split search of one tree level, in bounded memory."""

from dataclasses import dataclass

import numpy as np
from numba import uint64

from curvecast.core.arrays import BoolArray, IntArray, UInt8Array
from curvecast.core.jit import IntMatrix, IntTensor, UInt8Matrix, helper, kernel, prefetch_bin
from curvecast.learners.communicator import Communicator
from curvecast.learners.kernels.binning import BinnedTable
from curvecast.learners.trees.entries import Entries, NodeRows
from curvecast.learners.trees.splits import (
    COLUMN,
    PADDED_BINS,
    RIGHT,
    WORKSPACE,
    SplitRules,
    draw_columns,
    search_histograms,
    search_rows,
)

MAX_CACHED_CELLS = 2**22
"""The maximum number of histogram cells cached for one level: 32 MB."""
BATCH_CELLS = 2**19
"""The maximum number built at once for a level that is not cached. They fit the CPU cache."""
_BLOCK_BYTES = 2**18
_BLOCK_ROWS = (512, 2048)


@dataclass(frozen=True)
class HistogramCache:
    """The histograms of `nodes` over all columns, kept for subtraction at the next level."""

    nodes: IntArray
    sums: IntArray


class Level:
    """The nodes of one tree level, and their best splits so far.

    `keys` seeds each node's column sample. `comm` spans the ranks that hold rows of the nodes.
    """

    def __init__(
        self,
        bins: UInt8Array,
        nodes: NodeRows,
        splittable: BoolArray,
        keys: IntArray,
        comm: Communicator,
    ) -> None:
        self.bins, self.nodes, self.splittable = bins, nodes, splittable
        self.keys, self.comm = keys, comm
        n_nodes, n_slots = nodes.totals.shape
        self.splits = np.zeros((n_nodes, RIGHT + n_slots), np.int64)
        self.scores = np.full(n_nodes, -np.inf)


class SplitFinder:
    """The table layout, split rules and buffers that all trees of one training run use.

    The search methods update `level.splits` for the nodes at `indices`.
    """

    def __init__(self, table: BinnedTable, rules: SplitRules, n_slots: int) -> None:
        self.rules = rules
        self._n_bins, self._is_nominal, self._n_slots = table.n_bins, table.is_nominal, n_slots
        self._all_columns = np.arange(len(table.n_bins))[None]
        self._samples_columns = rules.n_features < len(table.n_bins)
        # The maximum width of a histogram of 1, 2, ... columns.
        self._widths = np.sort(table.n_bins)[::-1].cumsum()
        self.node_cells = int(self._widths[rules.n_features - 1]) * n_slots
        self._buffers = np.zeros(1, WORKSPACE), np.empty(n_slots, np.int64)
        self._column_buffer = np.empty(len(table.n_bins), np.int64)
        self._column_sums = np.zeros((n_slots, PADDED_BINS), np.int64)

    def find_splittable(self, totals: IntArray) -> BoolArray:
        """Return an (n_nodes,) mask of the nodes whose `totals` allow a split."""
        flags = np.empty(len(totals), bool)
        find_splittable(totals, self.rules.shift, self.rules.min_leaf_size, flags)
        return flags

    def search_full_histograms(self, sums: IntArray, level: Level, indices: IntArray) -> None:
        """Search `sums`, the finished histograms of all columns."""
        self._scan_histograms(sums, level, indices, self._all_columns)

    def search_by_rows(self, level: Level, indices: IntArray) -> None:
        """Search small nodes whose rows are all on this rank, without full histograms."""
        nodes = level.nodes
        search_rows(
            level.bins,
            self._n_bins,
            self._is_nominal,
            nodes.entries,
            nodes.spans,
            indices,
            level.keys,
            nodes.totals,
            self.rules,
            *self._buffers,
            self._column_buffer,
            self._column_sums,
            level.splits,
        )

    def search_by_histograms(self, level: Level, indices: IntArray) -> HistogramCache | None:
        """Build and search histograms, and return them if they can be cached."""
        if self.can_cache(len(indices)):
            sums = self._allocate_histograms(len(indices), self.rules.n_features)
            self._build_histograms(level, indices, self._all_columns, sums)
            self.search_full_histograms(sums, level, indices)
            return HistogramCache(indices, sums)
        n_columns, n_features = len(self._n_bins), self.rules.n_features
        for start in range(0, n_columns, n_features):
            self._search_in_batches(level, indices, start, min(start + n_features, n_columns))
            indices = indices[level.splits[indices, COLUMN] == 0]
            if not len(indices):
                break
        return None

    def search_by_subtraction(
        self, level: Level, smaller: IntArray, parents: IntArray, cache: HistogramCache
    ) -> HistogramCache:
        """Search the `smaller` children and their siblings, and return their histograms.

        Only `smaller` is summed from rows. The siblings are subtracted from `parents` in `cache`.
        """
        n_pairs = len(smaller)
        sums = self._allocate_histograms(2 * n_pairs, self.rules.n_features)
        self._build_histograms(level, smaller, self._all_columns, sums[:n_pairs])
        order = np.argsort(cache.nodes)
        positions = order[np.searchsorted(cache.nodes, parents, sorter=order)]
        subtract_histograms(cache.sums, positions, sums[:n_pairs], sums[n_pairs:])
        children = np.concatenate([smaller, smaller ^ 1])
        self.search_full_histograms(sums, level, children)
        return HistogramCache(children, sums)

    def can_cache(self, n_nodes: int) -> bool:
        """Return whether `n_nodes` histograms cover all columns and fit `MAX_CACHED_CELLS`."""
        return not self._samples_columns and n_nodes * self.node_cells <= MAX_CACHED_CELLS

    def _search_in_batches(self, level: Level, indices: IntArray, start: int, stop: int) -> None:
        """Search each node's columns from `start` to `stop`, at most `BATCH_CELLS` at a time."""
        max_columns = int(np.searchsorted(self._widths, BATCH_CELLS // self._n_slots, side="right"))
        column_step = max(max_columns, 1)
        node_step = max(BATCH_CELLS // self.node_cells, 1)
        for first_node in range(0, len(indices), node_step):
            batch = indices[first_node : first_node + node_step]
            for first in range(start, stop, column_step):
                last = min(first + column_step, stop)
                columns = self._select_columns(level.keys[batch], first, last)
                sums = self._allocate_histograms(len(batch), columns.shape[1])
                self._build_histograms(level, batch, columns, sums)
                self._scan_histograms(sums, level, batch, columns)

    def _select_columns(self, keys: IntArray, start: int, stop: int) -> IntArray:
        if not self._samples_columns:
            return self._all_columns[:, start:stop]
        columns = np.empty((len(keys), stop - start), np.int64)
        draw_columns(keys, start, self._column_buffer, columns)
        return columns

    def _allocate_histograms(self, n_nodes: int, n_columns: int) -> IntArray:
        return np.empty((n_nodes, self._n_slots, self._widths[n_columns - 1]), np.int64)

    def _build_histograms(
        self, level: Level, indices: IntArray, columns: IntArray, sums: IntArray
    ) -> None:
        entries, spans = level.nodes.entries, level.nodes.spans
        build_histograms(level.bins, self._n_bins, entries, spans, indices, columns, sums)
        level.comm.sum(sums)

    def _scan_histograms(
        self, sums: IntArray, level: Level, indices: IntArray, columns: IntArray
    ) -> None:
        search_histograms(
            sums,
            indices,
            columns,
            self._n_bins,
            self._is_nominal,
            level.nodes.totals,
            self.rules,
            level.splittable,
            *self._buffers,
            level.splits,
            level.scores,
        )


@helper
def _add_four_columns(
    bins: UInt8Array,
    entries: Entries,
    columns: IntArray,
    n_bins: IntArray,
    offset: int,
    histogram: IntArray,
) -> int:
    """Add `entries` to the histograms of `columns[:4]` from `offset`, and return the next offset.

    Four columns amortise the read of an entry, and their sums fit the L1 cache.
    """
    a, b, c, d = uint64(columns[0]), uint64(columns[1]), uint64(columns[2]), uint64(columns[3])
    offset_a = uint64(offset)
    offset_b = offset_a + uint64(n_bins[a])
    offset_c = offset_b + uint64(n_bins[b])
    offset_d = offset_c + uint64(n_bins[c])
    for i in range(len(entries)):
        prefetch_bin(bins, entries, i, d)
        entry = entries[i]
        row, sums, value = bins[entry["row"]], histogram[entry["slot"]], entry["value"]
        bin_a, bin_b, bin_c, bin_d = row[a], row[b], row[c], row[d]
        sums[offset_a + bin_a] += value
        sums[offset_b + bin_b] += value
        sums[offset_c + bin_c] += value
        sums[offset_d + bin_d] += value
    return np.int64(offset_d) + n_bins[d]


@helper
def get_block_rows(bins: UInt8Array) -> int:
    """Return the number of entries whose rows stay in cache while `add_block` reads them."""
    return min(max(_BLOCK_BYTES // bins.shape[1], _BLOCK_ROWS[0]), _BLOCK_ROWS[1])


@helper
def add_block(
    bins: UInt8Array, entries: Entries, columns: IntArray, n_bins: IntArray, histogram: IntArray
) -> None:
    """Add `entries` to the (n_slots, width) `histogram` of `columns`."""
    offset = 0
    n_grouped = len(columns) // 4 * 4
    for group in range(0, n_grouped, 4):
        offset = _add_four_columns(bins, entries, columns[group:], n_bins, offset, histogram)
    for column in columns[n_grouped:]:
        for i in range(len(entries)):
            cell = uint64(offset) + bins[entries[i]["row"], uint64(column)]
            histogram[entries[i]["slot"], cell] += entries[i]["value"]
        offset += n_bins[column]


@kernel(writes=["histograms"])
def build_histograms(
    bins: UInt8Matrix,
    n_bins: IntArray,
    entries: Entries,
    spans: IntMatrix,
    nodes: IntArray,
    columns: IntMatrix,
    histograms: IntTensor,
) -> None:
    """Fill the (n_slots, width) `histograms[i]` of `nodes[i]`, with its columns concatenated.

    `columns` has one row for each of `nodes`, or one row for all.
    """
    block_rows = get_block_rows(bins)
    for i in range(len(nodes)):
        histogram = histograms[i]
        for slot in range(histogram.shape[0]):
            for cell in range(histogram.shape[1]):
                histogram[slot, cell] = 0
        stop = spans[nodes[i], 1]
        for start in range(spans[nodes[i], 0], stop, block_rows):
            block = entries[start : min(start + block_rows, stop)]
            add_block(bins, block, columns[i % len(columns)], n_bins, histogram)


@kernel(writes=["siblings"])
def subtract_histograms(
    parents: IntTensor, indices: IntArray, children: IntTensor, siblings: IntTensor
) -> None:
    """Set `siblings` to `parents[indices] - children`."""
    for i in range(len(indices)):
        parent = parents[indices[i]]
        for slot in range(parent.shape[0]):
            for cell in range(parent.shape[1]):
                siblings[i, slot, cell] = parent[slot, cell] - children[i, slot, cell]


@kernel(writes=["splittable"])
def find_splittable(
    totals: IntMatrix, shift: int, min_leaf_size: int, splittable: BoolArray
) -> None:
    """Flag in `splittable` the nodes that fit two leaves and, in a class tree, have two classes."""
    for node in range(len(totals)):
        size = n_present = 0
        for total in totals[node]:
            size += total & ((1 << shift) - 1)
            n_present += total != 0
        splittable[node] = size >= 2 * min_leaf_size and n_present >= min(2, totals.shape[1])
