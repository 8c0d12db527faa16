"""Every Arrow, pandas, Polars and NumPy type, in memory and in a file."""

import datetime as dt
import io
import subprocess
import sys
import uuid
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

from curvecast.core.errors import InvalidInput
from curvecast.core.limits import Limits
from curvecast.tabular.options import ReadOptions
from curvecast.tabular.sources.formats import open_source
from curvecast.tabular.sources.frames import write_parquet
from tests.tabular.helpers import encode_new_rows, encode_table, fit_encoder, get_kinds

# Each column has three distinct values and then a null, and is repeated twice.
LABELS = list("abab") * 2
INTEGERS = [3, 1, 2, None]
WORDS = ["x", "y", "z", None]
BYTES = [b"x", b"y", b"\xff", None]
LISTS = [[1, 2], [1, 3], [2, 1], None]
DATES = [dt.date(2024, 1, 31), dt.date(1900, 2, 1), dt.date(2200, 12, 1), None]
TIMES = [dt.time(9, 30), dt.time(9, 30, 1), dt.time(0), None]
DURATIONS = [dt.timedelta(seconds=5), dt.timedelta(days=3), dt.timedelta(hours=-1), None]
TIMESTAMPS = [date and dt.datetime.combine(date, dt.time(6)) for date in DATES]
DECIMALS = [Decimal("1.25"), Decimal("-0.50"), Decimal("3.00"), None]
LONG_CODES = [Decimal(10**20 + 1), Decimal(10**20 + 2), Decimal(10**20 + 3), None]
UUIDS = [*(uuid.UUID(int=number) for number in (7, 8, 9)), None]
UNITS = ("s", "ms", "us", "ns")
INTEGER_TYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def make_arrays(kind, values, *types):
    return [(pa.array(values, arrow_type), kind) for arrow_type in types]


def make_extension(extension_type, values):
    return pa.ExtensionArray.from_storage(
        extension_type, pa.array(values, extension_type.storage_type)
    )


