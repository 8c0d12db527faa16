"""Entries: the fixed-point contribution of each row to a histogram.

An entry's `value` packs two integers, `amount << shift | size`, so that one addition sums both.
Integer sums do not depend on their order, so any number of ranks grows the same tree.

                       slot     amount             size
    class trees        class    weight             1
    regression trees   0        weight * target    weight
    Newton trees       0        gradient           hessian
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numba import int64, uint64

from curvecast.core.arrays import (
    Array,
    Float32Array,
    FloatArray,
    Int32Array,
    IntArray,
    RecordArray,
    UInt8Array,
)
from curvecast.core.jit import kernel
from curvecast.learners.communicator import Communicator
from curvecast.learners.kernels.sampling import (
    compute_root_mean_square,
    draw_poisson,
    normalize_weights,
)
from curvecast.tabular.dataset import Dataset

ENTRY = np.dtype([("row", np.uint32), ("slot", np.uint32), ("value", np.int64)])
Entries = Annotated[RecordArray, 1, ENTRY]

SIGNED_SHIFT = 32
"""The shift of an entry whose amount may be negative."""
_MAX_VALUE_UNIT = 2**20

_Sample = tuple[Array, UInt8Array, int, int]
"""The rows of one tree: each row's target and count, the first row index and the stride."""


@dataclass(frozen=True)
class NodeRows:
    """The rows of the nodes of one level. Several trees can grow together, one per root."""

    entries: Entries
    """The entries on this rank, grouped by node."""
    spans: IntArray
    """(n_nodes, 2) start and stop indices into `entries`."""
    totals: IntArray
    """(n_nodes, n_slots) sums of the entry values over all ranks."""


