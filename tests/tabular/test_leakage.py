"""With labels that say nothing about new rows, a holdout score is at chance."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from curvecast.learners.protocol import Context
from curvecast.learners.registry import make_learner
from curvecast.metrics.scores import score
from curvecast.tabular.encoder import Encoder, encode_dataset
from curvecast.tabular.split import split_table
from tests.tables import make_frame
from tests.tabular.helpers import has_warning

N_SPLITS = 4


def compute_holdout_auc(table):
    """Return the mean over a few splits of the AUC of a forest, which memorizes what it can."""
    aucs = []
    for seed in range(N_SPLITS):
        split = split_table(table, seed, validation=0, test=0.3)
        encoder = Encoder.fit(table, split.train)
        train, test = (encode_dataset(table, encoder, rows) for rows in (split.train, split.test))
        learner = make_learner("bagged_trees", {"n_estimators": 16, "min_samples_leaf": 1})
        *_, model = learner.improve(train, train, Context(seed=seed))
        aucs.append(score("roc_auc", test.labels, model.predict_proba(test.features)))
    return np.mean(aucs)


def make_survey(rng, n_rows, cardinalities, positive_rate=0.2):
    """Independent columns, continuous where the cardinality is 0, and random labels."""
    columns = {
        f"x{index}": rng.integers(n, size=n_rows) if n else rng.normal(size=n_rows)
        for index, n in enumerate(cardinalities)
    }
    return pl.DataFrame(columns | {"label": rng.random(n_rows) < positive_rate})


def make_visits(rng, n_patients=150, n_visits=6, id_effect=True, noise=0.05):
    """Each patient has nearly constant features and, with `id_effect`, a rate of their own."""
    patients = np.repeat(np.arange(n_patients), n_visits)
    features = rng.normal(size=(n_patients, 3))[patients] + rng.normal(0, noise, (len(patients), 3))
    rates = (
        rng.choice([0.1, 0.9], n_patients)[patients]
        if id_effect
        else 1 / (1 + np.exp(-2 * features[:, 0]))
    )
    ids = [f"P{patient:04}" for patient in patients]
    return pl.from_numpy(features).with_columns(
        patient_id=pl.Series(ids), label=rng.random(len(ids)) < rates
    )


COPYING_METHODS = {
    "none": lambda rng, rows, positives: rows,
    "minority replicated": lambda rng, rows, positives: np.r_[rows, np.tile(positives, 3)],
    "minority resampled": lambda rng, rows, positives: np.r_[rows, rng.choice(positives, 600)],
    "all twice": lambda rng, rows, positives: np.tile(rows, 2),
    "half twice": lambda rng, rows, positives: np.r_[rows, rows[::2]],
    "bootstrap": lambda rng, rows, positives: rng.choice(rows, 2 * len(rows)),
}


@settings(max_examples=40)
@given(
    seed=st.integers(0, 99),
    cardinalities=st.sampled_from([(0, 0, 0), (52, 4, 4, 3, 2), (10, 6, 5, 2), (5, 4, 3, 2, 2)]),
    method=st.sampled_from(list(COPYING_METHODS)),
    is_ordered=st.booleans(),
    is_grouped=st.booleans(),
)
def test_copied_rows_do_not_raise_the_score(
    read, seed, cardinalities, method, is_ordered, is_grouped
):
    rng = np.random.default_rng(seed)
    frame = make_survey(rng, 1_000, cardinalities)
    rows = COPYING_METHODS[method](rng, np.arange(1_000), np.flatnonzero(frame["label"]))
    frame, options = frame[rng.permutation(rows)], {"target": "label"}
    if is_ordered:
        frame, options["order_by"] = frame.with_columns(day=rng.integers(99, size=len(rows))), "day"
    if is_grouped:
        frame, options["group_by"] = (
            frame.with_columns(team=pl.col("x0").rank("dense") * 99 + pl.col("x1").rank("dense")),
            "team",
        )
    assert compute_holdout_auc(read(frame, **options)) < 0.66


@given(
    seed=st.integers(0, 99),
    n_visits=st.sampled_from([2, 6, 25]),
    noise=st.sampled_from([0.05, 5]),
    id_column=st.sampled_from(["patient_id", "numeric", "unnamed", "ignored", "ordered"]),
)
def test_repeating_ids_do_not_raise_the_score(read, seed, n_visits, noise, id_column):
    rng = np.random.default_rng(seed)
    frame, options = make_visits(rng, 300, n_visits, noise=noise), {"target": "label"}
    if id_column == "numeric":
        frame = frame.with_columns(pl.col("patient_id").str.slice(1).cast(int))
    elif id_column == "unnamed":
        frame = frame.rename({"patient_id": "chart"})
    elif id_column == "ignored":
        options["ignore"] = ("patient_id",)
    elif id_column == "ordered":
        frame, options["order_by"] = (
            frame.with_columns(day=rng.integers(99, size=len(frame))),
            "day",
        )
    table = read(frame, **options)
    assert has_warning(table, "whole ids are held out")
    assert compute_holdout_auc(table) < 0.66


@pytest.mark.parametrize("seed", range(5))
def test_a_day_effect_does_not_raise_the_score_of_grouped_and_ordered_rows(read, seed):
    rng = np.random.default_rng(seed)
    days, customers = rng.integers(300, size=6_000), rng.integers(200, size=6_000)
    labels = rng.random(6_000) < rng.choice([0.1, 0.9], 300)[days]
    frame = pl.DataFrame(
        {"day": days, "customer": customers, "x": rng.normal(size=6_000), "y": labels}
    )
    assert compute_holdout_auc(read(frame, order_by="day", group_by="customer")) < 0.6


@given(st.integers(0, 99), st.sampled_from([(3, 3, 3), (10, 6, 5, 2), (52, 4, 4, 3, 2)]))
def test_independent_rows_are_not_grouped_even_if_the_label_depends_on_them(
    read, seed, cardinalities
):
    rng = np.random.default_rng(seed)
    frame = make_survey(rng, 3_000, cardinalities)
    rates = 0.1 + 0.5 * (frame["x0"] % 2) + 0.2 * (frame["x1"] == 0)
    assert read(frame.with_columns(label=rng.random(3_000) < rates.to_numpy())).groups is None


@given(st.integers(0, 99), st.sampled_from([0.05, 5]))
def test_ids_that_do_not_affect_the_label_stay_features(read, seed, noise):
    table = read(make_visits(np.random.default_rng(seed), id_effect=False, noise=noise))
    assert table.groups is None
    assert "patient_id" in table.used_column_names


def test_a_declared_kind_keeps_an_id_as_a_feature(read):
    frame = make_visits(np.random.default_rng(0))
    assert "patient_id" not in read(frame).used_column_names
    table = read(frame, kinds={"patient_id": "nominal"})
    assert table.groups is None
    assert compute_holdout_auc(table) > 0.8


def test_an_id_with_few_values_is_a_category(read):
    frame = make_frame().with_columns(store_id=(pl.col("x") * 2).round().cast(int))
    assert read(frame, target="label").groups is None
