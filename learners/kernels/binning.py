"""Quantisation of features to one byte per value.

Bin 0 holds missing values. A numeric value is in bin 1 + the number of edges below it. Level k is
in bin k + 1, and all levels after the 254 most frequent are in the last bin.
"""

from dataclasses import dataclass, replace

import numpy as np
from numba import uint64

from curvecast.core.arrays import BoolArray, Float32Array, IntArray, UInt8Array
from curvecast.core.jit import Float32Matrix, UInt8Matrix, UInt32Array, helper, kernel
from curvecast.learners.communicator import Communicator
from curvecast.learners.kernels.sampling import sample_rows
from curvecast.models.tree_ensemble import LAST_BIN, MISSING_BIN
from curvecast.tabular.dataset import Dataset

_SAMPLE_CELLS = 2**24
_SAMPLE_ROWS = (2**12, 2**15)
_BLOCK_ROWS = 256


@dataclass(frozen=True)
class BinnedTable:
    """The binned features of one rank, and the bin edges that all ranks use."""

    bins: UInt8Array
    """(n_rows, n_columns), for this rank's rows."""
    edges: Float32Array
    """(n_columns, LAST_BIN), ascending and padded with infinity."""
    n_bins: IntArray
    """(n_columns,), the missing bin included."""
    is_nominal: BoolArray

    def drop_bins(self) -> BinnedTable:
        """Return a copy without `bins`, so that they can be freed when their consumer is done."""
        return replace(self, bins=np.empty((0, len(self.edges)), np.uint8))


def bin_table(rows: Dataset, max_bins: int, comm: Communicator) -> BinnedTable:
    """Bin the features of `rows`, with at most `max_bins` value bins per numeric column."""
    is_nominal = rows.levels > 0
    edges = np.full((rows.n_columns, LAST_BIN), np.inf, np.float32)
    edges[~is_nominal] = _find_edges(rows, np.flatnonzero(~is_nominal), max_bins, comm)
    n_edges = np.isfinite(edges).sum(axis=1)
    n_values = np.where(is_nominal, np.minimum(rows.levels, LAST_BIN), n_edges + 1)
    bins = np.empty(rows.features.shape, np.uint8)
    n_bins = n_values.astype(np.int64) + 1
    scratch = np.empty(_BLOCK_ROWS, np.float32), np.empty(_BLOCK_ROWS, np.uint32)
    _fill_bins(np.ascontiguousarray(rows.features), edges, n_bins, is_nominal, *scratch, bins)
    return BinnedTable(bins, edges, n_bins, is_nominal)


def _find_edges(
    rows: Dataset, columns: IntArray, max_bins: int, comm: Communicator
) -> Float32Array:
    """Return the edges of `columns`. Each rank samples its rows and sorts some of the columns."""
    sample_size = int(np.clip(_SAMPLE_CELLS // max(rows.n_columns, 1), *_SAMPLE_ROWS))
    sampled = sample_rows(rows, sample_size, key=0)
    rank_columns = np.array_split(columns, comm.size)
    n_local = len(rank_columns[comm.rank])
    n_sampled = np.array(comm.gather(len(sampled)))
    sent = np.empty((len(columns), len(sampled)), np.float32)
    _transpose_sample(np.ascontiguousarray(rows.features), sampled, columns, sent)
    received = np.empty(n_local * n_sampled.sum(), np.float32)
    n_sent = np.array([len(assigned) for assigned in rank_columns]) * len(sampled)
    comm.exchange(sent.ravel(), n_sent, received, n_local * n_sampled)
    chunks = np.split(received, n_local * n_sampled.cumsum()[:-1])
    sample = np.hstack([chunks[rank].reshape(n_local, n) for rank, n in enumerate(n_sampled)])
    sample.sort(axis=1)
    edges = np.full((n_local, LAST_BIN), np.inf, np.float32)
    _fill_quantile_edges(sample, max_bins, edges)
    return np.concatenate(comm.gather(edges))


@kernel(writes=["sample"])
def _transpose_sample(
    features: Float32Matrix, rows: IntArray, columns: IntArray, sample: Float32Matrix
) -> None:
    for start in range(0, len(rows), _BLOCK_ROWS):
        for j in range(len(columns)):
            for i in range(start, min(start + _BLOCK_ROWS, len(rows))):
                sample[j, uint64(i)] = features[uint64(rows[uint64(i)]), uint64(columns[j])]


@helper
def _compute_midpoint(lower: np.float32, upper: np.float32) -> np.float32:
    middle = np.float32((np.float64(lower) + np.float64(upper)) / 2)
    return middle if middle < upper else lower


@kernel(writes=["edges"])
def _fill_quantile_edges(sample: Float32Matrix, max_bins: int, edges: Float32Matrix) -> None:
    """Cut each sorted row of `sample` into bins of about equal count, never inside a tie."""
    for column in range(len(sample)):
        values = sample[column]
        n = len(values)
        while n > 0 and np.isnan(values[n - 1]):
            n -= 1
        boundaries_left = 0
        for i in range(1, n):
            boundaries_left += values[uint64(i - 1)] < values[uint64(i)]
        n_edges = start = 0
        for i in range(1, n):
            if values[uint64(i - 1)] < values[uint64(i)]:
                bins_left = max_bins - n_edges
                if boundaries_left < bins_left or (i - start) * bins_left >= n - start:
                    edges[column, n_edges] = _compute_midpoint(values[i - 1], values[i])
                    n_edges += 1
                    start = i
                boundaries_left -= 1


@helper
def _count_edges_below(values: Float32Array, edges: Float32Array, counts: UInt32Array) -> None:
    """Set `counts` to the number of `edges` below each of `values`, or to 0 for NaN.

    A vectorised comparison with every 16th edge is followed by a branchless binary search. Each
    step runs over all values, so that consecutive operations are independent.
    """
    for i in range(len(values)):
        count = np.int32(0)
        for edge in range(15, LAST_BIN, 16):
            count = np.int32(count + np.int32(edges[edge] < values[i]))
        counts[i] = 16 * count
    for bit in range(3, -1, -1):
        for i in range(len(values)):
            counts[i] += uint64(edges[counts[i] + uint64((1 << bit) - 1)] < values[i]) << bit


@kernel(writes=["values", "counts", "bins"])
def _fill_bins(
    features: Float32Matrix,
    edges: Float32Matrix,
    n_bins: IntArray,
    is_nominal: BoolArray,
    values: Float32Array,
    counts: UInt32Array,
    bins: UInt8Matrix,
) -> None:
    """Fill `bins` one column of a row block at a time, so that block and edges stay in cache."""
    for start in range(0, len(features), _BLOCK_ROWS):
        block, out = features[start : start + _BLOCK_ROWS], bins[start : start + _BLOCK_ROWS]
        for column in range(features.shape[1]):
            if is_nominal[column]:
                last = np.float32(n_bins[column] - 1)
                for i in range(len(block)):
                    code = block[i, column] + np.float32(1)
                    out[i, column] = np.int32(min(code, last)) if code > 0 else MISSING_BIN
                continue
            for i in range(len(block)):
                values[i] = block[i, column]
            _count_edges_below(values[: len(block)], edges[column], counts)
            for i in range(len(block)):
                out[i, column] = counts[i] + (values[i] == values[i])