@dataclass(frozen=True)
class Packing:
    """The fixed-point format of an entry value. The size occupies the low `shift` bits."""

    shift: int
    unit: float
    """The integer amount that represents 1.0."""
    scale: float = 1
    """In regression, the z-score that an amount equal to its size represents."""

    @classmethod
    def for_classes(cls, total_rows: int) -> Packing:
        """Return the format of class trees. Three bits are reserved for bootstrap counts."""
        shift = total_rows.bit_length()
        return cls(shift, 2.0 ** (59 - 2 * shift))

    @classmethod
    def for_values(cls, total_rows: int, scale: float) -> Packing:
        """Return the format of regression trees, with three bits for bootstrap counts.

        `scale` is the root mean square of the targets, so the amounts sum to less than the sizes.
        """
        return cls(SIGNED_SHIFT, float(min(max(2**28 // total_rows, 1), _MAX_VALUE_UNIT)), scale)

    def unpack_amounts(self, values: IntArray) -> FloatArray:
        """Return the amounts in the packed `values` as floats."""
        return (values >> self.shift) / self.unit


@dataclass(frozen=True)
class TreeRows(ABC):
    """The targets and normalised weights of one rank, from which trees get their entries."""

    targets: Array
    weights: Float32Array
    n_slots: int
    rows_before: int
    packing: Packing

    def make_root(self, comm: Communicator) -> NodeRows:
        """Return one root with all rows."""
        return self.make_disjoint_roots(1, comm)

    def make_disjoint_roots(self, n_trees: int, comm: Communicator) -> NodeRows:
        """Return `n_trees` roots. Row j of the whole table goes to root j mod `n_trees`."""
        first_rows = (np.arange(n_trees) - self.rows_before) % n_trees
        ones = np.ones(len(self.targets), np.uint8)
        samples = ((self.targets, ones, first, n_trees) for first in first_rows.tolist())
        return self._make_roots(samples, len(ones), (n_trees, self.n_slots), comm)

    def make_bootstrap_root(self, key: int, comm: Communicator) -> NodeRows:
        """Return one root with the Poisson bootstrap sample of the stream `key`."""
        counts = np.empty(len(self.targets), np.uint8)
        draw_poisson(key, self.rows_before, counts)
        samples = [(self.targets, counts, 0, 1)]
        return self._make_roots(samples, len(counts), (1, self.n_slots), comm)

    def make_one_vs_rest_roots(self, comm: Communicator) -> NodeRows:
        """Return one root per class. Root k has class k in slot 1 and the others in slot 0."""
        ones = np.ones(len(self.targets), np.uint8)
        samples = (((self.targets == k).astype(np.int32), ones, 0, 1) for k in range(self.n_slots))
        return self._make_roots(samples, len(ones) * self.n_slots, (self.n_slots, 2), comm)

    def _make_roots(
        self, samples: Iterable[_Sample], capacity: int, shape: tuple[int, int], comm: Communicator
    ) -> NodeRows:
        entries = np.empty(capacity, ENTRY)
        spans = np.empty((shape[0], 2), np.int64)
        totals = np.zeros(shape, np.int64)
        start = 0
        for root, sample in enumerate(samples):
            n = self._fill_entries(sample, entries[start:], totals[root])
            spans[root] = start, start + n
            start += n
        comm.sum(totals)
        return NodeRows(entries[:start], spans, totals)

    @abstractmethod
    def _fill_entries(self, sample: _Sample, entries: Entries, totals: IntArray) -> int:
        """Write an entry for each row with a positive count and weight. Return their number."""


class ClassRows(TreeRows):
    """The targets are labels, and each class has a slot."""

    def _fill_entries(self, sample: _Sample, entries: Entries, totals: IntArray) -> int:
        shift, unit = self.packing.shift, self.packing.unit
        return _fill_class_entries(*sample, self.weights, shift, unit, entries, totals)


class ValueRows(TreeRows):
    """The targets are z-scores over `packing.scale`, and there is one slot."""

    def _fill_entries(self, sample: _Sample, entries: Entries, totals: IntArray) -> int:
        return _fill_value_entries(*sample, self.weights, self.packing.unit, entries, totals)


def make_tree_rows(rows: Dataset, comm: Communicator) -> TreeRows:
    """Prepare this rank's `rows` for the trees of their task."""
    weights, targets = normalize_weights(rows, comm), rows.targets
    if rows.values is None:
        labels, packing = (
            np.ascontiguousarray(targets, np.int32),
            Packing.for_classes(rows.total_rows),
        )
        return ClassRows(labels, weights, rows.n_classes, rows.rows_before, packing)
    scale = compute_root_mean_square(targets, weights, rows.total_rows, comm) or 1
    packing = Packing.for_values(rows.total_rows, scale)
    return ValueRows(targets / scale, weights, 1, rows.rows_before, packing)


@kernel(writes=["entries", "totals"])
def _fill_class_entries(
    slots: Int32Array,
    counts: UInt8Array,
    first: int,
    step: int,
    weights: Float32Array,
    shift: int,
    unit: float,
    entries: Entries,
    totals: IntArray,
) -> int:
    n_entries = uint64(0)
    for signed_row in range(first, len(slots), step):
        row = uint64(signed_row)
        is_included = int64(counts[row] > 0) & int64(weights[row] > 0)
        amount = max(int64(weights[row] * unit + 0.5), 1) * counts[row]
        entry = entries[n_entries]
        entry["row"], entry["slot"], entry["value"] = row, slots[row], amount << shift | 1
        totals[uint64(slots[row])] += entry["value"] * is_included
        n_entries += uint64(is_included)
    return n_entries


@kernel(writes=["entries", "totals"])
def _fill_value_entries(
    values: FloatArray,
    counts: UInt8Array,
    first: int,
    step: int,
    weights: Float32Array,
    unit: float,
    entries: Entries,
    totals: IntArray,
) -> int:
    n_entries, total = uint64(0), 0
    for signed_row in range(first, len(values), step):
        row = uint64(signed_row)
        is_included = int64(counts[row] > 0) & int64(weights[row] > 0)
        size = max(int64(weights[row] * unit + 0.5), 1)
        value = ((int64(np.floor(values[row] * size + 0.5)) << SIGNED_SHIFT) + size) * counts[row]
        entry = entries[n_entries]
        entry["row"], entry["slot"], entry["value"] = row, 0, value
        total += value * is_included
        n_entries += uint64(is_included)
    totals[0] += total
    return n_entries
