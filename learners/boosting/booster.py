"""One run of Newton boosting on this rank's rows."""

from dataclasses import dataclass

import numpy as np

from curvecast.core.arrays import Float32Array, FloatArray, IntArray
from curvecast.learners.boosting import growth, rounds
from curvecast.learners.boosting.cuts import SEGMENT, CutRules
from curvecast.learners.boosting.growth import MAX_LEAVES, Columns, GrowingTree, GrowthRules
from curvecast.learners.communicator import Communicator
from curvecast.learners.kernels.binning import BinnedTable
from curvecast.learners.kernels.sampling import derive_key
from curvecast.learners.trees.entries import ENTRY, SIGNED_SHIFT, Packing, TreeRows
from curvecast.learners.trees.gradients import Gradients, get_first_scored_class
from curvecast.learners.trees.stumps import transpose_bins
from curvecast.models.tree_ensemble import MISSING_BIN, NODE, ROOT, TreeEnsemble

MAX_HISTOGRAM_CELLS = 2**26
"""Each tree samples fewer columns if its histograms would exceed these 512 MB."""
_NUMERIC_SUBSETS = np.array([[0, 0, 0, 0], [1, 0, 0, 0]], np.uint64)


def make_packing(rows: TreeRows, total_rows: int) -> Packing:
    """Return the finest format in which a sum fits 31 bits at the largest multiplicity."""
    return Packing(
        SIGNED_SHIFT, 0.4 * 2**30 / rounds.MAX_MULTIPLICITY / total_rows, rows.packing.scale
    )


@dataclass(frozen=True)
class BoostingRules:
    cuts: CutRules
    growth: GrowthRules
    learning_rate: float
    subsample: float
    n_features: int
    """The columns sampled for each tree."""
    max_slots: int
    signs: Float32Array
    """Of each column's monotone constraint."""


class Booster:
    """Adds trees to the training `scores`. Every rank makes the same calls."""

    def __init__(
        self,
        table: BinnedTable,
        rows: TreeRows,
        total_rows: int,
        scores: FloatArray,
        rules: BoostingRules,
        comm: Communicator,
    ) -> None:
        self._rows, self._total_rows, self._scores = rows, total_rows, scores
        self._edges, self._rules, self._comm = table.edges, rules, comm
        self._gradients = Gradients(rows, make_packing(rows, total_rows))
        n_outputs, n_rows = self._gradients.values.shape
        self._slots = self._gradients.values
        if n_outputs > rules.max_slots:
            self._slots = np.empty((rules.max_slots, n_rows), np.int64)
        self._table = _make_columns(table, rules.signs, comm)
        self._tree = _allocate_tree(self._table, len(self._slots), rules)
        self._multiplicities = np.ones(n_rows, np.int64)
        self._leaf_indices = np.empty(n_rows, np.uint8)
        self._leaf_totals = np.empty((n_outputs, rules.growth.max_leaves), np.int64)
        self._leaf_values = np.empty(self._leaf_totals.shape, np.float32)
        self._index_buffer = np.empty(max(n_outputs, MAX_LEAVES), np.int64)

    def run_rounds(self, keys: list[int]) -> TreeEnsemble:
        """Return one more tree for each of the random `keys`."""
        n_outputs, max_leaves = self._leaf_values.shape
        nodes = np.zeros(len(keys) * 2 * max_leaves, NODE)
        values, starts = np.zeros((len(nodes), n_outputs), np.float32), [0]
        for key in keys:
            splits = self._grow_tree(self._sample_entries(key), derive_key(key, 2))
            self._update_scores(splits)
            tree = splits, self._edges, self._leaf_values
            starts.append(rounds.write_nodes(*tree, starts[-1], self._index_buffer, nodes, values))
        roots, n_nodes = np.empty(len(keys), ROOT), starts.pop()
        roots["node"], roots["first_class"] = starts, get_first_scored_class(self._rows.n_slots)
        return TreeEnsemble(
            roots, nodes[:n_nodes].copy(), _NUMERIC_SUBSETS, values[:n_nodes].copy()
        )

    def _sample_entries(self, key: int) -> int:
        self._gradients.update(self._scores, key)
        if self._slots is not (values := self._gradients.values):
            order = self._index_buffer[: len(values)]
            rounds.sketch_classes(values, derive_key(key, 0), order, self._slots)
        if (fraction := self._rules.subsample) < 1:
            total = np.array([rounds.sum_magnitudes(self._slots, self._multiplicities)])
            self._comm.sum(total)
            mean, first_row = (total.item() + 1) / self._total_rows, self._rows.rows_before
            rounds.draw_multiplicities(
                self._multiplicities, mean, fraction, derive_key(key, 1), first_row
            )
        return rounds.fill_entries(self._slots, self._multiplicities, self._tree.entries)

    def _grow_tree(self, n_entries: int, key: int) -> IntArray:
        tree, table, comm = self._tree, self._table, self._comm
        rules = self._rules.cuts, self._rules.growth
        growth.start_tree(tree, table, n_entries, self._rules.growth.max_step, key)
        if comm.size == 1:
            growth.grow_local_tree(tree, table, *rules)
        else:
            n_pending = 1
            while n_pending:
                first = growth.build_histograms(tree, table)
                comm.sum(tree.histograms[first : first + n_pending])
                n_pending = growth.split_leaves(tree, table, *rules)
                comm.sum(tree.pending_counts[:n_pending])
        return tree.splits[: tree.progress["n_splits"][0]]

    def _update_scores(self, splits: IntArray) -> None:
        """Leaf values come from all rows and all classes, not from the sample and the sketch."""
        totals, indices, rules = self._leaf_totals, self._leaf_indices, self._rules
        rounds.sum_leaves(self._table.by_column, splits, self._gradients.values, indices, totals)
        self._comm.sum(totals)
        leaves, rate = (
            self._tree.leaves[: len(splits) + 1],
            rules.learning_rate * self._rows.packing.scale,
        )
        rounds.add_leaf_values(
            totals, leaves, rules.cuts.l2, rate, indices, self._leaf_values, self._scores
        )


