"""Each kernel is compared with a reference implementation in NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import special, stats

from curvecast.learners.communicator import SingleProcessCommunicator
from curvecast.learners.kernels.binning import bin_table
from curvecast.learners.kernels.sampling import draw_integers, draw_poisson
from curvecast.learners.trees.entries import ENTRY, NodeRows, make_tree_rows
from curvecast.learners.trees.gradients import (
    HESSIAN_SCALE,
    Gradients,
    compute_adaboost_weights,
    compute_leaf_values,
    make_newton_packing,
)
from curvecast.learners.trees.grower import grow_trees, partition_entries
from curvecast.learners.trees.parameters import make_finder
from curvecast.learners.trees.redistribution import choose_owners, send_bins, send_entries
from curvecast.learners.trees.split_finder import SplitFinder, build_histograms, subtract_histograms
from curvecast.learners.trees.splits import (
    COLUMN,
    CUT,
    NEWTON,
    RIGHT,
    SUBSET,
    SplitRules,
    draw_columns,
)
from curvecast.learners.trees.stumps import StumpGrower
from curvecast.learners.trees.tree import Tree
from tests.learners.trees.support import fit_model, force_code_path, make_mixed_table, make_table

seeds = st.integers(0, 1000)
finite = st.floats(width=32, allow_infinity=False, allow_nan=False)
COMM = SingleProcessCommunicator()


def is_in_subset(words, cell):
    return int(words[int(cell) // 64]) >> int(cell) % 64 & 1


def get_right_mask(split, bins):
    cells = bins[:, split[COLUMN] - 1]
    return np.array([c > split[CUT] or is_in_subset(split[SUBSET:RIGHT], c) for c in cells], bool)


@given(arrays(np.float32, st.integers(2, 700), elements=finite), st.integers(2, 255))
def test_bins_match_a_sorted_search(values, max_bins):
    table = bin_table(make_table(values, np.zeros(len(values))), max_bins, COMM)
    expected = np.searchsorted(table.edges[0], values) + 1
    assert table.bins[:, 0].tolist() == expected.tolist()
    n_distinct = len(np.unique(values))
    assert len(np.unique(table.bins)) == table.n_bins[0] - 1 <= max_bins
    assert n_distinct > max_bins or table.n_bins[0] - 1 == n_distinct


def test_bins_of_missing_values_and_levels():
    rows = make_mixed_table(3000)
    table = bin_table(rows, 255, COMM)
    for column, levels in enumerate(rows.levels):
        values = rows.features[:, column]
        below = np.minimum(values, 254) if levels else np.searchsorted(table.edges[column], values)
        assert (table.bins[:, column] == np.where(np.isnan(values), 0, below + 1)).all()


def test_sampled_edges_give_balanced_bins_on_sorted_rows():
    values = np.arange(200_000.0) ** 2
    counts = np.bincount(bin_table(make_table(values, values * 0), 255, COMM).bins[:, 0])[1:]
    assert len(counts) == 255
    assert counts.max() < 1.05 * counts.min()


def test_random_integers_are_splitmix64():
    draws = np.empty(3, np.int64)
    draw_integers(1234567, 0, draws)
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert draws.tolist() == [value >> 1 for value in published]


def test_bootstrap_counts_are_poisson():
    draws = np.empty(200_000, np.uint8)
    draw_poisson(5, 0, draws)
    frequencies = np.bincount(draws)[:6] / len(draws)
    np.testing.assert_allclose(frequencies, stats.poisson.pmf(np.arange(6), 1), atol=0.003)


def test_drawn_columns_are_uniform_permutations():
    keys, columns = np.empty(6000, np.int64), np.empty((6000, 6), np.int64)
    draw_integers(1, 0, keys)
    draw_columns(keys, 0, np.empty(6, np.int64), columns)
    assert (np.sort(columns) == np.arange(6)).all()
    for position in columns.T:
        assert stats.chisquare(np.bincount(position)).pvalue > 0.001


def test_disjoint_bags_take_every_kth_row_that_has_weight():
    whole = make_mixed_table(weighted=True)
    shard = whole.shard(1, 3)
    rows = make_tree_rows(shard, COMM)
    roots = rows.make_disjoint_roots(7, COMM)
    for tree, (start, stop) in enumerate(roots.spans):
        entries = roots.entries[start:stop]
        is_selected = (np.arange(shard.n_rows) + shard.rows_before) % 7 == tree
        assert entries["row"].tolist() == np.flatnonzero(is_selected & (shard.weights > 0)).tolist()
        weights = shard.weights / shard.weights[shard.weights > 0].mean()
        expected = np.bincount(shard.labels[is_selected], weights[is_selected], 3)
        np.testing.assert_allclose(
            rows.packing.unpack_amounts(roots.totals[tree]), expected, rtol=1e-5
        )


@given(seeds, st.integers(1, 9))
def test_histograms_match_add_at(seed, n_columns):
    rng = np.random.default_rng(seed)
    rows = make_mixed_table(5000, seed=seed)
    table, roots = (
        bin_table(rows, 255, COMM),
        make_tree_rows(rows, COMM).make_disjoint_roots(2, COMM),
    )
    columns = np.array([rng.permutation(9)[:n_columns] for _ in range(2)])
    built = np.full((2, 3, 256 * n_columns), -1)
    nodes = np.array([1, 0])
    build_histograms(table.bins, table.n_bins, roots.entries, roots.spans, nodes, columns, built)
    expected = np.zeros_like(built)
    for i, node in enumerate(nodes):
        entries, offset = roots.entries[slice(*roots.spans[node])], 0
        for column in columns[i]:
            cells = offset + table.bins[entries["row"], column].astype(int)
            np.add.at(expected[i], (entries["slot"], cells), entries["value"])
            offset += table.n_bins[column]
    assert (built == expected).all()
    siblings = np.empty_like(built)
    subtract_histograms(3 * built, nodes, built, siblings)
    assert (siblings == 3 * built[nodes] - built).all()


def compute_impurity(criterion, labels, weights):
    by_class = np.bincount(labels, weights)
    p = by_class / by_class.sum()
    per_weight = {
        "entropy": special.entr(p).sum(),
        "gini": (p * (1 - p)).sum(),
        "msee": (p * (1 - p) * ((1 - p) ** 2 + (p * p).sum() - p * p)).sum(),
    }
    return by_class.sum() * per_weight[criterion]


def iter_all_splits(table):
    for cells, is_nominal in zip(table.bins.T, table.is_nominal, strict=True):
        for cell in np.unique(cells):
            yield from (
                [cells == cell] if is_nominal else [cells > cell, (cells > cell) | (cells == 0)]
            )


@pytest.mark.parametrize("code_path", ["default", "histograms"])
@pytest.mark.parametrize("criterion", ["entropy", "gini", "msee"])
@given(seeds, st.integers(2, 5), st.integers(1, 8))
def test_the_chosen_split_is_the_best_of_all(code_path, criterion, seed, n_classes, min_leaf_size):
    data = make_mixed_table(40, n_classes, weighted=True, seed=seed)
    data = data.take(np.flatnonzero(data.weights))
    rows, table = make_tree_rows(data, COMM), bin_table(data, 255, COMM)
    learner = Tree(criterion=criterion, min_samples_leaf=min_leaf_size, nominal_splits="single")
    finder = make_finder(learner, table, rows.packing, n_classes)
    with force_code_path(code_path):
        growth = grow_trees(table.bins, rows.make_root(COMM), finder, 1, 0, COMM)

    def compute_loss(right):
        return sum(
            compute_impurity(criterion, data.labels[s], rows.weights[s]) for s in (right, ~right)
        )

    allowed = [r for r in iter_all_splits(table) if min(r.sum(), (~r).sum()) >= min_leaf_size]
    right = get_right_mask(growth.level_splits[0][0], table.bins)
    assert min(right.sum(), (~right).sum()) >= min_leaf_size
    assert compute_loss(right) == pytest.approx(min(map(compute_loss, allowed)), abs=1e-6)
    expected = np.bincount(data.labels[right], rows.weights[right], n_classes)
    np.testing.assert_allclose(
        rows.packing.unpack_amounts(growth.level_totals[1][1]), expected, atol=1e-6
    )


@given(seeds)
def test_a_subset_split_of_two_classes_is_the_best_of_all_subsets(seed):
    rng = np.random.default_rng(seed)
    codes = np.arange(300) % 6
    labels = (rng.random(300) < rng.random(6)[codes]).astype(int)
    model = fit_model("tree", {"max_depth": 1}, make_table(codes, labels, levels=[6]))
    right = model.ensemble.find_leaves(np.float32(codes[:, None]), 0) == 2

    def compute_loss(right):
        return sum(compute_impurity("entropy", labels[side], None) for side in (right, ~right))

    assert compute_loss(right) == pytest.approx(
        min(compute_loss(mask >> codes & 1 == 1) for mask in range(1, 32))
    )


@given(seeds)
def test_partitioned_entries_match_a_mask(seed):
    rng = np.random.default_rng(seed)
    bins = rng.integers(256, size=(200, 3), dtype=np.uint8)
    entries = np.array([(row, row % 3, 10 * row) for row in rng.permutation(200)], ENTRY)
    split = np.array([[2, rng.integers(256), *rng.integers(-(2**63), 2**63, 4), 0]])
    partitioned, buffer, spans = entries.copy(), np.empty(160, ENTRY), np.empty((2, 2), np.int64)
    partition_entries(bins, partitioned, np.array([[20, 180]]), split, np.array([0]), buffer, spans)
    parent_entries = entries[20:180]
    right = get_right_mask(split[0], bins[parent_entries["row"]])
    for span, side in zip(spans, (~right, right), strict=True):
        assert partitioned[slice(*span)].tolist() == parent_entries[side].tolist()


def test_redistribution_preserves_the_rows_of_active_nodes():
    data = make_mixed_table()
    bins, roots = (
        bin_table(data, 255, COMM).bins,
        make_tree_rows(data, COMM).make_disjoint_roots(3, COMM),
    )
    is_selected = np.array([True, False, True])
    with force_code_path("mixed"):
        moved, batches = send_entries(roots, is_selected, np.zeros(3, np.int64), 9, COMM)
    new_bins = send_bins(bins, batches, COMM)

    def get_node_rows(bins, nodes: NodeRows, node):
        entries = nodes.entries[slice(*nodes.spans[node])]
        return sorted(
            zip(bins[entries["row"]].tolist(), entries[["slot", "value"]].tolist(), strict=True)
        )

    for node in range(3):
        assert get_node_rows(new_bins, moved, node) == get_node_rows(bins, roots, node) * int(
            is_selected[node]
        )


def test_owners_are_chosen_when_redistribution_is_cheaper_and_balanced():
    balanced, unbalanced = np.array([500, 300, 200]), np.array([900, 50, 50])
    assert choose_owners(balanced, 100, 10, 8, n_ranks=2) is None
    assert choose_owners(balanced, 2000, 10, 8, n_ranks=2).tolist() == [0, 1, 1]
    assert choose_owners(balanced, 2000, 10, 1, n_ranks=2) is None
    assert choose_owners(unbalanced, 2000, 10, 8, n_ranks=2) is None
    assert choose_owners(unbalanced, 20_000, 10, 8, n_ranks=2).tolist() == [0, 1, 1]


def make_gradients(data, scores):
    packing = make_newton_packing(rows := make_tree_rows(data, COMM), data.n_rows)
    gradients = Gradients(rows, packing)
    gradients.update(scores, key=3)
    return rows, packing, gradients


@given(seeds, st.integers(2, 5), st.sampled_from([0.1, 3, 1000]))
def test_gradients_match_softmax(seed, n_classes, spread):
    data = make_mixed_table(700, n_classes, weighted=True, seed=seed)
    scores = spread * np.random.default_rng(seed).normal(size=(n_classes, 700))
    rows, packing, gradients = make_gradients(data, scores)
    scored = np.arange(n_classes)[-len(gradients.values) :]
    p = special.softmax(scores, axis=0)[scored]
    tolerance = 1.01 / packing.unit + 1e-6 * rows.weights
    expected = ((data.labels == scored[:, None]) - p) * rows.weights
    assert (abs(packing.unpack_amounts(gradients.values) - expected) <= tolerance).all()
    hessians = gradients.values % 2**32 / packing.unit / HESSIAN_SCALE
    assert (abs(hessians - p * (1 - p) * rows.weights) <= tolerance).all()
    assert (gradients.totals[:, 0] == gradients.values.sum(axis=1)).all()


def test_gradients_far_below_one_unit_still_sum_to_the_right_total():
    data = make_table(np.zeros(100_000), np.zeros(100_000))
    scores = np.repeat([[0.0], [-12.0]], 100_000, axis=1)
    _, packing, gradients = make_gradients(data, scores)
    assert special.expit(-12) * packing.unit < 0.1
    expected = -100_000 * special.expit(-12)
    assert packing.unpack_amounts(gradients.totals)[0, 0] == pytest.approx(expected, rel=0.01)


def test_leaf_values_are_clipped_newton_steps():
    totals = np.array([[(3 << 32) + 20], [(-900 << 32) + 20], [0]])
    assert compute_leaf_values(totals, 4, 2, 0.5)[:, 0].tolist() == [0.25, -1, 0]


def test_adaboost_weights_match_exp():
    rng = np.random.default_rng(0)
    scores, labels = 20 * rng.random((3, 50)), rng.integers(3, size=50, dtype=np.int32)
    weights = rng.random(50, np.float32)
    expected = weights * np.exp(-scores[labels, np.arange(50)])
    actual = compute_adaboost_weights(scores, labels, weights, COMM)
    np.testing.assert_allclose(actual / actual.sum(), expected / expected.sum(), rtol=1e-6)


@given(seeds, st.integers(2, 4), st.sampled_from([5, 300, 20_000]))
def test_the_stump_layout_matches_the_general_grower(seed, n_classes, n_rows):
    data = make_mixed_table(n_rows, n_classes, seed=seed)
    scores = np.random.default_rng(seed).normal(size=(n_classes, n_rows))
    _, packing, gradients = make_gradients(data, scores)
    table = bin_table(data, 255, COMM)
    finder = SplitFinder(table, SplitRules(NEWTON, packing.shift, 1, 1, data.n_columns, 1.0), 1)
    stumps = StumpGrower(table, finder, len(gradients.values))
    actual = stumps.grow(gradients.values, gradients.totals, COMM)
    expected = grow_trees(table.bins, gradients.make_roots(COMM), finder, 1, 0, COMM)
    assert (actual.level_splits[0] == expected.level_splits[0]).all()
    assert (actual.concatenate_totals() == expected.concatenate_totals()).all()
    leaf_values, added = (
        np.arange(3 * actual.n_trees, dtype=np.float32)[:, None],
        np.zeros_like(scores),
    )
    stumps.add_scores(actual, leaf_values, added)
    for tree, split in enumerate(actual.level_splits[0]):
        leaves = actual.n_trees + 2 * tree + get_right_mask(split, table.bins)
        assert (added[tree - actual.n_trees] == leaves).all()


def find_leaf(ensemble, node, row):
    while (child := ensemble.nodes["child"][node]) != node:
        column, threshold, subset, _ = ensemble.nodes[node]
        cell = 0 if np.isnan(row[column]) else np.clip(row[column] + 1, 1, 255)
        node = child + int(row[column] > threshold or is_in_subset(ensemble.subsets[subset], cell))
    return node


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("tree", {"multi_class": "one_vs_rest"}),
        ("bagged_trees", {"n_estimators": 3}),
        ("boosted_stumps", {"n_estimators": 6}),
    ],
)
def test_scores_match_a_row_by_row_traversal(name, params):
    model, rows = (
        fit_model(name, params, make_mixed_table()),
        make_mixed_table(150, seed=1).features,
    )
    rows[:3] = np.float32([[np.nan], [3e38], [-3e38]])
    ensemble, expected = model.ensemble, np.tile(model.header.baseline, (len(rows), 1))
    for root, first_class in ensemble.roots:
        values = ensemble.values[[find_leaf(ensemble, root, row) for row in rows]]
        expected[:, first_class : first_class + values.shape[1]] += values
    assert (expected == model.compute_scores(rows).T).all()
