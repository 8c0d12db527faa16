"""A fast path for Newton stumps, which read every row in every round.

The bins are copied to column-major order. A column that is mostly one bin, its mode, is stored
sparsely, and the mode's sum is the remainder of the total. The stumps equal those of `grow_trees`.
"""

from typing import Annotated

import numpy as np
from numba import int64, uint64

from curvecast.core.arrays import Float32Array, FloatArray, IntArray, RecordArray, UInt8Array
from curvecast.core.jit import (
    Float32Matrix,
    FloatMatrix,
    IntMatrix,
    IntTensor,
    UInt8Matrix,
    helper,
    kernel,
)
from curvecast.learners.communicator import Communicator
from curvecast.learners.kernels.binning import BinnedTable
from curvecast.learners.trees.entries import ENTRY, NodeRows
from curvecast.learners.trees.grower import GrownTrees
from curvecast.learners.trees.split_finder import Level, SplitFinder
from curvecast.learners.trees.splits import COLUMN, CUT, SUBSET

_CELL = np.dtype([("row", np.uint32), ("position", np.uint32)])
_Cells = Annotated[RecordArray, 1, _CELL]
_MAX_SPARSE_DENSITY = 0.3
_MAX_SPARSE_FRACTION = 1 / 8
"""The maximum fraction of the table stored sparsely, which then takes no more than the bins."""
_MIN_SPARSE_BUDGET = 2**22
_SAMPLE_ROWS = 512
_BLOCK_ROWS = 2**14
_TILE_ROWS = 256


class StumpGrower:
    """Grows `n_trees` stumps per round on a column-major copy of `table`."""

    def __init__(self, table: BinnedTable, finder: SplitFinder, n_trees: int) -> None:
        self._finder = finder
        self._columns = np.empty(table.bins.shape[::-1], np.uint8)
        transpose_bins(table.bins, self._columns)
        offsets = np.concatenate([[0], table.n_bins.cumsum()])
        sparse, modes, n_sparse_cells = _select_sparse_columns(self._columns)
        cells = np.empty(n_sparse_cells + 1, _CELL)
        _fill_sparse_cells(table.bins, offsets, sparse, modes, cells)
        dense = np.setdiff1d(np.arange(len(self._columns)), sparse)
        self._layout = self._columns, offsets, dense, sparse, modes, cells[:-1]
        n_cells = n_trees * offsets[-1]
        self._reduction_buffer = np.empty(n_cells + n_trees, np.int64)
        self._sums = self._reduction_buffer[:n_cells].reshape(n_trees, 1, -1)
        self._totals = self._reduction_buffer[n_cells:].reshape(n_trees, 1)
        self._trees = np.arange(n_trees)
        self._no_rows = np.empty(0, ENTRY), np.zeros((n_trees, 2), np.int64)

    def grow(self, values: IntArray, totals: IntArray, comm: Communicator) -> GrownTrees:
        """Fit a stump to each row of the packed `values`, whose sums on this rank are `totals`."""
        self._totals[:] = totals
        _sum_columns(*self._layout, values, totals, self._sums)
        comm.sum(self._reduction_buffer)
        roots = NodeRows(*self._no_rows, self._totals.copy())
        splittable = self._finder.find_splittable(roots.totals)
        level = Level(self._columns.T, roots, splittable, self._trees, comm)
        self._finder.search_full_histograms(self._sums, level, self._trees)
        return GrownTrees((), (roots.totals,)).add_level(level.splits)

    def add_scores(self, growth: GrownTrees, leaf_values: Float32Array, scores: FloatArray) -> None:
        """Add the `leaf_values` of the stumps in `growth` to the training `scores`."""
        _add_leaf_values(self._columns, growth.level_splits[0], leaf_values, scores)


