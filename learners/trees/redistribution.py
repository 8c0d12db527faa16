"""Redistribution of rows between ranks, so that each node has all of its rows on one rank.

Deep in a tree, the histograms of a level are larger than its rows. Sending each row once is then
cheaper than an all-reduce of histograms at every level, and it also parallelises the split search.
"""

import heapq
from dataclasses import dataclass

import numpy as np

from curvecast.core.arrays import Array, BoolArray, IntArray, UInt8Array
from curvecast.core.jit import UInt32Array, kernel
from curvecast.learners.communicator import Communicator
from curvecast.learners.trees.entries import ENTRY, Entries, NodeRows

TRANSFER_BYTES = 2**23
"""The approximate size of one batch on a rank, which bounds the memory of the buffers."""
_LOOKAHEAD_LEVELS = 4
_MAX_IMBALANCE = 1.1


def gather_rows(rows: Array, comm: Communicator) -> Array:
    """Return the `rows` of all ranks, concatenated in rank order."""
    counts = comm.gather(len(rows))
    gathered = np.zeros((sum(counts), *rows.shape[1:]), rows.dtype)
    gathered[sum(counts[: comm.rank]) :][: len(rows)] = rows
    comm.sum(gathered)
    return gathered


def choose_owners(
    n_rows: IntArray, node_bytes: int, row_bytes: int, levels_left: int, n_ranks: int
) -> IntArray | None:
    """Return an owner rank for each node, or None while reducing histograms is cheaper.

    `n_rows` is each node's row count, and `node_bytes` the size of its histogram.
    """
    level_bytes = np.count_nonzero(n_rows) * node_bytes
    moved_bytes = n_rows.sum() * (row_bytes + ENTRY.itemsize)
    if level_bytes * (2 ** min(levels_left, _LOOKAHEAD_LEVELS) - 1) <= moved_bytes:
        return None
    owners = np.zeros(len(n_rows), np.int64)
    loads = [(0, rank) for rank in range(n_ranks)]
    for node in np.argsort(-n_rows, kind="stable").tolist():
        load, owners[node] = loads[0]
        heapq.heapreplace(loads, (load + int(n_rows[node]), loads[0][1]))
    balanced = max(loads)[0] * n_ranks <= _MAX_IMBALANCE * n_rows.sum()
    return owners if balanced or level_bytes > moved_bytes else None


@dataclass(frozen=True)
class RowBatch:
    """The rows whose entries were sent, and the counts per rank for sending their bins."""

    rows: UInt32Array
    n_sent: IntArray
    n_received: IntArray


def send_entries(
    nodes: NodeRows, is_active: BoolArray, owners: IntArray, row_bytes: int, comm: Communicator
) -> tuple[NodeRows, list[RowBatch]]:
    """Send the entries of each node in `is_active` to its rank in `owners`.

    Return this rank's nodes, of which the others are empty, and the batches for `send_bins`. The
    bins are sent separately, so that the old entries can be freed first.
    """
    counts = np.array(comm.gather((nodes.spans[:, 1] - nodes.spans[:, 0]) * is_active))
    by_owner, is_local = np.argsort(owners, kind="stable"), owners == comm.rank
    n_owned = counts.sum(axis=0) * is_local
    spans = np.column_stack([_compute_offsets(n_owned), n_owned.cumsum()])
    entries = np.empty(n_owned.sum(), ENTRY)
    targets = spans[:, 0] + _compute_offsets(counts)
    n_batches = counts.sum(axis=1).max() * (row_bytes + ENTRY.itemsize) // TRANSFER_BYTES + 1
    batches, n_rows = [], 0
    for index in range(n_batches):  # Each batch takes an equal fraction of every node.
        n_done = counts * index // n_batches
        sizes = counts * (index + 1) // n_batches - n_done
        starts = (nodes.spans[:, 0] + n_done[comm.rank])[by_owner]
        lengths = sizes[comm.rank, by_owner]
        n_sent = np.bincount(owners, sizes[comm.rank], comm.size).astype(np.int64)
        n_received = sizes[:, is_local].sum(axis=1)
        sent, received = np.empty(n_sent.sum(), ENTRY), np.empty(n_received.sum(), ENTRY)
        _copy_ranges(nodes.entries, starts, lengths, sent, _compute_offsets(lengths))
        comm.exchange(sent, n_sent, received, n_received)
        received["row"] = np.arange(n_rows, n_rows + len(received))
        lengths, offsets = sizes[:, is_local].ravel(), (targets + n_done)[:, is_local].ravel()
        _copy_ranges(received, _compute_offsets(lengths), lengths, entries, offsets)
        batches.append(RowBatch(sent["row"].copy(), n_sent, n_received))
        n_rows += len(received)
    return NodeRows(entries, spans, nodes.totals), batches


def send_bins(bins: UInt8Array, batches: list[RowBatch], comm: Communicator) -> UInt8Array:
    """Exchange the `bins` of `batches`, and return the rows that the received entries index."""
    counts = np.array([batch.n_received.sum() for batch in batches])
    received = np.empty((counts.sum(), bins.shape[1]), np.uint8)
    for batch, destination in zip(batches, np.split(received, counts.cumsum()[:-1]), strict=True):
        comm.exchange(bins.take(batch.rows, axis=0), batch.n_sent, destination, batch.n_received)
    return received


def _compute_offsets(lengths: IntArray) -> IntArray:
    return lengths.cumsum(axis=0) - lengths


@kernel(writes=["target"])
def _copy_ranges(
    source: Entries, starts: IntArray, lengths: IntArray, target: Entries, offsets: IntArray
) -> None:
    for index in range(len(starts)):
        origin, destination = source[starts[index] :], target[offsets[index] :]
        for i in range(lengths[index]):
            destination[i] = origin[i]
