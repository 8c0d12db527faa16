"""Column kinds, number and date notations, targets and warnings."""

import csv
import datetime as dt

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from curvecast.core.errors import InvalidInput
from tests.tabular.helpers import encode_table, get_kinds, has_warning, make_csv

N_ROWS = 60
RNG = np.random.default_rng(0)
NOISE = RNG.normal(size=N_ROWS).round(4).tolist()
SHUFFLED = RNG.permutation(N_ROWS).tolist()


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("zip", ["02134", "10001"] * 30, "nominal"),
        ("children", ["0", "1", "2", "3+"] * 15, "nominal"),
        ("version", ["1.2.10", "1.3.11"] * 30, "nominal"),
        ("answer", ["yes", "no", "unknown"] * 20, "nominal"),
        ("diagnosis", [f"{n % 30}.1" for n in range(57)] + ["V27", "V45", "E909"], "nominal"),
        ("long", [10**18 + n % 5 for n in SHUFFLED], "nominal"),
        ("mass", [f"{n}.5 kg" for n in SHUFFLED], "number"),
        ("start", [f"{n % 24}:{n:02}" for n in SHUFFLED], "date"),
        ("member", ["Yes", "NO", None] * 20, "boolean"),
        ("flag", [1, None] * 30, "number"),
        ("rank", SHUFFLED, "number"),
        ("price", sorted(n * n + 100 for n in SHUFFLED), "number"),
        ("paid", [n * 7 for n in SHUFFLED], "number"),
        ("shop_id", [n % 9 for n in SHUFFLED], "number"),
        ("n", range(N_ROWS), "identifier"),
        ("PassengerId", [n * 7 for n in SHUFFLED], "identifier"),
        ("ref", [f"{n:x}-ab" for n in SHUFFLED], "identifier"),
        ("note", [f"came {n} days late" for n in SHUFFLED], "text"),
        ("same", [5] * N_ROWS, "constant"),
        ("void", [None] * N_ROWS, "constant"),
    ],
)
def test_column_kind_is_inferred(read, name, values, kind):
    table = read(make_csv(x=NOISE, **{name: values}))
    assert get_kinds(table)[name] == kind
    assert table.columns[1].used == (kind not in ("identifier", "constant"))
    assert has_warning(table, "identifier") == (kind == "identifier")


def test_kinds_can_be_overridden_and_columns_ignored(read):
    content = make_csv(id=range(N_ROWS), zip=["01", "02"] * 30, grade=[1, 2, 3] * 20, x=NOISE)
    table = read(
        content, kinds={"ID": "number", "zip": "number", "grade": "nominal"}, ignore=("x",)
    )
    assert_array_equal(encode_table(table)[:3], [[0, 1, 0], [1, 2, 1], [2, 1, 2]])
    assert not table.columns[-1].used


@pytest.mark.parametrize(
    ("texts", "numbers"),
    [
        (["1,234", "1,234.5"], [1234, 1234.5]),
        (["1,234", "0,5"], [1.234, 0.5]),
        (["1.234", "1.234.567"], [1234, 1234567]),
        (["1.234", "2.500"], [1.234, 2.5]),
        (["1\N{NO-BREAK SPACE}234,5", "1,5e3"], [1234.5, 1500]),
        (["$1,200.50", "-$3", "(4.5)", "6-", "\N{MINUS SIGN}7"], [1200.5, -3, -4.5, -6, -7]),
        (["12%", "0.5 %", "-"], [0.12, 0.005, np.nan]),
        (["12,34,567", "5"], [1234567, 5]),
    ],
)
def test_formatted_numbers_are_parsed(read, texts, numbers):
    assert_allclose(encode_table(read(make_csv(x=texts)))[:, 0], numbers, rtol=1e-6)


def test_an_ambiguous_number_needs_another_column_or_the_option(read):
    content = make_csv(amount=["1,234", "2,500"])
    with pytest.raises(InvalidInput, match=r"'amount' has '1,234'.*`decimal`"):
        read(content)
    assert encode_table(read(content, decimal="."))[1, 0] == 2500
    assert encode_table(read(content, decimal=","))[1, 0] == 2.5
    assert encode_table(read(make_csv(amount=["1,234", "2,500"], z=[0.5, 1])))[1, 0] == 2500
    assert encode_table(read(make_csv(";", amount=["1.234", "2.500"], z=["0,5", 1])))[1, 0] == 2500
    with pytest.raises(InvalidInput, match="`decimal`"):
        read(make_csv(";", amount=["1.234", "2.500"]))


def format_timestamps(table, name="when"):
    seconds = table.cells.coded[name].to_numbers()
    return [
        None if np.isnan(s) else str(dt.datetime.fromtimestamp(s, dt.UTC))[:19] for s in seconds
    ]


def test_an_ambiguous_date_needs_another_value_or_the_option(read):
    dates = ["1/2/2024", "3/4/2024"]
    with pytest.raises(InvalidInput, match=r"'when' has '1/2/2024'.*`date_order`"):
        read(make_csv(when=dates))
    assert (
        format_timestamps(read(make_csv(when=dates), date_order="mdy"))[0] == "2024-01-02 00:00:00"
    )
    assert format_timestamps(read(make_csv(when=[*dates, "25/4/2024"])))[0] == "2024-02-01 00:00:00"
    assert (
        format_timestamps(read(make_csv(when=dates, end=["5/30/2024", None])))[0]
        == "2024-01-02 00:00:00"
    )


