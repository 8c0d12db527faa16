"""A random table, written in any format or dialect, reads back as the same table."""

import csv
import datetime as dt
import gzip
import io
from dataclasses import dataclass

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import sparse as scipy_sparse

from tests.tabular.helpers import encode_new_rows, encode_table, fit_encoder

NAMES = [
    "age",
    "a:b",
    "x[0]",
    "größe",
    "^a.*$",
    "net, total",
    "50%",
    'a "big" one',
    "<b>",
    "semi;colon",
]
LABELS = [("no", "yes"), ("01", "02", "10"), ("false", "true"), ("EU", "NA"), ("-1", "1")]
WORDS = ["good", "late", "café", "broken", "it's", "a,b", 'the "best"', "one;two", "two\nlines"]


def shuffle_cycle(rng, values, n):
    return [values[i] for i in rng.permutation(n) % len(values)]


GENERATORS = {
    "decimal": lambda rng, n: [0.25, *np.round(rng.normal(0, 4000, n - 1), 2).tolist()],
    "integer": lambda rng, n: shuffle_cycle(rng, [-3, 0, 7, 25, 1000, 1234567], n),
    "nominal": lambda rng, n: shuffle_cycle(rng, ["Köln", "New York", "x^2", "a|b", "none"], n),
    "code": lambda rng, n: shuffle_cycle(rng, ["02134", "10001", "00501"], n),
    "boolean": lambda rng, n: shuffle_cycle(rng, [True, False], n),
    "date": lambda rng, n: [
        dt.date(2023, 1, 25) + dt.timedelta(int(days))
        for days in [0, *rng.integers(900, size=n - 1)]
    ],
    "text": lambda rng, n: [" ".join(rng.choice(WORDS, 6)) + f" w{row}" for row in range(n)],
}
KINDS = {"decimal": "number", "integer": "number", "code": "nominal"}


@dataclass
class ExpectedTable:
    columns: dict
    kinds: list

    @property
    def rows(self):
        return list(zip(*self.columns.values(), strict=True))

    @property
    def frame(self):
        return pl.DataFrame(self.columns)