def _select_sparse_columns(columns: UInt8Array) -> tuple[IntArray, UInt8Array, int]:
    """Return the sparse columns' indices, their modes, and their number of non-mode cells."""
    n_rows = columns.shape[1]
    if n_rows == 0:
        return np.empty(0, np.int64), np.empty(0, np.uint8), 0
    sample = np.sort(columns[:, :: n_rows // _SAMPLE_ROWS + 1], kind="stable")
    modes = sample[:, sample.shape[1] // 2]  # A majority bin contains the median.
    candidates = np.flatnonzero((sample != modes[:, None]).mean(axis=1) <= _MAX_SPARSE_DENSITY)
    counts = np.array([np.count_nonzero(columns[j] != modes[j]) for j in candidates], np.int64)
    order = np.argsort(counts)
    budget = max(_MAX_SPARSE_FRACTION * columns.size, _MIN_SPARSE_BUDGET)
    selected = order[counts[order].cumsum() <= budget]
    sparse = np.sort(candidates[selected])
    return sparse, modes[sparse], int(counts[selected].sum())


@kernel(writes=["columns"])
def transpose_bins(bins: UInt8Matrix, columns: UInt8Matrix) -> None:
    for start in range(0, len(bins), _TILE_ROWS):
        tile = bins[start : start + _TILE_ROWS]
        for j in range(len(columns)):
            column = columns[j, start:]
            for i in range(len(tile)):
                column[i] = tile[i, j]


@kernel(writes=["cells"])
def _fill_sparse_cells(
    bins: UInt8Matrix, offsets: IntArray, sparse: IntArray, modes: UInt8Array, cells: _Cells
) -> None:
    """Fill `cells`, which needs one extra element, with the non-mode cells of `sparse` columns.

    The order is row-major, so that consecutive cells add to different sums.
    """
    n = uint64(0)
    for row in range(len(bins)):
        for j in range(len(sparse)):
            bin_ = bins[row, uint64(sparse[j])]
            cells[n]["row"], cells[n]["position"] = row, offsets[uint64(sparse[j])] + bin_
            n += uint64(bin_ != modes[j])


@helper
def _add_dense_columns(
    columns: UInt8Array,
    offsets: IntArray,
    dense: IntArray,
    start: int,
    values: IntArray,
    sums: IntArray,
) -> None:
    n_grouped = len(dense) // 4 * 4
    for j in range(0, n_grouped, 4):
        a, sums_a = columns[dense[j], start:], sums[offsets[dense[j]] :]
        b, sums_b = columns[dense[j + 1], start:], sums[offsets[dense[j + 1]] :]
        c, sums_c = columns[dense[j + 2], start:], sums[offsets[dense[j + 2]] :]
        d, sums_d = columns[dense[j + 3], start:], sums[offsets[dense[j + 3]] :]
        for i in range(len(values)):
            value, bin_a, bin_b, bin_c, bin_d = values[i], a[i], b[i], c[i], d[i]
            sums_a[bin_a] += value
            sums_b[bin_b] += value
            sums_c[bin_c] += value
            sums_d[bin_d] += value
    for column in dense[n_grouped:]:
        a, sums_a = columns[column, start:], sums[offsets[column] :]
        for i in range(len(values)):
            sums_a[a[i]] += values[i]


@kernel(writes=["histograms"])
def _sum_columns(
    columns: UInt8Matrix,
    offsets: IntArray,
    dense: IntArray,
    sparse: IntArray,
    modes: UInt8Array,
    cells: _Cells,
    values: IntMatrix,
    totals: IntMatrix,
    histograms: IntTensor,
) -> None:
    for tree in range(len(values)):
        row_values, sums = values[tree], histograms[tree, 0]
        for position in range(len(sums)):
            sums[position] = 0
        for start in range(0, len(row_values), _BLOCK_ROWS):
            block = row_values[start : start + _BLOCK_ROWS]
            _add_dense_columns(columns, offsets, dense, start, block, sums)
        for i in range(len(cells)):
            sums[cells[i]["position"]] += row_values[cells[i]["row"]]
        for j in range(len(sparse)):
            column_sums = sums[offsets[sparse[j]] : offsets[sparse[j] + 1]]
            remainder = totals[tree, 0]
            for position in range(len(column_sums)):
                remainder -= column_sums[position]
            column_sums[modes[j]] = remainder


@kernel(writes=["scores"])
def _add_leaf_values(
    columns: UInt8Matrix, splits: IntMatrix, leaf_values: Float32Matrix, scores: FloatMatrix
) -> None:
    child = len(splits)
    for tree in range(len(splits)):
        split, class_scores = splits[tree], scores[len(scores) - len(splits) + tree]
        left = right = leaf_values[tree, 0]
        if split[COLUMN]:
            left, right = leaf_values[child, 0], leaf_values[child + 1, 0]
            child += 2
        column, cut = columns[max(split[COLUMN] - 1, 0)], split[CUT]
        a, b, c, d = split[SUBSET], split[SUBSET + 1], split[SUBSET + 2], split[SUBSET + 3]
        for i in range(len(class_scores)):
            bin_ = int64(column[i])
            word = (d if bin_ & 64 else c) if bin_ & 128 else (b if bin_ & 64 else a)  # Vectorises.
            in_subset = word >> (bin_ & 63) & 1
            class_scores[i] += right if in_subset | (bin_ > cut) else left
