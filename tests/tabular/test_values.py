"""No value is merged or changed: missing values, large numbers, dates, durations and spellings."""

import datetime as dt
import io
import shlex
import unicodedata

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from curvecast.api.schemas import ReadFields
from curvecast.core.errors import InvalidInput
from curvecast.core.limits import Limits
from curvecast.services.shell_commands import format_train_command
from curvecast.tabular.encoder import Encoder
from curvecast.tabular.options import ReadOptions
from curvecast.tabular.sources.formats import open_source
from curvecast.tabular.target import match_labels
from tests.tabular.helpers import (
    encode_new_rows,
    encode_table,
    fit_encoder,
    get_kinds,
    has_warning,
    make_csv,
)

DECOMPOSED = unicodedata.normalize("NFD", "café")


def make_workbook(*rows):
    workbook, content = openpyxl.Workbook(), io.BytesIO()
    workbook.active.title = "Orders"
    for row in rows:
        workbook.active.append(row)
    workbook.save(content)
    return content.getvalue()


def make_labelled_csv(labels):
    return make_csv(x=[index % 7 + 0.5 for index in range(3 * len(labels))], y=labels * 3)


@pytest.mark.parametrize(
    "save",
    [
        lambda frame: frame,
        lambda frame: frame.astype({"depth": "float32"}).to_parquet(),
        lambda frame: frame.to_dict("records"),
        lambda frame: frame.to_csv(index=False),
        lambda frame: frame.to_csv(index=False, sep=";", decimal=",", float_format="%.4f"),
        lambda frame: make_workbook(list(frame), *frame.to_numpy().tolist()),
    ],
)
def test_missing_values_replace_the_defaults_in_every_format(read, save):
    frame = pd.DataFrame(
        {
            "count": [-999, 4, 2, 4, 1],
            "depth": [1.5, -99.9, -999, 2.5, 1],
            "region": ["NA", "EU", "void", "", "EU"],
            "day": pd.to_datetime(["1900-03-01", *["2024-01-02", "2024-01-03"] * 2]),
            "y": ["?", "b", "?", "b", "void"],
        }
    )
    table = read(save(frame), missing_values="-999, -99.9,void,1900-03-01")
    assert [column.missing for column in table.columns] == [1, 2, 2, 1]
    assert_array_equal(table.cells.numbers, [[np.nan, 1.5], [4, np.nan], [2, np.nan], [4, 2.5]])
    assert table.cells.coded["region"].values.tolist() == ["EU", "NA"]
    assert sorted(table.classes) == ["?", "b"]


def test_a_default_spelling_is_an_error_among_numbers_once_it_is_replaced(read):
    with pytest.raises(InvalidInput, match="cannot be parsed: 'NA'"):
        read(make_csv(x=[*np.arange(30) / 4, "NA"]), missing_values=[-999])


def test_missing_values_apply_to_typed_labels_and_nominal_codes(read):
    frame = pd.DataFrame({"x": [1.0, -9, np.nan, 2, 2], "y": [0.0, 1, 0, -9, np.nan]})
    table = read(frame, missing_values=[-9], kinds={"x": "nominal"})
    assert sorted(table.classes) == ["0.0", "1.0"]
    assert table.cells.coded["x"].codes.tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("-999, n/a", ("-999", "n/a")),
        ('"-9,9",x', ("-9,9", "x")),
        (["-9,9"], ("-9,9",)),
        ([-999, np.float64(0.5), ""], ("-999", "0.5")),
        (-1, ("-1",)),
        ("", ()),
    ],
)
def test_missing_values_survive_the_generated_command_and_a_form(given, expected):
    options = ReadOptions(missing_values=given)
    assert options.missing_values == expected
    command = shlex.split(format_train_command("t.csv", options, {"learner": "tree"}))
    flag, _, text = command[3].partition("=")
    assert flag == "--missing-values"
    assert ReadOptions(missing_values=text) == options
    assert ReadFields(missing_values=[text]).missing_values == expected


def test_empty_form_fields_are_unset():
    assert ReadFields(missing_values=[""], positive_class="").dump_read_options() == {}


@pytest.mark.parametrize(
    ("label", "expected"), [(True, "true"), (np.False_, "false"), (np.int8(-1), "-1"), (0.5, "0.5")]
)
def test_positive_class_accepts_booleans_and_numbers(label, expected):
    assert ReadOptions(positive_class=label).positive_class == expected


def test_a_declared_category_na_is_a_class(read):
    table = read(pd.DataFrame({"x": [1, 5, 2, 4], "y": pd.Categorical(["NA", "1", None, "1"])}))
    assert dict(zip(table.classes, table.class_counts, strict=True)) == {"NA": 1, "1": 2}
    assert not has_warning(table, "was read as a label")