ARROW_COLUMNS = [
    *make_arrays("number", INTEGERS, *INTEGER_TYPES, "float16", "float32", "float64"),
    *make_arrays("number", [2**64 - 1, 2**63, 5, None], "uint64"),
    *make_arrays("nominal", [2**64 - 1, 2**64 - 2, 5, None], "uint64"),
    *make_arrays("nominal", [-(2**62) - 1, -(2**62) - 2, 0, None], "int64"),
    *make_arrays("number", DECIMALS, pa.decimal32(5, 2), pa.decimal64(12, 2), pa.decimal128(38, 9)),
    *make_arrays("number", DECIMALS, pa.decimal256(9, 2), pa.decimal256(76, 38)),
    *make_arrays("nominal", LONG_CODES, pa.decimal128(38), pa.decimal128(38, 2), pa.decimal256(50)),
    *make_arrays("nominal", WORDS, pa.string(), pa.large_string(), pa.string_view()),
    *make_arrays("nominal", BYTES, pa.binary(), pa.binary(1), pa.large_binary(), pa.binary_view()),
    *make_arrays("date", DATES, pa.date32(), pa.date64()),
    *make_arrays("date", TIMES, *map(pa.time32, UNITS[:2]), *map(pa.time64, UNITS[2:])),
    *make_arrays("date", TIMESTAMPS, *map(pa.timestamp, UNITS)),
    *make_arrays("date", TIMESTAMPS, *(pa.timestamp("s", z) for z in ("+05:30", "Asia/Kolkata"))),
    *make_arrays("number", DURATIONS, *map(pa.duration, UNITS)),
    *make_arrays("nominal", [(1, 0, 0), (0, 1, 0), (0, 0, 1), None], pa.month_day_nano_interval()),
    *make_arrays("nominal", LISTS, pa.list_(pa.int8()), pa.list_(pa.int8(), 2)),
    *make_arrays("nominal", LISTS, pa.large_list(pa.int8()), pa.list_(pa.decimal256(50))),
    *make_arrays("nominal", LISTS, pa.list_view(pa.int8()), pa.large_list_view(pa.int8())),
    *make_arrays("nominal", [n and {"n": n} for n in INTEGERS], pa.struct({"n": pa.int8()})),
    *make_arrays("nominal", [n and [("n", n)] for n in INTEGERS], pa.map_(pa.string(), pa.int8())),
    *make_arrays("nominal", WORDS, pa.run_end_encoded(pa.int32(), pa.string())),
    *make_arrays("number", INTEGERS, pa.run_end_encoded(pa.int16(), pa.int64())),
    (pa.array(["NA", "EU", "null", None]).dictionary_encode(), "nominal"),
    (pa.array(DATES).dictionary_encode(), "date"),
    (make_extension(pa.uuid(), [value and value.bytes for value in UUIDS]), "nominal"),
    (make_extension(pa.json_(), ['{"a": 1}', "[]", "{}", None]), "nominal"),
    (make_extension(pa.fixed_shape_tensor(pa.int8(), [2]), LISTS), "nominal"),
    (make_extension(pa.opaque(pa.binary(), "geometry", "vendor"), BYTES), "nominal"),
    (
        pa.UnionArray.from_sparse(
            pa.array([0, 1, 0, 1], "int8"), [pa.array(INTEGERS), pa.array(WORDS)]
        ),
        "nominal",
    ),
]
NUMBERS = pd.Series([3, 1, 2, np.nan])
PERIOD_DATES = pd.Series(pd.to_datetime(["2021-02-03", "2022-05-06", "2023-11-12", None]))
PANDAS_COLUMNS = [
    *((NUMBERS.astype(name), "number") for name in ("float16", "float32", "Float32", "Float64")),
    *((NUMBERS.astype(name.title().replace("Ui", "UI")), "number") for name in INTEGER_TYPES),
    (NUMBERS.astype("int64[pyarrow]"), "number"),
    (NUMBERS.astype("category"), "nominal"),
    (NUMBERS.astype("Int64").astype("category"), "nominal"),
    (pd.cut(NUMBERS, [0, 1, 2, 3]), "nominal"),
    (pd.qcut(NUMBERS, 3), "nominal"),
    (pd.Series(pd.arrays.IntervalArray.from_tuples([(0, 1), (1, 2), (2, 4), None])), "nominal"),
    (pd.Series(["NA", "EU", "?", None], dtype="category"), "nominal"),
    *((pd.Series(WORDS, dtype=name), "nominal") for name in ("str", "string[python]", object)),
    *((PERIOD_DATES.dt.to_period(period), "date") for period in ("Q", "M", "W", "D", "h")),
    (PERIOD_DATES.dt.to_period("Y"), "number"),
    (PERIOD_DATES.dt.to_period("M").astype("category"), "date"),
    *((PERIOD_DATES.dt.as_unit(unit), "date") for unit in UNITS),
    *((PERIOD_DATES.dt.tz_localize(zone), "date") for zone in ("+05:45", "dateutil/Asia/Tokyo")),
    (pd.Series(DURATIONS), "number"),
    (pd.Series(DECIMALS), "number"),
    (pd.Series(LONG_CODES), "nominal"),
    (pd.Series(DATES), "date"),
    (pd.Series(TIMES), "date"),
    (pd.Series(BYTES), "nominal"),
    (pd.Series(LISTS), "nominal"),
]
IN_MEMORY_COLUMNS = [
    (NUMBERS.astype("Sparse[float]"), "number"),
    (NUMBERS.astype(">f8"), "number"),
    (NUMBERS.astype(np.longdouble), "number"),
    (NUMBERS * 1j, "nominal"),
    (pd.Series(UUIDS), "nominal"),
    (pd.Series(DURATIONS, dtype=object), "number"),
    (pd.Series([*TIMESTAMPS[:3], pd.NaT], dtype=object), "date"),
    (pd.Series([np.int8(1), np.float32(2.5), Fraction(1, 3), pd.NA]), "number"),
    (pd.Series([Decimal(0.1), Decimal(2), Decimal("1e-60"), Decimal("NaN")]), "number"),  # noqa: RUF032
    (pd.Series([10**30 + 1, 10**30 + 2, 0, None]), "nominal"),
    (pd.Series([1, "2", 3, "-"]), "number"),
    (pd.Series([1.5, "two", True, np.nan]), "nominal"),
    (pd.Series(["\ud800", "\ud801", "x", None], dtype=object), "nominal"),
    (pl.Series([2**100 + 1, 2**100 + 2, 0, None], dtype=pl.Int128), "nominal"),
    (pl.Series(INTEGERS, dtype=pl.Float16), "number"),
    (pl.Series(["1", "NA", "2", None], dtype=pl.Enum(["NA", "2", "1"])), "nominal"),
    (pl.Series(["0.5", "1.5", "2.5", None], dtype=pl.Categorical), "nominal"),
    (pl.Series(UUIDS, dtype=pl.Object), "nominal"),
    (pl.Series(LISTS, dtype=pl.Array(pl.Int8, 2)), "nominal"),
    (pl.Series(BYTES), "nominal"),
]


