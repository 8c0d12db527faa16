"""Kernels that find the best split of a node, from its histogram or directly from its rows.

Both paths pass a column's occupied bins to the same sweep, so their results are bit-identical.
A split is a vector of integers with the fields COLUMN to RIGHT. A row goes right if its bin is
above the cut or in the subset. A numeric split uses the subset only for missing values, and a
nominal split has no cut.
"""

from typing import Annotated, Any, NamedTuple

import numpy as np
from numba import float64, int64, uint64
from numba.cpython.unsafe.numbers import leading_zeros

from curvecast.core.arrays import BoolArray, FloatArray, IntArray, RecordArray, UInt8Array
from curvecast.core.jit import IntMatrix, IntTensor, UInt8Matrix, helper, kernel
from curvecast.learners.trees.entries import Entries
from curvecast.models.tree_ensemble import LAST_BIN, MISSING_BIN

COLUMN = 0
"""The column index plus 1, so that a node with no split is all zeros."""
CUT = 1
SUBSET = 2
"""A bitset of four words, with one bit per bin."""
RIGHT = 6
"""The right child's totals, one for each slot."""

GINI, ENTROPY, MSEE, NEWTON, VARIANCE = range(5)
"""VARIANCE is NEWTON, but a split must gain: a node with a constant target is a leaf."""
_MISSING_LEFT, _MISSING_RIGHT, _ONE_LEVEL, _LOW_LEVELS, _HIGH_LEVELS = range(5)
_N_BINS = LAST_BIN + 1
PADDED_BINS = _N_BINS + 8
"""A stride that maps the slots of one bin to different cache sets."""


class SplitRules(NamedTuple):
    """The split criterion and its constraints. `shift` is that of the entries' `Packing`."""

    criterion: int
    shift: int
    min_leaf_size: int
    """The minimum size of a child: rows in a class tree, else a fixed-point weight or hessian."""
    min_level_size: int
    """The minimum size of a nominal level in a subset of several levels."""
    n_features: int
    """The columns sampled per node. If none gives a valid split, as many more are sampled."""
    l2: float
    """The L2 penalty, in the fixed-point unit of the sizes."""


WORKSPACE = np.dtype(
    [(name, np.int64, _N_BINS) for name in ("occupied", "order", "sums", "seen")]
    + [
        (name, np.float64, _N_BINS)
        for name in ("amounts", "right", "left", "right_cubes", "left_cubes", "scores")
    ]
)
Workspace = Any
_Workspaces = Annotated[RecordArray, 1, WORKSPACE]


@helper
def _xlogx(x: float) -> float:
    """Return x * log(x) for an integer-valued `x` >= 0 to 12 digits, by the artanh series."""
    bits = np.float64(max(x, 1.0)).view(np.int64)
    exponent = (bits - 0x3FE6A09E667F3BCD) >> 52  # Leaves a mantissa between 1/√2 and √2.
    mantissa = np.int64(bits - (exponent << 52)).view(np.float64)
    z = (mantissa - 1) / (mantissa + 1)
    s = z * z
    series = 2 + s * (2 / 3 + s * (2 / 5 + s * (2 / 7 + s * (2 / 9 + s * (2 / 11 + s * (2 / 13))))))
    return x * (exponent * 0.6931471805599453 + z * series)


@helper
def _compute_msee(weight: float, squares: float, cubes: float) -> float:
    """Return `weight` * sum of p (1 - p) ((1 - p)² + the other classes' p²), in expanded form."""
    p2, p3 = squares / (weight * weight), cubes / (weight * weight * weight)
    return weight * (1 - p2 * p2 - 2 * (p2 - p3))


@helper
def _add_slot_terms(slot_total: float, n: int, criterion: int, work: Workspace) -> None:
    """Add the impurity terms of one slot to both sides of the first `n` cuts in `work`."""
    if criterion == ENTROPY:
        for i in range(n):
            work.right[i] += _xlogx(work.amounts[i])
            work.left[i] += _xlogx(slot_total - work.amounts[i])
        return
    for i in range(n):
        work.right[i] += work.amounts[i] ** 2
        work.left[i] += (slot_total - work.amounts[i]) ** 2
    if criterion == MSEE:
        for i in range(n):
            work.right_cubes[i] += work.amounts[i] ** 3
            work.left_cubes[i] += (slot_total - work.amounts[i]) ** 3