def test_a_typed_target_that_is_declared_nominal_is_verbatim(read):
    labels = ["1", "1.0", "?", "null"]
    table = read(pd.DataFrame({"x": [1, 5, 2, 4], "y": labels}), kinds={"y": "nominal"})
    assert sorted(table.classes) == labels


@pytest.mark.parametrize(
    "values",
    [
        [0, 20240111, 20240112, 20240113],
        [-1, *range(10**14, 10**14 + 50)],
        [*range(10**9, 10**9 + 30), *range(5 * 10**11, 5 * 10**11 + 30), 10**15 - 1],
        [*range(40), 99_999_998, 99_999_999],
        [0, *(48.856 + np.arange(40) * 1e-6)],
        [-9999, 1.00000001, 1.00000002, 7],
    ],
)
def test_numbers_that_float32_would_merge_stay_distinct_and_ordered(read, write_file, values):
    content = make_csv(x=values * 2)
    table = read(content)
    features = encode_table(table)
    assert get_kinds(table) == {"x": "number"}
    assert (np.diff(features[: len(values), 0]) > 0).all()
    stored = Encoder.from_json(fit_encoder(table).to_json())
    assert_array_equal(encode_new_rows(write_file(content), stored), features)


@pytest.mark.parametrize("seed", range(20))
def test_random_clusters_of_integers_stay_distinct_and_ordered(read, seed):
    rng = np.random.default_rng(seed)
    centers = rng.choice([-1, 1], 4) * (10 ** rng.uniform(0, 15, 4)).astype(int)
    values = rng.choice(centers, 3000) + rng.integers(10 ** rng.integers(1, 6), size=3000)
    features = encode_table(read(pl.DataFrame({"x": values, "y": values % 2})))[:, 0]
    ranks = [np.unique(array, return_inverse=True)[1] for array in (features, values)]
    assert_array_equal(*ranks)


def test_measurements_and_rounding_errors_need_no_transform(read):
    noise = np.random.default_rng(0).normal(size=50_000)
    frame = pl.DataFrame({"x": noise, "sum": [0.1 + 0.2, 0.3, 1, 2] * 12_500, "y": noise > 0})
    assert not read(frame).cells.coded


@pytest.mark.parametrize(
    ("texts", "second"),
    [
        (["2023-05", "2024-11"], "2024-11-01"),
        (["2023/05", "2024M11"], "2024-11-01"),
        (["5/2023", "11/2024"], "2024-11-01"),
        (["May-23", "Nov-99"], "1999-11-01"),
        (["May 2023", "November 2024"], "2024-11-01"),
        (["MAY2023", "2024-Nov"], "2024-11-01"),
        (["01MAY2023", "9nov24"], "2024-11-09"),
        (["01MAY2023:00:00:00", "09NOV2024:13:30:05"], "2024-11-09 13:30:05"),
        (["2023Q2", "Q4 2024"], "2024-10-01"),
    ],
)
def test_months_quarters_and_sas_dates_are_dates(read, texts, second):
    table = read(make_csv(x=texts))
    assert get_kinds(table) == {"x": "date"}
    assert table.cells.coded["x"].to_numbers()[1] == pd.Timestamp(second).timestamp()


@pytest.mark.parametrize(
    "texts",
    [["1234-05", "5678-11"], ["2011-12", "2012-13"], ["10-12", "11-12"], ["Mark-23", "Junk-11"]],
)
def test_codes_and_ranges_are_not_dates(read, texts):
    assert get_kinds(read(make_csv(x=texts * 2))) == {"x": "nominal"}


@pytest.mark.parametrize(
    ("values", "is_feature"),
    [
        (["12", "3", "12.1", "12.2", "3.1", "7"], False),
        ([*range(30), *range(20)], False),
        (["12", "3", "4.1", "12.2", "3.1", "7"], True),
        ([1, 2, 2, 1, 1, 2], True),
    ],
)
def test_an_unnamed_index_with_repeated_rows_is_not_a_feature(read, values, is_feature):
    content = make_csv(**{"": values}, x=[index % 4 for index in range(len(values))])
    assert read(content, header_row=1).used_column_names == [""] * is_feature + ["x"]


def test_durations_are_seconds_in_every_format(read, write_file):
    seconds = [30, 3600.5, 93_600, -60]
    frame = pd.DataFrame({"wait": pd.to_timedelta(seconds, unit="s"), "y": list("abab")})
    rows = [(dt.timedelta(seconds=value), "ab"[i % 2]) for i, value in enumerate(seconds)]
    contents = [
        frame.to_csv(index=False),
        make_csv(wait=["0:00:30", "1:00:00.5", "26:00:00", "-0:01:00"]),
        make_workbook(["wait", "y"], *rows),
    ]
    encoder = fit_encoder(read(frame))
    for content in contents:
        assert encode_table(read(content))[:, 0].tolist() == seconds
        assert encode_new_rows(write_file(content), encoder)[:, 0].tolist() == seconds


