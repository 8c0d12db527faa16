"""Stratified, grouped and time-ordered splits into training, validation and test rows."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from curvecast.core.arrays import Array, BoolArray, Int32Array, IntArray
from curvecast.core.errors import InvalidInput
from curvecast.tabular.options import ColumnKind
from curvecast.tabular.table import Table

SPLIT_VERSION = 1

_TRAIN, _VALIDATION, _TEST, _UNUSED = range(4)
_N_CUTOFFS = 7

RowIndices = IntArray
SubsetIds = NDArray[np.int8]
Fractions = dict[int, float]
"""The fraction of rows of each holdout subset. Empty subsets are omitted."""


@dataclass(frozen=True)
class Split:
    """Row indices, shuffled so that any slice has about the class proportions of its subset."""

    train: RowIndices
    validation: RowIndices
    test: RowIndices
    unused: RowIndices = field(default_factory=lambda: np.empty(0, np.int64))
    """Rows that would leak a group or the future into the holdout rows. Only an ordered table
    with groups has any."""


def split_table(table: Table, seed: int, *, validation: float, test: float) -> Split:
    """Hold out about the fractions `validation` and `test` of the rows of `table`.

    The latest rows are held out if the table is ordered; otherwise the split is stratified.
    """
    if min(validation, test) < 0 or validation + test >= 1:
        raise InvalidInput(
            f"The fractions `validation`={validation} and `test`={test} are invalid. "
            "Each must be at least 0, and their sum must be less than 1."
        )
    rng = np.random.default_rng(seed)
    requested = {_VALIDATION: validation, _TEST: test}
    fractions = {subset: fraction for subset, fraction in requested.items() if fraction}
    rows, subsets = _assign_subsets(table.labels, table.groups, table.order, fractions, rng)
    if not _fills_all_subsets(subsets, fractions):
        raise _make_split_error(table, len(fractions) + 1)
    return Split(*(_interleave_classes(rows[subsets == i], table.labels, rng) for i in range(4)))


def split_folds(
    table: Table, seed: int, n_folds: int, test: float
) -> tuple[Split, list[BoolArray]]:
    """Hold out the fraction `test`, and return a holdout mask over `train` for each fold.

    There are up to `n_folds`. An ordered `table` has one, which holds out the latest rows.
    """
    if table.order is not None:
        return split_holdout(table, seed, (1 - test) / n_folds, test)
    split = split_table(table, seed, validation=0, test=test)
    return split, make_fold_masks(table, split.train, n_folds, seed)


def make_fold_masks(table: Table, rows: IntArray, n_folds: int, seed: int) -> list[BoolArray]:
    """Return a holdout mask over `rows` of an unordered `table` for each of up to `n_folds`."""
    assert table.order is None
    groups = None if table.groups is None else np.unique(table.groups[rows], return_inverse=True)[1]
    fractions = dict.fromkeys(range(1, n_folds), 1 / n_folds)
    rng = np.random.default_rng(seed)
    shuffled, subsets = _assign_subsets(table.labels[rows], groups, None, fractions, rng)
    masks = [(subsets == subset)[np.argsort(shuffled)] for subset in range(n_folds)]
    if not (usable := [mask for mask in masks if 0 < mask.sum() < len(rows)]):
        raise _make_split_error(table, 3)
    return usable


def split_holdout(
    table: Table, seed: int, holdout: float, test: float
) -> tuple[Split, list[BoolArray]]:
    """Like `split_folds`, with one fold that holds out the last rows of `train`."""
    split = split_table(table, seed, validation=holdout, test=test)
    rows = np.append(split.train, split.validation)
    return replace(split, train=rows, validation=rows[:0]), [
        np.arange(len(rows)) >= len(split.train)
    ]


def describe_unused_rows(n_unused: int) -> list[str]:
    """Return the warning about the `n_unused` rows of a split, if there are any."""
    warning = (
        f"{n_unused:,} rows took no part in the score: the model was fitted on the early rows of "
        "some groups and scored on the late rows of the others, so that neither a group nor the "
        "future leaks."
    )
    return [warning] if n_unused else []


def requires_holdout(table: Table) -> bool:
    """Return whether a model of `table` can be evaluated only on the holdout rows of a split.

    Cross-validation would leak: it scores earlier rows with later ones if the table is ordered, and
    the encoder selects text features by the training labels.
    """
    has_text = any(column.kind is ColumnKind.TEXT for column in table.used_columns)
    return table.order is not None or has_text


def _assign_subsets(
    labels: Int32Array,
    groups: IntArray | None,
    order: Int32Array | None,
    fractions: Fractions,
    rng: Generator,
) -> tuple[IntArray, SubsetIds]:
    """Return all row indices, shuffled within each class, and their subset ids in that order."""
    rows = _shuffle_within_strata(labels, rng)
    if order is not None:
        return rows, _hold_out_latest(order, groups, fractions, rng)[rows]
    if groups is not None:
        return rows, _hold_out_groups(groups, labels, fractions, rng)[rows]
    by_class = [_allocate(np.ones(count, np.int64), fractions) for count in np.bincount(labels)]
    return rows, np.concatenate(by_class)


def _shuffle_within_strata(strata: Array, rng: Generator) -> IntArray:
    """Return the indices that sort `strata`, in random order within each stratum."""
    narrow = strata.astype(np.min_scalar_type(strata.max()))  # NumPy radix-sorts up to 16 bits.
    indices = np.argsort(narrow, kind="stable")
    for stratum in np.split(indices, np.cumsum(np.bincount(strata))[:-1]):
        rng.shuffle(stratum)
    return indices


def _allocate(sizes: IntArray, fractions: Fractions) -> SubsetIds:
    """Assign consecutive units with `sizes` to the subsets in `fractions`, the rest to training.

    One unit is reserved for training, then one for each subset while units remain.
    """
    subsets = np.full(len(sizes), _TRAIN, np.int8)
    ends = np.cumsum(sizes)
    midpoints = ends - sizes / 2
    start = 0
    for n_allocated, (subset, fraction) in enumerate(fractions.items()):
        if start >= len(sizes) - 1:
            break
        target_stop = np.searchsorted(midpoints, ends[start] - sizes[start] + fraction * ends[-1])
        stop = max(start + 1, min(int(target_stop), len(sizes) - len(fractions) + n_allocated))
        subsets[start:stop] = subset
        start = stop
    return subsets


def _hold_out_groups(
    groups: IntArray, labels: Int32Array, fractions: Fractions, rng: Generator
) -> SubsetIds:
    """Return the subset id of each row. The stratum of a group is its rarest class."""
    sizes = np.bincount(groups)
    rarity = np.argsort(np.argsort(np.bincount(labels), kind="stable"))
    rarest = np.full(len(sizes), rarity.max())
    np.minimum.at(rarest, groups, rarity[labels])
    subsets = _allocate_by_stratum(sizes, rarest, fractions, rng)
    if not _fills_all_subsets(subsets, fractions):  # Too few groups to stratify them.
        subsets = _allocate_by_stratum(sizes, np.zeros_like(rarest), fractions, rng)
    return subsets[groups]


def _allocate_by_stratum(
    sizes: IntArray, strata: IntArray, fractions: Fractions, rng: Generator
) -> SubsetIds:
    subsets = np.full(len(sizes), _TRAIN, np.int8)
    for units in np.split(_shuffle_within_strata(strata, rng), np.cumsum(np.bincount(strata))[:-1]):
        # A group too large for a holdout subset stays in training, if there are enough others.
        small = units[sizes[units] <= 1.5 * min(fractions.values(), default=1) * sizes[units].sum()]
        eligible = small if len(small) > len(fractions) else units
        subsets[eligible] = _allocate(sizes[eligible], fractions)
    return subsets


def _hold_out_latest(
    order: Int32Array, groups: IntArray | None, fractions: Fractions, rng: Generator
) -> SubsetIds:
    """Return the subset id of each row. Ties stay together, and later subsets have later rows."""
    if groups is None or len(np.unique(groups * (order.max() + 1) + order)) == len(
        np.unique(groups)
    ):
        _, time_steps, sizes = np.unique(-order, return_inverse=True, return_counts=True)
        return _allocate(sizes, dict(reversed(fractions.items())))[time_steps]
    subsets, remaining = np.full(len(order), _TRAIN, np.int8), 1.0
    for subset, fraction in reversed(fractions.items()):
        rows = np.flatnonzero(subsets == _TRAIN)
        is_train, is_holdout = _hold_out_late_groups(
            order[rows], groups[rows], fraction / remaining, rng
        )
        subsets[rows] = np.select([is_train, is_holdout], [_TRAIN, subset], _UNUSED)
        remaining -= fraction
    return subsets


def _hold_out_late_groups(
    order: Int32Array, groups: IntArray, fraction: float, rng: Generator
) -> tuple[BoolArray, BoolArray]:
    """Return masks of the early rows of some groups and of the late rows of the others.

    The latter are about `fraction` of both. Of a few cutoffs, it takes the one that uses most rows.
    """
    sizes, tie_breakers = np.bincount(groups), rng.random(groups.max() + 1)
    best = np.ones(len(order), bool), np.zeros(len(order), bool)
    best_size = 0.0
    for late_fraction in np.linspace(fraction, (1 + fraction) / 2, _N_CUTOFFS):
        cutoff = np.quantile(order, 1 - late_fraction, method="higher")
        is_late = order >= cutoff if cutoff > order.min() else order > cutoff
        n_late = np.bincount(groups, is_late)
        # Holding out a group loses its early rows, so those with the fewest go first.
        ranking = np.lexsort((tie_breakers, -n_late / np.maximum(sizes, 1)))
        n_holdout, n_early = np.cumsum(n_late[ranking]), (sizes - n_late)[ranking]
        n_train = n_early.sum() - np.cumsum(n_early)
        size_by_count = np.minimum(n_holdout / fraction, n_train / (1 - fraction))
        if size_by_count.max() > best_size:
            best_size = size_by_count.max()
            is_selected = np.isin(groups, ranking[: size_by_count.argmax() + 1])
            best = ~is_selected & ~is_late, is_selected & is_late
    return best


def _fills_all_subsets(subsets: SubsetIds, fractions: Fractions) -> bool:
    return all((subsets == subset).any() for subset in fractions)


def _interleave_classes(rows: IntArray, labels: Int32Array, rng: Generator) -> IntArray:
    """Spread each class evenly over `rows`, which are sorted by class. One of each comes first."""
    counts = np.bincount(labels[rows])
    sort_keys = rng.random(len(rows))
    for class_keys in np.split(sort_keys, np.cumsum(counts)[:-1]):
        class_keys[:1] /= len(rows)
        class_keys += np.arange(len(class_keys))
        class_keys /= max(len(class_keys), 1)
    return rows[np.argsort(sort_keys, kind="stable")]


def _make_split_error(table: Table, n_subsets: int) -> InvalidInput:
    if table.order is not None and table.groups is not None:
        cause = "there are too few groups, or too few distinct values of `order_by`"
    elif table.order is not None:
        cause = "`order_by` has too few distinct values. Choose a finer column"
    elif table.groups is not None:
        cause = (
            f"they form only {table.groups.max() + 1} groups (by `group_by`, or as duplicate "
            "rows). Add distinct rows"
        )
    elif table.values is not None:
        cause = "there are too few. Add more rows"
    else:
        cause = f"no class has {n_subsets} rows. Add more rows"
    return InvalidInput(f"Cannot split {table.n_rows:,} rows into {n_subsets} subsets: {cause}.")