@helper
def _score_cuts(total: int, n: int, rules: SplitRules, work: Workspace) -> None:
    """Fill `work.scores[:n]`, where higher is better. The parent's constant term is omitted."""
    shift, size_mask = rules.shift, (1 << rules.shift) - 1
    if rules.criterion >= NEWTON:
        for i in range(n):
            right, left = work.sums[i] & size_mask, (total - work.sums[i]) & size_mask
            work.scores[i] = work.right[i] / (right + rules.l2) + work.left[i] / (left + rules.l2)
    elif rules.criterion == GINI:
        for i in range(n):
            right, left = work.sums[i] >> shift, (total - work.sums[i]) >> shift
            work.scores[i] = work.right[i] / right + work.left[i] / left
    elif rules.criterion == ENTROPY:
        for i in range(n):
            right, left = float64(work.sums[i] >> shift), float64((total - work.sums[i]) >> shift)
            work.scores[i] = (work.right[i] - _xlogx(right)) + (work.left[i] - _xlogx(left))
    else:
        for i in range(n):
            right, left = float64(work.sums[i] >> shift), float64((total - work.sums[i]) >> shift)
            error = _compute_msee(right, work.right[i], work.right_cubes[i])
            work.scores[i] = -error - _compute_msee(left, work.left[i], work.left_cubes[i])


@helper
def _sweep_bins(
    sums: IntArray,
    offset: int,
    totals: IntArray,
    slots: IntArray,
    n: int,
    cumulative: bool,
    rules: SplitRules,
    work: Workspace,
) -> int:
    """Score sending `work.order[: i + 1]` right, or only `work.order[i]` if not `cumulative`.

    Return the node's total. The inner loops run over bins, not slots, so that they vectorise.
    """
    padded = (n + 7) // 8 * 8  # A full SIMD vector costs less than a scalar remainder loop.
    for i in range(padded):
        work.sums[i] = 0
        work.right[i] = work.left[i] = work.right_cubes[i] = work.left_cubes[i] = 0.0
    carry_mask = -1 if cumulative else 0
    total = 0
    for slot in slots:
        running = 0
        for i in range(n):
            running = (running & carry_mask) + sums[uint64(slot), uint64(offset + work.order[i])]
            work.sums[i] += running
            work.amounts[i] = running >> rules.shift
        _add_slot_terms(float64(totals[slot] >> rules.shift), padded, rules.criterion, work)
        total += totals[slot]
    _score_cuts(total, padded, rules, work)
    return total


@helper
def _order_levels(
    sums: IntArray,
    offset: int,
    totals: IntArray,
    slots: IntArray,
    n_occupied: int,
    rules: SplitRules,
    work: Workspace,
) -> int:
    """Sort the levels of at least `rules.min_level_size` into `work.order`, and return their count.

    The sort key is the Newton step, or the fraction of the node's majority class.
    """
    majority = slots[0]
    for slot in slots:
        majority = slot if totals[slot] > totals[majority] else majority
    n = 0
    for i in range(n_occupied):
        level = 0
        for slot in slots:
            level += sums[slot, offset + work.occupied[i]]
        size = level & ((1 << rules.shift) - 1)
        if size >= rules.min_level_size:
            weight = size + rules.l2 if rules.criterion >= NEWTON else float64(level >> rules.shift)
            work.amounts[n] = (sums[majority, offset + work.occupied[i]] >> rules.shift) / weight
            work.sums[n] = work.occupied[i]
            n += 1
    for i in range(n):  # A rank sort is quadratic, but branchless, and n is at most 256.
        position = 0
        for j in range(n):
            key, other = work.amounts[i], work.amounts[j]
            position += (other < key) | ((other == key) & (j < i))
        work.order[position] = work.sums[i]
    return n


@helper
def _write_split(
    sums: IntArray,
    offset: int,
    slots: IntArray,
    strategy: int,
    last: int,
    work: Workspace,
    split: IntArray,
) -> None:
    """Write the cut at index `last` of `work.order` into `split`."""
    for field in range(SUBSET, RIGHT):
        split[field] = 0
    start = last if strategy == _ONE_LEVEL else 0
    for slot in slots:
        right = 0
        for i in range(start, last + 1):
            right += sums[uint64(slot), uint64(offset + work.order[uint64(i)])]
        split[RIGHT + slot] = right
    split[CUT] = LAST_BIN
    if strategy >= _ONE_LEVEL:
        for i in range(start, last + 1):
            split[SUBSET + (work.order[i] >> 6)] |= 1 << (work.order[i] & 63)
    elif work.order[last] != MISSING_BIN:
        split[CUT] = (work.order[last] + work.order[last + 1] - 1) // 2  # Midway over empty bins.


