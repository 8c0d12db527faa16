"""Rows to predict are read as the training table was, whatever else is in their batch."""

import datetime as dt
import io

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from curvecast.core.errors import InvalidInput
from curvecast.tabular.encoder import Encoder
from curvecast.tabular.new_rows import read_new_rows
from tests.tabular.helpers import encode_new_rows, encode_table, fit_encoder, make_csv

NAN = np.nan
GERMAN = make_csv(";", amount=["0,5", "3.234,5"], count=[1, 2])
DAY_FIRST = make_csv(when=["25/1/2024", "3/2/2024"])


@pytest.fixture
def train(read, write_file):
    """A function that fits and reloads an encoder, and returns a function that applies it."""

    def train(content, **options):
        encoder = Encoder.from_json(fit_encoder(read(content, **options)).to_json())

        def encode(rows, **options):
            source = write_file(rows) if isinstance(rows, str | bytes) else rows
            return encode_new_rows(source, encoder, **options).tolist()

        encode.encoder = encoder
        return encode

    return train


def make_workbook(**sheets):
    workbook, content = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(content)
    return content.getvalue()


def test_trained_decimal_mark_applies_to_a_lone_value(train):
    encode = train(GERMAN, ignore=["count"])
    for rows in ([{"amount": "2.500"}], "amount\n2.500\n", "amount\tid\n2.500\ta\n"):
        assert encode(rows) == [[2500]]
    assert encode("amount\n2,5\n3,5\n") == [[2.5], [3.5]]


def test_typed_numbers_never_pass_through_text(train, write_file):
    encode = train(GERMAN, ignore=["count"])
    rows = [{"amount": 1.125}, {"amount": "2,5"}, {"amount": "2.500"}]
    workbook = make_workbook(new=[["amount"], *([row["amount"]] for row in rows)])
    for table in (rows, pd.DataFrame(rows), workbook):
        assert encode(table) == encode(table, decimal=",") == [[1.125], [2.5], [2500]]
    for table in (rows[:1], write_file(workbook)):
        [batch] = read_new_rows(table, encode.encoder, keep=["amount"])
        assert batch.features[0, 0] == 1.125
        assert batch.kept[0].cells[0] == "1.125"


def test_a_record_does_not_change_the_notation_of_another(train):
    encode = train(make_csv(x=[0.5, 1.5]))
    assert encode([{"x": "1.125"}, {"x": "2,5"}]) == [[1.125], [2.5]]
    with pytest.raises(InvalidInput, match=r"'1,125'.*'2,5'.*`decimal`"):
        encode([{"x": "1,125"}, {"x": "2,5"}, {"x": "3,5"}, {"x": "4,5"}])


def test_a_number_that_is_plausible_only_with_the_other_mark_is_rejected(train):
    assert train(make_csv(x=[0.5, 9000.5]))([{"x": "5,341"}]) == [[5341]]
    with pytest.raises(InvalidInput, match=r"'5,341', far outside.*`decimal`"):
        train(make_csv(x=[0.5, 9.5]))([{"x": "5,341"}])


def test_an_unused_column_does_not_change_the_decimal_mark(train):
    assert train(make_csv(x=[1, 2]))('x,tags\n1.125,"2,5"\n') == [[1.125]]


def test_a_file_proves_another_notation_even_in_its_last_batch(train, small_blocks):
    encode = train(DAY_FIRST)
    rows = "when\n" + "03/04/2024\n" * 1000 + "12/25/2024\n12/26/2024\n12/27/2024\n"
    assert encode(rows)[0] == encode("when\n2024-03-04\n")[0]
    assert encode("when\n03/04/2024\n") == encode("when\n2024-04-03\n")
    numbers = "x\tid\n" + "1,125\ta\n" * 1000 + "0,5\ta\n1,5\ta\n2,5\ta\n"
    assert train(make_csv(x=[0.5, 1.5]))(numbers)[0] == [1.125]


@pytest.mark.parametrize(
    "rows", ["when\n03/04/2024\n12/25/2024\n", "when\n25/12/2024\n" + "12/25/2024\n" * 3]
)
def test_one_date_in_another_order_is_rejected(train, rows):
    with pytest.raises(InvalidInput, match=r"'12/25/2024'.*`date_order`"):
        train(DAY_FIRST)(rows)


def test_date_order_option_of_training_is_stored(train):
    encode = train(make_csv(when=["2024-01-25", "2024-02-03"]), date_order="mdy")
    assert encode("when\n03/04/2024\n") == encode("when\n2024-03-04\n")


def test_two_digit_year_is_in_the_century_of_training(train):
    encode = train(make_csv(born=["25/01/1940", "03/02/1990"]))
    assert encode("born\n14/03/55\n14/03/85\n") == encode("born\n14/03/1955\n14/03/1985\n")
    assert encode("born\n14/03/2055\n") != encode("born\n14/03/1955\n")


