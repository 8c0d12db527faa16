"""File layouts, corrupt files and limits: each file is read correctly or rejected with a cause."""

import gzip
import io
import subprocess
import sys

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from curvecast.core.errors import InvalidInput, TooLarge
from curvecast.core.limits import Limits
from curvecast.tabular.options import ReadOptions
from tests.tabular.helpers import encode_table, fit_encoder, get_kinds, has_warning, make_csv

ROWS = "1.5,red,a\n2.5,blue,b\n3.5,red,a\n0.5,blue,a\n"
CLEAN = "x,colour,y\n" + ROWS
LONG = "x,colour,y\n" + "".join(f"{n}.5,{'rg'[n % 3 % 2]},{'ab'[n % 2]}\n" for n in range(3000))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        CLEAN + "\n\n  \n",
        CLEAN.replace(",", ", "),
        CLEAN.replace("red", ' "red"'),
        CLEAN.replace(",", "   "),
        "# A comment, with a comma\n" + CLEAN,
        "Exported:,2024-01-01,\nBy:,Ann,\n,,\n" + CLEAN,
        "Measures,,Outcome\n" + CLEAN,
        "x,colour,y\n" + ROWS.replace("\n", ",\n"),
        "x,colour,y\n" + "".join(f'"{n}",{row}\n' for n, row in enumerate(ROWS.split(), 1)),
    ],
)
def test_layouts_give_the_clean_table(read, content):
    assert read(content).fingerprint() == read(CLEAN).fingerprint()


def test_duplicate_names_are_numbered(read):
    table = read("a,,a,a_3,,y\n1,2,3,4,5,p\n2,1,5,3,4,q\n")
    assert list(get_kinds(table)) == ["a", "", "a_3_", "a_3", "column_5"]


def test_a_header_with_mostly_empty_names_is_not_a_title(read):
    table = read(",,y\n" + "1.5,r,a\n2.5,g,b\n3,r,b\n" * 5)
    assert table.target == "y"
    assert table.n_rows == 15


def test_a_header_of_numbers_is_still_a_header(read):
    assert list(get_kinds(read("2019,2020,y\n" + "5,7,a\n6,1,b\n" * 3))) == ["2019", "2020"]
    assert list(get_kinds(read("0,1,2\n" + "5,7,0\n6,1,1\n" * 3))) == ["0", "1"]


def test_a_file_with_no_header_loses_no_row(read):
    for content in (ROWS, "red,a\nblue,b\nred,b\nblue,a\n"):
        table = read(content)
        assert table.n_rows == 4
        assert has_warning(table, "header_row")


def test_header_row_overrides_detection(read):
    assert read("p,q,r\n\n" + CLEAN, header_row=3).fingerprint() == read(CLEAN).fingerprint()
    assert read("7,red,a\n" + ROWS, header_row=1).target == "a"
    assert read("u,v,w\nred,s,a\nred,t,b\n", header_row=0).n_rows == 3


@pytest.mark.parametrize("row", ["1.5,r,a,extra", "1.5,a", '"1.5","r, g"'])
def test_an_uneven_row_is_rejected_with_its_line_number(read, small_blocks, row):
    lines = LONG.splitlines()
    lines[100:100] = ['1.5,"two\nlines",a', ""]
    lines.insert(2500, row)
    with pytest.raises(InvalidInput, match=r"Line 2,502 has .*`uneven_rows`"):
        read("\n".join(lines))
    table = read("\n".join(lines), uneven_rows="skip")
    assert table.n_rows == 3001
    assert has_warning(table, "line 2,502")


def test_short_rows_can_be_padded(read):
    table = read("y,x,z\na,1,5\nb,2\na,3,6\n", target="y", uneven_rows="pad")
    assert [column.missing for column in table.columns] == [0, 1]