@st.composite
def draw_table(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    n_rows = draw(st.integers(20, 45))
    generators = [
        "decimal",
        *draw(st.lists(st.sampled_from(list(GENERATORS)), min_size=1, max_size=6)),
    ]
    columns = {}
    for name, generator in zip(draw(st.permutations(NAMES)), generators, strict=False):
        columns[name] = GENERATORS[generator](rng, n_rows)
        for row in rng.integers(1, n_rows, draw(st.integers(0, 2))):
            columns[name][row] = None
    columns["label"] = shuffle_cycle(rng, draw(st.sampled_from(LABELS)), n_rows)
    return ExpectedTable(columns, [KINDS.get(generator, generator) for generator in generators])


@dataclass
class Dialect:
    separator: str
    marks: tuple
    encoding: str
    newline: str
    missing: str
    date: str
    quoting: int
    above: str
    row_numbers: str | None
    padding: str
    blank_row: str | None
    trailing_separator: bool
    compressed: bool


dialects = st.builds(
    Dialect,
    separator=st.sampled_from(",;\t|"),
    marks=st.sampled_from([(".", ""), (",", ""), (".", ","), (",", "."), (",", " "), (".", "'")]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    missing=st.sampled_from(["", "NA", "?", "null", "N/A", "#N/A", "NaN"]),
    date=st.sampled_from(["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%d %b %Y", "%B %d, %Y"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    above=st.sampled_from(["", "sep", "title", "padded title", "blank"]),
    row_numbers=st.sampled_from([None, "", "Unnamed: 0"]),
    padding=st.sampled_from(["", " "]),
    blank_row=st.sampled_from([None, "empty", "padded"]),
    trailing_separator=st.booleans(),
    compressed=st.booleans(),
)


def format_value(value, dialect):
    if value is None:
        return dialect.missing
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return f"{value:,}".translate(dict(zip(b".,", dialect.marks, strict=True)))
    return value.strftime(dialect.date) if isinstance(value, dt.date) else value


def write_text(original, dialect):
    rows = [
        list(original.columns),
        *([format_value(v, dialect) for v in row] for row in original.rows),
    ]
    rows = [[dialect.padding + cell + dialect.padding for cell in row] for row in rows]
    if dialect.row_numbers is not None:
        rows = [[number or dialect.row_numbers, *row] for number, row in enumerate(rows)]
    if dialect.trailing_separator:
        rows = [[*row, ""] for row in rows]
    empty_row = [""] * len(rows[0])
    if dialect.blank_row:
        rows.insert(5, empty_row if dialect.blank_row == "padded" else [])
    above = {
        "title": [["Sales report, 2024"], []],
        "padded title": [
            ["Sales report", *empty_row[1:]],
            ["Exported by Ann", *empty_row[1:]],
            empty_row,
        ],
        "blank": [[], []],
    }
    text = io.StringIO()
    text.write(f"sep={dialect.separator}{dialect.newline}" * (dialect.above == "sep"))
    csv.writer(
        text, delimiter=dialect.separator, lineterminator=dialect.newline, quoting=dialect.quoting
    ).writerows(above.get(dialect.above, []) + rows)
    content = text.getvalue().encode(dialect.encoding)
    return gzip.compress(content) if dialect.compressed else content


def write_xlsx(original):
    workbook, content = openpyxl.Workbook(), io.BytesIO()
    for row in [["Sales report"], [], list(original.columns), *original.rows]:
        workbook.active.append(row)
    workbook.save(content)
    return content.getvalue()


def write_arff(original, sparse):
    def quote(value):
        return "'" + str(value).replace("'", r"\'").replace("\n", r"\n") + "'"

    def cell(value):
        return "?" if value is None else value if type(value) in (int, float) else quote(value)

    lines = ["% A comment", "@RELATION\ttest"]
    for (name, values), kind in zip(
        original.columns.items(), [*original.kinds, "nominal"], strict=True
    ):
        levels = "{" + ",".join(map(quote, sorted(set(values) - {None}))) + "}"
        declared = {"number": "REAL", "date": 'DATE "yyyy-MM-dd"', "text": "STRING"}
        lines.append(f"@ATTRIBUTE '{name}' {declared.get(kind, levels)}")
    lines.append("@DATA")
    for row in original.rows:
        pairs = (f"{i} {cell(value)}" for i, value in enumerate(row) if cell(value) != 0)
        lines.append("{" + ",".join(pairs) + "}" if sparse else ",".join(str(cell(v)) for v in row))
    return "\n".join(lines)


def make_frame_writer(method):
    def write(original):
        content = io.BytesIO()
        getattr(original.frame, method)(content)
        return content.getvalue()

    return write


FORMATS = {
    "parquet": make_frame_writer("write_parquet"),
    "feather": make_frame_writer("write_ipc"),
    "xlsx": write_xlsx,
    "arff": lambda original: write_arff(original, sparse=False),
    "sparse arff": lambda original: gzip.compress(write_arff(original, sparse=True).encode()),
    "polars": lambda original: original.frame,
    "arrow": lambda original: original.frame.to_arrow(),
    "pandas": lambda original: pd.DataFrame(original.columns),
}


def assert_table_matches(table, original):
    *names, target = original.columns
    expected = [
        (name, kind, original.columns[name].count(None))
        for name, kind in zip(names, original.kinds, strict=True)
    ]
    assert [(column.name, column.kind, column.missing) for column in table.columns] == expected
    assert [table.classes[label] for label in table.labels] == original.columns[target]
    numbers = [original.columns[name] for name, kind, _ in expected if kind == "number"]
    assert_array_equal(table.cells.numbers, np.array(numbers, np.float32).T)


@settings(max_examples=120)
@given(draw_table(), dialects)
def test_every_dialect_gives_the_same_table(read, write_file, original, dialect):
    path = write_file(write_text(original, dialect))
    table, clean = read(path), read(original.frame)
    assert_table_matches(table, original)
    assert table.fingerprint() == clean.fingerprint()
    if dialect.blank_row != "padded":  # That is a row of missing values, and gets a prediction.
        assert_array_equal(encode_new_rows(path, fit_encoder(clean)), encode_table(clean))


@pytest.mark.parametrize("format_name", FORMATS)
@settings(max_examples=15)
@given(draw_table())
def test_every_format_gives_the_same_table(read, write_file, format_name, original):
    source = FORMATS[format_name](original)
    source = write_file(source) if isinstance(source, str | bytes) else source
    table, clean = read(source), read(original.frame.write_csv())
    assert_table_matches(table, original)
    assert table.fingerprint() == clean.fingerprint()
    assert_array_equal(encode_new_rows(source, fit_encoder(clean)), encode_table(clean))


@given(st.integers(0, 1000), st.integers(2, 8), st.booleans())
def test_libsvm_arrays_and_files_with_no_header_agree(read, seed, n_columns, compressed):
    rng = np.random.default_rng(seed)
    numbers = np.round(rng.normal(size=(30, n_columns)), 3) * (rng.random((30, n_columns)) < 0.6)
    labels = shuffle_cycle(rng, ["+1", "-1"], 30)
    lines = [
        " ".join([label, *(f"{i}:{value}" for i, value in enumerate(row, 1) if value)])
        for label, row in zip(labels, numbers, strict=True)
    ]
    content = "\n".join(lines).encode()
    array = np.column_stack([numbers.astype(object), np.array(labels, object)])
    headerless = "".join(",".join(map(str, row)) + "\n" for row in array)
    for source in (gzip.compress(content) if compressed else content, array, headerless):
        table = read(source)
        assert_array_equal(table.cells.numbers, numbers.astype(np.float32))
        assert [table.classes[label] for label in table.labels] == labels
        assert table.columns[0].name == "column_1"


@pytest.mark.parametrize("sparse_type", [scipy_sparse.csr_matrix, scipy_sparse.coo_array])
def test_a_sparse_matrix_gives_the_table_of_its_array(read, sparse_type):
    array = np.random.default_rng(0).integers(0, 3, (30, 5)).astype(float)
    assert read(sparse_type(array)).fingerprint() == read(array).fingerprint()
