"""Level-wise tree growth over the rows of all ranks."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numba import int64, uint64

from curvecast.core.arrays import BoolArray, IntArray, UInt8Array
from curvecast.core.jit import IntMatrix, UInt8Matrix, helper, kernel, prefetch_bin
from curvecast.learners.communicator import Communicator, SingleProcessCommunicator
from curvecast.learners.kernels.sampling import draw_integers
from curvecast.learners.trees.entries import ENTRY, Entries, NodeRows
from curvecast.learners.trees.redistribution import choose_owners, send_bins, send_entries
from curvecast.learners.trees.split_finder import HistogramCache, Level, SplitFinder
from curvecast.learners.trees.splits import COLUMN, CUT, RIGHT, SUBSET

LARGE_NODE_ROWS = 2048
"""A node with fewer rows, all on one rank, is searched without a full histogram."""
_SINGLE_PROCESS = SingleProcessCommunicator()


@dataclass(frozen=True)
class GrownTrees:
    """The splits and totals of trees grown together. Nodes are numbered by level, roots first."""

    level_splits: tuple[IntArray, ...]
    level_totals: tuple[IntArray, ...]
    """One longer than `level_splits`: the last level has only leaves."""

    @property
    def depth(self) -> int:
        return len(self.level_splits)

    @property
    def n_trees(self) -> int:
        return len(self.level_totals[0])

    def concatenate_totals(self) -> IntArray:
        """Return the (n_nodes, n_slots) totals of all levels."""
        return np.concatenate(self.level_totals)

    def add_level(self, splits: IntArray) -> GrownTrees:
        """Return the trees with `splits` applied to their deepest level."""
        totals, parents = self.level_totals[-1], splits[:, COLUMN].nonzero()[0]
        children = np.empty((2 * len(parents), totals.shape[1]), np.int64)
        partition_totals(totals, splits, parents, children)
        return GrownTrees((*self.level_splits, splits), (*self.level_totals, children))


def grow_levels(
    bins: UInt8Array,
    roots: NodeRows,
    finder: SplitFinder,
    max_depth: int,
    key: int,
    comm: Communicator,
) -> Iterator[GrownTrees]:
    """Yield the trees after the first level, and after each later level that splits a node.

    `key` seeds the column samples. The entries of `roots` are reordered in place. The caller must
    keep no reference to them, so that a redistribution can free them.
    """
    growth = GrownTrees((), (roots.totals,))
    frontier = _Frontier(bins, roots, finder, comm)
    del bins, roots
    n_previous_nodes = 0
    for depth in range(max_depth):
        keys = np.empty(len(growth.level_totals[-1]), np.int64)
        draw_integers(key, n_previous_nodes, keys)
        n_previous_nodes += len(keys)
        splits = frontier.find_splits(keys, max_depth - depth)
        growth = growth.add_level(splits)
        children = growth.level_totals[-1]
        if len(children) or depth == 0:
            yield growth
        if not len(children) or depth + 1 == max_depth:
            return
        frontier.partition_rows(splits, children)


def grow_trees(
    bins: UInt8Array,
    roots: NodeRows,
    finder: SplitFinder,
    max_depth: int,
    key: int,
    comm: Communicator,
) -> GrownTrees:
    """Return the last value that `grow_levels` yields."""
    levels = grow_levels(bins, roots, finder, max_depth, key, comm)
    del roots
    *_, growth = levels
    return growth


class _Frontier:
    """The deepest nodes. Their rows are on all ranks until each node moves to its owner rank."""

    def __init__(
        self, bins: UInt8Array, roots: NodeRows, finder: SplitFinder, comm: Communicator
    ) -> None:
        self._bins, self._nodes, self._finder, self._comm = bins, roots, finder, comm
        self._is_distributed = comm.size > 1
        self._parents = np.empty(0, np.int64)
        self._cache: HistogramCache | None = None

    def find_splits(self, keys: IntArray, levels_left: int) -> IntArray:
        """Return the (n_nodes, RIGHT + n_slots) best splits, identical on all ranks."""
        splittable = self._finder.find_splittable(self._nodes.totals)
        n_rows = self._count_local_rows()
        if self._is_distributed:
            self._comm.sum(n_rows)
            if self._redistribute_rows(n_rows * splittable, levels_left):
                n_rows = self._count_local_rows()
        comm = self._comm if self._is_distributed else _SINGLE_PROCESS
        level = Level(self._bins, self._nodes, splittable, keys, comm)
        if self._is_distributed:
            self._search_large_nodes(level, splittable, n_rows)
            return level.splits
        large = splittable & (n_rows >= LARGE_NODE_ROWS)
        searched = self._search_large_nodes(level, large, n_rows)
        n_rows[searched] = 0
        self._finder.search_by_rows(level, (splittable * n_rows).nonzero()[0])
        self._comm.sum(level.splits)
        return level.splits

    def partition_rows(self, splits: IntArray, totals: IntArray) -> None:
        """Replace the nodes with their children under `splits`, which have `totals`."""
        parents = splits[:, COLUMN].nonzero()[0]
        entries, spans = self._nodes.entries, self._nodes.spans
        buffer, child_spans = np.empty(len(entries), ENTRY), np.empty((len(totals), 2), np.int64)
        partition_entries(self._bins, entries, spans, splits, parents, buffer, child_spans)
        self._nodes, self._parents = NodeRows(entries, child_spans, totals), parents

    def _count_local_rows(self) -> IntArray:
        return self._nodes.spans[:, 1] - self._nodes.spans[:, 0]

    def _redistribute_rows(self, n_rows: IntArray, levels_left: int) -> bool:
        """Move each node's rows to one rank if that is cheaper, and return whether they moved."""
        node_bytes, row_bytes = 8 * self._finder.node_cells, self._bins.shape[1]
        owners = choose_owners(n_rows, node_bytes, row_bytes, levels_left, self._comm.size)
        if owners is None:
            return False
        self._is_distributed, self._cache = False, None
        self._nodes, batches = send_entries(self._nodes, n_rows > 0, owners, row_bytes, self._comm)
        self._bins = send_bins(self._bins, batches, self._comm)
        return True

    def _search_large_nodes(self, level: Level, large: BoolArray, n_rows: IntArray) -> IntArray:
        """Search the `large` nodes by histograms, and return the indices of all nodes searched."""
        cache, self._cache = self._cache, None
        indices = large.nonzero()[0]
        if not len(indices):
            return indices
        if cache is not None:
            pairs = (large[::2] | large[1::2]).nonzero()[0]
            if self._finder.can_cache(2 * len(pairs)):
                smaller = 2 * pairs + (n_rows[2 * pairs + 1] < n_rows[2 * pairs])
                parents = self._parents[pairs]
                self._cache = self._finder.search_by_subtraction(level, smaller, parents, cache)
                return self._cache.nodes
        self._cache = self._finder.search_by_histograms(level, indices)
        return indices


