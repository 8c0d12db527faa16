"""Detection of duplicate rows, which would inflate a score if a split separated them."""

import numpy as np
from numpy.typing import NDArray

from curvecast.core.arrays import Array, Float32Array, Int32Array, IntArray
from curvecast.tabular.table import Cells

_BLOCK_CELLS = 2**17
_MAX_SAMPLE_ROWS = 5_000
# With fewer distinct rows, new rows repeat them too, and holding some out would mislead.
_MIN_DISTINCT_ROWS, _MIN_DISTINCT_CLASS_ROWS = 30, 10
_MAX_CHANCE_RATIO = 1.15
"""Chance explains up to this many times its expected number of pairs of equal rows."""
_SATURATED_COUNT = 10


def find_duplicate_groups(cells: Cells, labels: Int32Array) -> IntArray | None:
    """Return (n_rows,) group ids that are equal for rows with equal `cells`.

    Return None if there are no duplicates, or if chance explains them.
    """
    codes = [column.codes for column in cells.coded.values()]
    # Two float32 columns, viewed as one uint64, rule out duplicates cheaply in many tables.
    pairs = cells.numbers[:, :2]
    if pairs.shape[1] == 2 and not _count_repeats(pairs.view(np.uint64)[:, 0]):
        return None
    hashes, columns = _hash_rows(cells.numbers, codes), [*cells.numbers.T, *codes]
    if not (repeats := _count_repeats(hashes)):
        return None
    groups = factorize(hashes)
    if _estimate_chance_pairs(columns, hashes) < repeats / 10:
        return groups
    return groups if _has_copied_class(columns, groups, labels) else None


def _has_copied_class(columns: list[Array], groups: IntArray, labels: Int32Array) -> bool:
    """Return whether a class repeats its rows more than chance explains, as oversampling does.

    `groups` numbers the distinct rows. Chance is the larger of two rates of equal pairs: that of
    independent `columns`, and that between the class and the others, which copying does not raise.
    """
    totals = np.bincount(groups)
    if len(totals) < _MIN_DISTINCT_ROWS:
        return False
    has_excess = []
    for rows in np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1]):
        distinct, counts = np.unique(groups[rows], return_counts=True)
        if len(rows) < 2 * _MIN_DISTINCT_CLASS_ROWS or len(rows) == len(labels):
            continue
        if len(distinct) >= _MIN_DISTINCT_CLASS_ROWS and np.gcd.reduce(counts) > 1:
            return True  # Every row occurs a multiple of some number of times.
        sample = np.random.default_rng(0).choice(rows, min(len(rows), _MAX_SAMPLE_ROWS), False)
        independent_rate = np.prod([_estimate_tie_rate(column[sample]) for column in columns])
        between_rate = (
            counts @ (totals[distinct] - counts) / (len(rows) * (len(labels) - len(rows)))
        )
        expected = np.maximum(independent_rate, between_rate) * len(rows) * (len(rows) - 1) / 2
        margin = 4 * np.sqrt(expected) + 4
        has_excess.append(counts @ (counts - 1) / 2 > _MAX_CHANCE_RATIO * expected + margin)
    # If every class repeats a few rows very often, dependent columns are the likelier cause.
    is_saturated = all(has_excess) and len(labels) >= _SATURATED_COUNT * len(totals)
    return any(has_excess) and not is_saturated


def factorize(keys: Array) -> IntArray:
    """Return an id from 0 for each of `keys`, numbered in order of first appearance."""
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_indices))[inverse]


def merge_groups(first: IntArray, second: IntArray) -> IntArray:
    """Return the finest grouping that divides no group of `first` or of `second`."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    n_nodes = first.max() + second.max() + 2
    links = coo_array((np.ones(len(first)), (first, second + first.max() + 1)), (n_nodes, n_nodes))
    return factorize(connected_components(links, directed=False)[1][first])


def _hash_rows(numbers: Float32Array, codes: list[Int32Array]) -> NDArray[np.uint64]:
    n_rows, n_numeric = numbers.shape
    factors = np.random.PCG64(0).random_raw(n_numeric + len(codes)) | np.uint64(1)
    hashes = np.empty(n_rows, np.uint64)
    step = _BLOCK_CELLS // max(n_numeric, 1) + 1
    for start in range(0, n_rows, step):
        bits = numbers[start : start + step].view(np.uint32)
        # Round numbers differ only in their high bits, which multiplication would overflow.
        hashes[start : start + step] = (bits ^ bits >> 20).astype(np.uint64) @ factors[:n_numeric]
    for column, factor in zip(codes, factors[n_numeric:], strict=True):
        hashes += column.astype(np.uint64) * factor
    return hashes


def _count_repeats(hashes: NDArray[np.uint64]) -> int:
    ordered = np.sort(hashes)
    return int(np.count_nonzero(ordered[1:] == ordered[:-1]))


def _estimate_chance_pairs(columns: list[Array], hashes: NDArray[np.uint64]) -> float:
    """Return the expected number of pairs of equal rows if `columns` were independent."""
    n_rows = len(hashes)
    rows = np.random.default_rng(0).choice(n_rows, min(n_rows, _MAX_SAMPLE_ROWS), False)
    pairs = n_rows * (n_rows - 1) / 2
    # If rows have only a duplicate or two, the ties between those are not due to chance.
    duplicate_rate = _estimate_tie_rate(hashes[rows])
    duplicate_rate = duplicate_rate if duplicate_rate * pairs <= n_rows else 0
    for column in columns:
        pairs *= _estimate_tie_rate(column[rows]) - duplicate_rate
        if pairs < 0.1:
            break
    return pairs


def _estimate_tie_rate(values: Array) -> float:
    counts = np.unique(values, return_counts=True)[1]
    return (counts * (counts - 1)).sum() / (len(values) * (len(values) - 1))