@helper
def _search_column(
    sums: IntArray,
    offset: int,
    n_occupied: int,
    column: int,
    is_nominal: bool,
    totals: IntArray,
    slots: IntArray,
    rules: SplitRules,
    work: Workspace,
    split: IntArray,
    best: float,
) -> float:
    """Overwrite `split` if `column` scores above `best`, and return the best score.

    The column's histogram starts at `offset` in `sums`. `work.occupied` lists its `n_occupied`
    non-empty bins in descending order.
    """
    has_missing = work.occupied[n_occupied - 1] == MISSING_BIN
    if is_nominal:
        strategies = range(_ONE_LEVEL, (_HIGH_LEVELS if n_occupied > 3 else _ONE_LEVEL) + 1)
    else:
        strategies = range(_MISSING_LEFT, _MISSING_RIGHT + has_missing)
    size_mask = (1 << rules.shift) - 1
    if rules.criterion == VARIANCE:
        best = max(
            best, float64(totals[0] >> rules.shift) ** 2 / (totals[0] & size_mask) * (1 + 1e-13)
        )
    n = 0
    for strategy in strategies:
        if strategy == _LOW_LEVELS:
            n = _order_levels(sums, offset, totals, slots, n_occupied, rules, work)
        elif strategy == _HIGH_LEVELS:
            if n == n_occupied:
                break  # If no level is excluded, these subsets complement the low ones.
            for i in range(n // 2):
                work.order[i], work.order[n - 1 - i] = work.order[n - 1 - i], work.order[i]
        else:
            n_leading = int64(strategy == _MISSING_RIGHT)
            work.order[0] = MISSING_BIN
            for i in range(n_occupied - n_leading):
                work.order[uint64(i + n_leading)] = work.occupied[i]
            n = n_occupied if is_nominal else n_occupied - has_missing + n_leading - 1
        total = _sweep_bins(sums, offset, totals, slots, n, strategy != _ONE_LEVEL, rules, work)
        best_cut = -1
        for i in range(n):
            if work.scores[i] > best:
                right = work.sums[i] & size_mask
                if min(right, (total & size_mask) - right) >= rules.min_leaf_size:
                    best_cut, best = i, work.scores[i]
        if best_cut >= 0:
            split[COLUMN] = column + 1
            _write_split(sums, offset, slots, strategy, best_cut, work, split)
            if not is_nominal:  # Missing values unseen in this node follow the majority.
                majority_right = 2 * (work.sums[best_cut] & size_mask) > total & size_mask
                split[SUBSET] = strategy == _MISSING_RIGHT if has_missing else majority_right
    return best


@helper
def _list_slots(totals: IntArray, slots: IntArray) -> int:
    """Fill `slots` with the non-zero slots of `totals`, few in a deep node. Return their count."""
    n = 0
    for slot in range(len(totals)):
        slots[n] = slot
        n += totals[slot] != 0
    return n


@helper
def _list_occupied_bins(
    sums: IntArray, offset: int, n_bins: int, slots: IntArray, work: Workspace
) -> int:
    """List the non-empty bins in `work.occupied` in descending order, and return their count."""
    for i in range(n_bins):
        work.sums[i] = 0
    for slot in slots:
        for i in range(n_bins):
            work.sums[i] |= sums[uint64(slot), uint64(offset + i)]
    n = uint64(0)
    for i in range(n_bins - 1, -1, -1):
        work.occupied[n] = i
        n += uint64(work.sums[uint64(i)] != 0)
    return int64(n)


@kernel(writes=["workspace", "slot_buffer", "splits", "scores"])
def search_histograms(
    histograms: IntTensor,
    nodes: IntArray,
    columns: IntMatrix,
    n_bins: IntArray,
    is_nominal: BoolArray,
    totals: IntMatrix,
    rules: SplitRules,
    splittable: BoolArray,
    workspace: _Workspaces,
    slot_buffer: IntArray,
    splits: IntMatrix,
    scores: FloatArray,
) -> None:
    """Update the `splits` and `scores` of `nodes` from the output of `build_histograms`."""
    work = workspace[0]
    for i in range(len(nodes)):
        node, sums, offset = nodes[i], histograms[i], int64(0)
        if not splittable[node]:
            continue
        total, split = totals[node], splits[node]
        slots = slot_buffer[: _list_slots(total, slot_buffer)]
        for column in columns[i % len(columns)]:
            n = _list_occupied_bins(sums, offset, n_bins[column], slots, work)
            if n > 1:
                nominal, best = is_nominal[column], scores[node]
                scores[node] = _search_column(
                    sums, offset, n, column, nominal, total, slots, rules, work, split, best
                )
            offset += n_bins[column]


@helper
def _draw_column(columns: IntArray, position: int, key: int) -> int:
    """Run one Fisher-Yates step on `columns`, and return the next linear congruential `key`."""
    key = key * 6364136223846793005 + 1442695040888963407
    other = position + int64((uint64(key) >> uint64(32)) * uint64(len(columns) - position) >> 32)
    columns[position], columns[other] = columns[other], columns[position]
    return key


@kernel(writes=["permutation", "columns"])
def draw_columns(keys: IntArray, start: int, permutation: IntArray, columns: IntMatrix) -> None:
    """Fill `columns[i]` as `search_rows` samples them for `keys[i]`, from position `start`."""
    for i in range(len(keys)):
        key = keys[i]
        for column in range(len(permutation)):
            permutation[column] = column
        for position in range(start + columns.shape[1]):
            key = _draw_column(permutation, position, key)
            if position >= start:
                columns[i, position - start] = permutation[position]


@helper
def _sum_sparse_column(
    bins: UInt8Array, entries: Entries, column: int, sums: IntArray, work: Workspace
) -> int:
    """Sum `column` and list its occupied bins, in time independent of the number of empty bins."""
    for word in range(4):
        work.seen[word] = 0
    for i in range(len(entries)):
        bin_ = bins[entries[i]["row"], uint64(column)]
        sums[entries[i]["slot"], bin_] += entries[i]["value"]
        work.seen[uint64(bin_ >> 6)] |= 1 << (bin_ & 63)
    n = 0
    for word in range(3, -1, -1):
        seen = work.seen[word]
        while seen:
            bit = 63 - leading_zeros(seen)
            seen ^= 1 << bit
            work.occupied[uint64(n)] = 64 * word + bit
            n += len(sums) > 1 or sums[0, uint64(64 * word + bit)] != 0  # Gradients may cancel.
    return n


@kernel(writes=["workspace", "slot_buffer", "columns", "sums", "splits"])
def search_rows(
    bins: UInt8Matrix,
    n_bins: IntArray,
    is_nominal: BoolArray,
    entries: Entries,
    spans: IntMatrix,
    nodes: IntArray,
    keys: IntArray,
    totals: IntMatrix,
    rules: SplitRules,
    workspace: _Workspaces,
    slot_buffer: IntArray,
    columns: IntArray,
    sums: IntMatrix,
    splits: IntMatrix,
) -> None:
    """Fill the `splits` of small `nodes` whose rows are all on this rank, one column at a time.

    `sums` is an (n_slots, PADDED_BINS) buffer of zeros, and is zero again on return.
    """
    work = workspace[0]
    for node in nodes:
        rows = entries[spans[node, 0] : spans[node, 1]]
        total, split, key, best = totals[node], splits[node], keys[node], -np.inf
        slots = slot_buffer[: _list_slots(total, slot_buffer)]
        for column in range(len(columns)):
            columns[column] = column
        for position in range(len(columns)):
            if rules.n_features < len(columns):
                if split[COLUMN] and position % rules.n_features == 0:
                    break
                key = _draw_column(columns, position, key)
            column, offset = columns[position], int64(0)
            if len(rows) < n_bins[column]:
                n = _sum_sparse_column(bins, rows, column, sums, work)
            else:
                for i in range(len(rows)):
                    sums[rows[i]["slot"], bins[rows[i]["row"], uint64(column)]] += rows[i]["value"]
                n = _list_occupied_bins(sums, offset, n_bins[column], slots, work)
            if n > 1:
                nominal = is_nominal[column]
                best = _search_column(
                    sums, offset, n, column, nominal, total, slots, rules, work, split, best
                )
            for slot in slots:
                for i in range(n):
                    sums[uint64(slot), uint64(work.occupied[i])] = 0