@kernel(writes=["children"])
def partition_totals(
    totals: IntMatrix, splits: IntMatrix, parents: IntArray, children: IntMatrix
) -> None:
    """Fill the totals of `children`. Those of `parents[i]` have the indices 2i and 2i + 1."""
    for i in range(len(parents)):
        for slot in range(totals.shape[1]):
            right = splits[parents[i], RIGHT + slot]
            children[2 * i, slot] = totals[parents[i], slot] - right
            children[2 * i + 1, slot] = right


@helper
def partition_node(bins: UInt8Array, entries: Entries, split: IntArray, buffer: Entries) -> int:
    """Partition `entries` by `split`, and return the size of the left side.

    `bins` is the (n_rows,) column that the split tests.

    Each entry is written to both sides and only one index advances, so there is no branch.
    """
    cut = split[CUT]
    n_left = n_right = uint64(0)
    for j in range(len(entries)):
        prefetch_bin(bins, entries, j)
        row, slot, value = entries[j]["row"], entries[j]["slot"], entries[j]["value"]
        bin_ = bins[row]
        goes_right = (bin_ > cut) | (split[uint64(SUBSET + (bin_ >> 6))] >> (bin_ & 63)) & 1
        left, right = entries[n_left], buffer[n_right]
        left["row"], left["slot"], left["value"] = row, slot, value
        right["row"], right["slot"], right["value"] = row, slot, value
        n_left += uint64(1 - goes_right)
        n_right += uint64(goes_right)
    for j in range(int64(n_right)):
        entries[n_left + uint64(j)] = buffer[j]
    return int64(n_left)


@kernel(writes=["entries", "buffer", "child_spans"])
def partition_entries(
    bins: UInt8Matrix,
    entries: Entries,
    spans: IntMatrix,
    splits: IntMatrix,
    parents: IntArray,
    buffer: Entries,
    child_spans: IntMatrix,
) -> None:
    """Stably partition the `entries` of each of `parents` in place, and fill `child_spans`.

    `buffer` must hold the largest span.
    """
    for i in range(len(parents)):
        start, stop = spans[parents[i], 0], spans[parents[i], 1]
        split = splits[parents[i]]
        column = bins[:, split[COLUMN] - 1]
        middle = start + partition_node(column, entries[start:stop], split, buffer)
        child_spans[2 * i, 0], child_spans[2 * i, 1] = start, middle
        child_spans[2 * i + 1, 0], child_spans[2 * i + 1, 1] = middle, stop