def _make_columns(table: BinnedTable, signs: Float32Array, comm: Communicator) -> Columns:
    by_column = np.empty(table.bins.shape[::-1], np.uint8)
    transpose_bins(table.bins, by_column)
    n_ranks_missing = 1 * (by_column.min(axis=1, initial=MISSING_BIN + 1) == MISSING_BIN)
    comm.sum(n_ranks_missing)
    return Columns(
        table.bins, by_column, table.n_bins, n_ranks_missing > 0, signs, bool(signs.any())
    )


def _allocate_tree(table: Columns, n_slots: int, rules: BoostingRules) -> GrowingTree:
    n_histograms = max_leaves = rules.growth.max_leaves
    widths = np.sort(table.n_bins * (1 + table.has_missing))[::-1].cumsum()
    max_width = MAX_HISTOGRAM_CELLS // (n_histograms * n_slots)
    n_features = min(rules.n_features, max(int(np.searchsorted(widths, max_width)), 1))
    n_cells, n_entries = widths[n_features - 1], n_slots * len(table.by_row) + 1
    gains = np.empty(max(n_cells, max_leaves), np.float32)
    return GrowingTree(
        progress=np.zeros(1, growth.PROGRESS),
        entries=np.empty(n_entries, ENTRY),
        entry_buffer=np.empty(n_entries, ENTRY),
        columns=np.empty(n_features, np.int64),
        segments=np.empty(2 * n_features, SEGMENT),
        histograms=np.zeros((n_histograms, n_slots, n_cells), np.int64),
        gains=gains,
        gain_bits=gains.view(np.int32),
        cell_signs=np.zeros(n_cells, np.float32),
        leaves=np.zeros(max_leaves, growth.LEAF),
        splits=np.zeros((max_leaves, growth.PARENT + 1), np.int64),
        pending=np.zeros((max_leaves, 2), np.int64),
        pending_counts=np.zeros((max_leaves, 2), np.int64),
    )
