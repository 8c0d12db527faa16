"""Inferring the task, and reading a regression target."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from curvecast.core.errors import InvalidInput
from curvecast.core.limits import Limits
from curvecast.tabular.options import ReadOptions
from curvecast.tabular.read import read_table
from curvecast.tabular.split import split_table
from curvecast.tabular.target import bin_values

RNG = np.random.default_rng(0)
X, NOISE = RNG.normal(size=(2, 3_000))
CODES = RNG.integers(26, size=3_000)
PRICES = np.round(1_500 + 300 * X, 2)


def read_target(target, feature=X, **options):
    return read_table(pl.DataFrame({"x": feature, "target": target}), ReadOptions(**options))


def write_csv(path, cells, separator=","):
    pl.DataFrame({"x": np.arange(len(cells)) % 7, "price": cells}).write_csv(
        path, separator=separator
    )
    return path


@pytest.mark.parametrize(
    ("target", "feature", "task"),
    [
        (X + NOISE, X, "regression"),
        (np.rint(45 + 10 * X + 5 * NOISE), X, "regression"),
        (RNG.integers(18, 80, 3_000), X, "regression"),
        (RNG.poisson(np.exp(1 + X / 2)).clip(max=15), X, "regression"),
        (CODES, RNG.normal(size=26)[CODES] + NOISE / 2, "classification"),
        (np.rint(45 + 10 * X).astype(int).astype(str), X, "classification"),
        (np.char.add("class ", CODES.astype(str)), X, "classification"),
        (X > 0, X, "classification"),
    ],
    ids=["fractions", "ages", "ages without signal", "counts", "codes", "text", "words", "two"],
)
def test_the_task_is_inferred_with_a_reason(target, feature, task):
    table = read_target(target, feature)
    assert table.task == task
    assert table.task_reason.startswith("The target")


def test_few_numbers_are_classes_with_a_note_until_the_task_is_set():
    stars = np.rint(3 + X).clip(1, 5).astype(int)
    assert "set `task` to regression" in " ".join(read_target(stars, NOISE).warnings)
    assert "`task`" not in " ".join(read_target(stars, NOISE, task="classification").warnings)
    assert read_target(stars, task="regression").values.tolist() == stars.tolist()


def test_a_nominal_target_stays_classes():
    assert read_target(np.round(X, 1), kinds={"target": "nominal"}).task == "classification"
    with pytest.raises(InvalidInput, match="`task` is regression, but `kinds`"):
        read_target(X, task="regression", kinds={"target": "nominal"})


@pytest.mark.parametrize("n_rows", [40, 3_000])
@pytest.mark.parametrize(
    ("separator", "format_price"),
    [
        (",", "{:.2f}".format),
        (",", "${:,.2f}".format),
        (";", lambda x: f"{x:,.2f} €".translate(str.maketrans(",.", ".,"))),
    ],
)
def test_a_target_is_parsed_as_any_number_column(tmp_path, n_rows, separator, format_price):
    cells = [*map(format_price, PRICES[:n_rows]), "", "NA", "-"]
    table = read_table(write_csv(tmp_path / "t.csv", cells, separator))
    assert table.values.tolist() == PRICES[:n_rows].tolist()
    assert table.file_rows == n_rows
    assert "3 rows were dropped" in " ".join(table.warnings)


def test_every_format_gives_the_same_table(tmp_path):
    frame = pl.DataFrame({"x": np.arange(3_000) % 7, "price": 1e12 + PRICES})
    frame.write_csv(tmp_path / "t.csv")
    tables = map(read_table, (frame, frame.to_dicts(), tmp_path / "t.csv"))
    assert len({table.fingerprint() for table in tables}) == 1


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["red", "green"] * 20, "Regression needs numbers"),
        (["7"] * 40, "is 7 in all 40 rows"),
        ([*map(str, PRICES[:60]), "twelve"], "'twelve'"),
        (["-"] * 40, "Regression needs numbers"),
    ],
)
def test_an_unusable_target_is_named(tmp_path, cells, message):
    with pytest.raises(InvalidInput, match=message):
        read_table(write_csv(tmp_path / "t.csv", cells), ReadOptions(task="regression"))


def test_a_sample_of_a_large_file_counts_all_its_rows():
    values = np.random.default_rng(1).normal(size=(2, 70_000))
    table = read_table(values.T, limits=Limits(), sample=True)
    assert (table.n_rows, table.file_rows) == (60_000, 70_000)


@given(
    st.lists(st.sampled_from([0, 0, 0, 1, 1e-9, -5, 1e12]), min_size=2, max_size=400).filter(
        lambda x: len(set(x)) > 1
    )
)
def test_bins_are_ordered_and_none_is_empty(values):
    bins = bin_values("y", np.array(values))
    assert np.bincount(bins).min() > 0
    assert bins.max() > 0
    assert (np.diff(bins[np.argsort(values)]) >= 0).all()


def test_a_split_is_stratified_by_the_target():
    table = read_target(np.exp(X))
    test = split_table(table, 0, validation=0, test=0.2).test
    assert np.mean(table.values[test] > np.quantile(table.values, 0.9)) == pytest.approx(0.1)
