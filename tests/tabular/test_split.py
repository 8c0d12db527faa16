from itertools import combinations

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from curvecast.core.errors import InvalidInput
from curvecast.tabular.options import ReadOptions
from curvecast.tabular.read import read_table
from curvecast.tabular.split import split_folds, split_table
from tests.tables import make_frame
from tests.tabular.helpers import has_warning, make_csv


def make_labelled_frame(labels, **columns):
    noise = np.random.default_rng(0).normal(size=len(labels))
    return pl.DataFrame({"x": noise, **columns, "y": labels})


def get_subsets(table, seed=0, validation=0.2, test=0.2):
    split = split_table(table, seed, validation=validation, test=test)
    subsets = split.train, split.validation, split.test
    assert_array_equal(np.sort(np.concatenate(subsets)), np.arange(table.n_rows))
    return subsets


def assert_groups_undivided(keys, subsets):
    assert sum(len(set(keys[subset].tolist())) for subset in subsets) == len(set(keys.tolist()))


@given(
    st.lists(st.integers(1, 200), min_size=1, max_size=6),
    st.sampled_from([0, 0.1, 0.3]),
    st.sampled_from([0, 0.25]),
    st.integers(0, 99),
)
def test_split_is_stratified(read, counts, validation, test, seed):
    counts = np.array([50, *counts])
    table = read(make_labelled_frame(np.repeat(np.arange(len(counts)), counts)))
    train, *holdouts = get_subsets(table, seed, validation, test)
    assert len(set(table.labels[train])) == len(counts)
    for subset, fraction in zip(holdouts, (validation, test), strict=True):
        class_counts = np.bincount(table.labels[subset], minlength=len(counts))
        assert np.abs(class_counts - fraction * counts).max() <= 1
        assert class_counts[counts >= 3].all() if fraction else not len(subset)


def test_prefixes_and_shards_of_sorted_rows_are_stratified(read):
    table = read(make_labelled_frame(np.repeat([0, 1, 2], [4000, 950, 50])))
    labels = table.labels[get_subsets(table)[0]]
    assert set(labels[:3]) == {0, 1, 2}
    for run in (labels[:300], *np.array_split(labels, 8)):
        assert np.abs(np.bincount(run) - len(run) * np.array([0.8, 0.19, 0.01])).max() <= 2


def test_split_is_determined_by_seed(read):
    table = read(make_labelled_frame([0, 1] * 50))
    assert_array_equal(get_subsets(table, 1)[2], get_subsets(table, 1)[2])
    assert set(get_subsets(table, 1)[2]) != set(get_subsets(table, 2)[2])


def test_tiny_tables_split_or_raise_with_the_cause(read):
    assert [len(subset) for subset in get_subsets(read(make_labelled_frame(list("aaab"))))] == [
        2,
        1,
        1,
    ]
    with pytest.raises(InvalidInput, match="Add more rows"):
        get_subsets(read(make_labelled_frame(list("ab"))))
    with pytest.raises(InvalidInput, match="only 2 groups"):
        get_subsets(read(make_labelled_frame(list("abab"), g=[1, 1, 2, 2]), group_by="g"))


@given(st.integers(0, 99), st.integers(3, 200))
def test_groups_are_not_divided(read, seed, n_groups):
    rng = np.random.default_rng(seed)
    groups = rng.permutation(600) % n_groups
    table = read(make_labelled_frame(rng.random(600) < 0.2, patient=groups), group_by="patient")
    subsets = get_subsets(table, seed)
    assert_groups_undivided(groups, subsets)
    assert all(len(set(table.labels[subset])) == 2 for subset in subsets)
    assert n_groups < 30 or abs(len(subsets[2]) - 120) < 30
    assert not table.columns[1].used


def test_order_holds_out_the_latest(read):
    days = np.random.default_rng(0).permutation(300) // 3
    dates = (np.datetime64("2024-01-01") + days).tolist()
    content = make_csv(day=[date.strftime("%d/%m/%Y") for date in dates], x=np.arange(300) % 7)
    train, validation, test = get_subsets(read(content, order_by="day"))
    assert days[train].max() == 59
    assert days[validation].min() == 60
    assert days[validation].max() == 79
    assert days[test].min() == 80
    with pytest.raises(InvalidInput, match="no clear order"):
        read(make_csv(month=["Jan", "Feb", "Mar"]), order_by="month")