def make_table(column):
    if isinstance(column, pd.Series):
        return pd.DataFrame({"x": pd.concat([column, column], ignore_index=True), "y": LABELS})
    if isinstance(column, pl.Series):
        return pl.DataFrame({"x": pl.concat([column, column]), "y": LABELS})
    return pa.table({"x": pa.chunked_array([column, column]), "y": LABELS})


def format_feather(table):
    stream = io.BytesIO()
    with pa.ipc.new_file(stream, table.schema) as writer:
        writer.write_table(table)
    return stream.getvalue()


def format_parquet(table, **options):
    stream = io.BytesIO()
    pq.write_table(table, stream, **options)
    return stream.getvalue()


def get_case_id(value):
    return value if isinstance(value, str) else str(getattr(value, "dtype", None) or value.type)


@pytest.mark.parametrize(
    ("column", "kind"), ARROW_COLUMNS + PANDAS_COLUMNS + IN_MEMORY_COLUMNS, ids=get_case_id
)
def test_a_type_keeps_its_values_distinct_in_memory_and_in_an_upload(read, tmp_path, column, kind):
    frame = make_table(column)
    table = read(frame)
    features = encode_table(table)
    assert get_kinds(table) == {"x": kind}
    assert table.columns[0].missing == 2
    assert np.isnan(features[3]).all()
    assert len(np.unique(features[:3], axis=0)) == 3
    assert_array_equal(encode_new_rows(frame, fit_encoder(table)), features)
    write_parquet(frame, tmp_path / "upload")
    assert read(tmp_path / "upload").fingerprint() == table.fingerprint()


@pytest.mark.parametrize("format_file", [format_feather, format_parquet])
@pytest.mark.parametrize(("column", "kind"), ARROW_COLUMNS + PANDAS_COLUMNS, ids=get_case_id)
def test_a_type_reads_from_a_file_as_in_memory(read, format_file, column, kind):
    frame = make_table(column)
    try:
        content = format_file(pa.table(frame))
    except pa.ArrowNotImplementedError, pa.ArrowInvalid:
        pytest.skip("The format cannot store this type.")
    assert read(content).fingerprint() == read(frame).fingerprint()


@pytest.mark.parametrize(
    "column",
    [
        pa.array([True, False, True, None]),
        make_extension(pa.bool8(), [2, 0, 1, None]),
        pd.Series([True, False, True, None], dtype="boolean"),
        pd.Series([True, False, np.True_, np.nan]),
        pd.Series([True, False, True, None], dtype="category"),
    ],
    ids=get_case_id,
)
def test_boolean_types_are_boolean(read, column):
    frame = make_table(column)
    for table in map(read, (frame, format_parquet(pa.table(frame)))):
        assert get_kinds(table) == {"x": "boolean"}
        assert table.cells.coded["x"].codes[:4].tolist() == [2, 1, 2, 0]


def test_null_columns_are_constant(read):
    frame = pa.table(
        {"x": [1, 5], "null": pa.nulls(2), "void": pa.nulls(2, pa.uuid()), "y": [0, 1]}
    )
    for source in (frame, format_parquet(frame), format_feather(frame)):
        assert list(get_kinds(read(source)).values()) == ["number", "constant", "constant"]


def test_typed_values_are_exact(read):
    moments = [dt.datetime(9999, 12, 1, tzinfo=dt.UTC), dt.datetime(2024, 1, 1, tzinfo=dt.UTC)]
    frame = pa.table(
        {
            "moment": pa.array(moments, pa.timestamp("us", "+05:30")),
            "amount": pa.array(DECIMALS[:2], pa.decimal256(76, 38)),
            "wait": DURATIONS[:2],
            "y": BYTES[:2],
        }
    )
    table = read(format_parquet(frame, use_deprecated_int96_timestamps=True))
    assert table.cells.coded["moment"].to_numbers().tolist() == [m.timestamp() for m in moments]
    assert table.cells.numbers.tolist() == [[1.25, 5], [-0.5, 259_200]]
    assert sorted(table.classes) == ["x", "y"]


def test_pandas_extension_types_are_read_in_a_process_without_pandas_loaded(read, write_file):
    frame = make_table(PERIOD_DATES.dt.to_period("M")).assign(bin=pd.cut(range(8), 3))
    script = (
        "import sys; from curvecast.tabular.read import read_table; "
        "print(read_table(sys.argv[1]).fingerprint())"
    )
    frame = frame[["x", "bin", "y"]]
    for table, format_file in ((frame, format_feather), (frame[["x", "y"]], format_parquet)):
        command = [sys.executable, "-c", script, write_file(format_file(pa.table(table)))]
        assert subprocess.check_output(command, text=True).strip() == read(table).fingerprint()