def test_quotes_do_not_merge_rows(read, small_blocks):
    heights = [f"5'{n % 9}\"" for n in range(2000)]
    table = read("height,y\n" + "".join(f"{h},{'ab'[n % 2]}\n" for n, h in enumerate(heights)))
    assert table.n_rows == 2000
    assert table.cells.coded["height"].values[0] == "5'0\""
    notes = [f'line\n"{n % 7}"\n' * (n % 900) + "end" for n in range(0, 9000, 101)]
    column = read(make_csv(note=notes)).cells.coded["note"]
    assert column.values[column.codes - 1].tolist() == notes
    with pytest.raises(InvalidInput, match="Line 3 opens a quote"):
        read('x,y\n1,a\n2,"b\n3,a\n4,b\n')


def test_a_block_that_begins_like_a_zlib_stream_is_still_text(read):
    assert read("term,y\nx^2,a\nx^3,b\n").n_rows == 2


def test_a_late_cp1252_character_is_decoded(read, small_blocks):
    table = read((LONG * 3).replace("x,colour,y\n", "").encode() + "1,é,a\n".encode("cp1252"))
    assert table.cells.coded["column_2"].values.tolist() == ["g", "r", "é"]


def test_encoding_and_separator_can_be_given(read):
    table = read("город:y\n1:a\n2:b\n".encode("cp1251"), encoding="cp1251", separator=":")
    assert list(get_kinds(table)) == ["город"]


def test_sheet_is_selected_by_size_name_or_number(read):
    workbook, content = openpyxl.Workbook(), io.BytesIO()
    workbook.active.append(["Read me first"])
    for name, n_rows in (("Old", 4), ("New data", 6)):
        sheet = workbook.create_sheet(name)
        for row in [("x", "y"), *((n, n % 2) for n in range(n_rows))]:
            sheet.append([None, *row])
    workbook.save(content)
    table = read(content.getvalue())
    assert table.n_rows == 6
    assert table.classes == ("0", "1")
    assert has_warning(table, "`sheet`")
    assert list(get_kinds(table)) == ["x"]
    assert [read(content.getvalue(), sheet=sheet).n_rows for sheet in ("old", "2")] == [4, 4]
    with pytest.raises(InvalidInput, match="Did you mean 'New data'"):
        read(content.getvalue(), sheet="New dta")


def test_a_sheet_counts_leading_empty_rows_and_preserves_numeric_cells(read):
    workbook, content = openpyxl.Workbook(), io.BytesIO()
    for row in [[], [], ["x", "typed", "y"], [1.234, "0,5", "a"], [17, "1.000", "b"]]:
        workbook.active.append(row)
    workbook.save(content)
    table = read(content.getvalue(), header_row=3)
    assert (encode_table(table) == np.float32([[1.234, 0.5], [17, 1000]])).all()