def test_timestamps_in_mixed_zones_with_blanks_become_utc(read):
    texts = [
        "2024-03-01T12:00:00Z",
        "2024-03-01 17:30:00+05:30",
        "2024-03-01T04:00:00.000-0800",
        "Fri, 01 Mar 2024 12:00:00 GMT",
        "March 1st, 2024 7:00 AM EST",
        "2024/03/01 12:00 PM",
    ]
    assert format_timestamps(read(make_csv(when=[*texts, None]))) == ["2024-03-01 12:00:00"] * 6 + [
        None
    ]


def test_a_late_string_in_a_numeric_column_is_rejected(read, small_blocks):
    content = make_csv(x=[*NOISE * 50, "about 3"])
    with pytest.raises(InvalidInput, match=r"'x' holds numbers.*'about 3'.*`kinds`"):
        read(content)
    assert read(content, kinds={"x": "number"}).columns[0].missing == 1


def test_mixed_notations_are_rejected(read):
    for values in (["0,5", "1.5", "2,5"], ["25/1/2024", "1/26/2024", "27/1/2024"]):
        with pytest.raises(InvalidInput, match=f"cannot be parsed: '{values[1]}'"):
            read(make_csv(x=values))


def test_late_rows_can_change_a_kind(read, small_blocks):
    table = read(make_csv(zip=[90210, 10001] * 1500 + ["02134"], size=[1, 2] * 1400 + ["XL"] * 201))
    assert table.cells.coded["zip"].values.tolist() == ["02134", "10001", "90210"]
    assert get_kinds(table)["size"] == "nominal"


def test_infinite_and_huge_numbers_are_missing(read):
    table = read(make_csv(x=["inf", "-Infinity", "1e39", "-1e39", "nan", 1, 2]))
    assert_array_equal(encode_table(table)[:, 0], [np.nan] * 5 + [1, 2])
    assert table.columns[0].missing == 5
    assert has_warning(table, "infinite")


def test_constant_features_are_rejected(read):
    with pytest.raises(InvalidInput, match="constant"):
        read(make_csv(x=[1, 1, 1], z="ppp"))


@pytest.mark.parametrize("labels", [("false", "true"), ("01", "02"), ("EU", "NA"), ("0.5", "1.0")])
def test_labels_are_preserved_verbatim(read, labels):
    table = read(make_csv(x=NOISE, y=labels * 30))
    assert table.classes == labels
    assert table.class_counts == (30, 30)
    assert has_warning(table, "'NA'") == ("NA" in labels)


@pytest.mark.parametrize("labels", [["a", "b", None, "?"], [0, 1, "NA", None]])
def test_unlabelled_rows_are_dropped_and_counted(read, labels):
    table = read(make_csv(x=[1, 2, None, 3] * 5, z=[4, 5, 6, 7] * 5, y=labels * 5) + ",,\n")
    assert table.file_rows == 10
    assert table.columns[0].missing == 0
    assert has_warning(table, "10 rows were dropped")


def test_target_is_selected_by_name(read):
    content = make_csv(**{"Has Churned": "abab"}, x=[1, 2, 3, 5], y="ccdd")
    assert read(content).target == "y"
    assert read(content).target_guessed
    table = read(content, target=" has_churned")
    assert table.target == "Has Churned"
    assert not table.target_guessed
    with pytest.raises(InvalidInput, match="Did you mean 'Has Churned'"):
        read(content, target="churned")


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([f"{n / 7:.3f}" for n in range(3000)], "more than 2,000 classes"),
        ([f"name{n}" for n in SHUFFLED], "identifier"),
        (["a"] * N_ROWS, "one class"),
        ([None] * N_ROWS, "empty in all 60 rows"),
    ],
)
def test_non_classification_targets_are_rejected(read, labels, message):
    with pytest.raises(InvalidInput, match=message):
        read(make_csv(x=[n % 7 for n in range(len(labels))], y=labels), task="classification")


def test_a_declared_target_may_look_continuous(read):
    assert len(read(make_csv(x=NOISE, y=NOISE[:30] * 2), kinds={"y": "nominal"}).classes) == 30


def test_leaks_are_reported_and_strong_predictors_are_not(read):
    rng = np.random.default_rng(0)
    y = (rng.random(3000) < 0.05) * 1
    table = read(
        make_csv(
            strong=y * 2.5 + rng.normal(size=3000),
            score=y + rng.random(3000) * 0.9,
            reason=[f"r{2 * rng.integers(20) + label}" for label in y],
            closed=[rng.random() if label else None for label in y],
            rare=(rng.random(3000) < 0.01) * 1,
            y=y,
        )
    )
    assert has_warning(table, "leak: 'score', 'closed', 'reason' alone")


def test_corpus_tables_match_their_index(read, corpus):
    with (corpus / "index.csv").open() as index:
        entries = [entry for entry in csv.DictReader(index) if int(entry["columns"]) < 1000]
    for entry in entries:
        path = corpus / f"{entry['name']}.parquet"
        table = read(path, sample=True)
        shape = (table.file_rows, len(table.columns), len(table.classes))
        assert shape == tuple(int(entry[key]) for key in ("rows", "columns", "classes"))
        schema = pl.read_parquet_schema(path)
        for column in table.columns:
            string_kinds = ("nominal", "boolean") if schema[column.name] == pl.String else ()
            assert column.kind in ("number", "constant", *string_kinds), (entry["name"], column)