def test_a_model_of_times_of_day_accepts_duration_cells(read, write_file):
    table = read(make_csv(wait=["1:00:00", "2:30:00"]))
    rows = [(dt.timedelta(hours=1), "a"), (dt.timedelta(hours=2.5), "b")]
    path = write_file(make_workbook(["wait", "y"], *rows))
    assert_array_equal(encode_new_rows(path, fit_encoder(table)), encode_table(table))


def test_levels_stored_as_bytes_literals_match_binary_cells(read):
    encoder = fit_encoder(read(make_csv(x=["b'red'", "b'blue'"])))
    assert encode_new_rows([{"x": b"red"}, {"x": b"blue"}], encoder).tolist() == [[1], [0]]


def test_short_durations_and_times_in_a_workbook_are_features(read):
    rows = [(dt.timedelta(minutes=n), dt.time(n, 30), "ab"[n % 2]) for n in range(24)]
    table = read(make_workbook(["wait", "start", "y"], *rows))
    assert table.cells.numbers[:, 0].tolist() == [60 * n for n in range(24)]
    assert table.cells.coded["start"].to_numbers().tolist() == [3600 * n + 1800 for n in range(24)]


def test_times_of_over_24_hours_in_a_workbook_are_durations(read):
    workbook, content = openpyxl.Workbook(), io.BytesIO()
    for row in [("wait", "y"), (0.25, "a"), (1, "b"), (2.5, "a")]:
        workbook.active.append(row)
        workbook.active.cell(workbook.active.max_row, 1).number_format = "h:mm:ss"
    workbook.save(content)
    assert (encode_table(read(content.getvalue()))[:, 0] / 3600).tolist() == [6, 24, 60]


def test_a_numeric_cell_beside_text_keeps_its_value_in_a_workbook(read):
    table = read(make_workbook(["x", "y"], [1.125, "a"], ["2,5", "b"]))
    assert encode_table(table)[:, 0].tolist() == [1.125, 2.5]


def test_a_workbook_reports_its_sheet_and_header(write_file):
    path = write_file(make_workbook([1.5, "a"], [2.5, "b"], [3.5, "a"]))
    source = open_source(path, ReadOptions(sheet=1), Limits())
    assert (source.sheet, source.has_header) == ("Orders", False)


@pytest.mark.parametrize("options", [{}, {"target": "label"}, {"header_row": 9}])
def test_a_refused_workbook_names_its_sheet(read, options):
    with pytest.raises(InvalidInput, match="Sheet 'Orders' was read"):
        read(make_workbook(["x", "y"], [1, "a"], [2, "a"]), **options)


@pytest.mark.parametrize(
    ("spellings", "expected"),
    [
        (["0", "0.0", "1.0", "1"], ["0", "1"]),
        (["+1", "1", "-1", "-1.00", "-1.0e+00"], ["-1", "1"]),
        (["0,0", "0", "2,0", "2", "other"], ["0", "2", "other"]),
        (["0.1", "0.10", "0.5", "0.50"], ["0.1", "0.5"]),
        (["True", "True", "TRUE", "False", "False", "false", "1", "0.0"], ["False", "True"]),
        (["yes", "yes", "Y", "no", "no", "n"], ["no", "yes"]),
        (["Yes", "Yes", "yes", "No", "Maybe"], ["Maybe", "No", "Yes"]),
        (["café", "café", DECOMPOSED, "thé"], ["café", "thé"]),
    ],
)
def test_spellings_of_one_value_are_one_class_and_one_level(read, spellings, expected):
    table = read(make_labelled_csv(spellings))
    assert sorted(table.classes) == expected
    assert np.bincount(table.labels).tolist() == list(table.class_counts)
    assert has_warning(table, "other spellings")
    labels, _ = match_labels(pl.Series(spellings * 3), table.classes)
    assert_array_equal(labels, table.labels)

    rows = [{"x": text, "y": index % 2} for index, text in enumerate(spellings)]
    table = read(rows, kinds={"x": "nominal"})
    assert table.cells.coded["x"].values.tolist() == expected
    assert_array_equal(encode_new_rows(rows, fit_encoder(table)), encode_table(table))


@pytest.mark.parametrize(
    "labels",
    [
        ["01", "1", "2"],
        ["3.1", "3.10", "3.9"],
        ["1", "1.000"],
        ["1000", "1E3"],
        ["250", "250.0", "250.00", "V27.0"],
        ["F", "N", "T"],
        ["10000000000000001", "10000000000000002"],
        ["a", DECOMPOSED],
    ],
)
def test_codes_stay_distinct_and_as_written(read, labels):
    assert sorted(read(make_labelled_csv(labels)).classes) == labels