@pytest.mark.parametrize("kinds", [{}, {"day": "number"}])
def test_dates_in_a_number_column_are_rejected(train, kinds):
    encode = train(make_csv(day=[20240304, 20240905]), kinds=kinds)
    with pytest.raises(InvalidInput, match=r"'day' holds numbers.*2024-03-04"):
        encode(pl.DataFrame({"day": [dt.date(2024, 3, 4)]}))


def test_numbers_in_a_date_column_are_compact_dates_or_rejected(train):
    encode = train(DAY_FIRST)
    assert encode([{"when": 20240304}]) == encode([{"when": dt.date(2024, 3, 4)}])
    with pytest.raises(InvalidInput, match=r"'when' holds dates.*'45000'"):
        encode([{"when": 45000}])


def test_durations_are_rejected_unless_training_had_durations(train):
    rows = [{"wait": dt.timedelta(minutes=20)}]
    with pytest.raises(InvalidInput, match="here it has durations"):
        train(make_csv(wait=[10, 30]))(rows)
    assert train(make_csv(wait=["0:10:00", "26:00:00"]))(rows) == [[1200]]


def test_timestamps_at_midnight_match_levels_that_are_dates(train):
    encode = train(make_csv(day=["2024-01-01", "2024-01-02"]), kinds={"day": "nominal"})
    assert encode(pd.DataFrame({"day": pd.to_datetime(["2024-01-02"])})) == [[1]]


def test_codes_match_numbers_with_a_decimal_comma(train):
    encode = train(make_csv(code=["01", "02"], x=[1, 2]))
    assert encode("code;x\n2,0;1\n1,0;1\n") == [[1, 1], [0, 1]]


def test_unconvertible_value_is_an_error_unless_training_coerced_such_cells(train):
    content = make_csv(x=[1, 2], on=["yes", "no"])
    for rows, value in (("x,on\nold,yes\n", "'old'"), ("x,on\n1,maybe\n", "'maybe'")):
        with pytest.raises(InvalidInput, match=value) as error:
            train(content)(rows)
        assert "`kinds`" not in str(error.value)
    coerced = train(content, kinds={"x": "number", "on": "boolean"})
    assert_array_equal(coerced("x,on\nold,maybe\n"), [[NAN, NAN]])


def test_missing_values_of_training_apply_in_every_format(train):
    encode = train(make_csv(x=[1, 2, -999, "void"]), missing_values=["-999", "void"])
    for rows in ("x\n-999\nvoid\n", [{"x": -999}, {"x": "void"}], [{"x": -999.0}, {"x": None}]):
        assert_array_equal(encode(rows), [[NAN], [NAN]])
    assert_array_equal(encode("x\n-999\nn/k\n", missing_values=["n/k"]), [[NAN], [NAN]])


def test_level_that_spells_missing_is_still_a_level(train):
    region = pl.Series(["NA", "NA", "EU", None], dtype=pl.Categorical)
    encode = train(pl.DataFrame({"region": region, "y": ["a", "b"] * 2}))
    assert_array_equal(encode("region,id\nNA,1\nEU,2\n,3\n"), [[0], [1], [NAN]])


def test_record_keys_are_matched_in_each_row(train):
    encode = train(make_csv(weight=[1, 2, 3], size=[1, None, 2]))
    rows = [{"weight": 1, "size": 2}, {"Weight": 3, "SIZE": 4}, {"weight": 5}]
    assert_array_equal(encode(rows), [[1, 2], [3, 4], [5, NAN]])
    for row, name in (({"weight": 1, "sise": 2}, "size"), ({"size": 2}, "weight")):
        with pytest.raises(InvalidInput, match=f"missing in row 2: '{name}'"):
            encode([rows[0], row])


def test_headerless_columns_match_by_position(train):
    content = "".join(f"{'ab'[row % 2]},{row % 5},{row % 7}.5,0\n" for row in range(30))
    encode = train(content, target="column_1")
    numbered = pd.DataFrame([[3, 4.5, 0]])
    named = "column_3,column_2\n4.5,3\n"
    for rows in ("a,3,4.5,0\n", "3,4.5,0\n", np.array([[3, 4.5, 0]]), numbered, named):
        assert encode(rows) == [[3, 4.5]]
    with pytest.raises(InvalidInput, match="no header and 2 columns, but the training table had 4"):
        encode("3,4.5\n")


def test_libsvm_indices_count_the_features_and_not_the_target(train):
    content = "".join(f"{'ab'[row % 2]},{row % 5},{row % 7}.5\n" for row in range(30))
    assert train(content, target="column_1")("0 1:3 2:4.5\n") == [[3, 4.5]]