def test_pandas_dtypes_and_index_are_converted(read):
    frame = pd.DataFrame(
        {
            "grade": pd.Categorical([1, 2, None, 1]),
            "count": pd.array([1, None, 3, 9], "Int64"),
            "when": pd.to_datetime(["2024-01-01", None, "2024-03-01", "2024-05-01"], utc=True),
            "wait": pd.to_timedelta([1, 2, None, 4], unit="m"),
            "mixed": [1, "two", None, 2.5],
            7: [True, False, True, False],
        }
    )
    table = read(frame)
    assert list(get_kinds(table).values()) == ["nominal", "number", "date", "number", "nominal"]
    assert [column.missing for column in table.columns] == [1] * 5
    assert table.target == "7"
    stored = frame[["count", "wait"]].assign(y=list("abab")).iloc[[3, 0, 1]].to_parquet()
    assert read(stored).target == "y"
    named = pd.DataFrame({"x": [1, 2], "y": ["a", "b"]}, pd.Index([9, 4], name="key"))
    assert read(named.to_parquet()).target == "y"
    assert encode_table(read(named.astype({"x": "Sparse[float]"}))).tolist() == [[1], [2]]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", {}, "empty"),
        ("x,y\n", {}, "no rows"),
        ("x\n1\n2\n", {}, "at least one other column"),
        (b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 9, {}, "not a table"),
        ('[{"x": 1, "y": "a"}]', {}, "JSON"),
        (gzip.compress(LONG.encode())[:-200], {}, "gzip file is damaged"),
        (pd.DataFrame({"x": [1], "y": [2]}).to_parquet()[:-20], {}, "Parquet file is damaged"),
        (b"PK\x03\x04 and no more", {}, "not a workbook"),
        ("@relation r\n@attribute x real\n@attribute y {a}\n@data\n1,b\n", {}, "line 5"),
        ("1 2:1 1:1\n0 1:2\n", {}, "LIBSVM"),
        (np.zeros(3), {}, "two dimensions"),
        (CLEAN, {"encoding": "klingon"}, "`encoding`"),
        ("é,y\n1,a\n".encode("cp1252"), {"encoding": "utf-8"}, "`encoding`"),
        (CLEAN, {"separator": "::"}, "`separator`"),
        (CLEAN, {"header_row": 99}, "`header_row`"),
        ("x,y\n" + ROWS, {}, "Line 2 has 3 fields"),
        (CLEAN, {"kinds": {"colour": "number"}}, "No cell of column 'colour'"),
        (CLEAN, {"total_rows": 2}, "`total_rows`"),
        (CLEAN, {"ignore": ("color",)}, "Did you mean 'colour'"),
        (CLEAN, {"target": "y", "weight": "y"}, "is the target"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_bad_input_names_its_cause(read, content, options, message):
    with pytest.raises(InvalidInput, match=message):
        read(content, **options)


@pytest.mark.parametrize(
    ("content", "limit", "value"),
    [
        (CLEAN, "max_bytes", 10),
        (gzip.compress(LONG.encode()), "max_decompressed_bytes", 20_000),
        (CLEAN, "max_columns", 2),
        ("1 1:1 999999999:1\n0 1:2\n", "max_columns", 1000),
        (make_csv(x=range(6), y="abcabc"), "max_classes", 2),
        (CLEAN + f"1,{'long' * 30},a\n", "max_cell_length", 100),
    ],
    ids=lambda value: value if str(value).startswith("max") else "",
)
def test_exceeded_limit_is_named_in_the_error(read, content, limit, value):
    with pytest.raises(TooLarge, match=limit):
        read(content, limits=Limits(**{limit: value}))


TOKENS = [*',,,;"\n\n\r\t -:%', "1", "2.5", "07", "a", "b", "é", "NA", "1/2/2024", "inf", "\0"]


@settings(max_examples=300)
@given(st.sampled_from(["", "x,y\n", CLEAN]), st.lists(st.sampled_from(TOKENS), max_size=25))
def test_arbitrary_text_is_read_or_rejected(read, start, tokens):
    try:
        table = read(start + "".join(tokens))
    except InvalidInput:
        return
    assert not np.isinf(encode_table(table)).any()
    assert table.n_rows == table.file_rows >= len(table.classes) > 1


def test_options_round_trip_through_json():
    options = ReadOptions(target="y", kinds={"zip": "nominal"}, ignore=("a",), decimal=",")
    assert ReadOptions.model_validate_json(options.model_dump_json()) == options


def test_csv_and_parquet_import_no_slow_library(write_file):
    paths = [str(write_file(CLEAN)), str(write_file(pd.read_csv(io.StringIO(CLEAN)).to_parquet()))]
    script = (
        f"import sys, curvecast.tabular.read as r; list(map(r.read_table, {paths}));"
        "print(sorted({'pandas', 'scipy', 'sklearn'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_reading_csv_rows_to_predict_imports_no_slow_library(read, write_file):
    encoder_json = fit_encoder(read(CLEAN)).to_json()
    script = f"""
import sys
from curvecast.tabular.encoder import Encoder
from curvecast.tabular.new_rows import read_new_rows
list(read_new_rows({str(write_file(CLEAN))!r}, Encoder.from_json({encoder_json!r})))
print(sorted({{"chardet", "pandas", "pyarrow", "scipy", "sklearn"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