@pytest.mark.parametrize("kinds", [{}, {"x": "date"}])
def test_infinite_dates_are_missing(read, kinds):
    dates = pa.array([2**31 - 1, 1, 2, 1 - 2**31], pa.int32()).cast(pa.date32())
    moments = pa.array([2**63 - 1, 86_400 * 10**6, 172_800 * 10**6, 1 - 2**63], pa.timestamp("us"))
    for column in (dates, moments):
        seconds = read(make_table(column), kinds=kinds).cells.coded["x"].to_numbers()
        assert_array_equal(seconds[:4], [np.nan, 86_400, 172_800, np.nan])


@pytest.mark.parametrize("dtype", ["S", "U", "T"])
def test_integers_in_an_array_of_strings_are_numbers(read, dtype):
    table = read(np.array([["25", "a"], ["7", "b"]], dtype))
    assert encode_table(table).tolist() == [[25], [7]]


def test_invalid_utf8_in_a_string_column_is_reported(read):
    strings = pa.array(BYTES).view(pa.string())
    with pytest.raises(InvalidInput, match="Column 'x' has a value that cannot be read"):
        read(format_feather(make_table(strings)))


def test_declared_types_and_categories_are_reported(write_file):
    grades = pd.Categorical([1, 3], categories=[3, 2, 1], ordered=True)
    frame = pd.DataFrame({"count": np.int16([1, 2]), "flag": [True, False], "grade": grades})
    write_parquet(frame, upload := write_file())
    for table in (frame, pa.table(frame), write_file(format_feather(pa.table(frame))), upload):
        source = open_source(table, ReadOptions(), Limits())
        assert source.dtypes == (pl.Int16, pl.Boolean, pl.Int64)
        assert source.categories == {2: (("3", "2", "1"), True)}
        assert source.has_header


@pytest.mark.parametrize("options", [{}, {"decimal": ","}])
def test_a_typed_number_is_not_parsed_with_the_decimal_mark_of_strings(read, options):
    cells = [1.125, "2,5", "1.000", -0.001, 7]
    rows = [{"x": cell, "y": index % 2} for index, cell in enumerate(cells)]
    assert_array_equal(
        encode_table(read(rows, **options))[:, 0], np.float32([1.125, 2.5, 1000, -0.001, 7])
    )


def test_numbers_among_words_are_levels_as_written(read):
    table = read(make_table(pd.Series([1.5, "two", 3, "four"])))
    assert table.cells.coded["x"].values.tolist() == ["1.5", "3", "four", "two"]


def test_record_keys_match_despite_case_unless_a_record_has_both(read):
    table = read([{"age": 1, "n": 5, "N": 7, "y": "a"}, {"Age": 2, "n": 6, "N": 8, "Y": "b"}])
    assert table.used_column_names == ["age", "n", "N"]
    assert encode_table(table).tolist() == [[1, 5, 7], [2, 6, 8]]


@pytest.mark.parametrize(
    "convert", [np.asarray, np.ma.masked_array, scipy.sparse.csr_matrix, scipy.sparse.coo_array]
)
def test_a_matrix_has_no_header(read, convert):
    matrix = convert(np.array([[0, 4, 1], [2, 0, 0]]))
    assert not open_source(matrix, ReadOptions(), Limits()).has_header
    assert encode_table(read(matrix)).tolist() == [[0, 4], [2, 0]]


def test_masked_cells_are_missing(read):
    table = read(np.ma.masked_equal([[-9, 1], [2, 0], [5, 1]], -9))
    assert_array_equal(encode_table(table)[:, 0], [np.nan, 2, 5])


def test_pandas_column_labels_name_columns(read):
    rows = [[0, 4, 1], [1, 9, 2], [0, 5, 2]]
    columns = pd.MultiIndex.from_tuples([("y", ""), ("x", "min"), ("x", "max")])
    frame = pd.DataFrame(rows, columns=columns)
    for source in (frame, frame.to_parquet()):
        table = read(source, target=("y", ""), ignore=[("x", "max")])
        assert encode_table(table).tolist() == [[4], [9], [5]]
    assert encode_table(read(pd.DataFrame(rows), target=0, ignore=[1])).tolist() == [[1], [2], [2]]