def test_headerless_rows_with_an_id_in_place_of_the_target_are_rejected(train):
    encode = train("".join(f"{row % 5},{row % 7}.5,{row % 2}\n" for row in range(30)))
    assert encode("3,4.5,9\n2,1.5,9\n") == [[3, 4.5], [2, 1.5]]
    with pytest.raises(InvalidInput, match=r"column 3, which was the target.*'1.5', '4.5'"):
        encode("1,3,4.5\n2,2,1.5\n")


def test_header_above_levels_is_rejected_after_training_without_one(train):
    lines = "".join(f"{'xy'[row % 2]},{'uvw'[row % 3]},{'ab'[row % 2]}\n" for row in range(60))
    with pytest.raises(InvalidInput, match=r"'colour', 'side'.*If it is a header"):
        train(lines)("colour,side\nx,u\n")


def test_one_headerless_row_of_levels_is_data(read, train):
    lines = [f"{'xy'[row % 2]},{'uvw'[row % 3]},{'ab'[row % 2]}\n" for row in range(60)]
    assert train("".join(lines))(lines[1]) == encode_table(read("".join(lines)))[1:2].tolist()


def test_headerless_rows_for_a_named_table_need_header_row(train):
    encode = train(make_csv(y="ab", x=[1, 2], z=[5, 3]), target="y")
    with pytest.raises(InvalidInput, match="set `header_row` to 0"):
        encode("7,8\n9,10\n")
    assert encode("7,8\n", header_row=0) == encode(np.array([[7, 8]])) == [[7, 8]]


def test_trained_encoding_applies_unless_the_file_is_unicode(train):
    encode = train(make_csv(city=["Омск", "Тула"]).encode("cp1251"), encoding="cp1251")
    for encoding in ("cp1251", "utf-8", "utf-16"):
        assert encode("city\nТула\n".encode(encoding)) == [[1]]  # noqa: RUF001


def test_trained_sheet_is_read_if_it_has_the_columns(train):
    rows, larger = [["x", "y"], [1, "a"], [2, "b"]], [["x", "y"], *[[9, "a"]] * 5]
    encode = train(make_workbook(old=larger, data=rows), sheet="data")
    assert encode(make_workbook(old=larger, data=rows)) == [[1], [2]]
    assert encode(make_workbook(old=larger, data=[["notes"], ["none"]])) == [[9]] * 5
    assert encode(make_workbook(old=larger, data=rows), sheet="old") == [[9]] * 5


def collect_warnings(rows, encoder):
    warnings = []
    list(read_new_rows(rows, encoder, on_warning=warnings.append))
    return warnings


@pytest.fixture(scope="module")
def survey():
    rng, n = np.random.default_rng(0), 500
    columns = {
        "tier": rng.choice(["Gold", "Silver"], n),
        "town": [f"town{code}" for code in rng.zipf(1.3, n)],
        "mass": rng.uniform(40, 120, n),
        "income": rng.lognormal(10, 1, n),
        "rare": np.where(rng.random(n) < 0.7, NAN, rng.random(n)),
        "day": np.datetime64("2024-01-01") + rng.integers(60, size=n),
        "y": rng.choice(["a", "b"], n),
    }
    return pl.DataFrame(columns, nan_to_null=True)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (pl.col("tier").str.head(1), "'tier' has levels that training never saw in 100 of 100"),
        (pl.lit(None).alias("mass"), "'mass' is missing in 100 of 100 rows, against 0%"),
        (pl.col("mass") * 1000, "'mass' is far outside its training range, 40."),
        (pl.col("mass") / 1000, "'mass' is far outside its training range, 40."),
        (pl.col("day").dt.offset_by("-54y"), "'day' is far outside its training range, 2024-01-01"),
    ],
)
def test_a_column_unlike_training_gets_one_warning(read, survey, change, expected):
    encoder = fit_encoder(read(survey[:400]))
    [warning] = collect_warnings(survey[400:].with_columns(change), encoder)
    assert expected in warning


def test_ordinary_rows_get_no_warning(read, survey):
    encoder, rows = fit_encoder(read(survey[:400])), survey[400:]
    tables = [
        *rows.iter_slices(1),
        rows.with_columns(pl.col("day").dt.offset_by("1y"), rare=None),
        rows[:1].with_columns(mass=None),
    ]
    assert [warning for table in tables for warning in collect_warnings(table, encoder)] == []


def test_warnings_are_judged_over_all_batches(read, write_file, small_blocks):
    encoder = fit_encoder(read(make_csv(tier=["Gold", "Silver"] * 100)))
    assert collect_warnings(write_file("tier\n" + "Tin\n" * 3000 + "Gold\n" * 4000), encoder) == []
    [warning] = collect_warnings(write_file("tier\n" + "Tin\n" * 4000 + "Gold\n" * 3000), encoder)
    assert "4,000 of 7,000 values, such as 'Tin'" in warning