def test_duplicates_and_groups_are_both_undivided(read):
    originals = np.r_[np.arange(400), np.arange(50)]
    frame = make_labelled_frame([0, 1] * 200)[originals].insert_column(
        0, pl.Series("id", range(450))
    )
    table = read(frame)
    assert has_warning(table, "50 of the rows duplicate")
    assert_groups_undivided(originals, get_subsets(table))
    groups = np.arange(450) // 3
    subsets = get_subsets(read(frame.with_columns(g=groups), group_by="g"))
    assert_groups_undivided(originals, subsets)
    assert_groups_undivided(groups, subsets)


def test_a_huge_group_does_not_remove_a_class_from_training(read):
    groups = np.r_[np.zeros(1000, int), np.arange(1, 1101)]
    table = read(
        make_labelled_frame(np.r_[1, np.zeros(1999, int), np.ones(100, int)], g=groups),
        group_by="g",
    )
    assert [table.labels[subset].sum() for subset in get_subsets(table)] == [61, 20, 20]


def test_chance_duplicates_are_not_grouped(read):
    table = read(np.random.default_rng(0).integers(3, size=(1000, 5)), task="classification")
    assert table.groups is None
    assert table.warnings == ()


def test_weights_are_read_and_validated(read):
    table = read(make_csv(x=[1, 2, 3], w=[0.5, 0, 2]), weight="w")
    assert table.weights.tolist() == [0.5, 0, 2]
    assert not table.columns[1].used
    for weights, problem in (
        ([1, -2, 1], "-2"),
        ([1, None, 1], "a missing value"),
        ([0, 0, 0], "only zeros"),
    ):
        with pytest.raises(InvalidInput, match=f"'w' has {problem}"):
            read(make_csv(x=[1, 2, 3], w=weights), weight="w")


@given(st.integers(0, 99), st.booleans())
def test_folds_partition_rows_without_dividing_groups(seed, grouped):
    frame = make_frame(n_rows=200, n_classes=3).with_row_index().with_columns(pl.col("index") // 5)
    options = ReadOptions(group_by="index") if grouped else ReadOptions(ignore=("index",))
    table = read_table(frame, options)
    split, masks = split_folds(table, seed, 4, test=0.2)
    rows = split.train
    assert (np.sum(masks, axis=0) == 1).all()
    for mask in masks:
        assert set(table.labels[rows[mask]]) == {0, 1, 2}
        assert not grouped or set(rows[mask] // 5).isdisjoint(rows[~mask] // 5)


def test_ordered_rows_have_one_fold_of_the_latest():
    table = read_table(make_frame().with_row_index(), ReadOptions(order_by="index"))
    split, [mask] = split_folds(table, 0, 4, test=0.2)
    assert sorted(split.train[mask]) == list(range(240, 320))


@given(st.integers(0, 99), st.integers(12, 300), st.sampled_from([0, 0.2]), st.booleans())
def test_groups_and_order_together_leak_neither(read, seed, n_groups, validation, are_groups_brief):
    rng = np.random.default_rng(seed)
    groups = rng.integers(n_groups, size=2_000)
    days = (
        groups + rng.integers(3, size=2_000) if are_groups_brief else rng.integers(90, size=2_000)
    )
    frame = make_labelled_frame(rng.random(2_000) < 0.3, customer=groups, day=days)
    table = read(frame, group_by="customer", order_by="day")
    split = split_table(table, seed, validation=validation, test=0.2)
    subsets = [rows for rows in (split.train, split.validation, split.test) if len(rows)]
    assert len(subsets) == 2 + bool(validation)
    assert_array_equal(np.sort(np.concatenate([*subsets, split.unused])), np.arange(2_000))
    for earlier, later in combinations(subsets, 2):
        assert days[earlier].max() < days[later].min()
        assert set(groups[earlier]).isdisjoint(groups[later])
    if not validation:
        assert len(split.test) / (2_000 - len(split.unused)) == pytest.approx(0.2, abs=0.07)
        assert len(split.unused) < (300 if are_groups_brief else 950)
